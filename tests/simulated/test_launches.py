import pytest

from tests.forks import in_a_fork
from tests.simulated import needs_cuda_build

pytestmark = [pytest.mark.slow, pytest.mark.quality, needs_cuda_build]


def counted(name):
    from tests.simulated.launches import count

    return count(name)


def test_compiling_halves_the_bytes_that_maskdit_moves_outside_products():
    eager, compiled = in_a_fork(counted, "maskdit_imagenet256", HF_HUB_OFFLINE="1")
    products = (28 + 8) * (5 * 3 + 2)  # In each block, five linear layers and attention, forward and backward.
    assert products < compiled["launches"] < 0.6 * eager["launches"]
    assert 0 < compiled["bytes"] < 0.5 * eager["bytes"]
