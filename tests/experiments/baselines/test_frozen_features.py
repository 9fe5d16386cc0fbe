import copy

import numpy as np
import pytest
import torch
from avalanche.models import FeCAMClassifier, MTSimpleMLP
from scenes import benchmark_of, blobs, copied_state, normed_mlp, same_state
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestCentroid
from torch.nn.functional import normalize, one_hot

from adahat_avalanche import Benchmark, run
from adahat_avalanche._internal.experiments.baselines import feature_classifiers as classifiers
from adahat_avalanche._internal.experiments.running.jobs import Job, find_method
from adahat_avalanche._internal.experiments.running.training import Learner

TASKS = [blobs(0, (0, 1)), blobs(1, (2, 3, 4)), blobs(2, (0, 1))]
SETTINGS = {"tasks": 3, "epochs": 4, "batch_size": 16, "lr": 0.02}
BLOBS = Benchmark(
    "blobs", lambda *_: benchmark_of(TASKS), normed_mlp, SETTINGS, {"ranpac": {"projections": 80}}
)
RIVALS = ["ncm", "slda", "fecam", "ranpac", "lora"]


def overlapping(size=400):
    classes = torch.arange(size) % 4
    return (torch.randn(4, 6)[classes] / 2 + torch.randn(size, 6)) @ torch.randn(6, 6), classes


def in_two_tasks(classifier, x, y):
    """The second has new classes, and more of the first's."""
    first = (y < 2) & (torch.arange(len(y)) < 200)
    for part in (first, ~first):
        classifier.fit(x[part], y[part])
    return classifier


def test_ncm_is_the_nearest_centroid():
    x, y = overlapping()
    expected = NearestCentroid().fit(x, y)
    assert in_two_tasks(classifiers.NearestMean(False), x, y)(x).argmax(1).tolist() == [*expected.predict(x)]
    angles = torch.cosine_similarity(x[:, None], torch.tensor(expected.centroids_).float(), dim=2)
    torch.testing.assert_close(in_two_tasks(classifiers.NearestMean(), x, y)(x), angles)


def test_slda_comes_close_to_lda_on_all_the_data():
    x, y = overlapping()
    answers = in_two_tasks(classifiers.StreamingDiscriminant(), x, y)(x).argmax(1).numpy()
    assert np.mean(answers == LinearDiscriminantAnalysis().fit(x, y).predict(x)) > 0.97


@pytest.mark.parametrize("signed", [False, True])
def test_fecam_gives_the_distances_of_avalanches(signed):
    x, y = overlapping()
    x = x if signed else x.abs()
    ours, theirs = classifiers.FeCAM(2.0, 1.0), FeCAMClassifier(False, shrink1=2, shrink2=0 if signed else 1)
    for part in (y < 2, y >= 2):
        ours.fit(x[part], y[part])
    z = normalize(x if signed else x.sqrt())
    theirs.replace_class_means_dict({c: z[y == c].mean(0) for c in range(4)})
    theirs.replace_class_cov_dict(
        theirs._normalize_cov({c: theirs._shrink_cov(z[y == c].T.cov()) for c in range(4)})
    )
    torch.testing.assert_close(ours(x), theirs(z))


def test_ranpac_is_ridge_regression_on_all_the_data():
    x, y = overlapping()
    ranpac = in_two_tasks(classifiers.RanPAC(50), x, y)
    hidden = (x @ ranpac.projection).relu().double()
    expected = Ridge(ranpac.ridge, fit_intercept=False).fit(hidden, one_hot(y)).predict(hidden)
    np.testing.assert_allclose(ranpac(x), expected, atol=1e-4)


@pytest.mark.parametrize("width", [30, 300])
def test_ranpacs_ridge_is_the_best_on_its_held_out_fifth(width):
    x, y = overlapping(100)
    hidden, targets = (x @ torch.randn(6, width)).relu().double(), one_hot(y).double()
    with torch.random.fork_rng():
        held, kept = torch.randperm(100).split([20, 80])

    def error(ridge):
        fitted = Ridge(ridge, fit_intercept=False).fit(hidden[kept], targets[kept])
        return np.square(fitted.predict(hidden[held]) - targets[held].numpy()).sum()

    assert classifiers.best_ridge(hidden, targets) == min(10.0 ** np.arange(-4, 9), key=error)


@pytest.mark.parametrize("kind", ["NearestMean", "StreamingDiscriminant", "FeCAM", "RanPAC"])
def test_a_class_of_one_example_is_learned(kind):
    classifier, x = getattr(classifiers, kind)(*[40] * (kind == "RanPAC")), torch.eye(3)
    classifier.fit(x, torch.arange(3))
    assert classifier(x).argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("scenario", "precision"), [("task", "bf16"), ("class", "fp32")])
@pytest.mark.parametrize("method", RIVALS)
def test_each_rival_learns_every_task(method, scenario, precision):
    assert min(run(BLOBS, method, scenario=scenario, precision=precision).accuracy[-1]) > 0.9


@pytest.mark.parametrize("method", ["ncm", "lora"])
def test_task_labels_tell_apart_tasks_that_look_alike_on_a_multi_task_model(method):
    x, y = blobs(0, (0, 1))
    tasks = benchmark_of([(x, y), (x, 1 - y)], labels=[7, 2])
    mirrored = Benchmark("mirrored", lambda *_: tasks, lambda: MTSimpleMLP(12, 32), SETTINGS)
    result = run(mirrored, method, tasks=2, diagnose=True)
    assert result.accuracy[-1] == [record.probe for record in result.diagnostics.linear_probe] == [1, 1]


@pytest.mark.parametrize(
    ("method", "settings", "changed_by"),
    [("ranpac", {}, []), ("lora", {}, []), ("ranpac", {"first_task_rank": 2}, [0])],
)
@pytest.mark.filterwarnings("error:No loggers specified")
def test_the_backbone_changes_only_where_the_first_task_is_to_adapt_it(method, settings, changed_by):
    job = Job.of(BLOBS, *find_method(method)).changed(settings)
    learner = Learner(job.build_strategy, normed_mlp, job.settings)
    backbone, changes = learner.strategy.model.backbone, []
    for task, experience in enumerate(benchmark_of(TASKS).train_stream):
        before = copied_state(backbone)
        learner.train(task, experience)
        changes += [] if same_state(before, copied_state(backbone)) else [task]
    assert changes == changed_by


def test_an_adapter_is_a_change_of_its_rank_that_later_tasks_leave_alone():
    job = Job.of(BLOBS, *find_method("lora")).changed({"rank": 2})
    learner, stream = Learner(job.build_strategy, normed_mlp, job.settings), benchmark_of(TASKS).train_stream
    learner.train(0, stream[0])
    model = learner.strategy.model
    first = copy.deepcopy(model.adapters[0])
    learner.train(1, stream[1])
    assert same_state(first.state_dict(), model.adapters[0].state_dict())
    changes = [w - model.backbone.get_parameter(name) for name, w in first.weights(model.backbone).items()]
    assert [int(torch.linalg.matrix_rank(change, atol=1e-4)) for change in changes] == [2, 2]
