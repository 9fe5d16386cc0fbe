import math

import numpy as np
import pytest

from adahat_avalanche._internal.validation import BOOLEAN, FRACTIONS, number, one_of, whole_number

# A requirement, its description, what it accepts, and what it refuses.
CASES = [
    (number(), "a finite number", [-1, 0.5, 10**400], [math.nan, math.inf, -math.inf, True, "1", None, 1j]),
    (number(at_least=0), "a finite number of at least 0", [0, 2.5], [-1e-9, math.inf, False, np.True_]),
    (number(above=0), "a finite number above 0", [1e-9], [0, [1]]),
    (number(at_most=0), "a number of at most 0", [0, -1], [1e-9, -math.inf]),
    (number(at_least=0, at_most=1), "a number from 0 to 1", [0, 1], [-0.1, 1.1, math.nan]),
    (number(above=0, at_most=1), "a number above 0 and at most 1", [1], [0, 2]),
    (number(at_least=0, below=1), "a number of at least 0 and below 1", [0, 0.99], [1]),
    (whole_number(), "a whole number of at least 1", [1, 7], [0, 2.0, True, "2", None]),
    (whole_number(0, 3), "a whole number from 0 to 3", [0, 3], [-1, 4]),
    (whole_number().or_none(), "a whole number of at least 1, or None", [None, 1], [0, False]),
    (one_of("fp32", "bf16"), "one of fp32, bf16", ["bf16"], ["fp16", None, [], np.array(["fp32", "bf16"])]),
    (one_of(0, 1), "one of 0, 1", [0, 1], [True, 1.0, 2]),
    (BOOLEAN, "True or False", [True, False], [0, 1, "true", None]),
    (FRACTIONS, "a list of fractions from 0 to 1", [[], [0, 1], [math.nan]], [[0.5, 90], [-0.1]]),
]


@pytest.mark.parametrize(("requirement", "description", "good", "bad"), CASES, ids=[c[1] for c in CASES])
def test_a_check_returns_a_good_value_and_explains_a_bad_one(requirement, description, good, bad):
    for value in good:
        assert requirement.check("x", value) is value
    for value in bad:
        with pytest.raises(ValueError, match="x must be") as refusal:
            requirement.check("x", value)
        assert str(refusal.value) == f"x must be {description}, not {value!r}."


@pytest.mark.parametrize(
    ("requirement", "given", "expected"),
    [
        (number(), np.float32(0.5), 0.5),
        (number(), np.float64(0.5), 0.5),
        (whole_number().or_none(), np.int64(3), 3),
        (one_of(1, 2), np.uint8(2), 2),
    ],
)
def test_numpy_numbers_come_back_as_python_ones(requirement, given, expected):
    value = requirement.check("x", given)
    assert (value, type(value)) == (expected, type(expected))
