import torch

from adahat_avalanche._internal.experiments.networks import paper_resnet
from benchmarks.cropped_resnet import cropped_resnet


def test_the_cropped_resnet_starts_and_trains_as_the_papers():
    x, y, outputs = torch.randn(8, 3, 32, 32, dtype=torch.float64), torch.arange(8) % 5, []
    for network in (paper_resnet, cropped_resnet):
        torch.manual_seed(0)
        net = network().double()
        torch.nn.functional.cross_entropy(net(x), y).backward()
        torch.optim.SGD(net.parameters(), 0.01).step()
        outputs.append(net(x))
    torch.testing.assert_close(*outputs)
