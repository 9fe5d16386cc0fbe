"""SparseHAT, and the rivals that share its masks."""

import copy
import math

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from hypothesis import given, settings
from hypothesis import strategies as st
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
    same_state,
    train_and_check_others_stay,
)
from torch import nn, optim
from torch.utils.data import TensorDataset

from adahat_avalanche import GatedModel, RationedHAT, SparseHAT, permuted_digits
from adahat_avalanche._internal.experiments.baselines.masking import WSN, PackNet, SupSup
from adahat_avalanche._internal.experiments.networks import paper_mlp
from adahat_avalanche._internal.methods.packing import pack, unpack

STREAM = benchmark_of().train_stream
each_kind = pytest.mark.parametrize("kind", [SparseHAT, WSN, SupSup, PackNet])


def trained(kind, net=None, stream=STREAM, **options):
    torch.manual_seed(0)
    strategy = build(kind, net, **{"train_epochs": 6} | options)
    strategy.train(stream)
    return strategy


def wide_mlp():
    return nn.Sequential(nn.Linear(12, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 3))


def used(strategy, task, layer=2):
    return strategy.model.for_task(task)[layer].weight != 0


def share(flags):
    return flags.float().mean().item()


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.floats(0, 1))
def test_packing_loses_nothing_and_takes_at_most_a_bit_a_flag(shape, density):
    flags = (
        torch.rand(shape, generator=torch.Generator().manual_seed(0)).mT
        if len(shape) > 1
        else torch.rand(shape)
    )
    packed = pack(flags := flags < density)
    assert torch.equal(unpack(packed), flags)
    assert packed.nbytes <= 1.001 * flags.numel() / 8 + 40


def test_a_sparse_mask_packs_to_about_its_entropy():
    entropy = -(0.06 * math.log2(0.06) + 0.94 * math.log2(0.94))
    assert 8 * pack(torch.rand(10**6) < 0.06).nbytes / 10**6 == pytest.approx(entropy, rel=0.04)


@each_kind
def test_tasks_are_learned_and_keep_their_bits_even_when_one_returns(kind):
    torch.manual_seed(0)
    strategy = build(kind, train_epochs=10)
    train_and_check_others_stay(strategy, [*STREAM, STREAM[0]])
    assert min(accuracy(strategy, experience) for experience in STREAM) > 0.9


@each_kind
def test_forgetting_saving_and_exporting_leave_the_other_tasks_as_they_are(kind, tmp_path):
    strategy, loaded = trained(kind, train_epochs=2), build(kind)
    kept = {task: bits(logits(strategy, task)) for task in (1, 2)}
    strategy.model.forget(0)
    strategy.save(tmp_path / "saved.pt")
    loaded.load(tmp_path / "saved.pt")
    loaded.train(STREAM[0])
    assert {task: bits(logits(loaded, task)) for task in kept} == kept
    torch.testing.assert_close(loaded.model.export(1)(PROBE), logits(loaded, 1))


@each_kind
def test_a_pretrained_network_is_kept_and_a_frozen_layer_gets_no_mask(kind):
    net = mlp()
    net[0].requires_grad_(False)
    original = copy.deepcopy(net)
    strategy = trained(kind, net, pretrained=True)
    assert torch.equal(net[2].weight, original[2].weight)
    assert torch.equal(strategy.model.for_task(1)[0].weight, original[0].weight)
    assert accuracy(strategy, STREAM[1]) > 0.9


@each_kind
def test_weight_normalisation_survives_rows_that_a_mask_empties(kind):
    narrow = nn.utils.parametrizations.weight_norm(nn.Linear(2, 256))
    net = nn.Sequential(nn.Linear(12, 2), narrow, nn.ReLU(), nn.Linear(256, 3))
    assert logits(trained(kind, net, train_epochs=1), 0).isfinite().all()


def test_a_checkpoint_holds_the_weights_and_what_the_summary_says_of_each_task(tmp_path):
    strategy = trained(SparseHAT, wide_mlp(), train_epochs=1)
    strategy.save(tmp_path / "saved.pt")
    summary = strategy.model.summary()
    assert 0.3 < 8 * summary.gate_bytes / (summary.shared_bytes / 4) < 0.6
    expected = summary.shared_bytes + 3 * summary.task_bytes
    assert (tmp_path / "saved.pt").stat().st_size == pytest.approx(expected, rel=0.05)


def test_a_task_uses_few_weights_of_one_size_and_starts_from_the_last_ones():
    strategy = trained(SparseHAT, wide_mlp(), train_epochs=1)
    assert len(strategy.model.net[2].weight.abs().unique()) == 1
    assert share(used(strategy, 1)) == pytest.approx(0.05, abs=0.01)
    assert share(used(strategy, 1)[used(strategy, 0)]) > 0.3


