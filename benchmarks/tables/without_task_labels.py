"""The tables of docs/without-task-labels.md, from the trials of benchmarks/pretrained.py."""

from statistics import fmean

from adahat_avalanche._internal.experiments.catalog import PROPER_NAMES

from .cells import bold, percent, trials

STUDIES = {
    "ResNet-18": {"network": "resnet18.a1_in1k"},
    "DINOv2-small": {"network": "vit_small_patch14_dinov2.lvd142m"},
    "MiniLM": {"benchmark": "clinc150"},
}
METHODS = {"sparse-hat": "trained"} | dict.fromkeys(["ranpac", "fecam", "slda", "ncm"], "frozen")


def tested(function, method, study):
    """Each task's accuracies, from the one trial on test data. They are empty if it has not run."""
    found = trials("pretrained", function, method=method, validation=None, **study)
    return found[0][1] if found else {}


def over_tasks(accuracies):
    return percent([fmean(accuracies)], 1)


def pretrained():
    yield "Network", "Task label", *(PROPER_NAMES[method] for method in METHODS)
    for name, study in STUDIES.items():
        scores = [tested(function, method, study) for method, function in METHODS.items()]
        for heads, key in ((name, "No"), "without"), (("", "Yes"), "with"):
            cells = [over_tasks(its[key]) for its in scores]
            best = max(cells, key=float)
            yield *heads, *(bold(each) if each == best else each for each in cells)


def copies():
    yield "Network", "Tasks", PROPER_NAMES["sparse-hat"], "A fine-tuned copy for each task"
    for name, study in STUDIES.items():
        if theirs := tested("copies", None, study).get("with"):
            ours = tested("trained", "sparse-hat", study)["with"][: len(theirs)]
            yield name, str(len(theirs)), over_tasks(ours), over_tasks(theirs)
