import pytest
import torch
from torch import nn

from adahat_avalanche import GatedModel


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", [1, 2])
def test_quick_kernels_give_the_logits_and_gradients_of_the_plain_ones(layout, side):
    convolutions = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 6, 3, stride=2, padding=1)
    net = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(6, 3)).to(memory_format=layout)
    x = torch.randn(5, 3, side, side)
    model = GatedModel(net, x)
    model.begin_task(0, range(3))

    def logits_and_gradients():
        logits = model(x, 0)
        return logits, torch.autograd.grad(logits.square().sum(), list(net[:3].parameters()))

    kernels = []
    net[0].register_forward_hook(lambda layer, inputs, output: kernels.append(output.grad_fn.name()))
    with model.backbone.quick_kernels():
        quick = logits_and_gradients()
    assert ("Convolution" in kernels[0]) == (side > 1)
    torch.testing.assert_close(quick, logits_and_gradients())
