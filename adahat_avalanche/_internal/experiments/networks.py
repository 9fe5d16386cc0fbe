"""The paper's networks, and the wrapper that gives a network one head per task."""

from itertools import pairwise

import torch
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from torch import Tensor, nn
from torchvision.models import resnet18


def paper_mlp(inputs: int) -> nn.Module:
    """Hidden layers of 256, 100 and 64 units, and ten classes."""
    network = nn.Sequential(nn.Flatten())
    for width_in, width_out in pairwise([inputs, 256, 100, 64]):
        network.extend([nn.Linear(width_in, width_out), nn.ReLU()])
    return network.append(nn.Linear(64, 10))


def paper_resnet() -> nn.Module:
    """torchvision's ResNet-18 with five classes, laid out channels-last, which convolves faster."""
    return resnet18(num_classes=5).to(memory_format=torch.channels_last)


def last_linear(network: nn.Module) -> tuple[str, nn.Linear]:
    linear = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if not linear or linear[-1][1] is network:
        raise ValueError(
            f"{type(network).__name__} has no final nn.Linear layer to turn into one head per task. "
            "End the network with one, or give an Avalanche multi-task model."
        )
    return linear[-1]


class MultiHeadNetwork(MultiTaskModule):
    """A single-head network whose last linear layer has become a `MultiHeadClassifier`.

    Unlike Avalanche's multi-task models, it runs the backbone once however many heads are asked for, and
    never lets the padding of a smaller head win a prediction.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        name, head = last_linear(network)
        network.set_submodule(name, nn.Identity())
        self.backbone = network
        self.classifier = MultiHeadClassifier(head.in_features)

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Tensor | dict[int, Tensor]:
        if not isinstance(task_labels, Tensor):
            return super().forward(x, task_labels)
        features = self.backbone(x)
        tasks, head_of_example = task_labels.unique(return_inverse=True)
        logits = [self.classifier(features, task) for task in tasks.tolist()]
        if len(logits) == 1:
            return logits[0]
        padded = nn.utils.rnn.pad_sequence([head.T for head in logits], False, self.classifier.mask_value)
        return padded[:, head_of_example, torch.arange(len(x))].T

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return self.classifier(self.backbone(x), task_label)

    def forward_all_tasks(self, x: Tensor) -> dict[int, Tensor]:
        return self.classifier.forward_all_tasks(self.backbone(x))


def with_task_heads(network: nn.Module) -> nn.Module:
    """`network` as a multi-task model whose predictions for a task come from that task's classes alone."""
    if not isinstance(network, MultiTaskModule):
        return MultiHeadNetwork(network)
    network.register_forward_pre_hook(_label_as_int)
    return network


def _label_as_int(network: nn.Module, args: tuple) -> tuple:
    # Given a tensor of task labels, Avalanche pads a smaller head's logits with zeros, which can win.
    if len(args) == 2 and isinstance(args[1], Tensor) and len(args[1].unique()) == 1:
        return args[0], int(args[1][0])
    return args


def shared_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    """The trainable parameters outside the heads."""
    heads = (module for module in network.modules() if isinstance(module, MultiHeadClassifier))
    own = {parameter for head in heads for parameter in head.parameters()}
    return {name: p for name, p in network.named_parameters() if p.requires_grad and p not in own}
