"""Any optimizer, with decay, groups, schedules, clipping and mixed precision."""

import inspect
from functools import partial

import pytest
import torch
from avalanche.training.plugins import LRSchedulerPlugin
from scenes import (
    PROBE,
    accuracy,
    benchmark_of,
    blobs,
    build,
    logits,
    mlp,
    normed_mlp,
    on,
    train_and_check_others_stay,
)
from torch import nn, optim

from adahat_avalanche import HAT, AdaHAT, HATConstAlpha, RationedHAT

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Restless(optim.Optimizer):
    """Moves every weight, with a gradient or without."""

    def __init__(self, params, lr=0.3, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * p.grad + 1e-4 * torch.randn_like(p) + group["weight_decay"] * p


OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    "SGD, fused": partial(optim.SGD, lr=0.05, momentum=0.9, fused=True),
    "Adam": partial(optim.Adam, lr=0.01),
    "Adam, looped": partial(optim.Adam, lr=0.01, fused=False),
    "AdamW, foreach": partial(optim.AdamW, lr=0.01, foreach=True, amsgrad=True),
    "AdamW, fused": partial(optim.AdamW, lr=0.01, fused=True),
    "RMSprop": partial(optim.RMSprop, lr=0.003),
    "Adagrad": partial(optim.Adagrad, lr=0.05),
    "unknown": Restless,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_optimizer_moves_a_finished_task(name):
    net, benchmark = normed_mlp(), benchmark_of()
    groups = [
        {"params": [p for p in net.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in net.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = OPTIMIZERS[name](groups)
    plugins = [
        LRSchedulerPlugin(optim.lr_scheduler.StepLR(optimizer, 2, 0.5)),
        on("before_update", lambda strategy: nn.utils.clip_grad_norm_(strategy.model.parameters(), 2.0)),
    ]
    strategy = build(net=net, optimizer=optimizer, plugins=plugins, train_epochs=4)
    train_and_check_others_stay(strategy, benchmark.train_stream)
    assert accuracy(strategy, benchmark.test_stream[2]) > 0.9
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.01, 0.0]


NEEDS_SPARSE_GRADIENTS_OR_A_CLOSURE = "SparseAdam", "LBFGS"
LEARNING_RATES = {"SGD": 0.1, "ASGD": 0.1, "Adadelta": 3.0, "Adagrad": 0.05, "Adafactor": 0.1, "RAdam": 0.1}
EVERY_OPTIMIZER = [
    pytest.param(kind, decay, id=f"{name}-{decay}")
    for name, kind in inspect.getmembers(optim, inspect.isclass)
    if optim.Optimizer in kind.__mro__[1:] and name not in NEEDS_SPARSE_GRADIENTS_OR_A_CLOSURE
    for decay in ([0, 0.01] if "weight_decay" in inspect.signature(kind).parameters else [None])
]


@pytest.mark.parametrize(("optimizer", "decay"), EVERY_OPTIMIZER)
@pytest.mark.parametrize("kind", [HAT, AdaHAT, RationedHAT])
def test_every_optimizer_of_pytorch_learns_a_task_and_keeps_the_last(kind, optimizer, decay):
    net, stream = mlp(), benchmark_of(labels=[0, 1]).train_stream
    parameters = [p for p in net.parameters() if p.ndim == 2 or optimizer is not optim.Muon]
    options = {} if decay is None else {"weight_decay": decay}
    optimizer = optimizer(parameters, lr=LEARNING_RATES.get(optimizer.__name__, 0.02), **options)
    strategy = build(kind, net, optimizer, train_epochs=3)
    if kind is AdaHAT:
        strategy.train(stream)
    else:
        train_and_check_others_stay(strategy, stream)
    assert min(accuracy(strategy, experience) for experience in stream) > 0.8
    assert optimizer.param_groups[0].get("weight_decay") == decay


class OwnEpoch:
    """Steps once for every three batches, in a training loop of its own."""

    def training_epoch(self, **kwargs):
        for number, self.mbatch in enumerate(self.dataloader):  # noqa: B020
            self._unpack_minibatch()
            self._before_training_iteration(**kwargs)
            self._before_forward(**kwargs)
            self.mb_output = self.forward()
            self._after_forward(**kwargs)
            self.loss = self.criterion()
            self._before_backward(**kwargs)
            self.loss = self.loss / 3
            self.backward()
            self._after_backward(**kwargs)
            if number % 3 == 2:
                self._before_update(**kwargs)
                self.optimizer_step()
                self.optimizer.zero_grad()
                self._after_update(**kwargs)
            self._after_training_iteration(**kwargs)


class OwnStep:
    """The same in Avalanche's loop, whose `zero_grad` is put off until a step was made."""

    def backward(self):
        self.loss = self.loss / 3
        super().backward()

    def optimizer_step(self):
        self.optimizer.zero_grad = lambda: None
        if self.clock.train_epoch_iterations % 3 == 2:
            super().optimizer_step()
            optim.Optimizer.zero_grad(self.optimizer)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("accumulating", [OwnEpoch, OwnStep])
@pytest.mark.parametrize("kind", [HAT, RationedHAT])
def test_accumulated_gradients_learn_as_one_large_batch_does(kind, accumulating, precision):
    def losses(kind, **settings):
        torch.manual_seed(0)
        net = mlp()
        strategy = build(kind, net, optim.SGD(net.parameters(), 0.1), train_epochs=3, **settings)
        train_and_check_others_stay(strategy, benchmark_of(tasks).train_stream, shuffle=False)
        return [
            nn.functional.cross_entropy(logits(strategy, t, x), y).item() for t, (x, y) in enumerate(tasks)
        ]

    tasks = [blobs(0), blobs(1)]
    accumulated = losses(type("Accumulating", (accumulating, kind), {}), train_mb_size=4, precision=precision)
    assert accumulated == pytest.approx(losses(kind, train_mb_size=12), rel=0.25)


@pytest.mark.parametrize("kind", [HAT, AdaHAT, RationedHAT])
def test_a_task_is_stored_with_the_statistics_of_its_final_weights_and_gates(kind):
    blocks = [(nn.Linear(64 if n else 12, 64), nn.BatchNorm1d(64), nn.ReLU()) for n in range(8)]
    net = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(64, 4))
    x, y = blobs(0, (0, 1, 2, 3), 256)
    (experience,) = benchmark_of([(x, y)]).train_stream
    strategy = build(kind, net, train_mb_size=64, train_epochs=3)
    strategy.train(experience)
    by_its_own_batch = strategy.model.for_task(0).train()(x)
    assert (logits(strategy, 0, x) - by_its_own_batch).std() < 0.1 * by_its_own_batch.std()
    assert accuracy(strategy, experience) > 0.9


def test_heads_train_in_the_classifiers_group_and_left_out_layers_stay_out():
    net = mlp()
    optimizer = optim.SGD([{"params": net[2].parameters()}, {"params": net[4].parameters()}], lr=0.1)
    left_out = net[0].weight.clone()
    build(net=net, optimizer=optimizer).train(benchmark_of().train_stream)
    assert [len(group["params"]) for group in optimizer.param_groups] == [2, 3]
    assert net[4].weight in set(optimizer.param_groups[1]["params"])
    assert torch.equal(net[0].weight, left_out)


def test_an_optimizer_of_another_network_is_refused():
    with pytest.raises(ValueError, match="none of the model's parameters"):
        build(optimizer=optim.SGD(mlp().parameters())).train(benchmark_of().train_stream[0])


def test_each_task_starts_from_a_fresh_optimizer_state():
    sizes = []
    strategy = build(plugins=[on("before_training_exp", lambda s: sizes.append(len(s.optimizer.state)))])
    strategy.train(benchmark_of().train_stream)
    assert sizes == [0, 0, 0]
    assert strategy.optimizer.state


def test_every_task_gets_the_same_warm_up():
    net, rates = mlp(), []
    optimizer = optim.SGD(net.parameters(), lr=0.1)
    plugins = [
        LRSchedulerPlugin(optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=3)),
        on("before_training_epoch", lambda _: rates.append(optimizer.param_groups[0]["lr"])),
    ]
    build(net=net, optimizer=optimizer, plugins=plugins, train_epochs=4).train(benchmark_of().train_stream)
    assert rates == pytest.approx([0.025, 0.05, 0.075, 0.1] * 3)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW])
