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
from lightning_diffusion.runtime.unusable_gpu import refuse_unusable_gpu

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


def _geforce(memory_gib: float, tflops: float, has_fp8: bool = True) -> Card:
    """Returns a GeForce card from the 30 series on, whose tensor cores' rates are fixed multiples of its fp32 rate."""
    return Card(memory_gib, tflops, 2 * tflops, tflops, 4 * tflops if has_fp8 else None, int8_tops=8 * tflops)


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
    "rtx5090": _geforce(31.8, 105),
    "rtx5080": _geforce(16, 56.3),
    "rtx5070-ti": _geforce(16, 43.9),
    "rtx5070": _geforce(12, 30.9),
    "rtx5060-ti": _geforce(16, 23.7),
    "rtx5060": _geforce(8, 19.2),
    "rtx4090": _geforce(24, 82.6),
    "rtx4080-super": _geforce(16, 52.2),
    "rtx4080": _geforce(16, 48.7),
    "rtx4070-ti-super": _geforce(16, 44.1),
    "rtx4070-ti": _geforce(12, 40.1),
    "rtx4070-super": _geforce(12, 35.5),
    "rtx4070": _geforce(12, 29.1),
    "rtx4060-ti": _geforce(8, 22.1),
    "rtx4060": _geforce(8, 15.1),
    "rtx3090-ti": _geforce(24, 40, has_fp8=False),
    "rtx3090": _geforce(24, 35.6, has_fp8=False),
    "rtx3080-ti": _geforce(12, 34.1, has_fp8=False),
    "rtx3080": _geforce(10, 29.8, has_fp8=False),
    "rtx3070": _geforce(8, 20.3, has_fp8=False),
    "rtx3060-ti": _geforce(8, 16.2, has_fp8=False),
    "rtx3060": _geforce(12, 12.7, has_fp8=False),
    "rtx2080-ti": Card(11, 13.4, 53.8),
    "rtx2060": Card(6, 6.5, 25.8),
}
_USUAL_CARD = "rtx4070"  # whose speeds a card gets that is known only by its size


def find_card(name: str | None, accelerator: str = "auto") -> Card:
    """Returns the GPU or CPU called `name`, or without a name the device that `accelerator` selects on this machine."""
    if name is None:
        if accelerator != "cpu":
            refuse_unusable_gpu()
            if torch.cuda.is_available():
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
    for known, card in {"": CARDS[_USUAL_CARD], **CARDS}.items():
        if size := re.fullmatch(rf"{_plain(known)}([1-9]\d{{0,2}})gb?", _plain(name)):  # as in 16gb, or rtx4060ti-16gb
            return replace(card, name=f"{known or 'GPU'} of {size[1]} GB", memory_gib=int(size[1]))
    raise UserError(f"There is no card named {name!r}. {suggestion(name.lower(), [*CARDS, '16gb', 'cpu'])}")


def listed_card(device_name: str) -> Card | None:
    """Returns the entry of `CARDS` for a CUDA device name such as "NVIDIA GeForce RTX 4090", or None."""
    words = set(re.split(r"[ -]", device_name.lower().replace("rtx ", "rtx").replace("rtxa", "a")))
    editions = words & {"ti", "super", "laptop"}  # These have speeds of their own.
    matches = [name for name in CARDS if words >= set(name.split("-")) >= editions]
    return CARDS[max(matches, key=len)] if matches else None


def host_memory_gib() -> float:
    limit = int(os.environ.get("SLURM_MEM_PER_NODE") or 0) * 2**20
    return (limit or psutil.virtual_memory().total) / GIB


def _own_gpu() -> Card:
    device = torch.cuda.get_device_properties(0)
    if (card := listed_card(device.name)) is None:
        single, half = (_measured_tflops("cuda", dtype) for dtype in (torch.float32, torch.float16))
        card = Card(0, single, half, half / 2 if device.major >= 8 else None, int8_tops=_int8_tops("cuda"))
    # The desktop and other programs hold some of it. This process has a context already, which a run needs too.
    memory = min(
        device.total_memory / GIB, (torch.cuda.mem_get_info(0)[0] + torch.cuda.memory_reserved(0)) / GIB + _CONTEXT_GIB
    )
    return replace(card, name=device.name, memory_gib=memory, host_gib=host_memory_gib())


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
    return re.sub(r"[\s_-]|nvidia|geforce|rtx", "", name.lower())
