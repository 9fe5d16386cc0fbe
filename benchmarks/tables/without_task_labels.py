"""The tables of docs/without-task-labels.md, from the trials of benchmarks/pretrained.py."""

from statistics import fmean

from .cells import bold, trials

STUDIES = {
    "ResNet-18": {"network": "resnet18.a1_in1k"},
    "DINOv2-small": {"network": "vit_small_patch14_dinov2.lvd142m"},
    "MiniLM": {"benchmark": "clinc150"},
}
METHODS = {
    "`SparseHAT`": ("trained", "sparse-hat"),
    "RanPAC": ("frozen", "ranpac"),
    "FeCAM": ("frozen", "fecam"),
    "SLDA": ("frozen", "slda"),
    "Class means": ("frozen", "ncm"),
}


def tested(function, method, study):
    """Each task's accuracies, from the one trial on test data. They are empty if it has not run."""
    found = trials("pretrained", function, method=method, validation=None, **study)
    return found[0][1] if found else {}


def cell(accuracies):
    return f"{100 * fmean(accuracies):.1f}" if accuracies else ""


def pretrained():
    yield "Network", "Task label", *METHODS
    for name, study in STUDIES.items():
        scores = [tested(*method, study) for method in METHODS.values()]
        for heads, key in ((name, "No"), "without"), (("", "Yes"), "with"):
            cells = [cell(its.get(key)) for its in scores]
            best = max(filter(None, cells), key=float)
            yield *heads, *(bold(each) if each == best else each for each in cells)


def copies():
    yield "Network", "Tasks", "`SparseHAT`", "A fine-tuned copy for each task"
    for name, study in STUDIES.items():
        if theirs := tested("copies", None, study).get("with"):
            ours = tested("trained", "sparse-hat", study)["with"][: len(theirs)]
            yield name, str(len(theirs)), cell(ours), cell(theirs)
