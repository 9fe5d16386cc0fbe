"""Some of the batches that a task trained on, which are kept until it is finished."""

import torch
from torch import Tensor

from adahat_avalanche._internal.structure.calls import Call

_MOST_EXAMPLES, _MOST_BYTES = 1024, 2**27
_FEW_EXAMPLES = 24  # Enough to find and check a task's live rows, and quick on a large network.


class BatchSample:
    """Batches from evenly spaced steps, however many steps there turn out to be."""

    def __init__(self, *batches: Call) -> None:
        self.batches = list(batches)
        self.steps, self._stride = 0, 1
        self._sizes: list[tuple[int, int]] = []  # The examples and bytes of each batch that a step left.

    @property
    def wants_next(self) -> bool:
        return (self.steps + 1) % self._stride == 0

    def count(self, batch: Call | None) -> None:
        """Count a step, and keep its batch if it was wanted. The first replaces those from the start."""
        self.steps += 1
        if batch is not None:
            self.batches = [*self.batches, batch] if self.steps > 1 else [batch]
            self._sizes.append((batch.size, sum(t.numel() * t.itemsize for t in batch.tensors)))
            examples, size = map(sum, zip(*self._sizes, strict=True))
            if len(self.batches) > 3 and (examples > _MOST_EXAMPLES or size > _MOST_BYTES):
                self.batches, self._sizes = self.batches[::2], self._sizes[::2]
                self._stride *= 2

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BatchSample, ()  # A copied or pickled model holds no training examples.

    def on(self, device: torch.device) -> list[Call]:
        return [batch.map(lambda tensor: tensor.to(device, copy=True)) for batch in self.batches]

    def few(self, device: torch.device) -> list[Call]:
        """Two or more, if there are that many, with a few examples between them."""
        wanted = max(2, _FEW_EXAMPLES // self.batches[0].size)
        return BatchSample(*self.batches[:: max(1, len(self.batches) // wanted)][:wanted]).on(device)

    def empty_batch(self) -> Tensor | None:
        """A batch of no examples, if the input is one tensor."""
        match self.batches:
            case [Call((Tensor() as x,), kwargs), *_] if not kwargs:
                return x.new_empty(0, *x.shape[1:])
        return None
