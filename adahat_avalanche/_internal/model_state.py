"""The hooks that put a `GatedModel`'s tasks into its `state_dict`, and take them out again."""

from typing import Any

from torch import Tensor

from adahat_avalanche._internal.migrations import migrated
from adahat_avalanche._internal.randomness import preserved_randomness
from adahat_avalanche._internal.structure.plan import Plan
from adahat_avalanche._internal.tasks import state_format
from adahat_avalanche._internal.tasks.state_format import HEADER, STATE_FORMAT

_UNREGISTERED = "tasks.", "training.", "origin.", "pretrained_weights.", HEADER


def complete(model: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    pretrained = model.pretrained_parts.names
    header = {"format": STATE_FORMAT, "pretrained": pretrained, "infers_tasks": model.infers_tasks}
    header |= {"plan": None, "tasks": [], "training": None}
    if model.has_gates:
        of_tasks, tensors = state_format.dump(model.store)
        header |= of_tasks
        state.update({prefix + key: tensor for key, tensor in tensors.items()})
    state[prefix + HEADER] = state_format.encode(header)


def prepare_to_load(
    model: Any, whole: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *_: Any
) -> None:
    """Load what no module registers, and leave in `whole` what PyTorch is to load."""
    state = {key.removeprefix(prefix): whole.pop(key) for key in list(whole) if key.startswith(prefix)}
    of_network = {f"net.{key}": value for key, value in state.items()}
    if HEADER not in state and of_network.keys() & model.net.state_dict(prefix="net.").keys():
        if model.known_train_tasks_labels:
            raise ValueError(
                "This is the state of the bare network, and would overwrite the weights of the model's "
                "tasks. Load it before training, or load a `state_dict` of `strategy.model`."
            )
        state = of_network
    elif model.has_gates and model.store.version.transaction:
        state = _for_working_copy(model, state)
    elif HEADER in state:
        state = _load_tasks(model, state)
    else:
        missing.append(prefix + HEADER)
    whole.update({prefix + key: value for key, value in state.items() if not key.startswith(_UNREGISTERED)})


def _load_tasks(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    header, state = migrated(state_format.decode(state[HEADER]), state, model.net)
    state_format.require_fit(model.net, model.store.network.plan if model.has_gates else None, header, state)
    model.pretrained_parts.names, model.infers_tasks = header["pretrained"], header["infers_tasks"]
    if header["plan"] is None:
        return state
    with preserved_randomness():
        if not model.has_gates:
            model.follow_plan(Plan.from_dict(header["plan"]))
    state_format.restore(model.store, header, state)
    # Of an Avalanche classifier, only the one linear layer counts. Its other parts differ with its past.
    network = model.store.network
    head, linear = f"net.{network.plan.head_name}.", [f"net.{name}" for name in network.head_names]
    return _task_tensors(model) | {k: t for k, t in state.items() if k in linear or not k.startswith(head)}


def _for_working_copy(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """While `train` runs, a plugin loads into the working copy, as early stopping does, and no further."""
    labels = {int(key.split(".")[1]) for key in state if key.startswith("tasks.")}
    if unknown := sorted(labels - model.store.version.labels):
        raise ValueError(
            f"This state has tasks {unknown}, which cannot be added while the model trains. Use "
            "`strategy.load`, or load it into a new GatedModel."
        )
    kept = {
        key: t for key, t in _task_tensors(model).items() if key not in state or state[key].shape != t.shape
    }
    fitting = {key: t for key, t in state.items() if not key.startswith("method_state.")}
    names = model.method_state.state_dict(prefix="method_state.")
    return fitting | {key: state[key] for key in names if key in state} | kept


def _task_tensors(model: Any) -> dict[str, Tensor]:
    """The entries of the state that differ in shape from task to task: the head's, and the method's."""
    tensors, head = model.method_state.state_dict(prefix="method_state."), model.store.network.plan.head
    return tensors | (
        model.net.get_submodule(head.name).state_dict(prefix=f"net.{head.name}.") if head else {}
    )
