"""Krea 2 at full size as one bf16 file of random weights: the memory that Linux gives a process that loads it.

python -m benchmarks.large_file <folder with 26 GB free>
"""

import json
import multiprocessing
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch

from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.models.families.registry import open_family
from lightning_diffusion.models.frozen_base import FrozenBase
from lightning_diffusion.models.pretrained import locate
from lightning_diffusion.planning.weightless import without_weights

KREA = "krea/Krea-2-Raw"


def write_file(path: Path) -> None:
    """Writes a tensor at a time, since the safetensors library would need them all in memory."""
    family, header, start = open_family(KREA), {}, 0
    state = family.native_state(family.network())
    for name, tensor in state.items():
        stop = start + 2 * tensor.numel()
        header[name], start = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, stop]}, stop
    noise = (0.02 * torch.randn(max(tensor.numel() for tensor in state.values()))).bfloat16()
    with path.open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        for tensor in state.values():
            file.write(noise[: tensor.numel()].view(torch.uint8).numpy().data)


def _gib(name: str) -> float:
    return int(cast(Any, re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text()))[1]) / 2**20


def measure(path: Path, configuration: str, quantize: Any) -> None:
    configure_console()
    import torchao.quantization  # noqa: F401  (Its libraries are no part of the loading.)
    from diffusers import Krea2Transformer2DModel  # noqa: F401

    mapped, start = _gib("VmSize"), time.perf_counter()
    family = open_family(str(path), base=configuration)
    network, lazy = family.lazy_network(torch.bfloat16)
    blocks, exact = family.blocks(network.requires_grad_(False)), family.unquantized_layers(network)
    FrozenBase(network, blocks, quantize, 0, lazy, exact).load()
    weights = sum(tensor.nbytes for tensor in [*network.parameters(), *network.buffers()]) / 2**30
    size, seconds = path.stat().st_size / 2**30, time.perf_counter() - start
    growth, resident = (_gib("VmPeak") - mapped) / weights, _gib("VmHWM") / weights
    print(f"{quantize}: {weights:.2f} GiB of weights from a file of {size:.2f} GiB, in {seconds:.0f} s.")
    print(f"The address space grew by at most {growth:.2f} times that, and the resident peak is {resident:.2f} times.")


if __name__ == "__main__":
    configure_console()
    with TemporaryDirectory(dir=sys.argv[1]) as scratch, without_weights():
        write_file(file := Path(scratch, "krea2.safetensors"))
        for kind in ("int8", "nf4"):  # Each in a process of its own, so that the peaks do not mix.
            child = multiprocessing.get_context("spawn").Process(target=measure, args=[file, locate(KREA), kind])
            child.start()
            child.join()
            if child.exitcode:
                sys.exit(f"Loading as {kind} failed.")
