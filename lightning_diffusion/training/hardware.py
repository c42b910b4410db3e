"""Choosing devices and precision."""

import logging
import sys
from typing import Any

import torch
from lightning.pytorch.plugins import MixedPrecision, Precision

from lightning_diffusion.errors import UserError, suggestion

log = logging.getLogger(__name__)

_SPELLINGS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed", "fp32": "32-true", "fp16": "16-mixed"}
_PRECISIONS = ("auto", "32-true", "bf16-mixed", "16-mixed")


def device_type(accelerator: str) -> str:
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
    return chosen


def resolve_precision(precision: Any, device: str) -> str:
    """`auto` is bf16 on GPUs that have it, scaled fp16 on older ones, and fp32 elsewhere."""
    name = _SPELLINGS.get(str(precision), str(precision))
    if name not in _PRECISIONS:
        raise UserError(f"trainer.precision={precision} is not supported. {suggestion(name, _PRECISIONS)}")
    if name != "auto":
        return name
    if device != "cuda":
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def precision_plugin(precision: str, device: str) -> Precision:
    if precision == "16-mixed":  # Left to itself, Lightning would use bf16 on a CPU.
        return MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
    return MixedPrecision("bf16-mixed", device) if precision == "bf16-mixed" else Precision()


def allow_tf32(allowed: bool) -> None:
    # These reach CUDA alone; `set_float32_matmul_precision` would also round products on some CPUs.
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def peak_memory_mb(device: torch.device) -> float:
    """The most that tensors have taken on a GPU, or that the process has held on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
