"""Scripts whose networks take something other than one tensor with the examples first."""

from dataclasses import dataclass, replace

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.plugins import ReplayPlugin
from scenes import on
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence
from torch.utils.data import DataLoader

from adahat_avalanche import HAT, RationedHAT
from tests.scripts.scripting import (
    SIZE,
    Script,
    check_beside_naive,
    loss_on,
    moved,
    pairs,
    points,
    sentences,
)


def network(forward):
    """A builder of networks with this `forward`, which uses those of the layers that it needs."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.rnn = nn.Embedding(21, 96, padding_idx=0), nn.RNN(96, 96)
            self.body, self.head = nn.Sequential(nn.Linear(8, 96), nn.ReLU()), nn.Linear(96, 2)

    Net.forward = forward
    return Net


def collating(inputs):
    def collate(examples):
        x, *rest = zip(*examples, strict=True)
        return [inputs(list(x)), *map(torch.tensor, rest)]

    return collate


def halves(task, make=lambda a, b: (a, b)):
    return [(make(x[:4], x[4:]), y) for x, y in pairs(*points(task))]


def bags(task):
    return [(x + 0.1 * torch.randn(2 + i % 3, 8), y) for i, (x, y) in enumerate(pairs(*points(task)))]


def joined(self, a, b):
    return self.head(self.body(torch.cat([a, b], 1)))


def with_lengths_last(examples):
    x, y, _ = zip(*examples, strict=True)
    return [pad_sequence(x, batch_first=True), torch.tensor(y), torch.tensor([len(each) for each in x])]


def packing(self, x, lengths):
    packed = pack_padded_sequence(self.words(x), lengths, batch_first=True, enforce_sorted=False)
    return self.head(self.rnn(packed)[1][0])


def spelling(self, texts):
    return self.head(torch.stack([self.words(torch.tensor(list(text.encode()))).mean(0) for text in texts]))


def eight_at_a_time(self, x):
    return self.head(self.body(x.view(8, 8)))


@dataclass
class Graphs:
    nodes: torch.Tensor
    owners: torch.Tensor

    @classmethod
    def of(cls, bags):
        return cls(torch.cat(bags), torch.cat([torch.full((len(bag),), i) for i, bag in enumerate(bags)]))


def pooling_nodes(self, graphs):
    sums = torch.zeros(int(graphs.owners.max()) + 1, 96)
    return self.head(sums.index_add(0, graphs.owners, self.body(graphs.nodes)))


UNPACK = {"_unpack_minibatch": moved}
SCRIPTS = {
    "several tensors": Script(network(joined), halves, UNPACK | {"forward": lambda s: s.model(*s.mb_x)}),
    "keywords": Script(
        network(joined), halves, UNPACK | {"forward": lambda s: s.model(b=s.mb_x[1], a=s.mb_x[0])}
    ),
    "a list of fields": Script(network(lambda self, x: joined(self, *x)), halves, UNPACK),
    "a dictionary": Script(
        network(lambda self, x: joined(self, **x)),
        lambda task: halves(task, lambda a, b: {"a": a, "b": b}),
        UNPACK,
    ),
    "arguments that look like labels": Script(
        network(lambda self, x, mask, repeats: self.head(repeats * self.body(x))),
        lambda task: pairs(*points(task)),
        {"forward": lambda s: s.model(s.mb_x, None, 2)},
    ),
    "a list of bags": Script(
        network(lambda self, x: self.head(torch.stack([self.body(bag).mean(0) for bag in x]))),
        bags,
        UNPACK,
        collating(list),
    ),
    "padded, with lengths last": Script(
        network(packing),
        sentences,
        {"forward": lambda s: s.model(s.mb_x, s.mbatch[-1])},
        with_lengths_last,
    ),
    "time first": Script(
        network(lambda self, x: self.head(self.rnn(self.words(x))[0].mean(0))),
        sentences,
        collate=collating(pad_sequence),
    ),
    "packed": Script(
        network(lambda self, x: self.head(self.rnn(x._replace(data=self.body(x.data)))[1][0])),
        bags,
        collate=collating(lambda x: pack_sequence(x, enforce_sorted=False)),
    ),
    "text": Script(
        network(spelling),
        lambda task: [("".join(map(chr, ids.tolist())), y) for ids, y in sentences(task)],
        UNPACK,
    ),
    "a fixed batch size": Script(
        network(eight_at_a_time), lambda task: pairs(*points(task)), settings={"eval_mb_size": 8}
    ),
    "graphs": Script(network(pooling_nodes), bags, UNPACK, collating(Graphs.of)),
}
PLAIN = Script(network(lambda self, x: self.head(self.body(x))), lambda task: pairs(*points(task)))


@pytest.mark.parametrize("name", SCRIPTS)
def test_with_task_labels(name, tmp_path):
    check_beside_naive(SCRIPTS[name], HAT, True, tmp_path / "saved")


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in ("graphs", "text")])
def test_without_task_labels(name, tmp_path):
    check_beside_naive(SCRIPTS[name], RationedHAT, False, tmp_path / "saved")


@pytest.mark.parametrize("name", [name for name in SCRIPTS if "lengths last" not in name])
@pytest.mark.parametrize("others", [1, 4])
def test_each_example_of_a_mixed_batch_gets_its_own_tasks_answer(name, others):
    script = SCRIPTS[name]
    strategy, benchmark = script.strategy(RationedHAT, train_epochs=1), script.benchmark(True)
    strategy.train(benchmark.train_stream)
    data, calls = benchmark.test_stream[0].dataset, []
    strategy.mbatch = script.collate([data[i] for i in range(8)])
    strategy.experience, model, strategy.model = None, strategy.model, lambda *a, **k: calls.append((a, k))
    strategy.forward()
    ((args, kwargs),), labels = calls, (torch.randperm(8) < others).long()
    alone = [model(*args, **kwargs, task_labels=task) for task in range(2)]
    expected = torch.where(labels[:, None] == 1, alone[1], alone[0])
    torch.testing.assert_close(model(*args, **kwargs, task_labels=labels), expected)


def test_text_that_the_network_tokenises_is_told_apart_by_the_tasks_logits():
    script = SCRIPTS["text"]
    strategy = script.strategy(RationedHAT, expected_tasks=2)
    strategy.train(script.benchmark(False).train_stream)
    for task in range(2):
        texts = tuple(text for text, _ in script.examples(task))
        assert (strategy.model.infer_task(texts) == task).float().mean() > 0.8


def test_tasks_are_not_inferred_where_examples_cannot_be_told_apart():
    script = SCRIPTS["graphs"]
    strategy, stream = script.strategy(HAT), script.benchmark(False).train_stream
    with pytest.raises(ValueError, match=r"no row or list entry.*infer_tasks=False"):
        strategy.train(stream)
    assert strategy.clock.train_iterations == 0
    script.strategy(HAT, infer_tasks=False, train_epochs=1).train(stream)


def test_a_loader_of_the_users_own_gets_the_data_in_its_order():
    def in_order(self, collate_fn, **_):
        self.dataloader = DataLoader(self.adapted_dataset, 8, collate_fn=collate_fn)

    def stacking(examples):  # Which works only on neighbours.
        return collating(torch.stack)(examples)

    script = Script(
        network(lambda self, x: self.head(self.body(x).mean(1))),
        lambda task: [(x.expand(2 + i // 8, 8), y) for i, (x, y) in enumerate(pairs(*points(task)))],
        {"make_train_dataloader": in_order},
        settings={"eval_mb_size": 8},
    )
    strategy, benchmark = script.strategy(RationedHAT), script.benchmark(False)
    strategy.train(benchmark.train_stream, collate_fn=stacking)
    assert max(loss_on(strategy, test) for test in benchmark.test_stream) < 0.1


@pytest.mark.parametrize(("labels", "inferred"), [((0, 5), None), ((0, 0), True)])
def test_a_subclass_says_where_its_task_labels_are(labels, inferred):
    fields = {"mb_x": "x", "mb_y": "y", "mb_task_id": "source"}
    overrides = {name: property(lambda s, key=key: s.mbatch[key]) for name, key in fields.items()}
    datasets = [
        AvalancheDataset([[{"source": label, "y": y, "x": x} for x, y in pairs(*points(task))]])
        for task, label in enumerate(labels)
    ]
    benchmark = benchmark_from_datasets(train=datasets, test=datasets)
    strategy = replace(PLAIN, overrides=overrides | UNPACK).strategy(RationedHAT)
    strategy.train(benchmark.train_stream)
    assert (strategy.model.tasks, strategy.model.infers_tasks) == ([0, labels[1] or 1], inferred)
    assert max(loss_on(strategy, test) for test in benchmark.test_stream) < 0.1


def test_a_subclass_may_pass_the_task_label_itself():
    script = replace(PLAIN, overrides={"forward": lambda s: s.model(s.mb_x, s.mb_task_id)})
    strategy, benchmark = script.strategy(RationedHAT), script.benchmark(True)
    strategy.train(benchmark.train_stream)
    assert max(loss_on(strategy, test) for test in benchmark.test_stream) < 0.1


def test_two_views_of_a_replayed_batch_go_to_their_examples_tasks():
    def twice(self):
        first, second = self.model(torch.cat([self.mb_x, self.mb_x])).chunk(2)
        torch.testing.assert_close(first, second)
        return second

    losses = []
    plugins = [ReplayPlugin(SIZE), on("after_backward", lambda s: losses.append(s.loss.item()))]
    script = replace(PLAIN, overrides={"forward": twice})
    script.strategy(RationedHAT, plugins=plugins).train(script.benchmark(True).train_stream)
    assert losses[-1] < 0.1


def test_a_forward_that_goes_around_the_network_is_refused():
    script = replace(PLAIN, overrides={"forward": lambda s: s.model.head(s.model.body(s.mb_x))})
    with pytest.raises(ValueError, match="network's own `forward`"):
        script.strategy(HAT).train(script.benchmark(True).train_stream)


@pytest.mark.parametrize("name", ["several tensors", "a dictionary", "time first"])
@pytest.mark.parametrize("example", [None, torch.zeros(2, 4), (torch.zeros(2, 4), torch.zeros(2, 4))])
def test_export_points_to_for_task(name, example):
    strategy = SCRIPTS[name].strategy(HAT, train_epochs=1)
    strategy.train(SCRIPTS[name].benchmark(True).train_stream[0])
    with pytest.raises(ValueError, match=r"for_task\(0\)"):
        strategy.model.export(0, example)
