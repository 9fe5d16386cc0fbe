"""For networks trained from scratch: a density of the inputs for each task, and its usual top logit."""

import math
from functools import cached_property

import torch
from torch import Tensor

from adahat_avalanche._internal.structure import layouts
from adahat_avalanche._internal.structure.calls import Call, main_output
from adahat_avalanche._internal.task_inference.profile import DOUBT_SPAN, Profile, pooled
from adahat_avalanche._internal.task_inference.recogniser import Recogniser, Sample, class_ids
from adahat_avalanche._internal.task_inference.views import common_view
from adahat_avalanche._internal.tasks.method import Tensors

_CONSTANT = 1e-5  # The most spread that a view has if it never varies.


class Densities(Recogniser):
    """An example goes to the task with the least sum of surprise and doubt."""

    most_examples = 1024
    follows_training = True

    def profile(self, label: int, sample: Sample, compact: bool) -> Tensors:
        views: list[Tensor] = []
        classes, top_logits = [], []
        for call, ids in sample:
            views.append(pooled(self._view(call), views[0][0] if views else None))
            top_logits.append(self._top_logits(call, label, len(views[-1])))
            classes.append(class_ids(ids, views[-1]))
        if self._first is not None:  # A fuller density would win every input.
            compact = bool(self._first.compact)
        most_bytes = self.compact_bytes if compact else math.inf
        with torch.autocast(self.network.device.type, enabled=False):
            return vars(Profile.fit(torch.cat(views), torch.cat(classes), torch.cat(top_logits), most_bytes))

    @torch.no_grad()
    def infer(self, call: Call) -> Tensor:
        profiles = {label: Profile(**tensors) for label, tensors in self.profiles.items()}
        view = self._view(call)
        shapes = {profile.mean.shape: profile.mean for profile in profiles.values()}
        views = {shape: pooled(view, like) for shape, like in shapes.items()}
        with torch.autocast(view.device.type, enabled=False):
            scores = torch.stack([p.surprise(views[p.mean.shape]) for p in profiles.values()])
        # A task runs only on the examples for which its doubt could change the answer.
        in_reach = scores <= scores.amin(0) + DOUBT_SPAN
        contested = in_reach & (in_reach.sum(0) > 1)
        for score, asked, (label, profile) in zip(scores, contested, profiles.items(), strict=True):
            if asked.any():
                places = asked.nonzero().flatten()
                examples, held = layouts.part_of(call, places, len(asked), self.network.plan.layout)
                top_logits = self._top_logits(examples, label, len(held))
                score[asked] += profile.doubt(top_logits[torch.searchsorted(held, places)])
        best = scores.masked_fill(~in_reach, math.inf).argmin(0)
        return torch.tensor(list(profiles), device=view.device)[best]

    @cached_property
    def _first(self) -> Profile | None:
        return next((Profile(**tensors) for tensors in self.profiles.values()), None)

    def _view(self, call: Call) -> Tensor:
        view, first = common_view(self.store, self.dispatcher.prepared, call), self._first
        # Up to version 0.3, token ids had a constant view. Their tasks must go on seeing alike.
        constant = first is not None and first.mean.numel() == 1 and first.spread < _CONSTANT
        return view.new_zeros(len(view), 1) if constant else view

    def _top_logits(self, call: Call, label: int, size: int) -> Tensor:
        task = self.dispatcher.prepared(label)
        if task.classes is None:  # A large prediction is no sure one.
            return torch.zeros(size, device=self.network.device)
        return main_output(call.copy().run(task.module, label)).amax(-1).reshape(size, -1).float().mean(1)
