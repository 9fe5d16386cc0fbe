"""By default a model finds which parts of its network are trained, and keeps those."""

from copy import deepcopy

import pytest
import torch
from scenes import PROBE, benchmark_of, bits, blobs, build, logits
from sklearn.datasets import load_digits
from torch import nn

from adahat_avalanche import HAT, GatedModel, RationedHAT, SparseHAT
from benchmarks.zoo import ZOO

IMAGES, DIGITS = (torch.tensor(array) for array in load_digits(return_X_y=True))
IMAGES = IMAGES.float() / 16


def fitted(net, x=IMAGES):
    optimizer = torch.optim.Adam(net.parameters(), 0.003)
    for batch in torch.randint(len(x), (150, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[batch]), DIGITS[batch]).backward()
        optimizer.step()
    return net


def block(inputs=64, width=64):
    return nn.Sequential(nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU())


def trained_backbone(inputs=64):
    backbone = nn.Sequential(block(inputs), block(), block())
    return fitted(nn.Sequential(backbone, nn.Linear(64, 10)), IMAGES[:, -inputs:])[0]


def verdict(*layers):
    return GatedModel(nn.Sequential(*layers, nn.Linear(64, 3)), IMAGES[:4]).pretrained


def initialised(module, initialise):
    for weight in (p for p in module.parameters() if p.ndim > 1):
        initialise(weight.data)
    return module


@pytest.mark.parametrize("name", ZOO)
def test_no_fresh_network_is_taken_for_a_trained_one(name):
    assert GatedModel(ZOO[name].build(), ZOO[name].inputs(torch.randn(2, 1, 8, 8))).pretrained == []


INITIALISATIONS = {
    "orthogonal": nn.init.orthogonal_,
    "identity": nn.init.eye_,
    "zeros": nn.init.zeros_,
    "constant": lambda w: w.fill_(0.1),
    "positive": nn.init.uniform_,
    "sparse": lambda w: nn.init.sparse_(w, 0.9),
    "heavy tails": lambda w: w.cauchy_(),
    "a scale for each row": lambda w: w.mul_(torch.logspace(-2, 2, len(w))[:, None]),
    "pruned by rows": lambda w: w[::2].zero_(),
}


@pytest.mark.parametrize("name", INITIALISATIONS)
def test_no_initialisation_is_taken_for_training(name):
    assert verdict(initialised(nn.Sequential(block(), block()), INITIALISATIONS[name])) == []


def test_a_forward_pass_that_moved_the_running_statistics_is_no_training():
    (layers := block())(IMAGES)
    assert verdict(layers) == []


def test_new_layers_are_told_from_the_trained_ones_wherever_they_are():
    backbone = trained_backbone()
    first, second, third = deepcopy(backbone)
    assert verdict(deepcopy(backbone)) == [""]
    assert verdict(deepcopy(backbone), block()) == ["0"]
    assert verdict(deepcopy(backbone), initialised(block(), nn.init.kaiming_normal_)) == ["0"]
    assert verdict(block(), deepcopy(backbone)) == ["1"]
    assert sorted(verdict(first, second, block(), third)) == ["0", "1", "3"]
    tower = initialised(nn.Sequential(block(), block(), block()), nn.init.kaiming_normal_)
    assert verdict(tower, backbone) == ["1"]


def test_a_layer_that_shows_no_training_is_kept_among_trained_ones():
    backbone = trained_backbone()
    nn.init.orthogonal_(backbone[1][0].weight)
    assert verdict(backbone) == [""]


def test_a_fixed_table_does_not_make_the_fresh_layers_around_it_trained():
    layers = initialised(nn.Sequential(*(nn.Linear(64, 64) for _ in range(9))), nn.init.kaiming_normal_)
    for place in (0, 8):
        layers[place].weight.data = torch.outer(torch.arange(64), 0.8 ** torch.arange(64)).sin()
    assert verdict(layers) == ["0.0", "0.8"]


@pytest.mark.parametrize("kind", [HAT, RationedHAT, SparseHAT])
def test_it_learns_the_same_with_and_without_the_flag(kind):
    def answers(**flag):
        torch.manual_seed(0)
        strategy = build(kind, nn.Sequential(deepcopy(backbone), nn.Linear(64, 3)), **flag)
        strategy.train(benchmark_of([blobs(0), blobs(1)]).train_stream)
        return [bits(logits(strategy, task)) for task in (0, 1)]

    backbone = trained_backbone(inputs=12)
    assert answers() == answers(pretrained=True) != answers(pretrained=False)


def test_the_verdict_is_shown_follows_loaded_weights_and_is_fixed_once_training_begins(tmp_path):
    def network():
        return nn.Sequential(nn.Sequential(block(12), block(), block()), block(), nn.Linear(64, 3))

    model = GatedModel(net := network(), PROBE)
    assert "Pretrained: nothing." in model.summary()
    net[0].load_state_dict(trained_backbone(inputs=12).state_dict())
    assert "Pretrained: 0." in model.summary()
    assert [layer.in_use for layer in model.summary().layers] == [1, 1, 1, 0]

    strategy, loaded = build(HAT, model, train_epochs=20), build(HAT, network())
    strategy.train(benchmark_of().train_stream[0])
    strategy.save(tmp_path / "saved.pt")
    loaded.load(tmp_path / "saved.pt")
    assert model.pretrained == loaded.model.pretrained == ["0"]


def test_a_small_normalised_network_is_known_by_its_statistics():
    blocks = [(nn.Conv2d(a, b, 3), nn.BatchNorm2d(b), nn.ReLU()) for a, b in [(1, 4), (4, 4)]]
    backbone = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *blocks[0], *blocks[1], nn.Flatten())
    assert verdict(fitted(nn.Sequential(backbone, nn.Linear(64, 10)))[0]) == [""]


def test_a_strategys_flag_decides_for_a_model_that_was_not_told():
    model = GatedModel(nn.Sequential(trained_backbone(inputs=12), nn.Linear(64, 3)), PROBE)
    build(HAT, model, pretrained=False).train(benchmark_of().train_stream[0])
    assert model.pretrained == []


def test_a_narrow_layer_after_a_trained_one_is_known_by_its_bias():
    torch.manual_seed(0)
    net = fitted(nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 10)))
    assert GatedModel(net, IMAGES[:4]).pretrained == [""]


@pytest.mark.parametrize("deviation", [0.02, 0.1])
def test_a_small_network_with_random_biases_is_new(deviation):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))
    for layer in net[::2]:
        nn.init.kaiming_normal_(layer.weight)
        nn.init.normal_(layer.bias, std=deviation)
    assert GatedModel(net, IMAGES[:4]).pretrained == []
