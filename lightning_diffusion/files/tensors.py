"""Safetensors and PyTorch files, read without running code and written atomically."""

import os
import pickle
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_diffusion.errors import UserError, failed_read, first_line
from lightning_diffusion.files.atomic import atomic_file, replacing


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], *, durable: bool = True
) -> None:
    with replacing(path, durable=durable) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, partial, dict(metadata))
        with suppress(OSError):  # Some file systems have no permissions.
            partial.chmod(mode)  # safetensors makes its files readable by their owner alone.


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors and the metadata of a safetensors file."""
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path} as safetensors: {first_line(error)}.") from error


class ForeignFileError(UserError):
    """A PyTorch file that some other program wrote."""


class DamagedFileError(UserError):
    pass


def read_torch_file(path: Path, allowed: Sequence[type] = ()) -> Any:
    """Loads a PyTorch file of tensors, plain containers and `allowed` classes. Refuses any other pickled object."""
    try:
        with path.open("rb") as file:
            # Windows would not let a run replace or delete a checkpoint that is mapped.
            mappable = file.read(2) == b"PK" and os.name == "posix"
        with torch.serialization.safe_globals(list(allowed)):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist.") from error
    except Exception as error:  # A damaged pickle can raise almost anything.
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise ForeignFileError(f"{path} holds a pickled {refused[1]}, which is not safe to load.") from error
        if cause := failed_read(error):
            raise UserError(f"Cannot read {path}: {cause.strerror}.") from error
        raise DamagedFileError(f"Cannot read {path}: it is cut short, or not a PyTorch file.") from error


def read_weights(path: Path) -> dict[str, Any]:
    """Returns the state dict in another program's safetensors or PyTorch file."""
    if path.suffix.lower() == ".safetensors":
        return load_tensors(path)[0]
    content = read_torch_file(path)
    return dict(content.get("state_dict", content)) if isinstance(content, dict) else {}


def write_torch_file(path: Path, content: Any) -> None:
    with atomic_file(path) as file:
        torch.save(content, file)
