"""A plain call closes activations where it can, and must give what masked weights give."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import PROBE, benchmark_of, bits, build, logits, on, train_and_check_others_stay
from torch import nn
from torch.nn import functional
from torch.profiler import profile

from adahat_avalanche import HAT, GatedModel, RationedHAT

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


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


def convolved(x, weight):
    return functional.conv2d(x, weight, padding=1)


def after_a_look(x, weight):
    with torch.no_grad():
        padding = weight.shape[-1] // 2
    return functional.conv2d(x, weight, padding=padding)


def with_storage(lay_out):
    net = nn.Sequential(nn.Linear(12, 301), nn.ReLU(), nn.Linear(301, 150), nn.Tanh(), nn.Linear(150, 3))
    net[2].weight.data = lay_out(net[2].weight.data)
    return net


def pointwise():
    """Only the wide layer's strides say that channels come last."""
    wide = nn.Conv2d(300, 200, 1).to(memory_format=torch.channels_last)
    layers = [nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 300, 1), nn.ReLU(), wide, nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(800, 3))


NETWORKS = [
    mlp,
    partial(convnet, padding=1),
    partial(convnet, padding="same", padding_mode="circular", bias=False),
    lambda: convnet(padding=2, dilation=2).to(memory_format=torch.channels_last),
    pointwise,
    partial(with_storage, lambda weight: weight.T.contiguous().T),
    partial(with_storage, lambda weight: functional.pad(weight.flatten(), (1, 0))[1:].view_as(weight)),
    partial(Detour, lambda x, weight: functional.conv2d(x, weight, None, 1, 1)),
    partial(Detour, lambda x, weight: functional.conv2d(x.repeat(1, 2, 1, 1), weight, None, 1, 1, 1, 2)),
    partial(Detour, lambda x, weight: torch.einsum("bihw,oi->bohw", x, torch.stack([weight]).sum((0, 3, 4)))),
    partial(Detour, after_a_look),
    partial(Detour, lambda x, weight: torch.jit.script(convolved)(x, weight)),
    partial(Detour, lambda x, weight: torch.vmap(partial(convolved, x))(weight[None])[0]),
    partial(
        Detour, lambda x, weight: convolved(x.double(), torch.as_tensor(weight, dtype=torch.float64)).float()
    ),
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
    with torch.no_grad():
        without_copies = model(x, 0)
    assert type(without_copies) is torch.Tensor
    assert bits(without_copies) == bits(outputs[0])
    torch.testing.assert_close(*outputs)
    gradients = (torch.autograd.grad(y.square().mean(), sources, materialize_grads=True) for y in outputs)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", [HAT, RationedHAT])
@pytest.mark.parametrize("network", [NETWORKS[1], NETWORKS[-3]])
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


def test_a_hook_that_edits_a_weight_takes_effect_for_that_call_alone():
    model = finished_with_random_masks(mlp(), 0.5)

    def ablate(module, _):
        module.weight.data.zero_()

    with torch.no_grad():
        before = model(PROBE, 0)
        with model.net[2].register_forward_pre_hook(ablate):
            assert torch.equal(model(PROBE, 0), model(-PROBE, 0))
        assert torch.equal(model(PROBE, 0), before)


def test_a_network_may_call_a_layer_with_another_weight():
    class Doubling(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x).relu()
            return self[4](torch.func.functional_call(self[2], {"weight": 2 * self[2].weight}, hidden).tanh())

    model = finished_with_random_masks(Doubling(*mlp()), 0.5)
    with torch.no_grad():
        torch.testing.assert_close(model(PROBE, 0), masked_by_hand(model)(PROBE))


def test_a_small_batch_copies_no_large_weight():
    model, x = finished_with_random_masks(mlp(), 0.5), torch.randn(2, 12)
    with profile(profile_memory=True) as profiled, torch.no_grad():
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
@pytest.mark.parametrize("with_grad", [False, True])
def test_pytorchs_modes_and_transforms_take_a_plain_call(transform, with_grad):
    model, x = finished_with_random_masks(mlp(), 0.5), torch.randn(2, 12)
    reference = masked_by_hand(copy.deepcopy(model))
    with torch.set_grad_enabled(with_grad):
        torch.testing.assert_close(transform(lambda x: model(x, 0), x), transform(reference, x))


def test_gradients_and_a_task_in_training_change_no_bit_and_a_graph_outlives_a_step():
    strategy, stream, seen = build(RationedHAT, mlp()), benchmark_of().train_stream, set()
    strategy.train(stream[0])
    tracked = strategy.model(PROBE, 0)
    strategy.plugins.append(on("after_update", lambda s: seen.add(bits(logits(s, 0)))))
    strategy.train(stream[1])
    assert seen == {bits(tracked)} == {bits(logits(strategy, 0))}
    tracked.sum().backward()


def test_under_autocast_a_call_sees_an_edit_and_no_other_tasks_overflow():
    model = finished_with_random_masks(mlp(), 0.5)
    weight, closed = model.net[2].weight, ~model.masks(0)["2"]
    with torch.autocast("cpu", torch.float16), torch.no_grad():
        before = model(PROBE, 0)
        weight[:, closed] = 1e6
        assert torch.equal(model(PROBE, 0), before)
        weight.mul_(2)
        assert not torch.equal(model(PROBE, 0), before)
