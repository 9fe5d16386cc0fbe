"""Split CIFAR-100 with the paper's ResNet-18, less the weights that only ever multiply padding.

On 32 × 32 images the last stage works on one pixel, so 7.0 of the 11.2 million weights get no gradient and
reach no logit. Without them the network starts and trains the same, at two thirds of the cost.
"""

from dataclasses import replace

import torch
from torch import nn

from adahat_avalanche.experiments.benchmarks import SPLIT_CIFAR100
from adahat_avalanche.experiments.networks import paper_resnet


def cropped_resnet() -> nn.Module:
    network = paper_resnet()
    for layer in network.layer4.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            side = layer.stride[0]  # The one layer with a stride of 2 still reads 2 × 2 pixels.
            live = layer.weight.detach()[:, :, 1 : 1 + side, 1 : 1 + side]
            layer.weight = nn.Parameter(live.clone(memory_format=torch.channels_last))
            layer.kernel_size, layer.padding = (side, side), (0, 0)
    return network


CROPPED_CIFAR100 = replace(SPLIT_CIFAR100, network=cropped_resnet)
