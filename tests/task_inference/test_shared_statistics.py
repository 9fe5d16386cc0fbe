"""Prediction without a task label, on a pretrained network."""

import weakref

import pytest
import torch
from avalanche.benchmarks import tensors_benchmark
from scenes import blobs, build
from torch import nn

from adahat_avalanche import HAT, GatedModel, SparseHAT
from adahat_avalanche._internal.task_inference.discriminant import Discriminant
from adahat_avalanche._internal.task_inference.share import Share
from adahat_avalanche._internal.task_inference.shared_statistics import SharedStatistics

TASKS = [blobs(seed, (2 * seed, 2 * seed + 1), size=32) for seed in range(4)]
X, Y = map(torch.cat, zip(*TASKS, strict=True))
BETWEEN = torch.cat([X.lerp(X.flip(0), share / 10) for share in range(3, 8)])


class Net(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 24), nn.Tanh(), nn.Linear(24, 2))


def learn(tasks, kind=HAT, net=None, **settings):
    strategy = build(kind, net or Net(), pretrained=True, infer_tasks=True, train_mb_size=32, **settings)
    strategy.train(tensors_benchmark(tasks, tasks, task_labels=[0] * len(tasks)).train_stream)
    return strategy


@pytest.fixture(scope="module")
def strategy():
    return learn(TASKS, SparseHAT)


def test_the_class_is_found_and_lies_in_the_inferred_task(strategy):
    model = strategy.model
    assert torch.equal(model(X).argmax(1), Y)
    assert torch.equal(model(BETWEEN).argmax(1) // 2, model.infer_task(BETWEEN))


def test_an_example_gets_the_same_logits_alone_and_after_loading(strategy):
    loaded = GatedModel(Net())
    loaded.load_state_dict(strategy.model.state_dict())
    alone = torch.cat([loaded(x[None]) for x in BETWEEN[::40]])
    torch.testing.assert_close(alone, strategy.model(BETWEEN)[::40], atol=1e-2, rtol=1e-3)


def test_no_example_passes_through_the_network_more_than_three_times(strategy):
    seen, x = [], BETWEEN.unique(dim=0)
    test = [(x, torch.zeros(len(x), dtype=torch.long))]
    strategy.eval_mb_size = len(x)
    with strategy.model.net[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].unique(dim=0))):
        for predict in (
            lambda: strategy.model(x),
            lambda: strategy.eval(tensors_benchmark(test, test, task_labels=[0]).test_stream),
        ):
            seen.clear()
            predict()
            passes = torch.cat(seen).unique(dim=0, return_counts=True)[1]
            assert set(passes.tolist()) == {2, 3}


def test_forgetting_a_task_is_as_if_it_had_never_come():
    model, without = (learn(tasks, train_epochs=1).model for tasks in (TASKS[:3], TASKS[:2]))
    assert model(X).argmax(1).max() == 5
    model.forget(2)
    torch.testing.assert_close(model(X), without(X), atol=1e-3, rtol=1e-3)


def test_a_task_of_four_examples_holds_its_own_beside_one_of_a_thousand():
    many, few = blobs(0, (0, 1), size=1000), blobs(1, (2, 3), size=200)
    model = learn([many, (few[0][:4], few[1][:4])], train_epochs=1).model
    assert min((model(x).argmax(1) == y).float().mean() for x, y in (many, few)) > 0.95


def test_padding_changes_nothing_for_token_ids():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.mix, self.head = nn.Embedding(21, 16, 0), nn.Linear(16, 16), nn.Linear(16, 2)

        def forward(self, ids):
            real = (ids != 0)[..., None]
            return self.head((self.mix(self.words(ids)) * real).sum(1) / real.sum(1))

    y = torch.arange(64) % 2
    tasks = [(torch.randint(1, 6, (64, 6)) + 5 * y[:, None] + 10 * task, y + 2 * task) for task in range(2)]
    model, (ids, classes) = learn(tasks, net=Text()).model, map(torch.cat, zip(*tasks, strict=True))
    assert torch.equal(model(ids).argmax(1), classes)
    torch.testing.assert_close(model(nn.functional.pad(ids, (0, 9))), model(ids), atol=1e-2, rtol=1e-3)


def test_a_share_that_is_added_to_has_the_scatter_of_all_its_examples():
    x, y, widths = (
        torch.randn(120, 10) @ torch.randn(10, 10),
        torch.arange(120) // 10 % 3,
        torch.tensor([4, 6]),
    )
    share = Share.fit(x[20:], y[20:], widths, 1e6, Share.fit(x[:20], y[:20], widths, 1e6))
    centred = torch.cat([x[y == label] - x[y == label].mean(0) for label in range(3)])
    assert share.counts.tolist() == [40] * 3
    assert (share.scatter() - centred.T @ centred).norm() < 0.02 * (centred.T @ centred).norm()


def test_a_share_fills_its_bytes_and_no_more():
    share = Share.fit(torch.randn(300, 200), torch.arange(300) % 5, torch.tensor([200]), 20_000)
    assert 19_000 < sum(tensor.nbytes for tensor in share.tensors().values()) <= 20_000


@pytest.mark.parametrize(("classes", "size"), [(60, 1), (150, 1), (150, 1e6)])
def test_a_share_of_many_classes_keeps_to_its_bytes_and_knows_its_means(classes, size):
    y = torch.arange(3 * classes) % classes
    x = size * (torch.randn(classes, 201)[y] + torch.randn(len(y), 201))
    share = Share.fit(x, y, torch.tensor([201]), 30_000)
    assert sum(tensor.nbytes for tensor in share.tensors().values()) <= 30_000
    means = x.view(3, classes, -1).mean(0)
    assert (share.class_means() - means).norm() < 0.12 * means.norm()
    assert torch.equal(Discriminant([share]).surprise(x).argmin(1), y)


def test_nothing_of_a_forgotten_tasks_statistics_stays_in_memory():
    model = learn(TASKS[:2], train_epochs=1).model
    model(X)
    means = weakref.ref(model.store.version.finished[1].profile["means"])
    discriminant = weakref.ref(SharedStatistics(model.dispatcher)._discriminant())
    model.forget(1)
    assert means() is None
    assert discriminant() is None


@pytest.mark.parametrize("kind", [HAT, SparseHAT])
def test_one_pass_gives_the_probe_and_the_share_that_a_pass_of_its_own_would(kind):
    x, y = blobs(0, size=640)
    net, seen = Net(), []
    net[0].register_forward_pre_hook(
        lambda _, args: seen.append(0 if torch.is_grad_enabled() else len(args[0]))
    )
    model = learn([(x, y)], kind, net, train_epochs=1).model
    first, passes = Share(**model.store.version.finished[0].profile), sum(seen) / len(x)
    model.profile_task(0, [(x, y)])
    assert 1 <= passes < 2
    torch.testing.assert_close(first.means, model.store.version.finished[0].profile["means"])


def test_new_layers_after_the_backbone_stay_out_of_the_statistics():
    net = nn.Sequential(nn.Sequential(*list(Net())[:-1]), nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 2))
    strategy = build(HAT, net, pretrained=["0"], infer_tasks=True, train_mb_size=32)
    strategy.train(tensors_benchmark(TASKS, TASKS, task_labels=[0] * 4).train_stream)
    assert 40 not in strategy.model.store.version.finished[0].profile["widths"]
    assert torch.equal(strategy.model(X).argmax(1), Y)
