"""An example or a batch is a nest of tuples, lists and dictionaries. A path leads to one of its fields."""

from collections.abc import Sequence
from typing import Any

from adahat_avalanche._internal.data.nesting import Unrecognised

Path = tuple[int | str, ...]


def by_field(examples: Sequence[Any]) -> dict[Path, Sequence[Any]]:
    """For each field, its values in all the examples."""
    first = examples[0]
    keys: Sequence[Any]
    if type(first) is dict:
        # Avalanche writes the task label into each dictionary that it fetches, so only some may have one.
        keys = [key for key in first if all(key in example for example in examples)]
        regular = all(type(key) is str for key in keys)
    elif type(first) in (tuple, list):
        keys, regular = range(len(first)), len(set(map(len, examples))) == 1
    else:
        return {(): examples}
    if not keys or not regular:
        raise Unrecognised("The examples do not all have the same numbered or named fields.")
    return {
        (key, *path): values
        for key in keys
        for path, values in by_field([example[key] for example in examples]).items()
    }


def nested(fields: dict[Path, Any]) -> Any:
    """The batch that has these fields. As in `default_collate`, numbered ones make a list."""
    if () in fields:
        return fields[()]
    members: dict[int | str, dict[Path, Any]] = {}
    for path, value in fields.items():
        members.setdefault(path[0], {})[path[1:]] = value
    batch = {key: nested(member) for key, member in members.items()}
    return list(batch.values()) if 0 in batch else batch
