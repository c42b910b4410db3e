"""Reading safetensors files, and writing them whole or not at all."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files import replacing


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
    """The tensors and the metadata."""
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path} as safetensors: {first_line(error)}.") from error
