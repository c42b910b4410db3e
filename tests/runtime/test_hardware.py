import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

from lightning_diffusion import UserError
from lightning_diffusion.runtime.hardware import _room_in_cgroups
from lightning_diffusion.runtime.unusable_gpu import refuse_unusable_gpu
from tests.running import command, refusal, series, train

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


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform == "win32", reason="it has a script for NVIDIA's driver")
def test_a_gpu_that_torch_cannot_use_is_refused_unless_the_cpu_is_asked_for(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 4070 (UUID: GPU-1)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for version, cause in ((None, "built without CUDA"), ("13.0", "needs a driver for CUDA 13.0")):
        monkeypatch.setattr(torch.version, "cuda", version)
        for message in (
            refusal(train, tmp_path / "run", "trainer.accelerator=auto"),
            refusal(command, "plan", "recipe=maskdit"),
        ):
            assert "RTX 4070" in message and cause in message and "trainer.accelerator=cpu" in message
    assert series(train(tmp_path / "run", "trainer.max_steps=1"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert len(series(train(tmp_path / "run", "trainer.accelerator=auto", "trainer.max_steps=2"))) == 2


@pytest.mark.parametrize(("capability", "backend"), [((6, 1), "cu126"), ((12, 0), "auto"), ((8, 9), None)])
def test_a_gpu_older_or_newer_than_torchs_kernels_is_refused(capability, backend, monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": capability, "get_device_name": "GPU"}
    for name, answer in {**answers, "get_arch_list": ["sm_75", "sm_86", "sm_90"]}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(UserError, match=f"(?s)no kernels.*backend={backend}") if backend else nullcontext():
        refuse_unusable_gpu()
