"""`forget` removes a task and what it alone used, and changes no other."""

import pytest
import torch
from scenes import PROBE, accuracy, benchmark_of, bits, blobs, build, logits, mlp, normed_mlp, on

from adahat_avalanche import HAT, AdaHAT, GatedModel, RationedHAT

STREAM = benchmark_of().train_stream


def trained(kind=HAT, net=None, tasks=3, **arguments):
    strategy = build(kind, net, **arguments)
    strategy.train(STREAM[:tasks])
    return strategy


def weights_used(model, task):
    """The slow way: the entries of the middle layer that can change the task's logits."""
    weight = model.net[2].weight
    return torch.autograd.grad(model(torch.randn(500, 12) * 3, task).square().sum(), weight)[0] != 0


@pytest.mark.parametrize("kind", [HAT, AdaHAT, RationedHAT])
@pytest.mark.parametrize("task", [0, 1, 2])
def test_the_other_tasks_keep_their_bits_also_after_loading(kind, task):
    strategy = trained(kind)
    strategy.eval(benchmark_of().test_stream)
    others = {other: bits(logits(strategy, other)) for other in range(3) if other != task}
    strategy.model.forget(task)
    loaded = GatedModel(normed_mlp())
    loaded.load_state_dict(strategy.model.state_dict())
    for model in (strategy.model, loaded):
        assert {other: bits(model(PROBE, other)) for other in model.tasks} == others
        assert task not in model.infer_task(blobs(task)[0])
        with pytest.raises(ValueError, match=f"Task {task} has not been trained"):
            model(PROBE, task)


def test_every_weight_that_it_alone_used_is_drawn_afresh():
    model = trained(net=mlp()).model.eval()
    used, before = [weights_used(model, task) for task in range(3)], model.net[2].weight.clone()
    masks = [[mask.tolist() for mask in model.masks(task).values()] for task in (0, 2)]
    shared = torch.stack([torch.tensor(rows).outer(torch.tensor(columns)) for columns, rows in masks]).any(0)
    model.requires_grad_(False).forget(1)
    assert (used[1] & ~shared).any()
    assert torch.equal(model.net[2].weight != before, ~shared)


@pytest.mark.parametrize("kind", [HAT, RationedHAT])
def test_nothing_of_the_last_tasks_data_is_left(kind):
    def after_forgetting(second):
        torch.manual_seed(0)
        strategy = build(kind)
        strategy.train([STREAM[0], second])
        torch.manual_seed(1)
        strategy.model.forget(1)
        return {key: bits(tensor.flatten()) for key, tensor in strategy.model.state_dict().items()}

    other_data = benchmark_of(labels=[7, 8, 1]).train_stream[2]
    assert after_forgetting(STREAM[1]) == after_forgetting(other_data)


def test_its_units_go_to_the_next_task_and_its_label_can_be_used_again():
    strategy = trained(RationedHAT, expected_tasks=3, train_epochs=4)
    full = strategy.model.summary().layers[0].in_use
    strategy.model.forget(2)
    assert strategy.model.summary().layers[0].in_use < full
    strategy.train(STREAM[2])
    assert strategy.model.summary().layers[0].in_use == full
    assert accuracy(strategy, STREAM[2]) > 0.9


def test_weights_that_adahat_moved_return_to_their_pretrained_values():
    net = normed_mlp()
    pretrained = {key: bits(value.flatten()) for key, value in net[:-1].state_dict().items()}
    strategy = trained(AdaHAT, net, tasks=1, pretrained=True, alpha=0.1)
    assert bits(net[0].weight) != pretrained["0.weight"]
    model = GatedModel(normed_mlp())
    model.load_state_dict(strategy.model.state_dict())
    model.forget(0)
    assert {key: bits(value.flatten()) for key, value in model.net[:-1].state_dict().items()} == pretrained


def test_an_unknown_task_is_refused():
    with pytest.raises(ValueError, match=r"the trained tasks are \[0\]"):
        trained(tasks=1).model.forget(4)


def test_no_task_is_forgotten_in_the_middle_of_another():
    strategy = trained(tasks=1)
    strategy.plugins.append(on("after_training_epoch", lambda s: s.model.forget(0)))
    with pytest.raises(RuntimeError, match="Task 1 is still in training"):
        strategy.train(STREAM[1])
    assert strategy.model.tasks == [0]
