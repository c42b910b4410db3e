"""This machine's devices, memory and numerical settings."""

import ctypes
import gc
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from lightning_diffusion.distributed.placement import Placement, threads_per_process
from lightning_diffusion.errors import UserError
from lightning_diffusion.runtime.unusable_gpu import refuse_unusable_gpu


def device_type(accelerator: str, placement: Placement) -> str:
    """Returns `cuda`, `mps` or `cpu`, after checking that the devices that `placement` needs are available."""
    if accelerator in ("auto", "gpu", "cuda"):
        refuse_unusable_gpu()
    available = [
        *(["cuda"] if torch.cuda.is_available() else []),
        *(["mps"] if torch.backends.mps.is_available() else []),
        "cpu",
    ]
    chosen = available[0] if accelerator in ("auto", "gpu") else accelerator
    if chosen not in available or (accelerator, chosen) == ("gpu", "cpu"):
        raise UserError(
            f"trainer.accelerator={accelerator} is not available. This machine has: {', '.join(available)}."
        )
    needed = max(placement.gpus) + 1 if placement.gpus else placement.devices
    visible = {"cuda": torch.cuda.device_count(), "mps": 1, "cpu": 0 if placement.gpus else needed}[chosen]
    if needed > visible:
        hint = " Under SLURM, ask with --gpus-per-node, not --gpus-per-task." if placement.launcher == "slurm" else ""
        raise UserError(f"trainer.devices needs {needed} GPUs on this node, and this process can see {visible}.{hint}")
    return chosen


def has_bf16(device: str) -> bool:
    """Returns whether the device supports bf16 in hardware. Emulated bf16 can be 60 times as slow as fp32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def share_cores(placement: Placement) -> None:
    """Divides the CPU cores among a node's ranks, each of which would otherwise use them all."""
    if placement.devices > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads_per_process(placement.devices))


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory, so that each step does not page-fault again on all of its activations."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Suspends full garbage collections, which would rescan every example while a large dataset is indexed."""
    thresholds = gc.get_threshold()
    gc.set_threshold(10_000, 10, 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def allow_tf32(allowed: bool) -> None:
    # These affect only CUDA. `set_float32_matmul_precision` would also lower the precision on some CPUs.
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def without_tf32() -> Iterator[None]:
    allowed = torch.backends.cuda.matmul.allow_tf32
    allow_tf32(False)
    try:
        yield
    finally:
        allow_tf32(allowed)


def peak_memory_mb(device: torch.device) -> float:
    """Returns the peak memory in MiB: that of tensors on a GPU, or else the process's peak resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    # On Linux, getrusage starts from the peak of the process that launched this one, such as a notebook.
    if sys.platform == "linux" and (own := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())):
        return int(own[1]) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def spare_bytes(processes: int) -> int:
    """Returns the host memory that each of this node's `processes` could still take, within the job's cgroup limits."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()]) // processes


def _room_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """Yields the bytes left under each cgroup memory limit. The page cache is reclaimable, so it counts as free."""
    own = root / "proc/self/cgroup"
    for controller, group in re.findall(r"(?m)^\d+:(memory|):(/.*)$", own.read_text() if own.exists() else ""):
        limit, usage, total = ("limit_in_bytes", "usage_in_bytes", "total_") if controller else ("max", "current", "")
        for level in (Path(group), *Path(group).parents):
            folder = root / f"sys/fs/cgroup/{controller}{level}"
            with suppress(OSError, ValueError):  # Without a limit it says "max".
                room = int((folder / f"memory.{limit}").read_text()) - int((folder / f"memory.{usage}").read_text())
                cached = re.findall(rf"(?m)^{total}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text())
                yield room + sum(map(int, cached))
