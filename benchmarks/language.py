"""Pretrained Hugging Face models, unwrapped and with no flag, on real text.

python benchmarks/language.py intents FOLDER [--validation] [--methods ...] [--lr RATE] [--domains N]
python benchmarks/language.py generation FOLDER

FOLDER holds `data_full.json` and `domains.json` of CLINC150 (Larson et al., 2019; the repository
clinc/oos-eval). `intents` has MiniLM learn its first domains, of 15 intents each, beside a fine-tuned copy
for each. `generation` has distilgpt2 learn its banking requests, and then lines of Python's standard library.
"""

import argparse
import inspect
import json
import math
import random
import time
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from avalanche.benchmarks import benchmark_from_datasets, task_incremental_benchmark
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training import Naive
from avalanche.training.plugins import LRSchedulerPlugin
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from adahat_avalanche import HAT, RationedHAT

MINILM, DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
KINDS = {"hat": HAT, "rationed-hat": RationedHAT, "copies": Naive}
RATES = {"hat": 1e-2, "rationed-hat": 3e-3, "copies": 1e-4}  # Checked with --validation on the first domain.


class OwnLoss:
    """All that Avalanche needs to know about a Hugging Face model, under `Naive` too."""

    model: Any
    mbatch: Any

    def _unpack_minibatch(self) -> None:
        self.mbatch = self.mbatch.to(self.device)

    def forward(self) -> Any:
        return self.model(**self.mbatch)

    def criterion(self) -> torch.Tensor:
        return self.mb_output.loss


def strategy_for(kind: type, net: Any, lr: float, examples: int, batch_size: int, epochs: int) -> Any:
    """With Adam, at a rate that falls along a cosine in each task."""
    optimizer = torch.optim.Adam(net.parameters(), lr, fused=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * math.ceil(examples / batch_size))
    return type(kind.__name__, (OwnLoss, kind), {})(
        model=net,
        optimizer=optimizer,
        train_mb_size=batch_size,
        train_epochs=epochs,
        plugins=[LRSchedulerPlugin(cosine, step_granularity="iteration")],
        evaluator=None,
    )


def stream_of(tasks: list[list[Any]], collate: Any) -> Any:
    datasets = [AvalancheDataset([task], collate_fn=collate) for task in tasks]
    return task_incremental_benchmark(benchmark_from_datasets(train=datasets)).train_stream


def clinc150(folder: Path, part: str) -> list[list[tuple[str, int]]]:
    """For each domain, its sentences with the numbers of their intents."""
    sentences = json.loads((folder / "data_full.json").read_bytes())[part]
    domains = json.loads((folder / "domains.json").read_bytes()).values()
    return [[(text, names.index(name)) for text, name in sentences if name in names] for names in domains]


def intents(folder: Path, method: str, lr: float, domains: int, validation: bool) -> None:
    def collate(examples: list[Any]) -> Any:
        batch = tokenizer([example[0] for example in examples], padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor([example[1] for example in examples])
        return batch

    def fresh() -> Any:
        net = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=15)
        return strategy_for(KINDS[method], net, lr, len(train[0]), batch_size=32, epochs=3)

    @torch.no_grad()
    def logits(task: int) -> torch.Tensor:
        net = strategy.model.eval() if method == "copies" else strategy.model.for_task(task)
        return net(**tests[task]).logits

    torch.manual_seed(0)
    tokenizer, train = AutoTokenizer.from_pretrained(MINILM), clinc150(folder, "train")[:domains]
    tests = [collate(domain) for domain in clinc150(folder, "val" if validation else "test")[:domains]]
    strategy, learned, start = fresh(), [], time.perf_counter()
    for task, experience in enumerate(stream_of(train, collate)):
        strategy = fresh() if task and method == "copies" else strategy
        strategy.train(experience)
        learned.append(logits(task))
    scores = [
        100 * (y.argmax(1) == test["labels"]).float().mean() for y, test in zip(learned, tests, strict=True)
    ]
    print(f"| {method}, {lr} |", *(f"{s:.1f} |" for s in [*scores, fmean(scores)]), end=" ")
    print(f"{time.perf_counter() - start:.0f} s |", flush=True)
    if method != "copies":
        print("Same bits at the end:", all(torch.equal(logits(task), y) for task, y in enumerate(learned)))
        print(*repr(strategy.model.summary()).splitlines()[-3:], sep="\n", flush=True)


def generation(folder: Path) -> None:
    def collate(examples: list[Any]) -> Any:
        texts = [tokenizer.bos_token + example[0] + "\n" for example in examples]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    @torch.no_grad()
    def report(name: str, net: Any) -> list[Any]:
        prompts = [tokenizer(tokenizer.bos_token + text, return_tensors="pt") for text in ("what", "if")]
        tokens = [
            net.generate(**prompt, max_new_tokens=10, pad_token_id=0)[0, 1:].tolist() for prompt in prompts
        ]
        outputs = [net(**collate(examples)) for examples in held_out]
        print(
            f"| {name} |",
            *(f"{o.loss.exp():.1f} |" for o in outputs),
            tokenizer.batch_decode(tokens),
            flush=True,
        )
        return [tokens, outputs[0].logits.numpy().tobytes()]

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(DISTILGPT2, pad_token="<|endoftext|>")
    source = (
        line.strip() for module in (argparse, inspect) for line in inspect.getsource(module).splitlines()
    )
    code = sorted({line for line in source if len(line) < 50 and line.endswith((":", ")"))})
    requests = [text for text, _ in clinc150(folder, "train")[0]]
    texts = [[(text,) for text in random.Random(0).sample(kind, 384)] for kind in (requests, code)]
    held_out = [kind[320:] for kind in texts]
    net = AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    report("as pretrained", net)
    strategy = strategy_for(RationedHAT, net, RATES["rationed-hat"], 320, batch_size=16, epochs=1)
    first, second = stream_of([kind[:320] for kind in texts], collate)
    strategy.train(first)
    before = report("task 0", strategy.model.for_task(0))
    strategy.train(second)
    report("task 1", strategy.model.for_task(1))
    print("Same tokens and bits at the end:", report("task 0 again", strategy.model.for_task(0)) == before)
    print(*repr(strategy.model.summary()).splitlines()[-3:], sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["intents", "generation"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--lr", type=float)
    parser.add_argument("--domains", type=int, default=3)
    parser.add_argument("--validation", action="store_true", help="score on CLINC150's validation sentences")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "No loggers specified")
    if arguments.study == "generation":
        generation(arguments.folder)
    for method in arguments.methods if arguments.study == "intents" else []:
        lr = arguments.lr or RATES[method]
        intents(arguments.folder, method, lr, arguments.domains, arguments.validation)
