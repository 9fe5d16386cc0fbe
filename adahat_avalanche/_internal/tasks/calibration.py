"""Take a task's running statistics anew.

They were gathered while the weights moved and the gates annealed, and may not fit the task as it now is.
"""

import torch

from adahat_avalanche._internal.randomness import preserved_randomness
from adahat_avalanche._internal.tasks.training import TaskInTraining


@torch.no_grad()
def recalibrate(task: TaskInTraining) -> None:
    """Average each normalisation layer's statistics over the task's sample of its training batches."""
    if not task.trained_norms or not task.sample.batches:
        return
    network = task.network
    replica = task.as_finished().prepare(network, network.shared()).replica
    norms = {name: replica.modules[name] for name in task.trained_norms}
    seen = 0
    for norm in norms.values():
        for buffer in norm.buffers(recurse=False):
            buffer.nan_to_num_()
    with preserved_randomness(), torch.autocast(network.device.type, enabled=False):
        for batch in task.sample.on(network.device):
            seen += batch.size
            for norm in norms.values():
                norm.training, norm.momentum = True, batch.size / seen
            batch.run(replica.module, task.label)
    for name, norm in norms.items():
        for key, buffer in network.net.get_submodule(name).named_buffers(recurse=False):
            if buffer.is_floating_point():
                buffer.copy_(getattr(norm, key))
