"""The networks that the guarantee is checked on, and real digits in the form that each one reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import timm
import torch
from avalanche.models import MTSimpleCNN, MTSimpleMLP, MTSlimResNet18, SimpleMLP
from timm.models.tiny_vit import TinyVit
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import models
from torchvision.models.convnext import CNBlockConfig


def as_images(digits: Tensor, size: int = 32) -> Tensor:
    return F.interpolate(digits, size=size, mode="bilinear").expand(-1, 3, -1, -1).contiguous()


def as_rows(digits: Tensor) -> Tensor:
    return digits[:, 0]


def as_tokens(digits: Tensor) -> Tensor:
    """Sixteen words, one for each half row: its place, and which of its four pixels are inked."""
    ink = (digits.view(-1, 16, 4) > 0.3).long()
    return 16 * torch.arange(16) + ink @ torch.tensor([1, 2, 4, 8])


class TextClassifier(nn.Module):
    def __init__(self, words: int = 256, width: int = 64) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.zeros(16, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        padding = tokens == 240  # A blank last half row.
        return self.head(
            self.encoder(self.words(tokens) + self.positions, src_key_padding_mask=padding)[:, :15].mean(1)
        )


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], width: int = 128, **options: object) -> None:
        super().__init__()
        self.rnn = kind(8, width, batch_first=True, **options)
        self.head = nn.Linear(width * (1 + self.rnn.bidirectional), 10)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.rnn(rows)[0].mean(1))


class Reusing(nn.Module):
    """Two layers with one weight, and a third that is called twice."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.first = nn.Linear(64, width)
        self.tied, self.twin, self.twice = (nn.Linear(width, width) for _ in range(3))
        self.twin.weight = self.tied.weight
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x.flatten(1)).relu()
        for layer in (self.tied, self.twice, self.twin, self.twice):
            x = x + layer(x).relu()
        return self.head(x)


class HandWritten(nn.Module):
    """Weights that belong to no standard layer."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        shapes = [(64, width), (width, width), (width, width)]
        self.a, self.b, self.c = (nn.Parameter(torch.randn(shape) / shape[0] ** 0.5) for shape in shapes)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = (x.flatten(1) @ self.a).relu()
        x = (x @ self.b.T).relu()
        return self.head(torch.einsum("bi,io->bo", x, self.c).relu())


def chain(*layers: nn.Module, features: int) -> nn.Module:
    steps = [step for layer in layers for step in (layer, nn.ReLU())]
    return nn.Sequential(*steps, nn.Flatten(), nn.Linear(features, 10))


def conv1d() -> nn.Module:
    return chain(nn.Conv1d(8, 128, 3), nn.Conv1d(128, 128, 3), features=128 * 4)


def grouped() -> nn.Module:
    return chain(nn.Conv2d(1, 128, 3), nn.Conv2d(128, 256, 3, groups=2), features=256 * 16)


def transposed() -> nn.Module:
    down, up = nn.Conv2d(1, 128, 4, 2), nn.ConvTranspose2d(128, 128, 2, groups=2)
    return chain(down, up, nn.ConvTranspose2d(128, 64, 3, padding=1), features=64 * 16)


def weight_normalised() -> nn.Module:
    layers = (nn.utils.parametrizations.weight_norm(nn.Linear(*size)) for size in [(64, 512), (512, 512)])
    return chain(nn.Flatten(), *layers, features=512)


def small_vgg() -> nn.Module:
    net = models.VGG(models.vgg.make_layers([32, "M", 64, "M", 128, "M", 128, "M"], True), 10, False)
    net.avgpool = nn.Identity()
    net.classifier = nn.Sequential(nn.Linear(512, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10))
    return net


def small_convnext() -> nn.Module:
    return models.ConvNeXt([CNBlockConfig(48, 96, 2), CNBlockConfig(96, None, 2)], 0.1, num_classes=10)


@dataclass(frozen=True)
class Network:
    build: Callable[[], nn.Module]
    inputs: Callable[[Tensor], Tensor] = as_images
    full_size: Callable[[], nn.Module] | None = None
    """Where `build` makes a smaller one, to train quickly."""


def _ten(build: Callable[..., nn.Module], *args: object, **kwargs: object) -> Callable[[], nn.Module]:
    return partial(build, *args, num_classes=10, **kwargs)


ZOO = {
    "SimpleMLP": Network(partial(SimpleMLP, input_size=64), torch.clone, partial(SimpleMLP, 10, 64, 512, 2)),
    "MTSimpleMLP": Network(partial(MTSimpleMLP, 3 * 32 * 32)),
    "MTSimpleCNN": Network(MTSimpleCNN, partial(as_images, size=16)),
    "MTSlimResNet18": Network(partial(MTSlimResNet18, 10)),
    "ResNet-18": Network(_ten(models.resnet18)),
    "VGG with batch norm": Network(small_vgg, full_size=models.vgg11_bn),
    "DenseNet": Network(_ten(models.DenseNet, 16, (3, 4, 4), 32), full_size=models.densenet121),
    "MobileNet v2": Network(_ten(models.mobilenet_v2)),
    "MobileNet v3": Network(_ten(models.mobilenet_v3_small)),
    "ShuffleNet v2": Network(_ten(models.shufflenet_v2_x1_0)),
    "ConvNeXt": Network(small_convnext, full_size=models.convnext_tiny),
    "ViT": Network(
        _ten(models.VisionTransformer, 32, 8, 3, 4, 96, 192), full_size=_ten(models.vit_b_16, image_size=32)
    ),
    "Swin": Network(
        _ten(models.SwinTransformer, [4, 4], 48, [2, 2], [3, 6], [4, 4]), full_size=models.swin_t
    ),
    "timm RegNetY": Network(_ten(timm.create_model, "regnety_002")),
    "timm TinyViT": Network(
        _ten(TinyVit, embed_dims=(32, 64), depths=(1, 2), num_heads=(2, 4), window_sizes=(4, 4)),
        full_size=_ten(timm.create_model, "tiny_vit_5m_224"),
    ),
    "text transformer": Network(TextClassifier, as_tokens, partial(TextClassifier, 10_000, 128)),
    "1-d convolutions": Network(conv1d, as_rows),
    "grouped convolutions": Network(grouped, torch.clone),
    "transposed convolutions": Network(transposed, torch.clone),
    "tied and called twice": Network(Reusing, torch.clone),
    "LSTM, two layers": Network(partial(Recurrent, nn.LSTM, num_layers=2), as_rows),
    "GRU, bidirectional": Network(partial(Recurrent, nn.GRU, bidirectional=True), as_rows),
    "RNN with ReLU": Network(partial(Recurrent, nn.RNN, 256, nonlinearity="relu"), as_rows),
    "weight normalisation": Network(weight_normalised, torch.clone),
    "hand-written products": Network(HandWritten, torch.clone),
}
