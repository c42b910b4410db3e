"""`dataset.json`: what `prepare` knows about its latents that the original layout has no place for."""

from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, PositiveInt, ValidationError

from lightning_diffusion.data.autoencoder import LatentSpace
from lightning_diffusion.errors import UserError, newer_format
from lightning_diffusion.files import write_text

NAME = "dataset.json"

M = TypeVar("M", bound=BaseModel)


class Manifest(BaseModel):
    format: Literal["lightning_diffusion.latents"] = "lightning_diffusion.latents"
    format_version: Literal[1] = 1
    resolution: PositiveInt  # of the pictures
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]  # of one record
    flip: bool
    class_names: list[str] | None
    latent_space: LatentSpace
    source_fingerprint: str

    def save(self, root: Path) -> None:
        write_text(root / NAME, self.model_dump_json(indent=2) + "\n")


def read_manifest(root: Path) -> Manifest | None:
    return read_versioned(root / NAME, Manifest)


def read_versioned(path: Path, model: type[M]) -> M | None:
    """A JSON file that `prepare` wrote, if it is there."""
    if not path.is_file():
        return None
    try:
        return model.model_validate_json(path.read_bytes().decode("utf-8-sig", "replace"))
    except ValidationError as error:
        problem = min(error.errors(), key=lambda found: found["loc"] != ("format_version",))
        if problem["loc"] == ("format_version",):
            raise newer_format(path, problem["input"], model.model_fields["format_version"].default) from error
        detail = f"{'.'.join(map(str, problem['loc']))} {problem['msg']}".strip()
        raise UserError(f"{path} is not as `prepare` wrote it ({detail}). Restore it, or prepare again.") from error
