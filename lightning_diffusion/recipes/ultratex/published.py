"""Upstream's published weights: a LoRA, a decoder and text embeddings, which are found in the folders that it gives."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lightning_diffusion.config.build import public_name
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.text import read_json
from lightning_diffusion.models.pretrained import read_first
from lightning_diffusion.recipes.ultratex.fused_lora import ARGUMENTS_NAME, ORIGINAL_NAME, has_our_notes, import_lora
from lightning_diffusion.training.stored_models import StoredModel
from lightning_diffusion.training.weights import stored_state

log = logging.getLogger(__name__)

ON_THE_HUB, ON_MODELSCOPE = "orwelian84/UltraTex-Qwen-Image-2.1", "Yibo-Zhang/UltraTex"

_FINISH = "flux2_mr"  # The LoRA for roughness and metalness, which shares the decoder of `flux2`.
_HOMES = ("qwen21", "krea2", "flux2", _FINISH, "flux1")
# At 2,048 px, a cube takes FLUX.2 klein 9B up to 38 GiB in int8, and more in bf16.
_ROOMY_BYTES, _SMALL_SIDE = 60 * 2**30, 1024


def read_published(cls: Any, name: Path, given: Mapping[str, Any]) -> StoredModel | None:
    if (lora := _lora_in(root := _downloaded(name))) is None:
        return None
    home = _home_of(lora, root)
    if home.name == "flux1":
        raise UserError(f"{lora} is for FLUX.1, which is not supported. Give the folder flux2 beside it.")
    decoders = home.with_name("flux2") if home.name == _FINISH else home
    # The folders beside a lone file may hold other models.
    depth = 3 if root.is_dir() or home.name in _HOMES else 1
    decoder = _last(decoders, depth, "decoder*.safetensors", "decoder*.pt")
    text = _last(home, depth, "text_cond.safetensors")
    found: dict[str, Any] = {key: str(path) for key, path in (("decoder", decoder), ("text_cache", text)) if path}
    if not has_our_notes(lora):
        if home.name == "qwen21":
            found["resolution"] = 1024  # as the published one was trained
        if (arguments := _last(home, depth, ARGUMENTS_NAME)) and isinstance(trained := read_json(arguments), dict):
            found |= {"resolution": trained["resolution"]} if "resolution" in trained else {}
    imported = import_lora(cls, lora, {**found, **given})
    settings = dict(imported.module.hparams)
    if _has_small_gpu():
        smaller = {"resolution": min(settings["resolution"], _SMALL_SIDE)}
        smaller |= {} if settings["backbone"] == "qwen21" else {"quantize": "int8_weights"}
        if smaller := {key: value for key, value in smaller.items() if key not in given and value != settings[key]}:
            log.info("To fit this GPU, it runs with %s.", " ".join(f"model.{key}={smaller[key]}" for key in smaller))
        settings |= smaller
    parts = [lora, *filter(None, [settings["decoder"], settings["text_cache"]])]
    target = imported.data.get("target", "roughness_metallic" if home.name == _FINISH else "albedo")
    log.info(
        "Using %s for %s, at %d px a view.", listing([str(part) for part in parts]), target, settings["resolution"]
    )
    if not settings["decoder"]:
        log.warning("%s has no fine-tuned decoder, so the object's edges may be blurred.", decoders)
    config = {
        "recipe": "ultratex",
        "model": {"_target_": public_name(cls), **settings},
        "data": {"target": target},
        "sample": {"cached_attention": "dense"},  # as upstream samples
    }
    return StoredModel(lora, TrainConfig.parse(config), stored_state(imported.module), step=imported.step)


def _downloaded(name: Path) -> Path:
    if name.exists():
        return name
    if name.as_posix().lower() == ON_MODELSCOPE.lower():
        command = f"modelscope download --model {ON_MODELSCOPE} --local_dir ultratex"
        raise UserError(f"{ON_MODELSCOPE} is on ModelScope. Run `{command}`, and give checkpoint=ultratex.")
    if name.as_posix().lower() != ON_THE_HUB.lower():
        return name
    from huggingface_hub import snapshot_download

    def download(repository: str) -> str:
        return str(snapshot_download(repository, allow_patterns=["qwen21/*"]))

    return Path(read_first(download, ON_THE_HUB, "checkpoint", [None])[0])


def _lora_in(root: Path) -> Path | None:
    """Returns the LoRA for albedo, or the only one that `root` has."""
    if not root.is_dir():
        return root if root.name == ORIGINAL_NAME and root.is_file() else None
    found = [path for depth in range(4) for path in sorted(root.glob("*/" * depth + ORIGINAL_NAME))]
    usual = [path for path in found if _home_of(path, root).name not in (_FINISH, "flux1")] or found
    if len(usual) > 1:
        raise UserError(f"{root} has several LoRAs: {listing([str(path) for path in usual], 4)}. Give one of them.")
    return usual[0] if usual else None


def _home_of(lora: Path, root: Path) -> Path:
    """Returns the folder that holds a LoRA and what goes with it."""
    named = (folder for folder in lora.absolute().parents[:3] if folder.name in _HOMES)
    return next(named, (root if root.is_dir() else lora.parent).absolute())


def _last(folder: Path, depth: int, *patterns: str) -> Path | None:
    """Returns the file with the highest step in its name, among the first `depth` levels of the folder."""
    found = (path for name in patterns for level in range(depth) for path in sorted(folder.glob("*/" * level + name)))
    return max(found, key=lambda path: int(re.sub(r"\D", "", path.stem) or 0), default=None)


def _has_small_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory < _ROOMY_BYTES
