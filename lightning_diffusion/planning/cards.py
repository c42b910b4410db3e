"""The GPUs that a run can be planned for. Speeds are NVIDIA's dense peak TFLOPS, with 32-bit accumulation."""

import math
import os
import re
import time
from dataclasses import dataclass, replace

import psutil
import torch

from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.models.int8 import integer_product, is_fast_in_int8

GIB = 2**30
# GPU memory that tensors cannot use: CUDA's context and workspaces, and the gaps between the allocator's blocks.
_CONTEXT_GIB, _USABLE_SHARE = 0.8, 0.965


@dataclass(frozen=True)
class Card:
    memory_gib: float
    fp32_tflops: float
    half_tflops: float
    tf32_tflops: float | None = None  # GPUs without TF32 have no bf16 either.
    fp8_tflops: float | None = None
    int8_tops: float | None = None  # only where a quantised base multiplies in int8
    name: str = ""
    host_gib: float = math.inf  # known only for this machine's own GPU

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def usable_gib(self) -> float:
        return (self.memory_gib - _CONTEXT_GIB) * _USABLE_SHARE if self.is_gpu else self.memory_gib

    def flops_per_second(self, dtype: torch.dtype, tf32: bool, fp8: bool) -> float:
        if dtype == torch.int8 and self.int8_tops:
            return 1e12 * self.int8_tops
        if dtype.itemsize > 2:
            return 1e12 * ((tf32 and self.tf32_tflops) or self.fp32_tflops)
        return 1e12 * ((fp8 and self.fp8_tflops) or self.half_tflops)


CARDS = {
    "b200": Card(179, 75, 2250, 1125, 4500),
    "h200": Card(140.4, 67, 989, 495, 1979),
    "h200-nvl": Card(140.4, 60, 835, 418, 1670),
    "h100": Card(79.6, 67, 989, 495, 1979),
    "h100-nvl": Card(93.6, 60, 835, 418, 1670),
    "h100-pcie": Card(79.6, 51, 756, 378, 1513),
    "a100": Card(80, 19.5, 312, 156),
    "a100-40gb": Card(40, 19.5, 312, 156),
    "l40s": Card(45, 91.6, 362, 183, 733, int8_tops=733),
    "a6000": Card(48, 38.7, 155, 77.4, int8_tops=310),
    "a10": Card(22.5, 31.2, 125, 62.5, int8_tops=250),
    "l4": Card(22.5, 30.3, 121, 60, 242, int8_tops=242),
    "v100": Card(32, 15.7, 125),
    "t4": Card(15, 8.1, 65),
    "rtx5090": Card(31.8, 105, 210, 105, 419, int8_tops=838),
    "rtx4090": Card(24, 82.6, 165, 82.6, 330, int8_tops=661),
    "rtx4080": Card(16, 48.7, 97.5, 48.7, 195, int8_tops=390),
    "rtx4070": Card(12, 29.1, 58.3, 29.1, 117, int8_tops=233),
    "rtx3090": Card(24, 35.6, 71, 35.6, int8_tops=284),
    "rtx3080": Card(10, 29.8, 59.5, 29.8, int8_tops=238),
    "rtx3060": Card(12, 12.7, 25.5, 12.7, int8_tops=102),
}


def find_card(name: str | None, accelerator: str = "auto") -> Card:
    """Returns the GPU or CPU called `name`, or without a name the device that `accelerator` selects on this machine."""
    if name is None:
        if accelerator != "cpu" and torch.cuda.is_available():
            return _own_gpu()
        if accelerator not in ("auto", "cpu"):
            raise UserError(f"This machine has no CUDA device. Name one, as in card=h100. {suggestion('', CARDS)}")
        name = "cpu"
    if _plain(name) == "cpu":
        single = _measured_tflops("cpu", torch.float32)
        return Card(host_memory_gib(), single, single, int8_tops=_int8_tops("cpu"), name="cpu")
    for known, card in CARDS.items():
        if _plain(known) == _plain(name):
            return replace(card, name=known)
    raise UserError(f"There is no card named {name!r}. {suggestion(name.lower(), [*CARDS, 'cpu'])}")


def listed_card(device_name: str) -> Card | None:
    """Returns the entry of `CARDS` for a CUDA device name such as "NVIDIA GeForce RTX 4090", or None."""
    words = set(re.split(r"[ -]", device_name.lower().replace("rtx ", "rtx").replace("rtxa", "a")))
    if words & {"ti", "super", "laptop"}:  # These have speeds of their own.
        return None
    matches = [name for name in CARDS if words.issuperset(name.split("-"))]
    return CARDS[max(matches, key=len)] if matches else None


def host_memory_gib() -> float:
    limit = int(os.environ.get("SLURM_MEM_PER_NODE") or 0) * 2**20
    return (limit or psutil.virtual_memory().total) / GIB


def _own_gpu() -> Card:
    device = torch.cuda.get_device_properties(0)
    if (card := listed_card(device.name)) is None:
        single, half = (_measured_tflops("cuda", dtype) for dtype in (torch.float32, torch.float16))
        card = Card(0, single, half, half / 2 if device.major >= 8 else None, int8_tops=_int8_tops("cuda"))
    return replace(card, name=device.name, memory_gib=device.total_memory / GIB, host_gib=host_memory_gib())


def _int8_tops(device: str) -> float | None:
    return _measured_tflops(device, torch.int8) if is_fast_in_int8(torch.device(device)) else None


def _measured_tflops(device: str, dtype: torch.dtype) -> float:
    side, seconds = 1024 if device == "cpu" else 4096, []
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    multiply = integer_product if dtype == torch.int8 else torch.mm
    for _ in range(5):
        start = time.perf_counter()
        multiply(matrix, matrix.t())[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds) / 1e12


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
