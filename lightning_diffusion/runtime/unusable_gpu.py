"""Refusing to fall back to the CPU in silence on a machine with an NVIDIA GPU that torch cannot use."""

import os
import re
import shutil
import subprocess
import warnings
from contextlib import suppress

import torch

from lightning_diffusion.errors import UserError, first_line

_INSTALL = "This installs one that suits it: uv pip install --reinstall --torch-backend=auto torch torchvision"
_OR_THE_CPU = "To run on the CPU instead, which is far slower, add trainer.accelerator=cpu."


def refuse_unusable_gpu() -> None:
    """Refuses a machine whose NVIDIA GPU torch cannot see, or has no kernels for."""
    if torch.cuda.is_available():
        reason = None if torch.version.hip else _lacking_kernels()
    else:
        reason = _unseen(name) if (name := _nvidia_gpu()) else None
    if reason:
        raise UserError(f"{reason}\n{_OR_THE_CPU}")


def _nvidia_gpu() -> str | None:
    """Returns the name of a GPU that NVIDIA's driver lists, unless the user or a scheduler has hidden them."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")
    if not is_hidden and (program := shutil.which("nvidia-smi")):
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.run([program, "-L"], capture_output=True, timeout=20, check=True).stdout
            if match := re.search(r"GPU \d+: (.+?) \(", listed.decode(errors="replace")):
                return match[1]
    return None


def _unseen(name: str) -> str:
    if torch.version.cuda is None:
        return f"This machine has an {name}, but this torch was built without CUDA.\n{_INSTALL}"
    cause = "it finds no device"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        cause = first_line(error)
    return (
        f"This machine has an {name}, but torch cannot use it: {cause}\nThis torch needs a driver for CUDA "
        f"{torch.version.cuda}. Update the driver, or replace torch.\n{_INSTALL}"
    )


def _lacking_kernels() -> str | None:
    """Says so if no GPU has kernels: those of its own generation, or older ones that the driver can compile."""
    kernels = [
        (kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    gpus = [
        10 * major + minor for major, minor in map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    ]
    if not kernels or any(
        built <= gpu and (kind == "compute" or built // 10 == gpu // 10) for kind, built in kernels for gpu in gpus
    ):
        return None
    backend = "cu126" if gpus[0] < min(built for _, built in kernels) else "auto"
    return (
        f"The {torch.cuda.get_device_name(0)} is sm_{gpus[0]}, for which this torch has no kernels.\n"
        f"{_INSTALL.replace('auto', backend)}"
    )