def test_weight_decay_is_scaled_like_the_gradient(kind):
    net, benchmark, seen = mlp(), benchmark_of(), {}
    lr, decay, options = 0.1, 0.5, {} if kind is optim.SGD else {"eps": 0.01}
    optimizer = kind(net.parameters(), lr=lr, weight_decay=decay, **options)
    strategy = build(HATConstAlpha, net, optimizer, alpha=0.01, train_mb_size=48, train_epochs=1)
    strategy.train(benchmark.train_stream[0])

    def note(strategy):
        seen.update(weight=net[2].weight.detach().clone(), gradient=net[2].weight.grad.clone())

    strategy.plugins.append(on("before_update", note))
    strategy.train(benchmark.train_stream[1])

    rate, weight, gradient = strategy.scaling.rates()["2.weight"], seen["weight"], seen["gradient"]
    pull = decay * weight * (gradient != 0)
    expected = nn.Parameter(weight - lr * rate * pull if kind is optim.AdamW else weight)
    expected.grad = rate * (gradient if kind is optim.AdamW else gradient + pull)
    kind([expected], lr=lr, weight_decay=0, **options).step()
    assert (pull[rate < 1] != 0).any()
    torch.testing.assert_close(net[2].weight, expected)


def test_a_step_that_calls_its_parents_is_scaled_once():
    class Subclass(optim.SGD):
        def step(self):
            super().step()

    def weights(kind):
        torch.manual_seed(0)
        net = mlp()
        build(HATConstAlpha, net, kind(net.parameters(), 0.1), alpha=0.5).train(benchmark_of().train_stream)
        return net[0].weight

    assert torch.equal(weights(optim.SGD), weights(Subclass))


