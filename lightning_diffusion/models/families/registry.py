"""Telling which flow transformer a user has named."""

from pathlib import Path
from typing import Literal

from lightning_diffusion.errors import UserError
from lightning_diffusion.models.comfy_files import tensors_of
from lightning_diffusion.models.contents import weight_files
from lightning_diffusion.models.families.anima import Anima
from lightning_diffusion.models.families.base import KEY
from lightning_diffusion.models.families.flow_transformer import FlowTransformer
from lightning_diffusion.models.families.flux2 import Flux2Klein
from lightning_diffusion.models.families.krea2 import Krea2
from lightning_diffusion.models.families.qwen_image import QwenImage21
from lightning_diffusion.models.families.z_image import ZImage
from lightning_diffusion.models.pretrained import has_index, read_first, read_index
from lightning_diffusion.models.tiny.flow_pipelines import pipeline_miniature
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE

FamilyName = Literal["flux2", "zimage", "krea2", "qwen21", "anima"]
FAMILIES: dict[str, type[FlowTransformer]] = {
    kind.key: kind for kind in (Flux2Klein, ZImage, Krea2, QwenImage21, Anima)
}

_KLEIN_4B, _KLEIN_4B_WIDTH = "black-forest-labs/FLUX.2-klein-base-4B", 3072
_KNOWN = "FLUX.2 klein, Z-Image, Krea 2, Qwen-Image 2.1 or Anima"


def open_family(pretrained: str, family: str | None = None, base: str | None = None) -> FlowTransformer:
    """Returns the model family of `pretrained`. If that is only a transformer, the pipeline `base` has the rest."""
    if family is not None and family not in list(FAMILIES):
        raise UserError(f"There is no model.family named {family!r}. Choose from: {', '.join(FAMILIES)}.")
    path = Path(pretrained)
    file = _transformer_file(path)
    if base and not file:
        raise UserError(
            f"model.base_pipeline is for a transformer without a pipeline, and {KEY}={pretrained} is not one."
        )
    if pretrained == MINIATURE:
        kind = FAMILIES[family or Flux2Klein.key]
    elif file:
        kind, usual = _in_file(file)
        pipeline = file.parent.parent if file.parent.name == "transformer" else file.parent
        base = base or (str(pipeline) if has_index(pipeline) else usual)
    else:
        kind = _in_pipeline(pretrained)
    if family not in (None, kind.key):
        raise UserError(f"model.family={family}, but {KEY}={pretrained} is of the family {kind.key}.")
    source = base or pretrained
    if source == MINIATURE:
        source = pipeline_miniature(kind.key, kind.transformer_class, kind.pipeline_class)
    return kind(pretrained, source, file)


def _transformer_file(path: Path) -> Path | None:
    """Returns the file that `path` is, or the first in a transformer's folder that is no whole pipeline."""
    if path.is_file():
        return path
    has_config = any((path / inner / "config.json").is_file() for inner in ("transformer", ""))
    if has_config and not has_index(path):
        return read_first(weight_files, str(path), KEY, ["transformer", None])[0][0]
    return None


def _in_pipeline(name: str) -> type[FlowTransformer]:
    index = read_index(name, KEY)
    for kind in FAMILIES.values():
        if index.get("_class_name") == kind.pipeline_class:
            return kind
    raise UserError(f"{KEY}={name} is a {index.get('_class_name')}, not {_KNOWN}.")


def _in_file(path: Path) -> tuple[type[FlowTransformer], str]:
    """Returns the family of a single-file transformer, and the Hub id of the published pipeline of its size."""
    tensors = tensors_of(path, "denoiser")
    for kind in FAMILIES.values():
        if marked := [tensor for name, tensor in tensors.items() if name.startswith(kind.file_marks)]:
            is_4b = kind is Flux2Klein and marked[0].shape[-1] == _KLEIN_4B_WIDTH
            return kind, _KLEIN_4B if is_4b else kind.published
    hint = " To go on from a LoRA, give it as init_from=." if any("lora" in name for name in tensors) else ""
    raise UserError(f"{KEY}={path} is not the transformer of {_KNOWN}.{hint}")
