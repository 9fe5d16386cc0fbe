"""Scale the optimizer's update, which means the same under every optimizer, as a scaled gradient does not."""

import torch

from adahat_avalanche._internal.plugins.pace import peak_rates
from adahat_avalanche._internal.plugins.protecting import ProtectingPlugin
from adahat_avalanche._internal.plugins.task_run import Protection, TaskRun
from adahat_avalanche._internal.protection.weight_decay import WeightDecay
from adahat_avalanche._internal.structure.claims import collapsed


class UpdateScalingPlugin(ProtectingPlugin):
    """Multiplies each update by the method's `step_factors`, and by default a claimed weight's by 0."""

    def protection(self, run: TaskRun, decay: WeightDecay) -> Protection:
        task = run.task
        peaks = peak_rates(run.optimizer)
        claimed = collapsed(task.usage.masks(task.plan))
        factors = {task.shared[name]: (~flags).float() for name, flags in claimed.items()}
        factors |= collapsed(task.method.step_factors(task, peaks))
        self._rates = {name: factors[weight].clamp(max=1) for name, weight in task.shared.items()}
        factors = {
            weight: factor.to(weight.dtype)
            for weight, factor in factors.items()
            if weight in peaks and weight.requires_grad and (factor != 1).any()
        }
        snapshot = run.model.store.version.transaction.snapshot
        still = {
            w: snapshot[n] for n, w in task.shared.items() if claimed[n].all() and not self._rates[n].any()
        }
        before = {weight: still[weight] if weight in still else weight.detach().clone() for weight in factors}
        # Where every factor is 0 or 1, this first copy serves for all steps.
        scaled = [weight for weight, factor in factors.items() if (factor * (factor - 1)).any()]

        undone = {weight: 1 - factor for weight, factor in factors.items()}

        def note_weights() -> None:
            if scaled:
                torch._foreach_copy_([before[weight] for weight in scaled], scaled)
            decay.take_over({})  # Only what the method exempts is spared. The rest is part of the update.

        def scale_updates() -> None:
            if stepped := [weight for weight in undone if weight.grad is not None]:
                torch._foreach_lerp_(stepped, [before[w] for w in stepped], [undone[w] for w in stepped])

        moves_claimed = any((claimed[name] & (rate > 0)).any() for name, rate in self._rates.items())
        return Protection([note_weights], [scale_updates], decay, moves_claimed)