def test_weight_decay_leaves_the_gates_alone():
    net, starts = mlp(), []
    optimizer = optim.Adam(net.parameters(), lr=0.01, weight_decay=0.1)
    plugins = [
        on(
            "before_training_exp",
            lambda strategy: starts.append(strategy.model.method_state.embedding.clone()),
        )
    ]
    strategy = build(net=net, optimizer=optimizer, plugins=plugins, train_mb_size=48)
    strategy.train(benchmark_of().train_stream[0])
    saturated = starts[0].abs() > 0.5
    assert torch.equal(strategy.model.method_state.embedding[saturated], starts[0][saturated])


def test_decay_that_could_get_past_adahat_is_refused():
    net = mlp()
    with pytest.raises(ValueError, match="weight decay of Restless would get past"):
        build(AdaHAT, net, Restless(net.parameters(), weight_decay=0.1)).train(benchmark_of().train_stream[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("fused", [False, True])
def test_the_guarantee_holds_at_every_precision(device, precision, fused):
    net, benchmark = normed_mlp().to(device), benchmark_of()
    optimizer = optim.Adam(net.parameters(), lr=0.01, weight_decay=1e-3, fused=fused)
    strategy = build(net=net, optimizer=optimizer, precision=precision, device=device, train_epochs=4)
    train_and_check_others_stay(strategy, benchmark.train_stream, x=PROBE.to(device))
    strategy.model.cpu()
    assert accuracy(strategy, benchmark.test_stream[2]) > 0.9


def test_rates_and_clipping_see_unscaled_gradients_under_fp16():
    def first_gradient(precision):
        torch.manual_seed(0)
        net, norms = mlp(), []
        plugins = [on("after_backward", lambda _: norms.append(net[0].weight.grad.norm().item()))]
        build(AdaHAT, net, precision=precision, plugins=plugins).train(benchmark_of().train_stream[0])
        return norms[0]

    assert first_gradient("fp16") == pytest.approx(first_gradient("fp32"), rel=0.02)
