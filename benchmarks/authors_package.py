"""AdaHAT on our Permuted MNIST tasks, trained by its authors' own package.

    pip install clarena==1.1.0    # beside this library, in an environment of its own
    python benchmarks/authors_package.py --seeds 0 1 2

Networks, losses and training steps are clarena's, run by Lightning as in its own pipeline. To save time, a
task is tested only when learned and at the end. The runs are stored in benchmarks/results/mnist-authors.
"""

import argparse
import json
import logging
from functools import partial
from importlib.metadata import version
from pathlib import Path

import lightning
import torch
from clarena import backbones, cl_algorithms
from clarena.heads import HeadsTIL

from adahat_avalanche._internal.data import batches
from adahat_avalanche._internal.experiments.benchmarks import PERMUTED_MNIST

RESULTS = Path(__file__).parent / "results" / "mnist-authors"
SETTINGS = PERMUTED_MNIST.settings
LAYERS = {"input_dim": 28 * 28, "hidden_dims": [256, 100], "output_dim": 64}
GATES = {"s_max": 400, "clamp_threshold": 50, "mask_sparsity_reg_factor": 0.1}


class MasksByNumberOrText(dict):
    """clarena's AdaHAT stores a task's mask under 1, and then asks for "1"."""

    def __missing__(self, task: str) -> dict:
        return self[int(task)]


def adahat() -> cl_algorithms.AdaHAT:
    backbone = backbones.HATMaskMLP(**LAYERS, gate="sigmoid")
    backbone.masks = MasksByNumberOrText()
    return cl_algorithms.AdaHAT(backbone, HeadsTIL(64), "adahat", adjustment_intensity=1e-6, **GATES)


def in_memory(experience) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels, _ = next(iter(batches(experience.dataset, len(experience.dataset))))
    return images, labels


@torch.no_grad()
def accuracy(model: cl_algorithms.CLAlgorithm, task: int, experience) -> float:
    images, labels = in_memory(experience)
    logits = model.eval()(images, stage="test", task_id=task)[0]
    model.train()
    return round((logits.argmax(dim=1) == labels).double().mean().item(), 4)


def train(seed: int) -> dict:
    scenario = PERMUTED_MNIST.scenario(SETTINGS["tasks"], seed)
    torch.manual_seed(seed)
    model = adahat()
    adam = partial(torch.optim.Adam, lr=1e-3, fused=True)
    tests, learned = dict(enumerate(scenario.test_stream, start=1)), []
    for task, experience in enumerate(scenario.train_stream, start=1):
        examples = torch.utils.data.TensorDataset(*in_memory(experience))
        order = torch.utils.data.RandomSampler(examples)
        sampler = torch.utils.data.BatchSampler(order, SETTINGS["batch_size"], drop_last=False)
        model.setup_task_id(task, num_classes=10, optimizer=adam, lr_scheduler=None)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=SETTINGS["epochs"], barebones=True)
        trainer.fit(model, torch.utils.data.DataLoader(examples, batch_size=None, sampler=sampler))
        learned.append(accuracy(model, task, tests[task]))
        print(f"Seed {seed}, task {task}: {learned[-1]:.2%}", flush=True)
    final = [accuracy(model, task, experience) for task, experience in tests.items()]
    return {
        "versions": {name: version(name) for name in ("clarena", "torch")},
        "learned": learned,
        "final": final,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    RESULTS.mkdir(exist_ok=True)
    for seed in arguments.seeds:
        if not (path := RESULTS / f"adahat-seed-{seed}.json").exists():
            path.write_text(json.dumps(train(seed)) + "\n")


if __name__ == "__main__":
    main()
