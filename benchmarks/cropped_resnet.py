"""Split CIFAR-100 with the paper's ResNet-18, less the weights that only ever multiply padding.

On 32 × 32 images the last stage works on one pixel, so 7.0 of the 11.2 million weights get no gradient and
reach no logit. Without them the network starts and trains the same, at two thirds of the cost.
"""

from dataclasses import replace

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from adahat_avalanche._internal.experiments.benchmarks import SPLIT_CIFAR100
from adahat_avalanche._internal.experiments.networks import paper_resnet


def cropped_resnet() -> nn.Module:
    return _cropped(paper_resnet())


def narrow_resnet(channels: int) -> nn.Module:
    """The same with `channels` in place of the first stage's 64."""
    network = paper_resnet()
    network.inplanes = channels
    network.conv1, network.bn1 = nn.Conv2d(3, channels, 7, 2, 3, bias=False), nn.BatchNorm2d(channels)
    for stage in range(4):
        layer = network._make_layer(BasicBlock, channels << stage, 2, stride=min(stage + 1, 2))
        setattr(network, f"layer{stage + 1}", layer)
    network.fc = nn.Linear(8 * channels, 5)
    return _cropped(network.to(memory_format=torch.channels_last))


def _cropped(network: nn.Module) -> nn.Module:
    for layer in network.layer4.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            side = layer.stride[0]  # The one layer with a stride of 2 still reads 2 × 2 pixels.
            live = layer.weight.detach()[:, :, 1 : 1 + side, 1 : 1 + side]
            layer.weight = nn.Parameter(live.clone(memory_format=torch.channels_last))
            layer.kernel_size, layer.padding = (side, side), (0, 0)
    return network


CROPPED_CIFAR100 = replace(SPLIT_CIFAR100, network=cropped_resnet)
