"""How each method looks in a figure: one colour throughout, and a line and marker that need no colour."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_hex, to_rgb

from adahat_avalanche._internal.experiments.catalog import BASELINES, RIVALS
from adahat_avalanche._internal.experiments.results import Result

# From Okabe and Ito's and Paul Tol's palettes for colour-blind readers.
_BUILT_IN = {
    "sparse-hat": ("#cc3311", "8"),
    "rationed-hat": ("#661100", "*"),
    "adahat": ("#d55e00", "o"),
    "hat": ("#0072b2", "s"),
    "hat-random": ("#56b4e9", "v"),
    "hat-const-alpha": ("#332288", "^"),
    "hat-const-1": ("#44aa99", "D"),
    "adahat-no-sum": ("#e69f00", "<"),
    "adahat-no-reg": ("#882255", ">"),
    "wsn": ("#004488", "1"),
    "supsup": ("#997700", "2"),
    "packnet": ("#228833", "3"),
    "der++": ("#ee99aa", "4"),
    "pnn": ("#555555", "|"),
    "ncm": ("#77aadd", "_"),
    "slda": ("#994455", "$S$"),
    "fecam": ("#ee7733", "$F$"),
    "ranpac": ("#009988", "$R$"),
    "lora": ("#aa3377", "$L$"),
    "ewc": ("#009e73", "P"),
    "lwf": ("#cc79a7", "X"),
    "si": ("#999933", "p"),
    "mas": ("#aa4499", "h"),
    "replay": ("#117733", "d"),
    "merging": ("#6699cc", "H"),
    "finetuning": ("#000000", "x"),
    "freezing": ("#999999", "+"),
}
_SPARE_COLOURS = ["#663333", "#ee3377", "#225555", "#ccbb44", "#33bbee", "#666633"]
_MARKERS = "os^Dv<>PXph"


def line_styles(variants: Mapping[str, Sequence[Result]]) -> dict[str, dict[str, Any]]:
    """Arguments of `Axes.plot` for each variant. A method's variants run from a light shade to a dark one."""
    methods = {label: runs[0].method for label, runs in variants.items()}
    looks = _BUILT_IN | _spare_looks(sorted(set(methods.values()) - set(_BUILT_IN)))
    styles = {}
    for label, method in methods.items():
        colour, marker = looks[method]
        siblings = [other for other in methods if methods[other] == method]
        if len(siblings) > 1:
            place = siblings.index(label)
            colour, marker = _shade(colour, place / (len(siblings) - 1)), _MARKERS[place % len(_MARKERS)]
        line = "--" if method in BASELINES | RIVALS else "-" if method in _BUILT_IN else "-."
        styles[label] = {"color": colour, "marker": marker, "linestyle": line, "markersize": 4.5}
    return styles


def _spare_looks(methods: list[str]) -> dict[str, tuple[str, str]]:
    """A user's method takes its look from its name, so as to keep it in other figures, unless it is taken."""
    looks: dict[str, tuple[str, str]] = {}
    free: list[str] = []
    for method in methods:
        free = free or list(_SPARE_COLOURS)
        number = zlib.crc32(method.encode())
        favourite = _SPARE_COLOURS[number % len(_SPARE_COLOURS)]
        colour = favourite if favourite in free else free[0]
        free.remove(colour)
        looks[method] = colour, _MARKERS[number % len(_MARKERS)]
    return looks


def _shade(colour: str, darkness: float) -> str:
    rgb = np.array(to_rgb(colour))
    light, dark = 0.45 * rgb + 0.55, 0.45 * rgb
    red, green, blue = (
        np.interp(darkness, [0, 0.5, 1], stops) for stops in zip(light, rgb, dark, strict=True)
    )
    return to_hex((red, green, blue))
