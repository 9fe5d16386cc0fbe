"""What `adahat run --benchmark permuted-mnist` does, written with Avalanche's `Naive` alone."""

import torch
from avalanche.benchmarks import PermutedMNIST
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

benchmark = PermutedMNIST(20, return_task_id=True, seed=0)
hidden = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 100), nn.ReLU(), nn.Linear(100, 64), nn.ReLU()]
net = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))
strategy = Naive(
    model=net,
    optimizer=torch.optim.Adam(net.parameters(), lr=1e-3, fused=True),
    train_mb_size=128,
    train_epochs=2,
    eval_mb_size=500,
    evaluator=EvaluationPlugin(accuracy_metrics(experience=True)),
)
for seen, experience in enumerate(benchmark.train_stream, start=1):
    strategy.train(experience)
    print(strategy.eval(benchmark.test_stream[:seen]))
