import copy

import pytest
import torch
from torch import nn

from adahat_avalanche._internal.kernels.centre_tap import use_centre_taps


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", [1, 2])
def test_it_gives_the_outputs_and_gradients_of_the_convolution(layout, side):
    convolutions = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 6, 3, stride=2, padding=1)
    plain = nn.Sequential(*convolutions).to(memory_format=layout)
    quick, x = copy.deepcopy(plain), torch.randn(5, 3, side, side)
    use_centre_taps(quick.modules())

    def outputs_and_gradients(net):
        return net(x), torch.autograd.grad(net(x).square().sum(), list(net.parameters()))

    assert ("Convolution" in quick[0](x).grad_fn.name()) == (side > 1)
    torch.testing.assert_close(outputs_and_gradients(copy.deepcopy(quick)), outputs_and_gradients(plain))
