"""The strategies in scripts as people write them, and each of Avalanche's traps that touches them."""

import copy
import io

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets, task_incremental_benchmark
from avalanche.benchmarks.scenarios.validation_scenario import benchmark_with_validation_stream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics
from avalanche.logging import TextLogger
from avalanche.models import (
    IncrementalClassifier,
    MTSimpleCNN,
    MTSimpleMLP,
    MultiHeadClassifier,
    MultiTaskModule,
    SimpleMLP,
    as_multitask,
)
from avalanche.training import Naive
from avalanche.training.plugins import (
    AGEMPlugin,
    EarlyStoppingPlugin,
    EvaluationPlugin,
    EWCPlugin,
    LwFPlugin,
    ReplayPlugin,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import (
    PROBE,
    accuracy,
    benchmark_of,
    bits,
    blobs,
    build,
    copied_state,
    logits,
    mlp,
    normed_mlp,
    on,
    same_state,
    train_and_check_others_stay,
)
from torch import nn
from torch.utils.data import TensorDataset

import adahat_avalanche as ada
from adahat_avalanche import HAT, AdaHAT
from adahat_avalanche._internal.equations import annealed_scale


class HeadByKeyword(MTSimpleMLP):
    def forward(self, x, task_labels):
        return self.classifier(x=self.features(x), task_labels=task_labels)


class HeadByMethod(MultiTaskModule):
    def __init__(self):
        super().__init__()
        self.features, self.classifier = mlp()[:-1], MultiHeadClassifier(24)

    def forward_single_task(self, x, task_label):
        return self.classifier.forward_single_task(self.features(x), task_label)


MODELS = {
    "head by keyword": lambda: HeadByKeyword(12, 64),
    "head by method": HeadByMethod,
    "Sequential": mlp,
    "SimpleMLP": lambda: SimpleMLP(3, 12, 64),
    "MTSimpleMLP": lambda: MTSimpleMLP(12, 64),
    "as_multitask": lambda: as_multitask(SimpleMLP(3, 12, 64), "classifier"),
    "IncrementalClassifier": lambda: nn.Sequential(*mlp()[:-1], IncrementalClassifier(24)),
    "log-probabilities": lambda: nn.Sequential(*mlp(), nn.LogSoftmax(1)),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_script_for_naive_runs_with_one_word_changed(model):
    def script(kind):
        benchmark, net, log = benchmark_of(), MODELS[model](), io.StringIO()
        metrics = accuracy_metrics(epoch=True, experience=True), forgetting_metrics(experience=True)
        evaluator = EvaluationPlugin(*metrics, loggers=[TextLogger(log)])
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
        with pytest.warns(UserWarning, match="positional"):
            strategy = kind(net, optimizer, nn.CrossEntropyLoss(), 8, 5, evaluator=evaluator)
        for experience in benchmark.train_stream:
            strategy.train(experience)
            results = strategy.eval(benchmark.test_stream)
        return results, log.getvalue()

    (theirs, their_log), (ours, our_log) = script(Naive), script(AdaHAT)
    assert ours.keys() == theirs.keys()
    assert our_log.count("\n") == their_log.count("\n")
    assert min(value for name, value in ours.items() if name.startswith("Top1_Acc_Exp/eval")) > 0.9


def test_a_criterion_that_counts_on_the_classifiers_width_still_fits():
    strategy = build(net=SimpleMLP(10, 12, 32), criterion=nn.CrossEntropyLoss(weight=torch.ones(10)))
    train_and_check_others_stay(strategy, benchmark_of().train_stream)


@pytest.mark.parametrize("model", MODELS)
def test_the_users_own_network_never_answers_without_gates(model):
    net = MODELS[model]()
    build(net=net).train(benchmark_of().train_stream[0])
    arguments = (PROBE, 0) if isinstance(net, MultiTaskModule) else (PROBE,)
    with pytest.raises(RuntimeError, match=r"strategy\.model"):
        net(*arguments)


@pytest.mark.parametrize("fast_data", [True, False])
@pytest.mark.parametrize("kind", [AdaHAT, ada.HATRandom])
def test_evaluating_never_changes_what_is_learned(kind, fast_data):
    def final_state(evaluate, **options):
        torch.manual_seed(3)
        benchmark = benchmark_of([blobs(0), blobs(1, classes=range(40)), blobs(2)])
        strategy = build(kind, fast_data=fast_data, **options)
        for experience in benchmark.train_stream:
            if evaluate:
                strategy.eval(benchmark.test_stream)
            strategy.train(experience, eval_streams=[benchmark.test_stream])
        return strategy.model.state_dict()

    quiet = final_state(evaluate=False)
    assert same_state(final_state(evaluate=True), quiet)
    assert same_state(final_state(evaluate=False, eval_every=1), quiet)
    assert same_state(final_state(evaluate=False, eval_every=4, peval_mode="iteration"), quiet)


def test_an_untrained_task_is_at_chance_and_leaves_no_trace():
    benchmark = benchmark_of([blobs(0), blobs(1, classes=(0, 5, 9))])
    strategy = build(evaluator=EvaluationPlugin(accuracy_metrics(experience=True)))
    strategy.train(benchmark.train_stream[0])
    before = copied_state(strategy.model)
    results = strategy.eval(benchmark.test_stream)
    assert results["Top1_Acc_Exp/eval_phase/test_stream/Task001/Exp001"] == pytest.approx(1 / 3)
    assert same_state(strategy.model.state_dict(), before)
    with pytest.raises(ValueError, match=r"Task 4 has not been trained; the trained tasks are \[0\]"):
        strategy.model(PROBE, 4)


def test_old_logits_hold_at_every_step_of_a_later_task():
    seen = set()
    plugins = [on("after_training_iteration", lambda s: s.model.tasks and seen.add(bits(logits(s, 0))))]
    strategy = build(plugins=plugins)
    strategy.train(benchmark_of().train_stream)
    assert seen == {bits(logits(strategy, 0))}


@settings(derandomize=True, deadline=None, max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from([7, 2, 0, 31]), st.sets(st.integers(0, 8), min_size=2, max_size=4)),
        min_size=2,
        max_size=5,
    ).filter(lambda tasks: any(label for label, _ in tasks))
)
def test_tasks_in_any_order_with_any_classes_leave_the_others_alone(tasks):
    torch.manual_seed(0)
    data = [blobs(seed, sorted(classes), size=16) for seed, (_, classes) in enumerate(tasks)]
    train_and_check_others_stay(build(), benchmark_of(data, [label for label, _ in tasks]).train_stream)


