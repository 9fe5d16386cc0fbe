"""An exported task gives the model's logits, holds only its own units, and stands alone."""

import copy
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
from scenes import PROBE, benchmark_of, blobs, build, copied_state, on, same_state, with_random_gates
from torch import nn
from torch.nn import functional as F
from torchvision.models.resnet import BasicBlock

from adahat_avalanche import RationedHAT, UnsupportedNetworkError
from adahat_avalanche._internal.experiments.networks import paper_mlp
from benchmarks.zoo import ZOO, Recurrent

ONES = torch.ones(16)


def randomly_gated(net, x, share=0.5):
    """Task 0, with this share of its units open, class 1 masked, and normalisation that shifts."""
    for layer in net.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.bias.data.normal_(std=0.3)
    return with_random_gates(net, x, share, classes=(0, 2, 3))


def from_zoo(name):
    x = ZOO[name].inputs(torch.randn(8, 1, 8, 8))
    return randomly_gated(ZOO[name].build(), x), x


@torch.no_grad()
def assert_same_logits(module, model, x, task=0):
    torch.testing.assert_close(module(x), model(x, task), rtol=1e-6, atol=1e-5)


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


class Around(nn.Module):
    """A layer, any step, and a head."""

    def __init__(self, step):
        super().__init__()
        self.layer, self.step, self.head = nn.Linear(12, 16), step, nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.step(self.layer(x)))


class Tangle(nn.Module):
    """A shortcut, a depthwise layer, squeeze and excitation, a concatenation and a flattened map."""

    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Conv2d(3, 8, 3), BasicBlock(8, 8)
        self.depthwise = nn.Conv2d(8, 16, 3, padding=1, groups=8)
        self.excite, self.activation = nn.Conv2d(16, 16, 1), nn.PReLU(24)
        self.hidden, self.head = nn.Linear(24 * 4, 10), nn.Linear(10, 4)

    def forward(self, x):
        stream = self.block(self.stem(x))
        wide = self.depthwise(stream)
        wide = wide * self.excite(wide.mean((2, 3), keepdim=True)).sigmoid()
        both = F.max_pool2d(self.activation(torch.cat([stream, wide], 1)), 2)
        return self.head(F.hardswish(self.hidden(both.reshape(len(x), 24 * 4))))


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    strategy = build(net=paper_mlp(12))
    strategy.train(benchmark_of([blobs(0), blobs(1, classes=(1, 4)), blobs(2)]).train_stream)
    return strategy.model.eval()


@pytest.mark.parametrize("task", range(3))
def test_the_papers_mlp_holds_exactly_the_tasks_units(trained, task):
    module = trained.export(task)
    assert_same_logits(module, trained, PROBE, task)
    open_units = [int(mask.sum()) for mask in trained.masks(task).values()]
    widths = [12, *open_units, trained(PROBE, task).shape[1]]
    shapes = [shape for ins, outs in pairwise(widths) for shape in [(outs, ins), (outs,)]]
    assert sorted(parameter.shape for parameter in module.parameters()) == sorted(shapes)


def test_it_shares_nothing_and_leaves_the_model_and_the_generator_alone(trained):
    model = copy.deepcopy(trained).train()
    state, generator = copied_state(model), torch.get_rng_state()
    module = model.export(1)
    assert torch.equal(torch.get_rng_state(), generator)
    assert model.net.training
    assert not module.training
    for tensor in module.state_dict().values():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.zero_()
    assert same_state(copied_state(model), state)
    assert torch.equal(model(PROBE, 1), trained(PROBE, 1))


def test_a_task_can_be_exported_while_another_trains():
    modules = []
    strategy = build()
    first, second = benchmark_of(labels=[0, 1]).train_stream
    strategy.train(first)
    strategy.plugins.append(on("after_training_epoch", lambda s: modules.append(s.model.export(0))))
    strategy.train(second)
    assert_same_logits(modules[0], strategy.model, PROBE)


@pytest.mark.parametrize("seed", range(8))
def test_any_masks_give_the_models_logits(seed):
    torch.manual_seed(seed)
    x = torch.randn(8, 3, 6, 6)
    model = randomly_gated(Tangle(), x, share=seed / 7)  # From every unit closed to every unit open.
    assert_same_logits(model.export(0), model, torch.randn_like(x))


def test_a_depthwise_layer_and_a_flattened_map_shrink():
    layers = [nn.Conv2d(3, 16, 1), nn.ReLU6(), nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16)]
    x = torch.randn(8, 3, 4, 4)
    model = randomly_gated(nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 4)), x)
    module, channels = model.export(0), int(model.masks(0)["5"].sum())
    assert_same_logits(module, model, x)
    assert len(module.layer_0_weight) == len(module.layer_2_weight) == channels < 16
    assert module.head_weight.shape == (4, 4 * channels)


def test_gains_and_shifts_on_dead_rows_cost_no_size():
    strategy = build(RationedHAT, paper_mlp(12), expected_tasks=8)
    strategy.train(benchmark_of().train_stream[0])
    module = strategy.model.export(0)
    assert_same_logits(module, strategy.model, PROBE)
    widths = [12, *(int(mask.sum()) for mask in strategy.model.masks(0).values()), 3]
    assert size(module) == sum((ins + 1) * outs for ins, outs in pairwise(widths))


def test_a_network_that_asks_for_len_takes_any_batch_and_its_module_is_left_alone():
    seen = []

    class Measuring(nn.Module):
        def forward(self, h):
            if not torch.compiler.is_dynamo_compiling():
                seen.append("len" in globals())
            return h.reshape(len(h), 16)

    model = randomly_gated(Around(Measuring()), PROBE)
    assert_same_logits(model.export(0), model, torch.randn(11, 12))
    assert set(seen) == {False}


