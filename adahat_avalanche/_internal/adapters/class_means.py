"""The plugins that fit a nearest-mean classifier (NCM or FeCAM) after training, for use in evaluation.

Each task has features of its own, and so gets a classifier of its own, in `plugin.classifiers`.
"""

from copy import deepcopy
from typing import Any

import torch
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.models import FeCAMClassifier, NCMClassifier
from avalanche.training.plugins import (
    CurrentDataFeCAMUpdate,
    CurrentDataNCMUpdate,
    FeCAMOracle,
    MemoryFeCAMUpdate,
    MemoryNCMUpdate,
    NCMOracle,
)
from torch import Tensor, nn

from adahat_avalanche._internal.adapters import examples as stored
from adahat_avalanche._internal.adapters.adapter import Adapter
from adahat_avalanche._internal.adapters.memory import ListMemory, PolicyMemory
from adahat_avalanche._internal.adapters.plain_data import from_plain, to_plain
from adahat_avalanche._internal.adapters.stand_ins import StandIn
from adahat_avalanche._internal.model import GatedModel
from adahat_avalanche._internal.plugins import batches

_FITTED = "class_means_dict", "class_cov_dict", "max_class", "class_means"


class _Head(nn.Module):
    """Takes the classifier's place, so that the network answers with its head in either mode."""

    head: nn.Module
    replaced: nn.Module

    def __init__(self, head: nn.Module, replaced: nn.Module) -> None:
        super().__init__()
        vars(self).update(head=head, replaced=replaced)  # Not as children: the network has each layer once.

    def forward(self, features: Tensor) -> Tensor:
        return self.head(features)


class CurrentData(Adapter, of=[CurrentDataNCMUpdate, CurrentDataFeCAMUpdate]):
    replaces = ("after_training_exp",)

    def __init__(self, plugin: Any, model: GatedModel) -> None:
        super().__init__(plugin, model)
        net: Any = model.net
        is_ncm = isinstance(plugin, CurrentDataNCMUpdate | MemoryNCMUpdate | NCMOracle)
        kind, self._update = (
            (NCMClassifier, CurrentDataNCMUpdate()) if is_ncm else (FeCAMClassifier, CurrentDataFeCAMUpdate())
        )
        given = getattr(net, "eval_classifier", None)
        self._unfitted: Any = given.replaced if isinstance(given, _Head) else given
        if not (isinstance(self._unfitted, kind) and hasattr(net, "train_classifier")):
            raise ValueError(
                f"{self.name} fits the network's `eval_classifier`, which must be a {kind.__name__}. Build "
                f"the network as `TrainEvalModel(feature_extractor, train_classifier, {kind.__name__}())`."
            )
        net.eval_classifier = _Head(net.train_classifier, self._unfitted)
        plugin.classifiers, self.guards = {}, False
        self._networks: dict[int, Any] = {}

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.plugin.classifiers.setdefault(self.task, deepcopy(self._unfitted))
        self._fit(self.task, strategy.experience.dataset, strategy)

    def _fit(self, task: int, dataset: Any, strategy: Any) -> None:
        classifier, head = self.plugin.classifiers[task], self.model.store.network.plan.head
        if isinstance(classifier, FeCAMClassifier) and head and head.gate:
            # It shrinks towards the features' mean variance, which closed units would dilute.
            share = self.model.masks(task)[head.gate].float().mean().item()
            classifier.shrink1 = self._unfitted.shrink1 / (share or 1)
        model = StandIn(self.model.for_task(task), eval_classifier=classifier)
        experience = StandIn(strategy.experience, dataset=stored.labelled(dataset, task, in_batches=True))
        self._update.after_training_exp(StandIn(strategy, model=model, experience=experience))

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._networks = {}

    def after_eval_forward(self, strategy: Any, **kwargs: Any) -> None:
        if not self.plugin.classifiers:
            return
        x, output = strategy.mb_x, strategy.mb_output.clone()
        tasks = self._tasks_in_batch(strategy).to(output.device)
        for task in self.plugin.classifiers.keys() & set(tasks.tolist()):
            if task not in self._networks:
                self._networks = {task: self.model.for_task(task)} | self._networks
            classifier, rows = self.plugin.classifiers[task], tasks == task
            classes = sorted(map(int, classifier.class_means_dict))
            scores = classifier(self._networks[task].feature_extractor(x[rows]))[:, classes].to(output)
            padded = (scores.amin(1, keepdim=True) - 1).repeat(1, output.shape[1])  # For others' classes.
            padded[:, classes] = scores
            output[rows] = padded
        strategy.mb_output = output

    def _tasks_in_batch(self, strategy: Any) -> Tensor:
        if self.model.router.infers:
            return self.model.infer_task(strategy.mb_x)
        if (labels := batches.task_labels(strategy)) is not None:
            return labels
        return torch.tensor(batches.labels_in(strategy.experience.dataset)[:1] or [0]).expand(
            len(strategy.mb_x)
        )

    def forget(self, task: int) -> None:
        super().forget(task)
        self.plugin.classifiers.pop(task, None)
        self._networks = {}

    def state(self, examples: bool) -> Any:
        fitted = {
            task: {name: to_plain(getattr(classifier, name)) for name in _FITTED if hasattr(classifier, name)}
            for task, classifier in self.plugin.classifiers.items()
        }
        return {"classifiers": fitted, "memory": super().state(examples)}

    def restore(self, state: Any, device: torch.device) -> None:
        super().restore(state["memory"], device)
        self.plugin.classifiers = {task: deepcopy(self._unfitted) for task in state["classifiers"]}
        for task, fitted in from_plain(state["classifiers"], device).items():
            for name, value in fitted.items():
                setattr(self.plugin.classifiers[task], name, value)


class _FromMemory(CurrentData):
    def _refit(self, memory: Any, strategy: Any) -> None:
        """Fit the task that has ended, and the others too if their features may have moved."""
        transaction = self.model.store.version.transaction
        for task in (
            self.model.known_train_tasks_labels if transaction and transaction.moves_claimed else [self.task]
        ):
            if len(dataset := stored.of_tasks(memory, [task])):
                self.plugin.classifiers[task] = deepcopy(self._unfitted)
                self._fit(task, dataset, strategy)


class FromBuffer(_FromMemory, PolicyMemory, of=[MemoryNCMUpdate, MemoryFeCAMUpdate]):
    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        policy, strategy = self.plugin.storage_policy, self.labelled(strategy)
        policy.post_adapt(strategy, strategy.experience)
        stored.order_groups(policy)
        self._refit(policy.buffer, strategy)


class FromAllData(_FromMemory, ListMemory, of=[NCMOracle, FeCAMOracle]):
    attribute = "all_datasets"

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.datasets.append(self.labelled(strategy).experience.dataset)
        self._refit(concat_datasets(self.datasets), strategy)
