"""The built-in benchmarks and methods, as import paths, so that listing them does not load torch."""

import os

_BENCHMARKS = "adahat_avalanche._internal.experiments.benchmarks"
_CLASSIC = "adahat_avalanche._internal.experiments.classic_benchmarks"
_STRATEGIES = "adahat_avalanche._internal.strategies"
_BASELINES = "adahat_avalanche._internal.experiments.baselines"

BENCHMARKS = {
    "permuted-digits": f"{_BENCHMARKS}:PERMUTED_DIGITS",
    "permuted-mnist": f"{_BENCHMARKS}:PERMUTED_MNIST",
    "rotated-mnist": f"{_CLASSIC}:ROTATED_MNIST",
    "split-mnist": f"{_BENCHMARKS}:SPLIT_MNIST",
    "split-fashion-mnist": f"{_CLASSIC}:SPLIT_FASHION_MNIST",
    "split-cifar10": f"{_CLASSIC}:SPLIT_CIFAR10",
    "split-cifar100": f"{_BENCHMARKS}:SPLIT_CIFAR100",
    "split-cifar100-10": f"{_BENCHMARKS}:SPLIT_CIFAR100_10",
    "split-tiny-imagenet": f"{_CLASSIC}:SPLIT_TINY_IMAGENET",
    "core50": f"{_CLASSIC}:CORE50",
    "clinc150": f"{_BENCHMARKS}:CLINC150",
}

HAT_FAMILY = {
    "sparse-hat": f"{_STRATEGIES}:SparseHAT",
    "rationed-hat": f"{_STRATEGIES}:RationedHAT",
    "adahat": f"{_STRATEGIES}:AdaHAT",
    "hat": f"{_STRATEGIES}:HAT",
    "hat-random": f"{_STRATEGIES}:HATRandom",
    "hat-const-alpha": f"{_STRATEGIES}:HATConstAlpha",
    "hat-const-1": f"{_STRATEGIES}:HATConst1",
    "adahat-no-sum": f"{_STRATEGIES}:AdaHATNoSum",
    "adahat-no-reg": f"{_STRATEGIES}:AdaHATNoReg",
}

BASELINES = {
    "ewc": f"{_BASELINES}:ewc",
    "lwf": f"{_BASELINES}:lwf",
    "si": f"{_BASELINES}:si",
    "mas": f"{_BASELINES}:mas",
    "replay": f"{_BASELINES}:replay",
    "merging": f"{_BASELINES}:merging",
    "finetuning": f"{_BASELINES}:finetuning",
    "freezing": f"{_BASELINES}:freezing",
}

# Unlike the paper's baselines, these train without its clipping and weight decay.
RIVALS = {
    "wsn": f"{_BASELINES}.masking:WSN",
    "supsup": f"{_BASELINES}.masking:SupSup",
    "packnet": f"{_BASELINES}.masking:PackNet",
    "der++": f"{_BASELINES}.dark_replay:der",
    "pnn": f"{_BASELINES}.progressive:pnn",
    "ncm": f"{_BASELINES}.frozen_features:ncm",
    "slda": f"{_BASELINES}.frozen_features:slda",
    "fecam": f"{_BASELINES}.frozen_features:fecam",
    "ranpac": f"{_BASELINES}.frozen_features:ranpac",
    "lora": f"{_BASELINES}.lora:lora",
}

METHODS = HAT_FAMILY | RIVALS | BASELINES

PROPER_NAMES = {
    "sparse-hat": "SparseHAT",
    "rationed-hat": "RationedHAT",
    "adahat": "AdaHAT",
    "hat": "HAT",
    "hat-random": "HAT-random",
    "hat-const-alpha": "HAT-const-alpha",
    "hat-const-1": "HAT-const-1",
    "adahat-no-sum": "AdaHAT-no-sum",
    "adahat-no-reg": "AdaHAT-no-reg",
    "wsn": "WSN",
    "supsup": "SupSup",
    "packnet": "PackNet",
    "der++": "DER++",
    "pnn": "PNN",
    "ncm": "NCM",
    "slda": "SLDA",
    "fecam": "FeCAM",
    "ranpac": "RanPAC",
    "lora": "LoRA",
    "ewc": "EWC",
    "lwf": "LwF",
    "si": "SI",
    "mas": "MAS",
    "replay": "Replay",
    "merging": "Merging",
    "finetuning": "Finetuning",
    "freezing": "Freezing",
}

LOGS = ("tensorboard", "csv", "wandb")

REFERENCES = ("joint", "independent", "random")

DEFAULT_BENCHMARK = "permuted-digits"
DEFAULT_METHOD = "adahat"
DEFAULT_COMPARISON = ("sparse-hat", "rationed-hat", "adahat", "hat", "ewc", "lwf", "finetuning")
DEFAULT_SEEDS = 3


def is_folder(path: str | os.PathLike[str]) -> bool:
    return os.path.isdir(os.path.expanduser(path))


def unknown_benchmark(name: str | os.PathLike[str]) -> str:
    choices = f"a folder of images, your own as module:name, or one of {', '.join(BENCHMARKS)}"
    return f"There is no benchmark {os.fspath(name)!r}. Give {choices}."


def unknown_method(name: str) -> str:
    return f"There is no method {name!r}. Give your own as module:name, or one of {', '.join(METHODS)}."