def convolutional():
    layers = nn.Unflatten(1, (4, 3)), nn.Conv1d(4, 256, 1), nn.ReLU(), nn.Conv1d(256, 256, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 3))


def test_a_convolution_uses_more_weights_than_a_matrix_unless_it_is_pretrained():
    new = trained(SparseHAT, convolutional(), STREAM[0], train_epochs=1)
    assert used(new, 0, 3).sum() == pytest.approx(2**15, rel=0.05)
    noise = benchmark_of([(torch.randn(256, 12), torch.randint(3, (256,)))]).train_stream
    assert share(used(trained(SparseHAT, convolutional(), noise, pretrained=True), 0, 3)) > 0.93


def test_a_convolution_hands_on_its_scores_through_a_checkpoint_but_not_once_they_are_forgotten(tmp_path):
    def first_mask(strategy):
        """With a rate of 0, a task ends with the mask that it began with."""
        strategy.optimizer = optim.SGD(strategy.model.parameters(), 0)
        strategy.train(STREAM[2])
        return used(strategy, 2, 3)

    strategy = trained(SparseHAT, convolutional(), STREAM[:2], train_epochs=2)
    strategy.save(tmp_path / "saved.pt")
    first, second = used(strategy, 0, 3), used(strategy, 1, 3)
    (loaded := build(SparseHAT, convolutional(), train_epochs=1)).load(tmp_path / "saved.pt")
    assert share(first_mask(loaded)[second]) > 0.95
    strategy.model.forget(1)
    anew = first_mask(strategy)
    assert share(anew[first & ~second]) > 0.8 > 0.1 > share(anew[second & ~first])


def test_a_pretrained_layer_keeps_most_of_its_weights_however_long_it_trains():
    noise = torch.randn(256, 12), torch.randint(3, (256,))
    strategy = trained(SparseHAT, wide_mlp(), benchmark_of([noise]).train_stream, pretrained=True)
    assert 0.93 < share(used(strategy, 0)) < 0.999


def test_a_layer_that_starts_at_zero_learns_and_a_padding_row_stays_zero():
    net = nn.Sequential(nn.Embedding(9, 16, padding_idx=0), nn.Flatten(), nn.Linear(32, 32), nn.ReLU())
    nn.init.zeros_(net.append(nn.Linear(32, 3))[2].weight)
    tokens = torch.randint(9, (96, 2))
    stream = benchmark_of([(tokens, tokens[:, 0] % 3)]).train_stream
    strategy = trained(SparseHAT, net, stream)
    assert accuracy(strategy, stream[0]) > 0.9
    assert not strategy.model.for_task(0)[0].weight[0].any()


@pytest.mark.parametrize(("optimizer", "lr"), [(optim.Adam, 1e-3), (optim.SGD, 1e-3), (optim.SGD, 0.1)])
def test_it_learns_the_digits_under_any_optimizer(optimizer, lr):
    benchmark, net = permuted_digits(2), paper_mlp(64)
    options = {"optimizer": optimizer(net.parameters(), lr), "train_mb_size": 32, "train_epochs": 3}
    assert (
        accuracy(trained(SparseHAT, net, benchmark.train_stream, **options), benchmark.test_stream[1]) > 0.93
    )


def test_a_task_that_is_stopped_early_has_learned():
    stop = on("after_training_epoch", lambda s: s.clock.train_exp_epochs == 4 and s.stop_training())
    benchmark, net = permuted_digits(1), paper_mlp(64)
    options = {"optimizer": optim.Adam(net.parameters()), "train_mb_size": 32, "train_epochs": 1000}
    strategy = trained(SparseHAT, net, benchmark.train_stream, plugins=[stop], **options)
    assert accuracy(strategy, benchmark.test_stream[0]) > 0.9


def test_a_learning_rate_of_zero_changes_no_mask():
    def note(strategy):
        masks.append(used(strategy, 0))

    masks, net = [], mlp()
    options = {"optimizer": optim.SGD(net.parameters(), 0), "plugins": [on("after_training_epoch", note)]}
    trained(SparseHAT, net, STREAM[0], **options)
    assert torch.equal(masks[0], masks[-1])


def test_an_overflow_in_fp16_does_not_reach_the_scores():
    strategy = build(SparseHAT, precision="fp16", train_epochs=8)
    strategy.loss_scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    strategy.train(STREAM[0])
    assert strategy.loss_scaler.get_scale() < 2**24
    assert accuracy(strategy, STREAM[0]) > 0.9


def test_it_takes_the_weights_that_gated_tasks_have_left():
    model = GatedModel(normed_mlp())
    kept = bits(logits(trained(RationedHAT, model, STREAM[0]), 0))
    strategy = trained(SparseHAT, model, STREAM[1])
    assert bits(logits(strategy, 0)) == kept
    assert accuracy(strategy, STREAM[1]) > 0.9


