"""The networks that a model folder can start from, and the input that each wants."""

from itertools import pairwise
from typing import Any

import huggingface_hub
import timm
import torch
from torch import nn

from adahat_avalanche._internal.images.catalog import SMALL, Catalog

_SMALL_WIDTHS = (3, 48, 96, 192, 256)
_SMALL_SIZES = (32, 64)
# A pretrained network shrinks its input 32 times, so it sees too little of a tiny image as it is.
_PRETRAINED_SIZES = (64, 160)
# DINOv2 was trained on crops of many sizes, and at timm's 518 pixels it is 30 times as slow as at this.
_DINOV2_SIZE = 98
_HUB_SECONDS = 10


def new_catalog(backbone: str, size: int | None, expected_tasks: int | None, image_side: int) -> Catalog:
    """The settings of a new model. Unless a `size` is given, it follows the images' own."""
    if backbone == SMALL:
        return Catalog(
            SMALL, size or _within(_SMALL_SIZES, image_side), [0.5] * 3, [0.25] * 3, expected_tasks
        )
    config = timm_config(backbone)
    usual = config.input_size[-1] if config.fixed_input_size else _within(_PRETRAINED_SIZES, image_side)
    if _is_dinov2(backbone):
        usual = _DINOV2_SIZE
    elif config.fixed_input_size and size not in (None, usual):
        raise ValueError(f"{backbone} takes images of {usual} pixels only. Leave --size out.")
    return Catalog(backbone, size or usual, list(config.mean), list(config.std), None)


def _is_dinov2(backbone: str) -> bool:
    return "_dinov2" in backbone


def _within(sizes: tuple[int, int], side: int) -> int:
    return min(max(32 * round(side / 32), sizes[0]), sizes[1])


def timm_config(name: str) -> Any:
    """Only for a name in timm's own registry: given a path or an address, timm would load what is there."""
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) and ":" not in name else None
    except RuntimeError:  # The architecture is known, and the tag is not.
        config = None
    if config is None or not config.has_weights:
        raise ValueError(
            f"timm has no pretrained model {name!r}. Give --backbone a name from timm.list_pretrained(), "
            f"or {SMALL}."
        )
    return config


def build(catalog: Catalog, download: bool) -> nn.Module:
    """The network, with its pretrained weights if they are to be downloaded and not loaded afterwards."""
    net = _timm_network(catalog, download) if catalog.pretrained else _small_network()
    return net.to(memory_format=torch.channels_last)  # Up to twice as fast.


def _timm_network(catalog: Catalog, download: bool) -> nn.Module:
    config = timm_config(catalog.backbone)
    shape: dict[str, Any] = {"num_classes": 2} | (
        {"img_size": catalog.size} if _is_dinov2(catalog.backbone) else {}
    )
    if not download:
        return timm.create_model(catalog.backbone, **shape)
    try:
        _require_within_reach(config)
        return timm.create_model(catalog.backbone, pretrained=True, **shape)
    except Exception as error:  # The hub's HTTP library has errors of its own.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConnectionError(
            f"Could not download {catalog.backbone} ({cause}). Check the connection, or give --backbone "
            f"{SMALL}, which learns from scratch and needs no download."
        ) from error


def _require_within_reach(config: Any) -> None:
    """Ask once: without a connection, the download itself goes on trying for a long time."""
    file = config.hf_hub_filename or "model.safetensors"
    if config.hf_hub_id and not huggingface_hub.try_to_load_from_cache(config.hf_hub_id, file):
        address = huggingface_hub.hf_hub_url(config.hf_hub_id, config.hf_hub_filename or "config.json")
        huggingface_hub.get_hf_file_metadata(address, timeout=_HUB_SECONDS)


def _small_network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(_SMALL_WIDTHS):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_SMALL_WIDTHS[-1], 2))