def test_resnet_loses_inner_channels_and_stream_channels_and_takes_other_sizes():
    model, x = from_zoo("ResNet-18")
    module, masks = model.export(0), model.masks(0)
    assert len(module.layer1_0_conv1_weight) == masks["layer1.0.conv2"].sum() < 64
    assert len(module.layer4_1_conv2_weight) == (masks["layer4.1.conv1"] | masks["fc"]).sum() < 512
    assert module.layer4_1_conv1_weight.shape[1] == masks["layer4.1.conv1"].sum()
    assert_same_logits(module, model, x[:1])
    larger = F.interpolate(x[:2], size=(40, 70))
    torch.testing.assert_close(module(larger), model(larger, 0), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "layer", "reader"),
    [
        ("VGG with batch norm", "features.12", "classifier.0"),
        ("DenseNet", "denselayer1.conv1", "features.denseblock1.denselayer1.conv2"),
        ("text transformer", "encoder.layers.0.linear1", "encoder.layers.0.linear2"),
        ("transposed convolutions", "4.bias", "7"),
        ("hand-written products", "a", "b"),
    ],
)
def test_a_layer_keeps_the_rows_that_the_next_one_reads(name, layer, reader):
    model, x = from_zoo(name)
    module = model.export(0)
    assert_same_logits(module, model, x)
    ending = layer.replace(".", "_")
    tensor = next(t for key, t in module.named_parameters() if key.removesuffix("_weight").endswith(ending))
    assert int(model.masks(0)[reader].sum()) in tensor.shape


@pytest.mark.parametrize(
    "step",
    [
        lambda h: h.softmax(1),
        lambda h: h - h.mean(1, keepdim=True),
        lambda h: h.view(-1, 4, 4).transpose(1, 2).flatten(1),
        lambda h: h.roll(1, 1),
        lambda h: ONES.clone().unsqueeze(0).add_(1) * h,
    ],
    ids=["softmax", "centred", "shuffled", "rolled", "written to"],
)
def test_steps_that_mix_units_stay_right(step):
    model = randomly_gated(Around(step), PROBE)
    assert_same_logits(model.export(0), model, PROBE)


def test_a_recurrent_network_takes_other_lengths_types_and_devices():
    x = torch.randn(4, 5, 8)
    model = randomly_gated(Recurrent(nn.LSTM, 16), x)
    module = model.export(0)
    assert_same_logits(module, model, torch.randn(1, 9, 8))
    assert_same_logits(module.to(torch.float64), model.double(), x.double())
    assert module.to("meta")(x.double().to("meta")).is_meta


def test_a_network_that_branches_on_a_size_refuses_other_sizes():
    x = torch.randn(4, 5, 12)
    model = randomly_gated(Around(lambda h: h.mean(1) if h.shape[1] < 50 else h.amax(1)), x)
    module = model.export(0)
    assert_same_logits(module, model, x[:1])
    torch.export.export(module, (x,))
    with pytest.raises(RuntimeError, match=r"shape \(5, 12\) only"):
        module(torch.randn(4, 60, 12))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h: h if h.sum() > 0 else -h, "cannot trace it.*torch.where"),
        (lambda h: torch.stack([row.relu() for row in h]), "on a batch of 1"),
        (lambda h: h if len(h) <= 64 else -h, "on a batch of 65"),
    ],
    ids=["values", "loop", "batch size"],
)
def test_a_network_that_cannot_be_exported_is_told_why(step, message):
    with pytest.raises(UnsupportedNetworkError, match=f"Around cannot be exported.*{message}"):
        randomly_gated(Around(step), PROBE).export(0)


def test_an_example_that_does_not_fit_is_named(trained):
    with pytest.raises(ValueError, match=r"shape \(7,\).*example_input"):
        trained.export(0, torch.zeros(2, 7))


ELSEWHERE = """
import sys
sys.modules.update(adahat_avalanche=None, avalanche=None, torchvision=None)
import torch

for name in sys.argv[1:]:
    x, expected = torch.load(f"{name}.data")
    for module in torch.load(f"{name}.pt", weights_only=False), torch.export.load(f"{name}.pt2").module():
        for n in 1, len(x):
            torch.testing.assert_close(module(x[:n]), expected[:n], rtol=0, atol=1e-5)
"""


def test_it_loads_and_runs_without_this_package_or_avalanche(tmp_path):
    image = torch.randn(8, 3, 6, 6)
    cases = {name: from_zoo(name) for name in ("SimpleMLP", "MTSimpleCNN")}
    cases["channels last"] = randomly_gated(Tangle().to(memory_format=torch.channels_last), image), image
    for name, (model, x) in cases.items():
        module = model.export(0)
        assert size(module) < 0.8 * size(model.net)
        torch.save((x, model(x, 0).detach()), tmp_path / f"{name}.data")
        torch.save(module, tmp_path / f"{name}.pt")
        program = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        torch.export.save(program, tmp_path / f"{name}.pt2")
    subprocess.run([sys.executable, "-c", ELSEWHERE, *cases], cwd=tmp_path, check=True)


def test_an_interrupted_task_that_another_one_ends_keeps_its_own_input_shape():
    def interrupt(strategy):
        strategy.plugins.pop()
        raise KeyboardInterrupt

    net = nn.Sequential(nn.Conv1d(3, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 3))
    first, second = benchmark_of([(torch.randn(9, 3, n), torch.arange(9) % 3) for n in (5, 7)]).train_stream
    strategy = build(net=net)
    strategy.plugins.append(on("after_training_epoch", interrupt))
    with pytest.raises(KeyboardInterrupt):
        strategy.train(first)
    strategy.train(second)
    assert [strategy.model.store.version.finished[task].empty_batch.shape[2] for task in (0, 1)] == [5, 7]
