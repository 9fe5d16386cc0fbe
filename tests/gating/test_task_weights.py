"""A plain call closes activations where it can, and must give what masked weights give."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import benchmark_of, bits, build, logits, on, train_and_check_others_stay
from torch import nn
from torch.nn import functional
from torch.profiler import profile

from adahat_avalanche import HAT, GatedModel, RationedHAT


def mlp():
    return nn.Sequential(nn.Linear(12, 200), nn.ReLU(), nn.Linear(200, 150), nn.Tanh(), nn.Linear(150, 3))


def convnet(**options):
    layers = [nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, **options)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(256, 80), nn.ReLU(), nn.Linear(80, 3))


class Detour(nn.Module):
    """For a single example, which no rehearsal shows, it uses a layer's weight in its own way."""

    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.head = (
            nn.Conv2d(3, 64, 1),
            nn.Conv2d(64, 64, 3, 1, 1),
            nn.Linear(256, 3),
        )
        self.use = use

    def forward(self, x):
        x = self.first(x.view(-1, 3, 2, 2)).relu()
        x = self.use(x, self.second.weight) if len(x) == 1 and not self.training else self.second(x)
        return self.head(x.relu().flatten(1))


def after_a_look(x, weight):
    with torch.no_grad():
        padding = weight.shape[-1] // 2
    return functional.conv2d(x, weight, padding=padding)


NETWORKS = [
    mlp,
    partial(convnet, padding=1),
    partial(convnet, padding="same", padding_mode="circular", bias=False),
    lambda: convnet(padding=2, dilation=2).to(memory_format=torch.channels_last),
    partial(Detour, lambda x, weight: functional.conv2d(x, weight, None, 1, 1)),
    partial(Detour, lambda x, weight: functional.conv2d(x.repeat(1, 2, 1, 1), weight, None, 1, 1, 1, 2)),
    partial(Detour, lambda x, weight: torch.einsum("bihw,oi->bohw", x, torch.stack([weight]).sum((0, 3, 4)))),
    partial(Detour, after_a_look),
]


def finished_with_random_masks(net, share):
    x = torch.randn(8, 12)
    model = GatedModel(net, x).eval()
    model.begin_task(0, range(3))
    model.embedding.data = share - torch.rand_like(model.embedding)
    model.finish_task(x)
    model.state_of(0).rows &= torch.rand(len(model.state_of(0).rows)) < 0.9  # Some that matter, too.
    return model


def masked_by_hand(model):
    state = model.state_of(0)
    masks = model.plan.per_weight(state.rows, state.units, torch.logical_and)
    weights = {name: model.backbone.tensors[name] * mask for name, mask in masks}
    return partial(model.backbone.run_finished, task=0, weights=weights, units=state.units)


@pytest.mark.parametrize("network", NETWORKS)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(share=st.floats(0.2, 0.95), batch=st.sampled_from([1, 1, 5, 300]), seed=st.integers(0, 1000))
def test_logits_and_gradients_are_those_of_masked_weights(network, share, batch, seed):
    torch.manual_seed(seed)
    model = finished_with_random_masks(network(), share)
    x = torch.randn(batch, 12, requires_grad=True)
    sources = [x, *model.backbone.tensors.values()]
    outputs = model(x, 0), masked_by_hand(model)(x)
    assert type(outputs[0]) is torch.Tensor
    torch.testing.assert_close(*outputs)
    gradients = (torch.autograd.grad(y.square().mean(), sources, materialize_grads=True) for y in outputs)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", [HAT, RationedHAT])
@pytest.mark.parametrize("network", [NETWORKS[1], NETWORKS[-2]])
def test_a_single_examples_logits_never_change(kind, network):
    train_and_check_others_stay(build(kind, network()), benchmark_of().train_stream, torch.randn(1, 12))


@pytest.mark.parametrize("kind", [HAT, RationedHAT])
def test_a_task_that_diverges_never_reaches_a_finished_one(kind):
    strategy, stream, seen = build(kind, mlp()), benchmark_of().train_stream, []
    strategy.train(stream[0])
    before = bits(logits(strategy, 0))

    def diverge(strategy):
        closed = ~strategy.model.masks(0)["2"]
        assert closed.any()
        strategy.model.net[2].weight.data[:, closed] = torch.inf
        seen.append(bits(logits(strategy, 0)))

    strategy.plugins.append(on("after_update", diverge))
    with pytest.raises(FloatingPointError):
        strategy.train(stream[1])
    assert seen == [before]


def test_a_small_batch_copies_no_large_weight():
    model, x = finished_with_random_masks(mlp(), 0.5), torch.randn(2, 12)
    with profile(profile_memory=True) as profiled:
        model(x, 0)
    assert (
        0 < max(event.self_cpu_memory_usage for event in profiled.events()) < model.net[2].weight.nbytes / 4
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda call, x: torch.inference_mode()(call)(x),
        lambda call, x: torch.autocast("cpu", torch.bfloat16)(call)(x),
        lambda call, x: torch.func.jacrev(call)(x),
        lambda call, x: torch.vmap(call)(x[:, None]),
        lambda call, x: torch.compile(call, backend="eager")(x),
    ],
)
def test_pytorchs_modes_and_transforms_take_a_plain_call(transform):
    model, x = finished_with_random_masks(mlp(), 0.5), torch.randn(2, 12)
    reference = masked_by_hand(copy.deepcopy(model))
    torch.testing.assert_close(transform(lambda x: model(x, 0), x), transform(reference, x))
