import re
from types import SimpleNamespace

import pytest
from avalanche.logging import InteractiveLogger
from avalanche.training.plugins import EvaluationPlugin
from scenes import benchmark_of, build, mlp, on

from adahat_avalanche import progress_bars


@pytest.mark.parametrize(("seconds_a_batch", "drawn"), [(0, {1, 48}), (1, set(range(1, 49)))])
def test_a_bar_is_redrawn_as_time_passes_and_ends_on_the_full_count(
    seconds_a_batch, drawn, capsys, monkeypatch
):
    batches = []
    monkeypatch.setattr(
        progress_bars, "time", SimpleNamespace(monotonic=lambda: seconds_a_batch * len(batches))
    )
    plugins = [on(event, batches.append) for event in ("before_forward", "before_eval_forward")]
    evaluator = EvaluationPlugin(loggers=InteractiveLogger())
    strategy = build(net=mlp(), train_mb_size=1, train_epochs=1, plugins=plugins, evaluator=evaluator)
    benchmark = benchmark_of()
    for work, stream in [(strategy.train, benchmark.train_stream), (strategy.eval, benchmark.test_stream)]:
        work(stream[0])
        assert set(map(int, re.findall(r"(\d+)/48", capsys.readouterr().out))) == drawn
