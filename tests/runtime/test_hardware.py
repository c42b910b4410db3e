import subprocess
import sys

import pytest

LAUNCHER = """
import subprocess, sys
held = b"x" * 2**31
subprocess.run([sys.executable, "-c", sys.argv[1]], check=True)
"""
RUN = """
import torch
from lightning_diffusion.runtime.hardware import peak_memory_mb, resident_bytes
before = resident_bytes() / 2**20
len(b"x" * 2**28)
print(peak_memory_mb(torch.device("cpu")) - before)
"""


def test_peak_memory_leaves_out_the_launchers():
    result = subprocess.run([sys.executable, "-c", LAUNCHER, RUN], capture_output=True, text=True, check=True)
    assert float(result.stdout) == pytest.approx(256, abs=32)
