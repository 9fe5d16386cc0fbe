from functools import cache

import pytest
import torch
from avalanche.training import EWC
from torch import nn

from adahat_avalanche import permuted_digits, run
from adahat_avalanche._internal.experiments import baselines
from adahat_avalanche._internal.experiments.networks import MultiHeadNetwork, paper_mlp
from adahat_avalanche._internal.scores import backward_transfer


def trained(build, tasks, network=lambda: paper_mlp(64), **settings):
    torch.manual_seed(0)
    model = MultiHeadNetwork(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    strategy = build(
        model=model, optimizer=optimizer, criterion=nn.CrossEntropyLoss(), evaluator=None, **settings
    )
    for experience in permuted_digits(tasks).train_stream:
        torch.manual_seed(1)
        strategy.train(experience)
    return strategy


@cache
def forgetting(method):
    return -backward_transfer(run(method=method, tasks=4, epochs=3).accuracy)


@pytest.mark.parametrize("method", ["ewc", "si", "mas", "replay"])
def test_a_baseline_forgets_far_less_than_finetuning(method):
    assert forgetting(method) < 0.6 * forgetting("finetuning")


def test_the_papers_clipping_and_decay_let_finetuning_learn():
    assert run(method="finetuning", tasks=1, epochs=5).accuracy[0][0] > 0.9


def test_freezing_learns_the_first_task_and_nothing_more():
    (first,), (kept, second) = run(method="freezing", tasks=2, epochs=3).accuracy
    assert kept == first > 0.8
    assert second < 0.3


def test_merged_ewc_trains_as_avalanches_ewc_with_a_penalty_per_task():
    def weights(build, ewc_lambda):
        # With one batch to a task, shuffling changes nothing.
        strategy = trained(build, 3, ewc_lambda=ewc_lambda, train_mb_size=2000, train_epochs=4)
        return nn.utils.parameters_to_vector(strategy.model.backbone.parameters())

    theirs = weights(EWC, 3000)
    assert (weights(baselines.ewc, 3000) - theirs).abs().max() < 1e-6
    assert (weights(baselines.ewc, 1500) - theirs).abs().max() > 1e-4


def test_lwf_runs_its_backbones_once_for_all_heads_and_its_teacher_in_evaluation_mode():
    training_modes = []

    def network():
        mlp = paper_mlp(64)
        mlp.register_forward_hook(lambda module, *_: training_modes.append(module.training))
        return mlp

    trained(baselines.lwf, 4, network, train_mb_size=2000)
    assert training_modes == [True] + 3 * [True, False, True]


def test_mas_goes_on_when_the_loss_is_exactly_zero():
    strategy = trained(baselines.mas, 1, train_mb_size=2000)
    strategy._criterion = lambda logits, labels: 0 * logits.sum()
    strategy.train(permuted_digits(2).train_stream[1])
    assert strategy.clock.train_exp_counter == 2


def test_a_mixed_batch_gets_each_examples_own_head():
    model = trained(baselines.finetuning, 2, train_mb_size=2000).model
    model.classifier.classifiers["1"].classifier = nn.Linear(64, 3)
    model.classifier.active_units_T1 = torch.ones(3)
    x = torch.randn(3, 1, 8, 8)
    logits = model(x, torch.tensor([1, 0, 1]))
    torch.testing.assert_close(logits[1], model(x, 0)[1])
    torch.testing.assert_close(logits[::2, :3], model(x, 1)[::2])
    assert (logits[::2, 3:] == -1000).all()
