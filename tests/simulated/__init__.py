"""A simulated `cuda:0` for machines without a driver. It takes over its process for good, and needs torch's CUDA build.

It shows mixed devices, host waits, CUDA's autocast rules and the bytes that tensors take. It says nothing of real
kernels' rounding or speed, the allocator's gaps, or NCCL.
"""

import os
import sys

import pytest
import torch

needs_cuda_build = pytest.mark.skipif(
    not (sys.platform == "linux" and torch.version.cuda) and "CI" not in os.environ,
    reason="the simulated GPU needs torch's CUDA build on Linux",
)
needs_real_gpu = pytest.mark.skipif("SIMULATED_GPU" in os.environ, reason="the simulated GPU has no compiler or NCCL")


def simulate(values=True, capability=(9, 0)):
    """Without `values`, tensors have only shapes, so a model of any size fits."""
    from tests.simulated import driver, product, tensors

    driver.pretend(capability)
    tensors.install(values)
    product.adapt(values)
