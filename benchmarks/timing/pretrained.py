"""A step on a pretrained network, and its peak memory, against fine-tuning all of it with `Naive`."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from statistics import median
from typing import Any

import torch
from avalanche.benchmarks import tensors_benchmark
from avalanche.training import Naive
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from adahat_avalanche import HAT, RationedHAT
from adahat_avalanche._internal.experiments.backbones import Classifier, PooledText
from timing.networks import Stopwatch, build
from timing.turns import show

_STEPS, _BATCH_SIZE, _TASKS = 4, 16, 2


def _vit() -> nn.Module:
    import timm

    return timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", True, num_classes=5, img_size=112)


def _minilm() -> nn.Module:
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    (net := Classifier(PooledText(encoder), 384)).head = nn.Linear(384, 5)
    return net.train()


# Each with what makes this many inputs.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Tensor]]] = {
    "ViT-Tiny at 112 pixels": (_vit, lambda count: torch.randn(count, 3, 112, 112)),
    "MiniLM on 32 tokens": (_minilm, lambda count: torch.randint(1000, 30000, (count, 32))),
}


def _peak_bytes(strategy: Any, experience: Any) -> int:
    """The most that tensors take at once during `train`, which includes the task's beginning and end."""
    strategy.optimizer.state.clear()
    strategy.optimizer.zero_grad()
    before = sum(tensor.nbytes for tensor in strategy.model.state_dict().values())
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        strategy.train(experience)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return before + max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def steps_and_memory() -> None:
    """The median step, without each task's first, and the peak of one more task."""
    kinds = HAT, RationedHAT
    for name, (network, inputs) in NETWORKS.items():
        data = [(inputs(_STEPS * _BATCH_SIZE), torch.arange(_STEPS * _BATCH_SIZE) % 5)] * (_TASKS + 1)
        *timed, last = tensors_benchmark(data, data, task_labels=range(len(data))).train_stream
        watches = {kind: Stopwatch() for kind in (Naive, *kinds)}
        strategies = {k: build(partial(k, plugins=[w]), network, _BATCH_SIZE) for k, w in watches.items()}
        for experience in timed:
            for strategy in strategies.values():
                strategy.train(experience)
        times = {
            kind: median(end - start for step, (start, end) in enumerate(watch.steps) if step % _STEPS)
            for kind, watch in watches.items()
        }
        peaks = {kind: _peak_bytes(strategy, last) / 1e6 for kind, strategy in strategies.items()}
        for kind in kinds:
            show(f"`{kind.__name__}` step, {name}", times[kind], "`Naive`", times[Naive])
            print(f"| Its peak | {peaks[kind]:.0f} MB | `Naive` | {peaks[Naive]:.0f} MB |", end=" ")
            print(f"{peaks[kind] / peaks[Naive]:.2f}x |", flush=True)
