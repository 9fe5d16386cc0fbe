"""Leaving out closed units' arithmetic changes nothing but the rounding."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import benchmark_of, bits, build, logits, on, with_random_gates
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from adahat_avalanche import HAT, RationedHAT


class Residual(nn.Module):
    """Its branch is silent until the scale, which starts at 0, has learned."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(600, 600), nn.ReLU(), nn.Linear(600, 600))
        self.scale = nn.Parameter(torch.zeros(600))

    def forward(self, x):
        return x + self.scale * self.branch(x)


class Maxout(nn.Module):
    def forward(self, x):
        return x.unflatten(1, (-1, 8)).amax(2)


class OnPixels(nn.Module):
    """A linear layer on a map whose channels come last, and a `view`, which needs the layout kept."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv2d(3, 900, 1), nn.ReLU(), nn.Conv2d(900, 900, 1))
        self.mix, self.head = nn.Linear(900, 900), nn.Linear(4 * 900, 3)

    def forward(self, x):
        x = self.convolutions(x)
        x = x.view(len(x), -1).view_as(x)
        return self.head(self.mix(x.permute(0, 2, 3, 1)).relu().permute(0, 3, 1, 2).flatten(1))


def wide_mlp():
    return nn.Sequential(nn.Linear(600, 700), nn.ReLU(), nn.Linear(700, 800), nn.ReLU(), nn.Linear(800, 3))


def convnet(side, layout=torch.contiguous_format):
    layers = [nn.Conv2d(3, 96, 3, padding=1), nn.ReLU(), nn.Conv2d(96, 128, 3, padding=1, bias=False)]
    layers += [nn.BatchNorm2d(128), nn.ReLU(), nn.Flatten(), nn.Linear(128 * side**2, 160), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(160, 3)).to(memory_format=layout)


NETWORKS = {
    "mlp": (wide_mlp, (600,)),
    "gates on weights": (partial(convnet, 4), (3, 4, 4)),
    "channels last": (partial(convnet, 2, torch.channels_last), (3, 2, 2)),
    "one pixel": (partial(convnet, 1), (3, 1, 1)),
    "on pixels": (OnPixels, (3, 2, 2)),
    "silent branch": (lambda: nn.Sequential(nn.Linear(600, 600), Residual(), nn.Linear(600, 3)), (600,)),
}


def tasks_of(shape, count=3, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 24, *shape, generator=generator, dtype=dtype)
    return benchmark_of([(x, torch.arange(24) % 3) for x in inputs])


def operations(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def evaluated(strategy, experience):
    outputs = []
    strategy.plugins.append(on("after_eval_iteration", lambda s: outputs.append(s.mb_output)))
    strategy.eval(experience)
    strategy.plugins.pop()
    return torch.cat(outputs)


def leave_nothing_out(strategy):
    task = strategy.model.store.version.training
    task.narrowing, task.constant = {}, frozenset()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"expected_tasks": 4}) for name in NETWORKS),
        ("mlp", {"expected_tasks": 2}),
        ("mlp", {"expected_tasks": 2, "plasticity": 0.5}),
        ("gates on weights", {"pretrained": True}),
    ],
)
def test_a_rationed_task_learns_what_it_would_with_all_the_arithmetic(name, options):
    network, shape = NETWORKS[name]
    first, second, third = tasks_of(shape).train_stream

    def train(plugins):
        torch.manual_seed(0)
        net = network().double()
        optimizer = torch.optim.SGD(net.parameters(), 0.002, momentum=0.9)
        strategy = build(RationedHAT, net, optimizer, plugins=plugins, train_epochs=1, **options)
        work = operations(lambda: strategy.train([first, second, third, second]))
        return strategy.model.state_dict(), work

    narrowed, its_work = train([])
    whole, all_work = train([on("before_training_epoch", leave_nothing_out)])
    torch.testing.assert_close(narrowed, whole, rtol=1e-5, atol=1e-7, equal_nan=False)
    assert its_work < all_work


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from(list(NETWORKS)), st.floats(0.05, 0.95), st.integers(0, 1000))
def test_any_finished_masks_give_the_plain_logits(name, share, seed):
    torch.manual_seed(seed)
    network, shape = NETWORKS[name]
    x = torch.randn(6, *shape)
    model = with_random_gates(network(), x, share)
    with torch.no_grad(), model.constant_weights():
        quick = model(x, 0), model(x[:1], 0)
    torch.testing.assert_close(quick, (model(x, 0), model(x[:1], 0)))


@pytest.mark.parametrize("kind", [HAT, RationedHAT])
def test_evaluation_skips_closed_units_and_repeats_bit_for_bit(kind):
    network, shape = NETWORKS["gates on weights"]
    benchmark, strategy = tasks_of(shape, dtype=torch.float32), build(kind, network(), train_epochs=1)
    strategy.train(benchmark.train_stream[0])
    test = benchmark.test_stream[0]
    before = evaluated(strategy, test)
    strategy.train(benchmark.train_stream[1:])
    assert bits(evaluated(strategy, test)) == bits(before)
    x = torch.stack([x for x, *_ in test.dataset])
    assert operations(lambda: strategy.eval(test)) < 0.6 * operations(lambda: strategy.model(x, 0))


def test_a_row_that_has_lost_a_maximum_so_far_is_still_trained():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(600, 1600), Maxout(), nn.Linear(200, 3)).double()
    benchmark, outputs = tasks_of((600,)), []
    test = benchmark.test_stream[1]
    x = torch.stack([x for x, *_ in test.dataset])
    look = on("after_training_epoch", lambda s: outputs.append((evaluated(s, test), s.model.eval()(x, 1))))
    build(RationedHAT, net, plugins=[look], train_mb_size=4, train_epochs=1).train(benchmark.train_stream[1])
    torch.testing.assert_close(*outputs[0])


@pytest.mark.parametrize("hooked", [False, True])
def test_a_transformers_fused_kernels_keep_the_gates(hooked):
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(8, 2, 2048, dropout=0, batch_first=True)
            self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(8, 3)

        def forward(self, x):
            return self.head(self.encoder(x, src_key_padding_mask=x[..., 0] > 9)[:, 0])

    def look(strategy):
        strategy.model.eval()
        outputs.append(strategy.model(x, 0))
        strategy.model.net.training = True  # Its layers stay in evaluation mode, where they fuse.
        outputs.append(logits(strategy, 0, x))

    x, net, outputs = torch.randn(4, 2, 8), Padded(), []
    if hooked:
        net.encoder.layers[0].linear1.register_forward_hook(lambda *_: None)
    model = with_random_gates(net, x, plugins=[on("before_update", look)])
    unfused = model(x, 0)
    with torch.no_grad(), model.constant_weights():
        torch.testing.assert_close((outputs[1], model(x, 0)), (outputs[0], unfused))


def test_constant_weights_do_not_outlive_a_change_or_a_copy():
    benchmark, strategy = tasks_of((600,), dtype=torch.float32), build(net=wide_mlp(), train_epochs=1)
    model, x = strategy.model, torch.randn(4, 600)
    strategy.train(benchmark.train_stream[0])
    with model.constant_weights():
        logits(strategy, 0, x)
        twin = copy.deepcopy(model)
        for _ in range(2):
            model(x, 0).sum().backward()
        strategy.train(benchmark.train_stream[0])
        retrained = logits(strategy, 0, x)
    torch.testing.assert_close(retrained, model(x, 0))
    with torch.no_grad():
        twin.net[0].weight.zero_()
        torch.testing.assert_close(twin(x, 0), twin(0 * x, 0))
