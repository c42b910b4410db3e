"""A flow transformer as one `.safetensors` file, under its authors' names or diffusers'."""

from pathlib import Path

from torch import Tensor

from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.tensors import load_tensors

_PREFIX = "model.diffusion_model."
_QUANTIZED = ("weight_scale", "scale_weight", "comfy_quant", "scaled_fp8")


def transformer_tensors(path: Path) -> dict[str, Tensor]:
    """Returns the transformer's tensors from a file that may hold other parts too. Refuses a quantised file."""
    tensors = load_tensors(path)[0]
    if any(name.endswith(_QUANTIZED) for name in tensors):
        raise UserError(f"model.pretrained={path} is already quantised. Give its bf16 file, and model.quantize=int8.")
    return {name.removeprefix(_PREFIX): t for name, t in tensors.items() if name.startswith(_PREFIX)} or tensors


def read_transformer(path: Path, transformer_class: str) -> dict[str, Tensor]:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    tensors = transformer_tensors(path)
    if any(name.endswith(".to_q.weight") for name in tensors) and not any(".gate_up." in name for name in tensors):
        return tensors
    try:
        return SINGLE_FILE_LOADABLE_CLASSES[transformer_class]["checkpoint_mapping_fn"](checkpoint=tensors)
    except (KeyError, RuntimeError, ValueError) as error:
        raise UserError(f"model.pretrained={path} is not a {transformer_class}: it has {first_line(error)}.") from error
