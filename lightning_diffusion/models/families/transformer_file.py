"""A flow transformer as one file, under its authors' names or diffusers'."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.stored_tensors import StoredTensor, StoredTensors
from lightning_diffusion.models.comfy_files import tensors_of

# Some repacks of Krea 2 have these layers, which its network never runs.
_UNUSED = ("last.up.", "last.down.")


def transformer_tensors(path: Path, transformer_class: str) -> StoredTensors:
    """Lists the file's transformer under diffusers' names. diffusers' own converter is given one tensor at a time."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    tensors = {name: one for name, one in tensors_of(path, "denoiser").items() if not name.startswith(_UNUSED)}
    if any(name.endswith(".to_q.weight") for name in tensors) and not any(".gate_up." in name for name in tensors):
        return tensors
    convert, converted = SINGLE_FILE_LOADABLE_CLASSES[transformer_class]["checkpoint_mapping_fn"], {}
    for name, tensor in tensors.items():
        try:
            parts = convert(checkpoint={name: torch.empty(tensor.shape, device="meta")})
        except (KeyError, RuntimeError, ValueError) as error:
            raise UserError(f"model.pretrained={path} is not a {transformer_class}: it has {name}.") from error
        for ours, part in parts.items():
            converted[ours] = tensor._replace(shape=part.shape, read=partial(_read, convert, name, tensor, ours))
    return converted


def _read(
    convert: Callable[..., dict[str, Tensor]], name: str, tensor: StoredTensor, ours: str, may_map: bool
) -> Tensor:
    parts = convert(checkpoint={name: tensor.read(may_map)})
    # A view would keep the whole of a fused tensor in memory, once for each of its parts.
    return parts[ours].clone() if len(parts) > 1 and not may_map else parts[ours]
