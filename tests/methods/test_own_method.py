"""A user's own method gets the guarantee, checkpoints, `forget`, `export` and `summary`."""

from dataclasses import dataclass

import pytest
import torch
from scenes import (
    PROBE,
    accuracy,
    benchmark_of,
    bits,
    blobs,
    build,
    logits,
    mlp,
    normed_mlp,
    on,
    train_and_check_others_stay,
)
from torch import nn

from adahat_avalanche import HAT, Claims, GatedModel, GatedStrategy, Method, RationedHAT

STREAM = list(benchmark_of([blobs(0), blobs(1, (1, 4)), blobs(2)]).train_stream)


@dataclass
class LowRank(Method):
    """The first task trains the network, and each one adds a product of two thin matrices to every weight."""

    rank: int = 2
    scale: float = 1.0

    def begin(self, task):
        state = {}
        for layer in task.plan.layers:
            rows, columns = layer.shape
            state[f"{layer.weight}.up"] = nn.Parameter(torch.zeros(rows, self.rank))
            state[f"{layer.weight}.down"] = nn.Parameter(torch.randn(self.rank, columns) / columns**0.5)
        return state

    def weights(self, plan, shared, state, progress):
        names = [layer.weight for layer in plan.layers]
        return {n: shared[n] + self.scale * state[f"{n}.up"] @ state[f"{n}.down"] for n in names}


class SingleWeights(Method):
    """Each task uses a random half of the weights."""

    def begin(self, task):
        return {name: torch.rand_like(weight) < 0.5 for name, weight in task.shared.items()}

    def weights(self, plan, shared, state, progress):
        return {name: shared[name] * mask for name, mask in state.items()}

    def claims(self, plan, state):
        return Claims.of_weights(plan, state)


class Careless(SingleWeights):
    """It trains on weights that it does not claim."""

    def weights(self, plan, shared, state, progress):
        return {}


class FixedProjection(LowRank):
    """Only one of the two matrices trains."""

    def begin(self, task):
        return {n: t.detach() if n.endswith("down") else t for n, t in super().begin(task).items()}


METHODS = [LowRank(scale=2.0), SingleWeights()]
each_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)


def using(method, net=None, **settings):
    return build(GatedStrategy, net, method=method, **settings)


def answers(strategy, *tasks):
    return [bits(logits(strategy, task)) for task in tasks]


@each_method
def test_tasks_are_learned_and_keep_their_bits_even_when_one_returns(method):
    strategy = using(method, train_epochs=3)
    train_and_check_others_stay(strategy, [*STREAM, STREAM[0], STREAM[1]])
    assert min(accuracy(strategy, experience) for experience in STREAM) > 0.9


def test_a_method_that_claims_too_little_still_keeps_its_bits():
    train_and_check_others_stay(using(Careless()), STREAM)


def test_the_adapter_trains_and_the_claimed_weights_do_not():
    strategy = using(LowRank(), net := mlp())
    strategy.train(STREAM[0])
    shared = net[0].weight.clone()
    strategy.train(STREAM[1])
    assert torch.equal(net[0].weight, shared)
    assert torch.linalg.matrix_rank(strategy.model.for_task(1)[0].weight - shared, atol=1e-4) == 2


def test_what_was_no_parameter_stays_fixed_when_its_task_returns():
    def note(strategy):
        trained.append(sorted(name for name, _ in strategy.model.named_parameters()))

    trained = []
    using(FixedProjection(), plugins=[on("after_training_epoch", note)]).train([*STREAM[:2], STREAM[0]])
    assert trained[-1] == trained[0]


@each_method
def test_a_checkpoint_holds_each_tasks_settings_and_a_task_in_training(method, tmp_path):
    def save(strategy):
        strategy.save(tmp_path / "within.pt")
        within[:] = answers(strategy, 0, 1, 2)

    strategy, within = using(method), []
    strategy.train(STREAM[:2])
    strategy.plugins.append(on("after_training_epoch", save))
    strategy.train(STREAM[2])

    model = GatedModel(normed_mlp())
    model.load_state_dict(strategy.model.state_dict())
    assert [bits(model(PROBE, task)) for task in range(3)] == answers(strategy, 0, 1, 2)
    resumed = using(type(method)())
    resumed.load(tmp_path / "within.pt")
    assert (resumed.model.active_task, answers(resumed, 0, 1, 2)) == (2, within)
    resumed.train(STREAM[2])
    assert answers(resumed, 0, 1) == within[:2]
    assert accuracy(resumed, STREAM[2]) > 0.9


