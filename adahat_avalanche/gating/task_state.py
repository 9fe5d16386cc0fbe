"""What a finished task keeps for itself."""

from collections.abc import Mapping

from torch import Tensor, nn

from adahat_avalanche.equations import binary_attention


class Copies(nn.Module):
    """Copies of some of a network's tensors, as buffers, where no optimizer can reach them."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer("/" + name.replace(".", "/"), tensor.detach().clone())

    def tensors(self) -> dict[str, Tensor]:
        return {self.name_of(key): tensor for key, tensor in self._buffers.items() if tensor is not None}

    @staticmethod
    def name_of(key: str) -> str:
        return key[1:].replace("/", ".")


class TaskState(nn.Module):
    """A task's gate embedding, live rows and tuning, and its copy of everything that is not shared."""

    embedding: Tensor
    rows: Tensor
    tuning: Tensor | None
    no_input: Tensor | None  # A batch of no examples, which keeps the inputs' shape and type.

    def __init__(
        self, embedding: Tensor, rows: Tensor, tuning: Tensor | None, own: Mapping[str, Tensor]
    ) -> None:
        super().__init__()
        self.register_buffer("embedding", embedding.detach().clone())
        self.register_buffer("rows", rows)
        self.register_buffer("tuning", None if tuning is None else tuning.detach().clone())
        self.register_buffer("no_input", None)
        self.own = Copies(own)

    @property
    def units(self) -> Tensor:
        return binary_attention(self.embedding)
