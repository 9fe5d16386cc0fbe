import gc

import pytest
import torch

if not torch.accelerator.is_available():
    # Each `torch.manual_seed` would format the whole stack, in case one of these devices starts later.
    torch.cuda.manual_seed_all = torch.xpu.manual_seed_all = torch.mtia.manual_seed_all = lambda seed: None


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks through all of PyTorch.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch.set_num_threads(1)
    torch.manual_seed(0)
