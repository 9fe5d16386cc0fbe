"""Has the representation forgotten a task, or does its head no longer fit the representation?"""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from avalanche.models import TrainEvalModel
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from adahat_avalanche._internal.diagnostics.plugin import DiagnosticPlugin
from adahat_avalanche._internal.diagnostics.records import TaskProbe
from adahat_avalanche._internal.diagnostics.samples import Sample, Sampler, share_of


class LinearProbePlugin(DiagnosticPlugin[TaskProbe]):
    """Fits a logistic regression to the features that a task's head reads, and tests it beside that head.

    Args:
        train_stream: The examples to fit the probes on.
        test_stream: The examples to test the probes and the heads on.
        head: The classifier's name in `strategy.model`; by default the last layer with a weight matrix
            that the model calls.
        sample_size: The most examples to take from each task of each stream.
        batch_size: The most examples in one forward pass.
        seed: Chooses the samples.
    """

    _saved = ("_when_learned",)

    def __init__(
        self,
        train_stream: Iterable[Any],
        test_stream: Iterable[Any],
        *,
        head: str | None = None,
        sample_size: int = 2000,
        batch_size: int = 256,
        seed: int = 0,
    ) -> None:
        super().__init__(
            Sampler("train_stream", train_stream, sample_size, batch_size, seed),
            Sampler("test_stream", test_stream, sample_size, batch_size, seed),
        )
        self.head = head
        self._when_learned: dict[int, tuple[float, float]] = {}

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._possible_heads(strategy.model)  # A wrong name should not cost a task's training.

    def _switch(self, strategy: Any, ended: list[int]) -> None:
        for task in ended:
            head, _, probe = self._accuracies(strategy, task)
            self._when_learned[task] = head, probe

    def _record(self, strategy: Any, task: int) -> TaskProbe:
        head, within_task, probe = self._accuracies(strategy, task)
        when_learned = (head, probe) if task in self._latest else self._when_learned[task]
        return TaskProbe(task, head, within_task, probe, *when_learned)

    def _accuracies(self, strategy: Any, task: int) -> tuple[float, float, float]:
        """Of the head, of the head among the task's own classes, and of a probe."""
        train, test = (sampler.draw(task) for sampler in self._samplers)
        train_features, _ = self._features_and_logits(strategy, train)
        features, logits = self._features_and_logits(strategy, test)
        classes = torch.cat([train.targets, test.targets]).unique()
        classes = classes[classes < logits.shape[1]]
        answers = (
            logits.argmax(1),
            classes[logits[:, classes].argmax(1)],
            _probe_answers(train_features, train.targets, features),
        )
        head, within_task, probe = (share_of(answer == test.targets) for answer in answers)
        return head, within_task, probe

    def _features_and_logits(self, strategy: Any, sample: Sample) -> tuple[Tensor, Tensor]:
        last: list[Any] = []

        def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            last[:] = [layer, _as_read(inputs[0], layer)] if inputs else []

        features, logits = [], []
        with ExitStack() as hooks:
            for layer in self._possible_heads(strategy.model):
                hooks.enter_context(layer.register_forward_pre_hook(note))
            for output in sample.outputs(strategy):
                # A layer with more outputs than there are classes is followed by the real classifier.
                hidden = last and not self.head and len(getattr(last[0], "weight", ())) > output.shape[1]
                if not last or hidden or len(last[1]) != len(output):
                    raise ValueError(
                        f"Found no layer of {type(strategy.model).__name__} that turns a whole batch's "
                        "features into its logits. Name the classifier with `head=`, and give an experience "
                        "of a multi-head model one task label."
                    )
                features.append(last.pop().flatten(1).float().cpu())
                logits.append(output)
                last.clear()
        return torch.cat(features), torch.cat(logits)

    def _possible_heads(self, model: nn.Module) -> list[nn.Module]:
        """The innermost layers, since only those are called on a task's features alone."""
        head = self.head or ("eval_classifier" if isinstance(model, TrainEvalModel) else "")
        named = dict(model.named_modules())
        if head not in named:
            raise ValueError(
                f"head={head!r} is no module of {type(model).__name__}. Its last ones are {list(named)[-5:]}."
            )
        layers = [m for m in named[head].modules() if getattr(getattr(m, "weight", None), "ndim", 0) > 1]
        return layers or ([named[head]] if head else [])


def _as_read(features: Tensor, layer: Any) -> Tensor:
    """The features with 0 for those that the layer does not read, such as a task's closed units."""
    if not isinstance(layer, nn.Linear):
        return features
    return features * layer.weight.any(0)


def _probe_answers(features: Tensor, targets: Tensor, questions: Tensor) -> Tensor:
    # Standardised, or features that have merely shrunk would seem forgotten under the L2 penalty.
    probe = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-3))
    if len(targets.unique()) == 1:
        probe = DummyClassifier()
    # A network that has diverged knows nothing, and that is no reason to stop its training.
    features, questions = (x.nan_to_num(0, 0, 0).double() for x in (features, questions))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return torch.from_numpy(probe.fit(features.numpy(), targets.numpy()).predict(questions.numpy()))
