"""A whole pipeline in one `.safetensors` or `.ckpt` file, as ComfyUI and the LDM code keep it."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.atomic import shared_folder
from lightning_diffusion.files.cache import digest, file_stamp
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.files.tensors import read_torch_file, save_tensors
from lightning_diffusion.models import ldm_names
from lightning_diffusion.models.hub import SD21, hub_failure
from lightning_diffusion.models.ldm_names import ldm_state
from lightning_diffusion.models.pretrained import locate
from lightning_diffusion.models.weightless import only_measuring

_SD15, _SDXL = "stable-diffusion-v1-5/stable-diffusion-v1-5", "stabilityai/stable-diffusion-xl-base-1.0"


def unpack(path: Path, config: str | None) -> str:
    """The file as a diffusers folder in the cache, so that its parts can be loaded one at a time."""
    if only_measuring():
        usual = _usual_config(path, _names(path))
        return locate(config or usual)
    folder = cache_folder() / "single-file-1" / digest(file_stamp([path]), config)
    return str(shared_folder(folder, lambda partial: _read(path, config).save_pretrained(partial)))


def states_prediction(path: Path) -> bool:
    return "v_pred" in _names(path)


def _usual_config(path: Path, names: set[str]) -> str:
    if not any(name.startswith("model.diffusion_model.") for name in names):
        raise UserError(f"model.pretrained={path} is not a whole Stable Diffusion model: it has no UNet.")
    if any(name.startswith("conditioner.embedders.1.") for name in names):
        return _SDXL
    return SD21 if any(name.startswith("cond_stage_model.model.") for name in names) else _SD15


def _read(path: Path, config: str | None) -> Any:
    from diffusers import DDIMScheduler, StableDiffusionPipeline, StableDiffusionXLPipeline

    names = _names(path)
    usual = _usual_config(path, names)
    xl = usual == _SDXL
    if not config and usual == SD21:
        config = SD21  # diffusers would ask for a repository that was deleted.
    options = {**({"config": locate(config)} if config else {}), **({} if xl else {"safety_checker": None})}
    try:
        pipeline = (StableDiffusionXLPipeline if xl else StableDiffusionPipeline).from_single_file(str(path), **options)
    except Exception as error:  # The hub, its HTTP client and diffusers share no exception type.
        remedy = (
            "A single file has no configuration. Without the hub, set model.single_file_config to a diffusers folder "
            "of the same architecture; it needs no weights."
        )
        raise UserError(hub_failure(path, error, remedy)) from error
    for part, network in pipeline.components.items():
        if isinstance(network, torch.nn.Module) and any(parameter.is_meta for parameter in network.parameters()):
            raise UserError(f"model.pretrained={path} lacks some of the weights of its {part}.")
    # ComfyUI's markers, which diffusers ignores.
    marked = (
        {"prediction_type": "v_prediction", "rescale_betas_zero_snr": "ztsnr" in names} if "v_pred" in names else {}
    )
    pipeline.scheduler = DDIMScheduler.from_config({**pipeline.scheduler.config, **marked, "_use_default_values": []})
    return pipeline


def _names(path: Path) -> set[str]:
    if path.suffix.lower() != ".safetensors":
        content = read_torch_file(path)  # This also refuses a pickle that could run code.
        return set(content.get("state_dict", content)) if isinstance(content, dict) else set()
    try:
        with safe_open(path, "pt") as file:
            return set(file.keys())
    except SafetensorError as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error


def write(pipeline: Any, out: Path) -> None:
    second = getattr(pipeline, "text_encoder_2", None)
    if second is None and pipeline.text_encoder.config.hidden_size == 1024:
        raise UserError(
            "Stable Diffusion 2's single files hold a text layer that diffusers drops. Use format=diffusers."
        )
    clip = {ldm_names.clip_name(name): tensor for name, tensor in pipeline.text_encoder.state_dict().items()}
    parts = {
        "model.diffusion_model.": ldm_names.unet_state(pipeline.unet),
        "first_stage_model.": ldm_state(pipeline.vae.state_dict(), len(pipeline.vae.decoder.up_blocks)),
        "cond_stage_model.transformer." if second is None else "conditioner.embedders.0.transformer.": clip,
        "conditioner.embedders.1.model.": {} if second is None else ldm_names.open_clip_state(second),
    }
    tensors = {prefix + name: tensor for prefix, state in parts.items() for name, tensor in state.items()}
    schedule = pipeline.scheduler.config
    markers = {"v_pred": schedule.prediction_type == "v_prediction", "ztsnr": schedule.rescale_betas_zero_snr}
    save_tensors(out, {**tensors, **{name: torch.empty(0) for name, on in markers.items() if on}}, {"format": "pt"})
