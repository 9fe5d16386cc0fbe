import copy
import pickle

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
    with_random_gates,
)
from torch import nn
from torchvision.models import resnet18

from adahat_avalanche import AdaHAT, GatedModel


def test_layers_that_read_one_tensor_share_a_gate():
    summary = GatedModel(resnet18(), example_input=torch.randn(1, 3, 32, 32), head="fc").summary()
    gate_of = {layer.name: layer.gate for layer in summary.layers}
    assert len(summary.gates) == 17
    assert gate_of["conv1"] is None
    assert gate_of["layer2.0.downsample.0"] == gate_of["layer2.0.conv1"] == "layer2.0.conv1"


def test_flattened_maps_are_gated_per_channel_and_depthwise_layers_not_at_all():
    convolutions = [nn.Conv2d(1, 6, 3), nn.Conv2d(6, 6, 3, groups=6), nn.Flatten(), nn.Dropout()]
    net = nn.Sequential(*convolutions, nn.Linear(6 * 16, 9), nn.Linear(9, 2))
    assert GatedModel(net, torch.randn(2, 1, 8, 8)).summary().gates == {"4": 6, "5": 9}


def test_looking_at_a_network_changes_neither_it_nor_the_random_generator():
    net = normed_mlp()
    before, generator = copy.deepcopy(net[:-1].state_dict()), torch.get_rng_state()
    GatedModel(net, PROBE)
    torch.testing.assert_close(net[:-1].state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert net.training


def test_the_summary_and_the_capacity_follow_from_the_masks():
    model = GatedModel(mlp(), PROBE)
    strategy = build(net=model)
    strategy.train(benchmark_of().train_stream[0])
    first, second = model.masks(0)["2"], model.masks(0)["4"]
    first, second = int(first.sum()), int(second.sum())
    used = [first * 12, first * second]
    summary = model.summary()
    assert [layer.in_use for layer in summary.layers] == pytest.approx([used[0] / 384, used[1] / 768])
    gates, head, statistics = 5 * (32 + 24), 4 * 3 * 25, 4 * (2 * 12 + 4) + 1
    assert f"Each task: {gates + head + statistics} bytes" in str(summary)
    strategy.train(benchmark_of().train_stream[1])
    assert strategy.scaling.capacity() == pytest.approx(1 - (sum(used) + first + second) / 1208)


def test_the_summary_names_a_layer_that_keeps_every_row():
    strategy = build(net=nn.Sequential(nn.Linear(12, 32), nn.LayerNorm(32), *mlp()[1:]))
    strategy.train(benchmark_of().train_stream[0])
    assert [layer.keeps_every_row for layer in strategy.model.summary().layers] == [True, False]
    assert "keeps every row" in str(strategy.model.summary()).splitlines()[1]


def test_a_unit_that_is_silent_on_the_last_batch_keeps_its_row():
    net, rare, before = mlp(), 50 * PROBE, []
    net[0].bias.data.fill_(-20)
    look = on("after_training_epoch", lambda strategy: before.append(logits(strategy, 0, rare)))
    model = with_random_gates(net, PROBE, plugins=[look])
    torch.testing.assert_close(model(rare, 0), before[0])


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.usual, self.rare = nn.Linear(12, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        branch = self.rare if x.abs().max() > 30 else self.usual
        return self.head(branch(self.stem(x).relu()).relu())


def test_a_branch_that_the_example_missed_is_kept_and_protected():
    rare, before = 50 * PROBE, []
    look = on("after_training_epoch", lambda strategy: before.append(logits(strategy, 9, rare)))
    model = with_random_gates(Branching(), PROBE, label=9, plugins=[look])
    torch.testing.assert_close(model(rare, 9), before[0])
    kept = bits(model(rare, 9))
    build(net=model).train(benchmark_of([(rare, torch.arange(6) % 3)], labels=[1]).train_stream)
    assert bits(model(rare, 9)) == kept


def test_lazy_layers_and_a_convolutional_head():
    layers = [nn.Unflatten(1, (3, 4)), nn.LazyConv1d(32, 4), nn.ReLU(), nn.Conv1d(32, 3, 1), nn.Flatten()]
    strategy = build(net=nn.Sequential(*layers), train_epochs=4)
    train_and_check_others_stay(strategy, benchmark_of().train_stream)
    assert accuracy(strategy, benchmark_of().test_stream[2]) > 0.9


def test_a_network_that_is_only_a_head():
    train_and_check_others_stay(build(net=nn.Sequential(nn.Linear(12, 3))), benchmark_of().train_stream)


def test_double_precision():
    tasks = [(torch.randn(16, 12, dtype=torch.float64), torch.arange(16) % 3)] * 2
    train_and_check_others_stay(build(net=mlp().double()), benchmark_of(tasks).train_stream, PROBE.double())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_answers_alike_and_is_independent(duplicate):
    strategy = build(AdaHAT, alpha=0.1)
    strategy.train(benchmark_of().train_stream[0])
    twin, before = duplicate(strategy.model), bits(logits(strategy, 0))
    strategy.train(benchmark_of().train_stream[1])
    assert bits(twin(PROBE, 0)) == before != bits(logits(strategy, 0))


def test_a_pretrained_network_starts_as_it_was_and_keeps_its_weights():
    net, starts = normed_mlp().eval(), []
    features = net[:-1](PROBE)
    weights = copy.deepcopy(net[:-1].state_dict())

    def note_start(strategy):
        task = strategy.model.eval().active_task
        starts.append((logits(strategy, task), nn.Linear.forward(net[-1], features)))
        strategy.model.train()

    strategy = build(
        net=net, pretrained=True, train_epochs=4, plugins=[on("before_training_exp", note_start)]
    )
    train_and_check_others_stay(strategy, benchmark_of().train_stream)
    assert torch.equal(strategy.model.for_task(2)[1].running_mean, weights["1.running_mean"])
    torch.testing.assert_close(*zip(*starts, strict=True))
    torch.testing.assert_close(net[:-1].state_dict(), weights, rtol=0, atol=0)
    assert accuracy(strategy, benchmark_of().test_stream[2]) > 0.9


def test_pretrained_values_may_be_loaded_after_the_gates_are_placed():
    net = normed_mlp()
    model = GatedModel(net, PROBE, pretrained=True)
    net[1].running_mean.fill_(0.25)
    build(net=model).train(benchmark_of().train_stream)
    assert (model.for_task(2)[1].running_mean == 0.25).all()


def test_new_layers_on_a_pretrained_backbone_train():
    net = mlp()
    old, new = net[0].weight.clone(), net[2].weight.clone()
    train_and_check_others_stay(build(net=net, pretrained=["0"]), benchmark_of().train_stream)
    assert torch.equal(net[0].weight, old)
    assert not torch.equal(net[2].weight, new)
    with pytest.raises(ValueError, match=r"pretrained names \['backbone'\]"):
        build(pretrained=["backbone"])


def test_a_relu_after_the_head_does_not_bring_masked_classes_back():
    strategy = build(net=nn.Sequential(*mlp(), nn.ReLU()))
    strategy.train(benchmark_of([blobs(0, classes=(5, 6))]).train_stream)
    assert (logits(strategy, 0)[:, :5] == -1000).all()


def test_parameters_without_gradients_never_change():
    net = normed_mlp()
    frozen = copy.deepcopy(list(net[:2].requires_grad_(False).parameters()))
    build(AdaHAT, net).train(benchmark_of().train_stream)
    torch.testing.assert_close(list(net[:2].parameters()), frozen, rtol=0, atol=0)


def test_a_layer_that_is_unfrozen_later_is_protected_all_the_same():
    net = normed_mlp().requires_grad_(False)
    thaw = on("after_training_exp", lambda _: net[:-1].requires_grad_(True))
    train_and_check_others_stay(build(net=net, plugins=[thaw]), benchmark_of().train_stream)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head": "classifier"}, r"head='classifier' is not a classifier.*\['0', '2', '4'\]"),
        ({"head": "2"}, "does not decide the number of classes"),
        ({"example_input": torch.randn(2, 5)}, r"fails on an input of shape \(2, 5\)"),
        ({"example_input": [1.0]}, "must be a tensor"),
    ],
)
def test_a_wrong_head_or_example_is_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        GatedModel(mlp(), **{"example_input": PROBE} | arguments)


def test_a_network_is_gated_once():
    net = mlp()
    GatedModel(net, PROBE)
    with pytest.raises(ValueError, match="already gated"):
        GatedModel(net, PROBE)