def test_a_task_that_returns_trains_on_from_where_it_was():
    benchmark = benchmark_of([blobs(0), blobs(1), blobs(0, classes=(0, 1, 2, 3))], labels=[7, 2, 7])
    resumed = []

    def note(strategy):
        strategy.model.eval()
        resumed.append(logits(strategy, strategy.model.active_task))
        strategy.model.train()

    strategy = build(train_epochs=5, plugins=[on("before_training_exp", note)])
    strategy.train(benchmark.train_stream[:2])
    before = logits(strategy, 7)
    strategy.train(benchmark.train_stream[2])
    torch.testing.assert_close(resumed[2][:, :3], before)
    assert strategy.model.tasks == [7, 2]
    assert accuracy(strategy, benchmark.test_stream[2]) > 0.9


def test_mixed_batches_give_each_example_its_own_tasks_logits_and_classes():
    classes = {0: [0, 1], 1: [2, 3, 4, 5, 6], 2: [7, 8]}
    strategy = build()
    strategy.train(benchmark_of([blobs(task, own) for task, own in classes.items()]).train_stream)
    x, tasks = 30 * torch.randn(60, 12), torch.arange(60) % 3
    mixed = logits(strategy, tasks, x)
    for example, task, row in zip(x, tasks.tolist(), mixed, strict=True):
        alone = logits(strategy, task, example[None])[0]
        torch.testing.assert_close(row[classes[task]], alone[classes[task]], rtol=1e-4, atol=1e-4)
        assert row.argmax() in classes[task]


