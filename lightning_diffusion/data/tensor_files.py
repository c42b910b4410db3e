"""Writing safetensors files whole or not at all."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lightning_diffusion.errors import first_line
from lightning_diffusion.files import replacing


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], *, durable: bool = True
) -> None:
    with replacing(path, durable=durable) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, partial, dict(metadata))
        except SafetensorError as error:
            raise OSError(first_line(error)) from error
        partial.chmod(mode)  # safetensors makes its files readable by their owner alone.
