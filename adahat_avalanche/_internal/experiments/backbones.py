"""Pretrained networks by their timm or Hugging Face name, each with the inputs that it was trained on."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.scenarios.deprecated.generators import tensors_benchmark
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

_PADDING = -1  # No tokenizer gives it, and some have no padding token.
_USUAL_SIZE = 224


class Normalisation(NamedTuple):
    """What was subtracted from each channel of an image that ran from 0 to 1, and what then divided it."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)


def on_backbone(
    name: str, tasks: CLScenario, normalisation: tuple[Any, Any] | None, image_size: int | None
) -> tuple[CLScenario, Callable[[], nn.Module]]:
    """The tasks as the pretrained network `name` takes them, and what builds it with a fresh head."""
    example = tasks.train_stream[0].dataset[0][0]
    encoder: nn.Module
    if isinstance(example, str):
        if image_size is not None:
            raise ValueError("This benchmark is of text. Leave image_size out.")
        tokenizer, encoder = _text_encoder(name)
        tasks = _tokenised(tasks, tokenizer)
        example = tasks.train_stream[0].dataset[0][0]
    else:
        _check_image(example, normalisation)
        encoder = _image_encoder(name, Normalisation(*normalisation or ()), image_size)
    try:
        with torch.no_grad():
            width = encoder.eval()(example[None]).shape[1]
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{name} cannot read this benchmark's examples ({_first_line(error)}). Choose another network, "
            "or another image_size."
        ) from error
    return tasks, partial(_with_head, encoder, width)


class Classifier(nn.Module):
    def __init__(self, encoder: nn.Module, width: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(width, 2)  # A run gives it the benchmark's classes.

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))


class ImageEncoder(nn.Module):
    """Resizes and renormalises whole batches, on their device, so the data stays small and quick to serve."""

    scale: Tensor
    shift: Tensor

    def __init__(self, net: nn.Module, given: Normalisation, wanted: Normalisation, size: int) -> None:
        super().__init__()
        self.net, self.size = net.to(memory_format=torch.channels_last), size
        mean, std, new_mean, new_std = (torch.tensor(part).view(-1, 1, 1) for part in (*given, *wanted))
        self.register_buffer("scale", std / new_std, persistent=False)
        self.register_buffer("shift", (mean - new_mean) / new_std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-2:] != (self.size, self.size):
            images = nn.functional.interpolate(images, self.size, mode="bicubic", antialias=True)
        return self.net(images * self.scale + self.shift)  # Which makes a grey image one of three channels.


class PooledImage(nn.Module):
    """A Hugging Face model's pooled output, or else its class token."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        takes = inspect.signature(model.forward).parameters
        self.options = {name: True for name in ["interpolate_pos_encoding"] if name in takes}

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.options)
        pooled = output.get("pooler_output")
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


class PooledText(nn.Module):
    """The mean of a Hugging Face model's last states over a text's tokens."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids[:, : int((ids != _PADDING).sum(1).max())]
        real = ids != _PADDING
        states = self.model(input_ids=ids * real, attention_mask=real.long()).last_hidden_state
        return (states * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)


def _with_head(encoder: nn.Module, width: int) -> nn.Module:
    return Classifier(copy.deepcopy(encoder), width).train()


def _check_image(example: Any, normalisation: tuple[Any, Any] | None) -> None:
    if not isinstance(example, Tensor) or example.ndim != 3 or len(example) not in (1, 3):
        raise ValueError(
            "A pretrained network takes strings, or images as tensors of 1 or 3 channels × height × width. "
            "This benchmark's examples are neither: give it a network of its own."
        )
    if normalisation is None and not 0 <= example.min() <= example.max() <= 1:
        raise ValueError(
            "This benchmark's images do not run from 0 to 1, and a pretrained network has to undo that. "
            "Give the Benchmark their normalisation=(mean, std)."
        )


def _image_encoder(name: str, given: Normalisation, size: int | None) -> ImageEncoder:
    import timm

    if short := _timm_name(name):
        with _loading(name):
            config: Any = timm.get_pretrained_cfg(short)
            size = size or config.input_size[-1]
            resized: dict[str, Any] = {"img_size": size} if config.fixed_input_size else {}
            net = timm.create_model(short, pretrained=True, num_classes=0, **resized)
        return ImageEncoder(net, given, Normalisation(config.mean, config.std), size)
    model = _hugging_face_model(name, "vision_model", "pixel_values")
    with _loading(name):
        processor = _transformers().AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    sides = dict(getattr(processor, "crop_size", None) or processor.size)
    size = size or sides.get("height") or sides.get("shortest_edge") or _USUAL_SIZE
    wanted = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0] * 3, [1.0] * 3)
    return ImageEncoder(PooledImage(model), given, Normalisation(*wanted), size)


def _timm_name(name: str) -> str | None:
    """Only from timm's own registry: given a path or an address, timm would load what is there."""
    import timm

    short = name.removeprefix("timm/")
    return short if timm.is_model(short) and ":" not in short else None


def _text_encoder(name: str) -> tuple[Any, PooledText]:
    if _timm_name(name):
        raise _does_not_read(name, "text")
    model = _hugging_face_model(name, "text_model", "input_ids")
    with _loading(name):
        tokenizer = _transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return tokenizer, PooledText(model)


def _hugging_face_model(name: str, tower: str, input_name: str) -> nn.Module:
    """`tower` names the part to take of a model that, like CLIP, reads both images and text."""
    transformers = _transformers()
    with _loading(name):
        # On a GPU, its kernels would be code from the hub, fetched anew as training and tests alternate.
        model = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, use_kernels=False
        ).float()
    model = getattr(model, tower, model.get_encoder() if model.config.is_encoder_decoder else model)
    if input_name not in inspect.signature(model.forward).parameters:
        raise _does_not_read(name, "text" if input_name == "input_ids" else "images")
    if isinstance(getattr(model, "pooler", None), nn.Module) and list(model.pooler.parameters()):
        model.pooler = None  # It belongs to the pretraining's head, and many checkpoints leave it untrained.
    return model


def _does_not_read(name: str, kind: str) -> ValueError:
    return ValueError(f"This benchmark is of {kind}, which {name} does not read. Choose another network.")


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ModuleNotFoundError(
            "A network that is not one of timm's needs Transformers: pip install 'adahat-avalanche[hf]'."
        ) from error
    return transformers


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's HTTP library has errors of its own.
        raise ValueError(
            f"Could not load the network {name!r} ({_first_line(error)}). Check the connection and the name: "
            "one from timm.list_pretrained(), or a Hugging Face model's name or folder."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _tokenised(tasks: CLScenario, tokenizer: Any) -> CLScenario:
    def tensors(dataset: Any) -> tuple[Tensor, Tensor]:
        texts = [dataset[place][0] for place in range(len(dataset))]
        ids = [torch.tensor(row).long() for row in tokenizer(texts, truncation=True)["input_ids"]]
        return pad_sequence(ids, batch_first=True, padding_value=_PADDING), torch.tensor([*dataset.targets])

    train, test = ([part.dataset for part in stream] for stream in (tasks.train_stream, tasks.test_stream))
    labels = [dataset.targets_task_labels[0] for dataset in train]
    parts = [*map(tensors, train + test)]
    longest = max(ids.shape[1] for ids, _ in parts)  # Of all tasks, since a batch may mix them.
    parts = [(nn.functional.pad(ids, (0, longest - ids.shape[1]), value=_PADDING), y) for ids, y in parts]
    return tensors_benchmark(parts[: len(train)], parts[len(train) :], task_labels=labels)