@pytest.mark.parametrize(
    "plugin",
    [
        lambda: ReplayPlugin(24),
        lambda: LwFPlugin(),
        lambda: EWCPlugin(1.0),
        lambda: AGEMPlugin(16, 8),
    ],
    ids=["replay", "LwF", "EWC", "A-GEM"],
)
def test_avalanches_own_plugins_change_nothing_that_a_finished_task_uses(plugin):
    strategy = build(plugins=[plugin()], train_epochs=6)
    train_and_check_others_stay(strategy, benchmark_of().train_stream)
    assert accuracy(strategy, benchmark_of().test_stream[2]) > 0.9


@pytest.mark.parametrize(
    "event",
    ["before_training", "before_training_exp", "after_update", "after_training_exp", "after_training"],
)
def test_a_plugin_that_writes_to_the_weights_cannot_reach_a_finished_task(event):
    def shrink(strategy):
        for parameter in strategy.model.parameters():
            parameter.data.mul_(0.9)

    train_and_check_others_stay(build(plugins=[on(event, shrink)]), benchmark_of().train_stream)


def test_plugins_see_the_gates_as_soon_as_training_starts():
    sizes = []
    plugins = [
        on("before_training", lambda strategy: sizes.append(len(strategy.model.method_state.embedding)))
    ]
    build(plugins=plugins).train(benchmark_of().train_stream[0])
    assert sizes == [32 + 24]


def test_gates_learn_when_a_plugin_trains_in_evaluation_mode():
    def final_state(plugins):
        torch.manual_seed(0)
        strategy = build(net=mlp(), plugins=plugins)
        strategy.train(benchmark_of().train_stream)
        return strategy.model.state_dict()

    assert same_state(final_state([on("before_training_epoch", lambda s: s.model.eval())]), final_state([]))


def test_replay_may_leave_a_task_a_single_example():
    benchmark = benchmark_of([blobs(0), blobs(1, size=49)])
    train_and_check_others_stay(build(plugins=[ReplayPlugin(16)]), benchmark.train_stream)


def test_label_smoothing_does_not_drag_logits_to_the_mask_value():
    benchmark = benchmark_of([blobs(0, classes=(4, 5))], labels=[1])
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    strategy = build(net=SimpleMLP(10, 12, 64, drop_rate=0), criterion=criterion, train_epochs=10)
    strategy.train(benchmark.train_stream)
    x, y = blobs(0, classes=(4, 5))
    assert logits(strategy, 1, x)[:, 4:].abs().max() < 10
    assert logits(strategy, 1, x).softmax(1)[range(48), y].mean() == pytest.approx(0.95, abs=0.02)


def test_saving_the_bare_network_warns_that_the_tasks_are_missing():
    net = mlp()
    build(net=net).train(benchmark_of().train_stream[0])
    with pytest.warns(UserWarning, match=r"strategy\.save"):
        net.state_dict()


def test_early_stopping_on_a_validation_stream_stores_the_best_weights():
    benchmark = benchmark_with_validation_stream(benchmark_of(), 0.25, shuffle=True, seed=0)
    stopping = EarlyStoppingPlugin(2, "valid_stream")
    evaluator = EvaluationPlugin(accuracy_metrics(stream=True))
    strategy = build(train_epochs=30, train_mb_size=6, eval_every=1, plugins=[stopping], evaluator=evaluator)
    kept = {}
    for task, (train, valid) in enumerate(zip(benchmark.train_stream, benchmark.valid_stream, strict=True)):
        strategy.train(train, eval_streams=[valid])
        assert strategy.clock.train_exp_epochs < 30
        assert accuracy(strategy, valid) == pytest.approx(stopping.best_val)
        assert torch.equal(strategy.model.net[0].weight, stopping.best_state["net.0.weight"])
        kept[task] = bits(logits(strategy, task))
        assert {old: bits(logits(strategy, old)) for old in kept} == kept


