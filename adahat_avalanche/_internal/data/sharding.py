"""Which examples each process of a distributed run loads. These change a stock loader in place."""

from functools import partial
from typing import Any

from avalanche.benchmarks.utils.data_loader import MultiDatasetDataLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler


def share_out(loader: Any, seed: int) -> None:
    """Give each process its share of an order that follows from `seed`.

    Avalanche repeats one order in every epoch, and does not divide an experience that has no task labels.
    """
    loader = getattr(loader, "stock", loader)
    if isinstance(loader, MultiDatasetDataLoader) and loader.distributed_sampling:
        loader._create_samplers = partial(_seeded_samplers, type(loader), seed)
    elif isinstance(loader, DataLoader) and type(batches := loader.batch_sampler) is BatchSampler:
        order: Any = loader.sampler
        dataset: Any = loader.dataset
        if type(order) in (RandomSampler, SequentialSampler) and len(order) == len(dataset):
            batches.sampler = DistributedSampler(dataset, shuffle=type(order) is RandomSampler, seed=seed)
            _avoid_lone_example(batches)


def load_whole(loader: Any) -> None:
    """Give each process every example, once. Avalanche would report a share's metrics as the whole's."""
    loader = getattr(loader, "stock", loader)
    if isinstance(loader, MultiDatasetDataLoader) and loader.distributed_sampling:
        MultiDatasetDataLoader.__init__(
            loader,
            loader.datasets,
            loader.batch_sizes,
            loader.termination_dataset,
            loader.oversample_small_datasets,
            distributed_sampling=False,
            never_ending=loader.never_ending,
            ffcv_args=loader.ffcv_args,
            **loader.loader_kwargs,
        )


def _seeded_samplers(kind: Any, seed: int, *args: Any) -> list[Any]:
    samplers = kind._create_samplers(*args)
    for batches in samplers:
        batches.sampler.seed = seed
        _avoid_lone_example(batches)
    return samplers


def _avoid_lone_example(batches: Any) -> None:
    """Batch normalisation refuses a last batch of one, so the sampler repeats one more example."""
    share = batches.sampler
    if share.num_samples % batches.batch_size == 1 and not batches.drop_last:
        share.num_samples += 1
        share.total_size += share.num_replicas
