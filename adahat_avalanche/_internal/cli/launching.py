"""Join the other processes that `torchrun` has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


def is_one_of_several() -> bool:
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_first() -> bool:
    """Whether this is the process that writes and prints, even before the others have joined."""
    return not is_one_of_several() or os.environ["RANK"] == "0"


@contextmanager
def with_the_others(device_name: str) -> Iterator[None]:
    """Within the block, each process has an accelerator of its own under this name."""
    import torch
    import torch.distributed as dist

    from adahat_avalanche._internal.devices import usable_device

    if not is_one_of_several() or dist.is_initialized():
        yield
        return
    if ":" in device_name:
        raise ValueError(
            f"Under torchrun each process takes its own device. Leave the index out of {device_name}."
        )
    if device_name != "cpu":
        torch.accelerator.set_device_index(usable_device(f"{device_name}:{os.environ['LOCAL_RANK']}"))
    store, rank, count = next(dist.rendezvous("env://"))
    # After a restart, torchrun's store still holds the addresses of the processes that died.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = dist.get_default_backend_for_device(device_name)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()