def test_data_sets_of_ones_own_with_task_labels_added():
    datasets = [AvalancheDataset(TensorDataset(*blobs(seed))) for seed in range(2)]
    benchmark = task_incremental_benchmark(benchmark_from_datasets(train=datasets, test=datasets))
    strategy = build(train_epochs=4)
    train_and_check_others_stay(strategy, benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    assert accuracy(strategy, benchmark.test_stream[1]) > 0.9


def scale_of(strategy, s_max=400):
    return annealed_scale(*strategy.model.router.step.progress[:2], s_max)


def test_a_task_of_one_batch_trains_at_the_full_scale():
    scales = []
    strategy = build(train_mb_size=100, plugins=[on("after_forward", lambda s: scales.append(scale_of(s)))])
    train_and_check_others_stay(strategy, benchmark_of().train_stream)
    assert set(scales) == {400}


def test_annealing_follows_a_loader_that_changes_between_epochs():
    def halve_the_batches(strategy):
        strategy.dataloader = ada.batches(strategy.adapted_dataset, 24 >> strategy.clock.train_exp_epochs)

    scales = []
    plugins = [
        on("before_training_epoch", halve_the_batches),
        on("after_forward", lambda strategy: scales.append(scale_of(strategy, 4))),
    ]
    build(s_max=4, plugins=plugins).train(benchmark_of().train_stream[0])
    assert scales == [0.25, 4, 0.25, 1.5, 2.75, 4]


def test_a_network_that_squeezes_its_features_takes_a_batch_of_one():
    images = (torch.randn(5, 3, 16, 16), torch.arange(5) % 2)
    strategy = build(net=MTSimpleCNN(), train_mb_size=4, train_epochs=1)
    train_and_check_others_stay(strategy, benchmark_of([images] * 2).train_stream, x=images[0][:1])
    assert logits(strategy, 0, images[0][:1]).shape == (1, 2)


def test_a_generator_of_experiences_is_trained():
    strategy = build()
    strategy.train(experience for experience in benchmark_of().train_stream)
    assert strategy.model.tasks == [0, 1, 2]


def test_a_compiled_multi_task_model_keeps_its_task_labels():
    net = MTSimpleMLP(12, 32)
    strategy = build(net=torch.compile(net, backend="eager"))
    train_and_check_others_stay(strategy, benchmark_of().train_stream)


def test_a_full_network_still_trains_its_heads():
    strategy = build(net=nn.Sequential(nn.Linear(12, 2), nn.Tanh(), nn.Linear(2, 3)), sparsity=5.0)
    train_and_check_others_stay(strategy, benchmark_of(labels=list(range(8))).train_stream)
    assert strategy.scaling.capacity() == 0
    assert logits(strategy, 7).isfinite().all()


@pytest.mark.parametrize("kind", [HAT, AdaHAT, ada.HATConst1])
def test_a_nan_loss_stops_the_task_and_undoes_it(kind):
    x, y = blobs(1)
    x[29] = torch.nan
    benchmark = benchmark_of([blobs(0), (x, y), blobs(2)])
    strategy = build(kind, train_epochs=4)
    strategy.train(benchmark.train_stream[0])
    before = copied_state(strategy.model)
    with pytest.raises(FloatingPointError, match="loss became nan while training task 1"):
        strategy.train(benchmark.train_stream[1], shuffle=False)
    assert same_state(strategy.model.state_dict(), before)
    strategy.train(benchmark.train_stream[2])
    assert strategy.model.tasks == [0, 2]
    assert accuracy(strategy, benchmark.test_stream[2]) > 0.9


@pytest.mark.parametrize("size", [1, 2])
def test_a_first_batch_of_one_class_still_shows_that_targets_are_classes(size):
    x, y = blobs(0, classes=(3, 4), size=8)
    strategy = build(net=mlp(), train_mb_size=size, train_epochs=1)
    strategy.train(benchmark_of([(x[y.argsort()], y.sort().values)]).train_stream, shuffle=False)
    assert (logits(strategy, 0)[0] == -1000).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("kind", [HAT, ada.RationedHAT])
def test_wholly_frozen_weights_get_no_gradient_and_the_rest_get_the_same(kind):
    def gradients(strategy):
        found.append({name: p.grad for name, p in strategy.model.named_parameters()})

    def unfreeze(strategy):
        strategy.model.store.version.training.constant = frozenset()

    found = []
    for plugins in [], [on("before_training_epoch", unfreeze)]:
        torch.manual_seed(0)
        settings = {"pretrained": True, "train_mb_size": 48, "train_epochs": 1}
        net = nn.Sequential(nn.Embedding(16, 4), nn.Flatten(), *mlp())
        strategy = build(kind, net, plugins=[*plugins, on("after_backward", gradients)], **settings)
        strategy.train(benchmark_of([(torch.randint(16, (48, 3)), torch.arange(48) % 3)]).train_stream)
    quick, reference = found
    skipped = {name for name in quick if quick[name] is None and reference[name] is not None}
    assert skipped == {"net.0.weight", "net.2.weight", "net.2.bias", "net.4.weight", "net.4.bias"}
    torch.testing.assert_close(quick, reference | dict.fromkeys(skipped))


def test_weights_that_turn_nan_in_the_last_step_are_undone_too():
    net, benchmark = mlp(), benchmark_of()
    strategy = build(AdaHAT, net, train_mb_size=48, train_epochs=1)
    strategy.train(benchmark.train_stream[0])
    before = copied_state(strategy.model)
    strategy.plugins.append(on("before_update", lambda _: net[0].weight.grad.fill_(torch.nan)))
    with pytest.raises(FloatingPointError, match="not finite"):
        strategy.train(benchmark.train_stream[1])
    assert same_state(strategy.model.state_dict(), before)


@pytest.mark.parametrize("event", ["before_forward", "after_forward", "before_update"])
@pytest.mark.parametrize("following", [1, 2])
def test_an_interrupted_task_keeps_its_progress_and_harms_no_other(event, following):
    def interrupt(strategy):
        if strategy.clock.train_exp_iterations == 11:
            raise KeyboardInterrupt

    benchmark, strategy = benchmark_of(), build()
    strategy.train(benchmark.train_stream[0])
    before = bits(logits(strategy, 0))
    strategy.plugins.append(on(event, interrupt))
    with pytest.raises(KeyboardInterrupt):
        strategy.train(benchmark.train_stream[1])
    strategy.plugins.pop()
    copy.deepcopy(strategy.model)
    strategy.train(benchmark.train_stream[following])
    assert bits(logits(strategy, 0)) == before
    assert accuracy(strategy, benchmark.test_stream[1]) > 0.9


@pytest.mark.parametrize(
    "setting",
    [
        {"alpha": 0},
        {"alpha": float("nan")},
        {"alpha": "1e-6"},
        {"s_max": 0.5},
        {"sparsity": -1},
        {"train_epochs": 0},
        {"train_mb_size": 0},
        {"precision": "half"},
    ],
    ids=str,
)
def test_a_hyperparameter_out_of_range_is_named(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} must be"):
        build(AdaHAT, **setting)


def test_empty_and_mixed_experiences_are_refused():
    first, second, _ = (experience.dataset for experience in benchmark_of().train_stream)
    empty, mixed = benchmark_from_datasets(train=[first.subset([]), first.concat(second)]).train_stream
    with pytest.raises(ValueError, match="no examples"):
        build().train(empty)
    with pytest.raises(ValueError, match=r"mixes tasks \[0, 1\]"):
        build().train(mixed)


def test_the_plugins_give_another_strategy_the_same_training():
    def final_state(kind, **options):
        torch.manual_seed(0)
        net = normed_mlp()
        groups = [{"params": net[:-1].parameters()}, {"params": net[-1].parameters(), "lr": 0.02}]
        strategy = build(kind, net, torch.optim.Adam(groups, lr=0.01), **options)
        benchmark = benchmark_of([blobs(0), blobs(1), blobs(2, range(5))], labels=[7, 2, 7])
        strategy.eval(benchmark.test_stream)
        strategy.train(benchmark.train_stream)
        return strategy.model.state_dict()

    plugins = [ada.MaskRegularizationPlugin(), ada.GradientScalingPlugin(ada.AdaptiveRule(1e-6))]
    assert same_state(final_state(Naive, plugins=plugins), final_state(AdaHAT))


def test_every_callback_reaches_plugins_and_metrics_as_under_naive():
    def calls(kind):
        heard = []

        class Listener:
            def __getattr__(self, event):
                if not event.startswith(("before_", "after_")):
                    raise AttributeError(event)
                return lambda *args, **kwargs: heard.append(event)

        benchmark = benchmark_of()
        strategy = build(kind, plugins=[Listener()], evaluator=EvaluationPlugin(Listener()))
        strategy.train(benchmark.train_stream[0])
        strategy.eval(benchmark.test_stream[0])
        return heard

    assert calls(AdaHAT) == calls(Naive)
