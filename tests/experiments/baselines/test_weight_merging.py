import copy
import sys

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from avalanche.training import Naive
from torch import nn

from adahat_avalanche import Benchmark, permuted_digits, run
from adahat_avalanche._internal.experiments.baselines import merging
from adahat_avalanche._internal.experiments.networks import MultiHeadNetwork
from adahat_avalanche._internal.experiments.running.training import Learner

TASKS = list(permuted_digits(3).train_stream)
FULL_AND_LORA = pytest.mark.parametrize("lora_rank", [None, 2])


def network():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, groups=2),
        nn.Flatten(),
        nn.Linear(128, 16),
        nn.ReLU(),
        nn.Linear(16, 10),
    )


BENCHMARK = Benchmark("small", permuted_digits, network, {"tasks": 3, "batch_size": 256, "lr": 0.01})


class SeededEpochs(SupervisedPlugin):
    def before_training_epoch(self, strategy, **kwargs):
        torch.manual_seed(strategy.experience.current_experience)


def trained(build, model, tasks, plugins=(), **settings):
    strategy = build(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=500,
        evaluator=None,
        plugins=[SeededEpochs(), *plugins],
        **settings,
    )
    for experience in tasks:
        strategy.train(experience)
    return strategy


@pytest.fixture
def start():
    """A network that has all its heads already, so that its copies have the same ones."""
    torch.manual_seed(0)
    model = MultiHeadNetwork(network())
    for experience in TASKS:
        avalanche_model_adaptation(model, experience)
    return model


def assert_is_mean(merged, adapted):
    for name, tensor in merged.backbone.state_dict().items():
        if tensor.is_floating_point():
            each = torch.stack([model.backbone.state_dict()[name] for model in adapted])
            assert not torch.equal(each[0], each[1]), name
            torch.testing.assert_close(tensor, each.mean(0))


def test_merging_averages_separately_finetuned_copies_and_keeps_their_heads(start):
    copies = [trained(Naive, copy.deepcopy(start), [task]).model for task in TASKS]
    merged = trained(merging, start, TASKS).model
    assert_is_mean(merged, copies)
    for task, alone in enumerate(copies):
        heads = (model.classifier.classifiers[str(task)].state_dict() for model in (merged, alone))
        torch.testing.assert_close(*heads)


def test_lora_adds_the_mean_of_the_adapters_products_to_the_starting_weights(start):
    changes = {0: [], 5: []}

    class NoteAdapters(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            for place, noted in changes.items():
                layer = strategy.model.backbone[place]
                noted.append(layer.lora_B.task.weight.flatten(1) @ layer.lora_A.task.weight.flatten(1))

    merged = trained(merging, copy.deepcopy(start), TASKS, [NoteAdapters()], lora_rank=2).model
    for place, noted in changes.items():
        change = (merged.backbone[place].weight - start.backbone[place].weight).flatten(1)
        torch.testing.assert_close(change, torch.stack(noted).mean(0), atol=1e-7, rtol=1e-4)
        assert torch.linalg.matrix_rank(change, atol=1e-6) == 2 * len(TASKS)


def test_under_lora_each_task_adapts_every_layer_as_it_would_alone(start):
    def adapted(tasks):
        strategy = trained(merging, copy.deepcopy(start), [], lora_rank=2)
        for experience in tasks:
            torch.manual_seed(2)  # For the adapters.
            strategy.train(experience)
        return strategy.model

    assert_is_mean(adapted(TASKS), [adapted([task]) for task in TASKS])


@FULL_AND_LORA
def test_a_frozen_layer_stays_as_it_is(start, lora_rank):
    frozen = start.backbone[0].requires_grad_(False).weight.clone()
    trained(merging, start, TASKS[:2], lora_rank=lora_rank)
    assert torch.equal(start.backbone[0].weight, frozen)


@FULL_AND_LORA
def test_a_checkpoint_does_not_grow_with_the_tasks(start, lora_rank, tmp_path):
    strategy, sizes = trained(merging, start, [], lora_rank=lora_rank), []
    for experience in TASKS:
        strategy.train(experience)
        strategy.save(tmp_path / "saved.pt")
        sizes.append((tmp_path / "saved.pt").stat().st_size)
    assert max(sizes) - min(sizes) < start.backbone[5].weight.nbytes / 10


@FULL_AND_LORA
@pytest.mark.parametrize("scenario", ["task", "class"])
def test_an_interrupted_run_ends_with_an_unbroken_ones_weights(lora_rank, scenario, tmp_path, monkeypatch):
    def ending(folder):
        result = run(BENCHMARK, "merging", lora_rank=lora_rank, scenario=scenario, out=tmp_path / folder)
        return result.accuracy, torch.load(tmp_path / folder / "checkpoint-after-3.pt")["model"]

    def interrupted_once(learner, task, experience, train=Learner.train):
        begun.append(task)
        if begun == [0, 1, 2]:
            raise KeyboardInterrupt
        train(learner, task, experience)

    begun, unbroken = [], ending("unbroken")
    monkeypatch.setattr(Learner, "train", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        ending("broken")
    torch.testing.assert_close(ending("broken"), unbroken, rtol=0, atol=0)
    assert begun == [0, 1, 2, 2]


@FULL_AND_LORA
def test_diagnostics_leave_merging_as_it_is(lora_rank):
    plain, diagnosed = (
        run(BENCHMARK, "merging", tasks=2, lora_rank=lora_rank, diagnose=diagnose)
        for diagnose in (False, True)
    )
    assert diagnosed.accuracy == plain.accuracy


@pytest.mark.parametrize("lora_rank", [0, 2.5, True, "eight"])
def test_a_rank_must_be_a_count(lora_rank):
    with pytest.raises(ValueError, match="lora_rank must be a whole number"):
        run(BENCHMARK, "merging", lora_rank=lora_rank)


def test_lora_needs_a_layer_to_adapt(start):
    start.backbone.requires_grad_(False)
    with pytest.raises(ValueError, match="no trainable linear layer or convolution"):
        trained(merging, start, TASKS, lora_rank=2)


def test_only_lora_needs_peft(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert run(BENCHMARK, "merging", tasks=1).finished
    with pytest.raises(ModuleNotFoundError, match=r"adahat-avalanche\[lora\]"):
        run(BENCHMARK, "merging", lora_rank=2)