@each_method
def test_forget_export_and_summary_need_no_more_code(method):
    strategy = using(method)
    strategy.train(STREAM)
    model, kept, before = strategy.model, answers(strategy, 1, 2), strategy.model.summary()
    model.forget(0)
    assert (model.tasks, answers(strategy, 1, 2)) == ([1, 2], kept)
    torch.testing.assert_close(model.export(1)(PROBE), logits(strategy, 1))
    shares = [summary.layers[1].in_use for summary in (before, model.summary())]
    if isinstance(method, LowRank):
        assert (shares, before.gate_bytes) == ([1, 1], 4 * 2 * (12 + 32 + 32 + 24))
    else:
        assert shares == pytest.approx([7 / 8, 3 / 4], abs=0.05)


@each_method
@pytest.mark.parametrize("kind", [HAT, RationedHAT])
@pytest.mark.parametrize("own_first", [False, True])
def test_it_shares_a_model_with_gated_tasks(method, kind, own_first):
    model = GatedModel(normed_mlp())
    strategies, kept = [build(kind, model), using(method, model)][:: -1 if own_first else 1], {}
    for turn, task in enumerate([0, 1, 2, 0]):
        strategies[turn % 2].train(STREAM[task])
        kept[task] = bits(model(PROBE, task))
        assert {other: bits(model(PROBE, other)) for other in kept} == kept
    loaded = GatedModel(normed_mlp())
    loaded.load_state_dict(model.state_dict())
    assert {task: bits(loaded(PROBE, task)) for task in kept} == kept


def test_a_method_must_be_an_instance_with_plain_settings_and_a_name_of_its_own():
    with pytest.raises(TypeError, match="instance of a Method subclass"):
        using(LowRank)
    with pytest.raises(ValueError, match=r"attributes of LowRank .* Keep tensors in the task's state"):
        using(LowRank(scale=torch.ones(())))
    with pytest.raises(TypeError, match="HardAttention is taken"):
        type("HardAttention", (Method,), {"__module__": __name__})


def test_a_checkpoint_of_a_method_that_is_not_defined_says_so_and_loads_nothing(tmp_path, monkeypatch):
    saved, other = using(Careless()), build()
    saved.train(STREAM[0])
    saved.save(tmp_path / "saved.pt")
    other.train(STREAM[0])
    kept = answers(other, 0)
    monkeypatch.delitem(Method._by_name, "Careless")  # As in a process that has not imported it.
    with pytest.raises(ValueError, match=r"method Careless\. Define or import that class"):
        other.load(tmp_path / "saved.pt")
    assert answers(other, 0) == kept


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("begin", lambda self, task: [nn.Parameter(torch.ones(1))], "Wrong.begin must return"),
        ("finish", lambda self, task: {"rank": 2}, "Wrong.finish must return"),
        ("weights", lambda self, plan, shared, *_: {"0": shared["0.weight"]}, "Wrong.weights"),
        ("claims", lambda self, plan, state: {}, "Wrong.claims must return"),
    ],
    ids=["begin", "finish", "weights", "claims"],
)
def test_a_method_that_returns_the_wrong_thing_is_told_so(name, wrong, message):
    with pytest.raises((TypeError, ValueError), match=message):
        using(type("Wrong", (Method,), {name: wrong})()).train(STREAM[0])


def test_a_task_keeps_its_class_when_another_of_that_name_is_defined():
    strategy = using(type("Twice", (LowRank,), {})())
    type("Twice", (Method,), {})
    strategy.train(STREAM[:2])
    assert not torch.equal(strategy.model.for_task(1)[0].weight, strategy.model.net[0].weight)
