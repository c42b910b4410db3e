"""Refusing to fall back to the CPU in silence on a machine with an NVIDIA GPU that torch cannot use."""

import os
import re
import shutil
import subprocess
import warnings
from contextlib import suppress

import torch

from lightning_diffusion.errors import UserError, first_line

_INSTALL = (
    "This installs a torch that suits the driver: uv pip install --reinstall --torch-backend=auto torch torchvision"
)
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
    built = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
    capabilities = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    major, minor = max(capabilities)
    if not built or 10 * major + minor >= min(built):
        return None
    return (
        f"The {torch.cuda.get_device_name(0)} is sm_{major}{minor}, and this torch's kernels start at sm_{min(built)}. "
        "Install a torch for CUDA 12.6: uv pip install --reinstall --torch-backend=cu126 torch torchvision"
    )
