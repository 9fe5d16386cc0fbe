"""Read a batch's labels without waiting for the device that they were just sent to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class HostCopies(TorchFunctionMode):
    """Notes which tensors of the current batch were moved from the host, in whatever way it is unpacked."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[Tensor, tuple[Tensor, int]] = {}  # With the moved tensor's count of edits.

    def of(self, tensor: Tensor) -> Tensor:
        """The tensor on the host. One that a plugin has since made or edited has to be fetched."""
        source, edits = self._sources.get(tensor, (None, None))
        return source if source is not None and edits == tensor._version else tensor.cpu()

    @contextmanager
    def watching(self, strategy: Any) -> Iterator[None]:
        """Avalanche has no callback between loading a batch and moving it."""
        unpack = partial(self._unpack, strategy._unpack_minibatch)
        own = vars(strategy).get("_unpack_minibatch")  # A script may have set one on the instance.
        try:
            if strategy.device.type != "cpu":
                strategy._unpack_minibatch = unpack
            yield
        finally:
            vars(strategy).pop("_unpack_minibatch", None)
            if own is not None:
                strategy._unpack_minibatch = own
            self._sources = {}

    def _unpack(self, unpack: Callable[[], None]) -> None:
        self._sources = {}
        with self:
            unpack()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        is_move = function in (Tensor.to, Tensor.cuda) and args[0].is_cpu and args[0].dtype is result.dtype
        if is_move and not result.is_inference():
            self._sources[result] = args[0], result._version
        return result