def test_wsn_trains_only_the_weights_that_no_earlier_task_chose():
    strategy = trained(WSN, mlp(), STREAM[0], density=0.25)
    before, first = strategy.model.net[2].weight.clone(), used(strategy, 0)
    strategy.train(STREAM[1])
    moved = strategy.model.net[2].weight != before
    assert share(first) == share(used(strategy, 1)) == 0.25
    assert moved.any()
    assert not moved[first].any()
    assert share(used(strategy, 1)[first]) > 0.4  # The scores carry over.


def test_packnet_adds_a_share_of_the_free_weights_to_all_earlier_ones():
    strategy = trained(
        PackNet, nn.Sequential(*mlp()[:1], nn.Tanh(), *mlp()[2:3], nn.Tanh(), mlp()[4]), keep=0.5
    )
    assert [share(used(strategy, task)) for task in range(3)] == [0.5, 0.75, 0.875]
    assert used(strategy, 2)[used(strategy, 1)].all()


@pytest.mark.parametrize(("kind", "name"), [(WSN, "density"), (SupSup, "density"), (PackNet, "keep")])
def test_a_share_must_lie_between_zero_and_one(kind, name):
    with pytest.raises(ValueError, match=name):
        build(kind, **{name: 1.5})


def test_a_layer_that_is_frozen_later_stays_as_the_last_task_had_it():
    strategy = trained(SparseHAT, net := wide_mlp(), STREAM[0], train_epochs=1)
    net[:3].requires_grad_(False)
    strategy.train(STREAM[1])
    first, second = (strategy.model.for_task(task)[:3] for task in (0, 1))
    assert same_state(first.state_dict(), second.state_dict())


def test_a_layer_that_is_thawed_later_starts_with_all_its_weights():
    (net := wide_mlp())[2].requires_grad_(False)
    strategy = trained(SparseHAT, net, STREAM[0], train_epochs=1)
    net.requires_grad_()
    strategy.train(STREAM[1])
    assert 0.93 < share(used(strategy, 1)) < 1


def test_a_group_with_a_rate_of_zero_is_frozen():
    original = copy.deepcopy(net := mlp())
    groups = [{"params": net[:4].parameters(), "lr": 0}, {"params": net[4].parameters()}]
    strategy = trained(SparseHAT, net, STREAM[0], optimizer=optim.Adam(groups, 0.01))
    assert same_state(strategy.model.for_task(0)[:4].state_dict(), original[:4].state_dict())


def test_weights_that_start_at_zero_get_a_sign():
    nn.init.eye_((net := mlp())[2].weight)
    assert trained(SparseHAT, net, STREAM[0], pretrained=False).model.net[2].weight.all()


def test_a_small_network_fits_a_curve():
    torch.manual_seed(0)
    x = torch.linspace(-2, 2, 256)[:, None]
    net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    options = {
        "optimizer": optim.Adam(net.parameters(), 0.01),
        "criterion": nn.MSELoss(),
        "train_mb_size": 32,
    }
    stream = benchmark_from_datasets(train=[AvalancheDataset(TensorDataset(x, (2 * x).sin()))]).train_stream
    strategy = trained(SparseHAT, net, stream, train_epochs=40, **options)
    assert (logits(strategy, 0, x) - (2 * x).sin()).square().mean() < 0.1


def test_a_half_precision_network_goes_on_from_the_middle_of_a_task(tmp_path):
    def half(**options):
        return build(SparseHAT, net := mlp().half(), optim.SGD(net.parameters(), 0.05), **options)

    x, y = blobs(0)
    (experience,) = benchmark_of([(x.half(), y)]).train_stream
    half(plugins=[on("after_training_epoch", lambda s: s.save(tmp_path / "within.pt"))]).train(experience)
    (resumed := half(train_epochs=6)).load(tmp_path / "within.pt")
    resumed.train(experience)
    assert accuracy(resumed, experience) > 0.9


def test_a_task_that_returns_starts_from_its_mask():
    strategy = trained(SparseHAT, wide_mlp(), STREAM[:2], train_epochs=1)
    before = used(strategy, 0)
    strategy.train(STREAM[0])
    assert share(used(strategy, 0)[before]) > 0.9


def test_the_summary_counts_the_scores_that_convolutions_hand_on():
    layers = nn.Conv1d(3, 64, 2), nn.ReLU(), nn.Conv1d(64, 128, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 3)
    strategy = build(SparseHAT, nn.Sequential(nn.Unflatten(1, (3, 4)), *layers))
    strategy.train(benchmark_of().train_stream[0])
    summary = strategy.model.summary()
    assert summary.carried_bytes == layers[0].weight.numel() + layers[2].weight.numel()
    assert f"start from: {summary.carried_bytes:,} bytes" in summary
