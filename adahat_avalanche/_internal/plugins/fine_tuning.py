"""On a pretrained network, a task starts as a linear probe and takes short steps from there."""

from typing import Any

import torch
from torch import Tensor

from adahat_avalanche._internal.plugins.batches import sampled
from adahat_avalanche._internal.plugins.task_run import TaskRun
from adahat_avalanche._internal.protection.step_limits import StepLimits, size_of
from adahat_avalanche._internal.structure.pretrained import is_within
from adahat_avalanche._internal.structure.replica import named_tensors
from adahat_avalanche._internal.task_inference.features import Features, backbone_end, read_features
from adahat_avalanche._internal.task_inference.inference import recogniser
from adahat_avalanche._internal.task_inference.shared_statistics import SharedStatistics
from adahat_avalanche._internal.tasks.finished import PreparedTask
from adahat_avalanche._internal.tasks.probe import fit_probe, open_inputs
from adahat_avalanche._internal.tasks.training import TaskInTraining


def start(strategy: Any, run: TaskRun, is_new: bool) -> None:
    """Fit the head of a task that `is_new`, if it can be, and limit the steps of its `run`."""
    task, network, pretrained = run.task, run.task.network, strategy.model.pretrained
    if not pretrained or not task.method.fine_tunes:
        return
    tensors = [tensor for name, tensor in network.per_task().items() if is_within(name, pretrained)]
    # A probe on a stream would have to look ahead.
    is_probed = is_new and run.piece.count == 1 and _fit_head(strategy, run)
    sizes = {tensor: size_of(tensor) for tensor in tensors}
    if is_probed and "" in pretrained:  # After new layers, the head has to follow them.
        sizes |= {tensor: size_of(tensor[: task.width][task.classes]) for tensor in network.head().values()}
    sizes |= {task.state[name]: size for name, size in task.method.sizes(task).items()}
    run.limits = StepLimits(sizes)


@torch.no_grad()
def _fit_head(strategy: Any, run: TaskRun) -> bool:
    """The same pass over the data gives the statistics by which the task is inferred, where it can."""
    task, network, model, dataset = run.task, run.task.network, strategy.model, strategy.experience.dataset
    if task.classes is None or task.plan.layout == "unknown" or not backbone_end(network, model.pretrained):
        return False
    prepared = task.as_finished().prepare(network, network.shared())
    try:
        read, is_frozen = _read(strategy, run, prepared, dataset.eval()), _is_as_pretrained(model, prepared)
    except Exception:  # With labels, no evaluation transform is needed. Any other error comes again.
        read, is_frozen = _read(strategy, run, prepared, dataset.train()), False
    if read is None:
        return False
    features, ids = read
    if is_frozen and isinstance(found := recogniser(model.dispatcher), SharedStatistics):
        run.profile = found.share(task.label, features, ids, compact=not model.infers_tasks)
    assert features.head_input is not None
    _set_head(task, task.classes.nonzero().flatten(), features.head_input[ids >= 0], ids[ids >= 0])
    return True


def _set_head(task: TaskInTraining, classes: Tensor, features: Tensor, ids: Tensor) -> None:
    weight, bias = task.network.head().values()
    is_open = open_inputs(task.network, task.as_finished().claims(task.network).units)
    places = torch.searchsorted(classes, ids.long())
    new_weight, new_bias = fit_probe(features * is_open, places, len(classes))
    weight[classes], bias[classes] = new_weight.view(-1, *weight.shape[1:]).to(weight), new_bias.to(bias)


def _read(strategy: Any, run: TaskRun, task: PreparedTask, dataset: Any) -> tuple[Features, Tensor] | None:
    """A sample's features and class ids, unless the network picks or pools among the head's outputs."""
    network, batches, classes = run.task.network, [], []
    width = network.head()[network.head_names[0]][0].numel()
    count, options = SharedStatistics.most_examples, run.piece.options
    with sampled(strategy, strategy.experience, dataset, count, options) as sample:
        for call, ids in sample:
            batches.append(batch := read_features(network, strategy.model.pretrained, task, call))
            if ids is None or batch.head_input is None or batch.head_input.shape != (len(ids), width):
                return None
            classes.append(ids)
    return (Features.joined(batches), torch.cat(classes)) if batches else None


def _is_as_pretrained(model: Any, task: PreparedTask) -> bool:
    """A method may begin a task with a backbone other than the one that came."""
    own, frozen = (named_tensors(each.module) for each in (task, model.dispatcher.prepared(None)))
    names = (name for name in frozen if name not in model.store.network.head_names)
    return all(torch.equal(own[n], frozen[n]) for n in names if is_within(n, model.pretrained))
