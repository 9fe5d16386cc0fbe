import pytest

from adahat_avalanche._internal.scores import (
    average_accuracy,
    backward_transfer,
    forgetting_ratio,
    forward_transfer,
)

ACCURACY = [[0.9], [0.7, 0.8], [0.5, 0.6, 1.0]]


def test_average_accuracy_is_the_mean_of_the_last_row():
    assert average_accuracy(ACCURACY) == pytest.approx(0.7)
    assert average_accuracy(ACCURACY[:1]) == 0.9


def test_backward_transfer_leaves_out_the_last_task():
    assert backward_transfer(ACCURACY) == pytest.approx(-0.3)  # (-0.4 - 0.2) / 2
    assert backward_transfer([[0.3], [0.3, 0.1]]) == 0


def test_forward_transfer_leaves_out_the_first_task():
    assert forward_transfer(ACCURACY, independent=[0.0, 0.9, 0.7]) == pytest.approx(0.1)  # (-0.1 + 0.3) / 2


def test_forgetting_ratio_runs_from_random_to_joint():
    joint, random = [0.9, 1.0, 0.9], [0.1, 0.2, 0.5]
    assert forgetting_ratio(ACCURACY, joint, random) == pytest.approx(-0.25)  # (0.5 + 0.5 + 1.25) / 3 - 1
    assert forgetting_ratio(ACCURACY, ACCURACY[-1], random) == 0
    assert forgetting_ratio(ACCURACY, joint, ACCURACY[-1]) == -1


@pytest.mark.parametrize(
    ("score", "arguments", "message"),
    [
        (average_accuracy, [[]], "1 or more tasks"),
        (average_accuracy, [[[0.9, 0.1], [0.7, 0.8]]], "Row 0 .* has 2 entries"),
        (backward_transfer, [[[0.9]]], "2 or more tasks"),
        (forward_transfer, [ACCURACY, [0.9, 0.9]], "independent must list one accuracy for each of the 3"),
        (forgetting_ratio, [ACCURACY, [0.9] * 4, [0.1] * 3], "joint must list"),
        (forgetting_ratio, [ACCURACY, [0.9, 0.1, 0.9], [0.1] * 3], "undefined"),
    ],
)
def test_input_that_has_no_score_is_refused(score, arguments, message):
    with pytest.raises(ValueError, match=message):
        score(*arguments)
