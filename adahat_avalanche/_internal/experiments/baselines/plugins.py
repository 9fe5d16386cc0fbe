"""Avalanche's continual-learning plugins, adjusted where they would be slow or unfairly weak."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import (
    EWCPlugin,
    LwFPlugin,
    MASPlugin,
    ReplayPlugin,
    SynapticIntelligencePlugin,
)
from avalanche.training.utils import ParamData
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler

from adahat_avalanche._internal.data import accelerate, batches
from adahat_avalanche._internal.experiments.networks import shared_parameters


class _Checkpointed:
    """Puts `memory`, the dictionaries in which a plugin keeps what it has learned, into checkpoints."""

    memory: list[dict[str, ParamData]]

    def state_dict(self) -> list[dict[str, tuple[Tensor, str]]]:
        return [{name: (p.data, str(p.data.device)) for name, p in part.items()} for part in self.memory]

    def load_state_dict(self, state: list[dict[str, tuple[Tensor, str]]]) -> None:
        for part, stored in zip(self.memory, state, strict=True):
            part |= {name: _param_data(name, tensor.to(device)) for name, (tensor, device) in stored.items()}


def _param_data(name: str, tensor: Tensor) -> ParamData:
    return ParamData(name, init_tensor=tensor, device=tensor.device)


class _ShuffledBatches(list):
    """A task's batches, posing as a data set from which Avalanche's own loader takes one at a time.

    Avalanche would measure importance on the task in its stored order, in which a batch holds one class.
    """

    collate_fn = itemgetter(0)

    def __init__(self, strategy: Any) -> None:
        super().__init__(batches(strategy.adapted_dataset, strategy.train_mb_size, shuffle=True))


class MergedEWC(EWCPlugin, _Checkpointed):
    """The gradient of Avalanche's default EWC, at a cost that does not grow with the number of tasks.

    A sum of quadratic penalties is one quadratic penalty: the importances add up, and the anchor is the
    tasks' weights averaged by importance. Heads get no penalty, since a finished head is never trained.
    """

    def __init__(self, ewc_lambda: float) -> None:
        super().__init__(ewc_lambda, mode="online", decay_factor=1.0)
        importances, anchors = self.memory = [{}, {}]
        # Avalanche looks them up by the previous task's number.
        self.importances: dict[int, dict[str, ParamData]] = defaultdict(lambda: importances)
        self.saved_params: dict[int, dict[str, ParamData]] = defaultdict(lambda: anchors)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        model, dataset = strategy.model, _ShuffledBatches(strategy)
        new = self.compute_importances(
            model, strategy._criterion, strategy.optimizer, dataset, strategy.device, 1
        )
        importances, anchors = self.memory
        for name, weight in shared_parameters(model).items():
            importance, anchor = new[name].data, weight.detach().clone()
            if name in importances:
                importance = importance + importances[name].data
                anchor.lerp_(anchors[name].data, (importances[name].data / importance).nan_to_num())
            importances[name], anchors[name] = _param_data(name, importance), _param_data(name, anchor)


class SharedMAS(MASPlugin, _Checkpointed):
    """Avalanche's MAS on the shared parameters, with importance measured on shuffled batches."""

    def __init__(self, mas_lambda: float) -> None:
        super().__init__(lambda_reg=mas_lambda)
        self.importance, self.params = self.memory = [{}, {}]

    def _get_importance(self, strategy: Any) -> dict[str, ParamData]:
        stand_in = SimpleNamespace(
            model=strategy.model,
            optimizer=strategy.optimizer,
            device=strategy.device,
            experience=SimpleNamespace(dataset=_ShuffledBatches(strategy)),
            train_mb_size=1,
        )
        measured = super()._get_importance(stand_in)
        return {name: measured[name] for name in shared_parameters(strategy.model)}

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        strategy.loss += 1e-30  # Avalanche takes a loss of exactly 0 for a missing one, and raises.
        super().before_backward(strategy, **kwargs)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super().after_training_exp(strategy, **kwargs)
        self.memory = [self.importance, self.params]


class SharedSI(SynapticIntelligencePlugin, _Checkpointed):
    """Avalanche's Synaptic Intelligence on the shared parameters, with real snapshots of the weights.

    On a CPU, Avalanche's snapshots are views of the weights. No weight then seems to move, and the penalty
    is always 0. It also fails on a finished head, which has no gradient.
    """

    def __init__(self, si_lambda: float) -> None:
        super().__init__(si_lambda)
        self.memory = [self.ewc_data[1], self.syn_data["cum_trajectory"]]

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        # One pattern for all heads, because Avalanche matches each against every name at every step.
        heads = dict(strategy.model.named_parameters()).keys() - shared_parameters(strategy.model).keys()
        self.excluded_parameters = {name.partition(".classifiers.")[0] for name in heads}
        learned = self.state_dict()  # In a resumed run, Avalanche would now start them from zero.
        super().before_training_exp(strategy, **kwargs)
        self.load_state_dict(learned)
        _snapshot(self.ewc_data[0])

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        super().before_training_iteration(strategy, **kwargs)
        _snapshot(self.syn_data["old_theta"])


def _snapshot(weights: dict[str, ParamData]) -> None:
    for weight in weights.values():
        weight.data = weight.data.clone()


class FrozenTeacherLwF(LwFPlugin):
    """Avalanche's LwF with its teacher in evaluation mode: no dropout, and batch statistics that stay put."""

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super().after_training_exp(strategy, **kwargs)
        self.lwf.prev_model.eval()


class FastReplay(ReplayPlugin):
    """Avalanche's replay on the fast data path: each batch is joined by one of its size from the memory."""

    def __init__(self, mem_size: int) -> None:
        super().__init__(mem_size)
        self._seed = torch.initial_seed()

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        memory, size = self.storage_policy.buffer, strategy.train_mb_size
        if len(memory):
            sampler = RandomSampler(memory, num_samples=size * len(strategy.dataloader))
            replayed = DataLoader(memory.train(), size, sampler=sampler)
            strategy.dataloader = _SideBySide(strategy.dataloader, accelerate(replayed))

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        # With a seed of its own, a resumed run chooses the same examples again.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed + strategy.clock.train_exp_counter)
            self.storage_policy.post_adapt(strategy, strategy.experience)


@dataclass
class _SideBySide:
    current: Any
    replayed: Any

    def __len__(self) -> int:
        return len(self.current)

    def __iter__(self) -> Iterator[list[Tensor]]:
        for pair in zip(self.current, self.replayed, strict=True):
            yield [torch.cat(column) for column in zip(*pair, strict=True)]


class Freeze(SupervisedPlugin):
    """Trains the first task only. As in the paper, later tasks' heads stay random."""

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if strategy.clock.train_exp_counter > 0:
            strategy.stop_training()
