import subprocess
import sys

import pytest

from lightning_diffusion.runtime.hardware import _room_in_cgroups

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


@pytest.mark.slow
def test_peak_memory_leaves_out_the_launchers():
    result = subprocess.run([sys.executable, "-c", LAUNCHER, RUN], capture_output=True, text=True, check=True)
    assert float(result.stdout) == pytest.approx(256, abs=32)


def test_a_jobs_room_counts_all_of_its_processes_but_not_the_cache_of_files(tmp_path):
    files = {"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/step/memory.max": "max"}
    job = {"max": "128", "current": "126", "stat": "anon 110\nshmem 6\nactive_file 4\ninactive_file 6\n"}
    for name, text in {**files, **{f"sys/fs/cgroup/job/memory.{key}": text for key, text in job.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(_room_in_cgroups(tmp_path)) == [12]
