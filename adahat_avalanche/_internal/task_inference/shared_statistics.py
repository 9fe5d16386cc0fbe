"""For pretrained networks: one classifier on the frozen features, and the word of the two likeliest tasks."""

import math
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch import Tensor

from adahat_avalanche._internal.structure import layouts
from adahat_avalanche._internal.structure.calls import Call, main_output, map_tensors
from adahat_avalanche._internal.task_inference.discriminant import Discriminant
from adahat_avalanche._internal.task_inference.features import Features, read_features
from adahat_avalanche._internal.task_inference.recogniser import Recogniser, Sample, class_ids
from adahat_avalanche._internal.task_inference.share import MOST_BYTES, Share
from adahat_avalanche._internal.tasks.method import Tensors
from adahat_avalanche._internal.tasks.store import TaskStore

_FROZEN_WEIGHT, _ADAPTED_WEIGHT = 40.0, 0.4  # They make the sum a calibrated log-probability.
_REACH = 4.0  # A task that the frozen features put further behind than this is not asked.
_LEAST_SCORE = -100.0  # Below the task's best, so that no class of its own looks masked.

# Each model's discriminant, by the ids of the means that it was made from. Making one takes about a second.
_discriminants: WeakKeyDictionary[TaskStore, dict[tuple[int, ...], Discriminant]] = WeakKeyDictionary()


class SharedStatistics(Recogniser):
    """A class scores by its fit to the frozen features, plus its log-probability within its own task."""

    most_examples = 16_384
    follows_training = False

    def profile(self, label: int, sample: Sample, compact: bool) -> Tensors:
        frozen, batches, classes = self.dispatcher.prepared(None), [], []
        for call, given in sample:
            batches.append(read_features(self.network, self.store.pretrained, frozen, call))
            classes.append(class_ids(given, batches[-1].layers[0]))
        return self.share(label, Features.joined(batches), torch.cat(classes), compact)

    def share(self, label: int, frozen: Features, ids: Tensor, compact: bool) -> Tensors:
        """The `profile`, from features that have been read already."""
        task, features = self.version.task(label), torch.cat(frozen.layers, 1)
        ids = class_ids(ids if task and task.classes is not None else None, features).long()
        widths = ids.new_tensor([layer.shape[1] for layer in frozen.layers])
        # A task that returns adds to what it had.
        returned = self.version.finished.get(label) if task is self.version.training else None
        earlier = Share(**returned.profile) if returned and returned.profile else None
        most_bytes = min(MOST_BYTES, self.compact_bytes if compact else math.inf)
        with torch.autocast(features.device.type, enabled=False):
            return Share.fit(features[ids >= 0], ids[ids >= 0], widths, most_bytes, earlier).tensors()

    @torch.no_grad()
    def infer(self, call: Call) -> Tensor:
        return self._decide(call, 0, with_output=False)[0]

    def predict(self, call: Call, least_width: int) -> tuple[Tensor, Any]:
        return self._decide(call, least_width, with_output=True)

    def _decide(self, call: Call, least_width: int, with_output: bool) -> tuple[Tensor, Any]:
        layout, frozen = self.network.plan.layout, self._frozen_scores(call)
        scores = torch.stack([of_task.amax(1) for of_task in frozen])  # (tasks, examples)
        leading = scores.topk(min(2, len(scores)), dim=0).indices
        in_reach = torch.zeros_like(scores, dtype=torch.bool).scatter_(0, leading, True)
        in_reach &= scores >= scores.amax(0) - _REACH
        asked = in_reach if with_output else in_reach & (in_reach.sum(0) > 1)
        sizes: list[int] = []
        outputs, rows = {}, torch.zeros_like(scores, dtype=torch.long)
        for task, label in enumerate(self.profiles):
            if len(places := asked[task].nonzero().flatten()):
                examples, held = layouts.part_of(call, places, asked.shape[1], layout)
                output = self.dispatcher.run_mixed(
                    examples.copy(), torch.full_like(held, label), None, least_width, False
                )
                outputs[task], best = self._combined(label, output, frozen[task][held])
                within = torch.searchsorted(held, places)
                scores[task, places], rows[task, places] = best[within], sum(sizes) + within
                sizes.append(len(held))
        winners = scores.masked_fill(~in_reach, -math.inf).argmax(0)
        labels = winners.new_tensor(list(self.profiles))[winners]
        if not with_output:
            return labels, None
        shares = [float((winners == task).float().mean()) for task in outputs]
        sources = rows.gather(0, winners[None])[0]
        return labels, layouts.joined(list(outputs.values()), sizes, sources, shares, layout)

    def frozen_features(self, call: Call) -> Tensor:
        """Of shape (examples, features)."""
        frozen = self.dispatcher.prepared(None)
        return torch.cat(read_features(self.network, self.store.pretrained, frozen, call).layers, 1)

    @torch.no_grad()
    def _frozen_scores(self, call: Call) -> tuple[Tensor, ...]:
        """For each task, of shape (examples, the classes in its share)."""
        features = self.frozen_features(call)
        with torch.autocast(features.device.type, enabled=False):
            scores = -_FROZEN_WEIGHT * self._discriminant().surprise(features)
        return scores.split_with_sizes([len(profile["classes"]) for profile in self.profiles.values()], dim=1)

    def _discriminant(self) -> Discriminant:
        means = [profile["means"] for profile in self.profiles.values()]
        kept, key = _discriminants.setdefault(self.store, {}), tuple(map(id, means))
        if (discriminant := kept.get(key)) is None:
            kept.clear()
            kept[key] = discriminant = Discriminant([Share(**profile) for profile in self.profiles.values()])
            for tensor in means:  # It must not outlive a task that is forgotten.
                finalize(tensor, kept.pop, key, None)
        return discriminant

    def _combined(self, label: int, output: Any, frozen: Tensor) -> tuple[Any, Tensor]:
        """A task's output with the `frozen` scores in its logits, and each example's best score."""
        flags, logits, best = self.version.tasks[label].classes, main_output(output), frozen.amax(1)
        if flags is None or logits.ndim != 2:
            return output, best
        # A class that the share lacks is left to the task's network.
        behind = torch.zeros_like(logits, dtype=frozen.dtype)
        behind[:, self.profiles[label]["classes"]] = (frozen - best[:, None]).clamp(min=_LEAST_SCORE)
        masked = logits == self.network.mask_value
        scores = (behind + _ADAPTED_WEIGHT * logits.float().log_softmax(1)).masked_fill(masked, -math.inf)
        # At the level of the network's own, so that log-probabilities still sum to 1.
        combined = (
            (scores.log_softmax(1) + logits.logsumexp(1, keepdim=True)).to(logits).where(~masked, logits)
        )
        return map_tensors(lambda t: combined if t is logits else t, output), best + scores.detach().amax(1)
