from functools import partial

import pytest
import torch
from avalanche.benchmarks.scenarios.deprecated.generators import dataset_benchmark, tensors_benchmark
from avalanche.models import MTSimpleMLP

from adahat_avalanche import independent_accuracy, joint_accuracy, permuted_digits, random_accuracy
from adahat_avalanche._internal.experiments.networks import paper_mlp

NETWORKS = [partial(paper_mlp, 64), partial(MTSimpleMLP, input_size=64, hidden_size=128)]


@pytest.mark.parametrize("network", NETWORKS, ids=["single-head", "multi-task"])
@pytest.mark.parametrize("reference", [joint_accuracy, independent_accuracy])
def test_a_trained_reference_knows_every_task(reference, network):
    accuracies = reference(permuted_digits(4), network, tasks=3, epochs=3, batch_size=64, lr=0.005)
    assert len(accuracies) == 3
    assert min(accuracies) > 0.85


def test_an_independent_model_does_not_depend_on_the_other_tasks():
    def second_task(first_seed):
        pair = [permuted_digits(2, first_seed), permuted_digits(2)]
        train = [benchmark.train_stream[task].dataset for task, benchmark in enumerate(pair)]
        return independent_accuracy(dataset_benchmark(train, train), NETWORKS[0])[1]

    assert second_task(first_seed=1) == second_task(first_seed=2)


def test_a_random_guess_follows_the_training_sets_proportions():
    x = torch.zeros(4, 1)
    train, test = [(x, torch.tensor([0, 0, 0, 1]))], [(x, torch.tensor([0, 1, 1, 1]))]
    assert random_accuracy(tensors_benchmark(train, test, task_labels=[0])) == [3 / 4 * 1 / 4 + 1 / 4 * 3 / 4]
