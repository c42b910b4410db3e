import pytest
import torch

from tests.conftest import unavailable


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        unavailable("there is no CUDA device")
