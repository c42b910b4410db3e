"""Stable Diffusion fine-tuning as a Lightning module."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lightning_diffusion.diffusion.ddpm import Prediction
from lightning_diffusion.errors import UserError
from lightning_diffusion.export.pipeline_folder import pipeline_folder
from lightning_diffusion.models.adapters.lora import Adapter, adaptable_layers, named_by
from lightning_diffusion.models.adapters.reading import ReadLora, read_lora
from lightning_diffusion.models.adapters.writing import (
    ExportOptions,
    write_comfyui_dora,
    write_diffusers_lora,
    write_kohya_lora,
)
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.encoders.text import Condition
from lightning_diffusion.models.families import single_file
from lightning_diffusion.models.families.ddpm_schedule import ddim_scheduler, ddpm_objective
from lightning_diffusion.models.families.stable_diffusion import PipelineText, StableDiffusion
from lightning_diffusion.models.frozen_base import FrozenBase, refuse_without_adapter
from lightning_diffusion.models.packing import Quantization
from lightning_diffusion.models.pretrained import MINIATURES
from lightning_diffusion.recipes.text_to_image.fine_tuning import Exporters, FineTuningModule
from lightning_diffusion.recipes.text_to_image.module import Prompting

log = logging.getLogger(__name__)

Targets = Annotated[Sequence[str], Field(min_length=1)] | Literal["kohya"]

_ATTENTION, _TEXT_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0"), ("q_proj", "k_proj", "v_proj", "out_proj")
_KOHYA = {
    "targets": (*_ATTENTION, "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"),
    "text_targets": (*_TEXT_ATTENTION, "fc1", "fc2"),
}
_COUNT = re.compile("[1-9][0-9]{0,2}")
_NOTES = {"clip_skip": "ss_clip_skip", "max_tokens": "ss_max_token_length"}


class SDFinetuneModule(FineTuningModule):
    """Settings left at None follow the pretrained model. docs/stable-diffusion.md describes every argument."""

    denoiser_name = "unet"
    architecture_keys = ("adapter", "rank", "alpha", "targets", "text_targets", "train_text_encoder")
    free_keys = ("single_file_config", "half_precision_base", "quantize", "swap_blocks")
    carried_keys = ("latent_scale_from",)
    text_parts = ("text_encoder", "text_encoder_2")

    family: StableDiffusion
    text: PipelineText
    autoencoder: Autoencoder

    def __init__(
        self,
        pretrained: str = "miniature",
        *,
        single_file_config: str | None = None,
        autoencoder: str | None = None,
        resolution: PositiveInt | None = None,
        adapter: Literal["none", "lora", "dora"] | None = None,
        rank: PositiveInt | None = None,
        alpha: PositiveFloat | None = None,
        targets: Targets = _ATTENTION,
        train_text_encoder: bool = False,
        text_targets: Targets = _TEXT_ATTENTION,
        half_precision_base: bool = False,
        prediction_type: Prediction | None = None,
        zero_terminal_snr: bool | None = None,
        min_snr_gamma: PositiveFloat | None = None,
        offset_noise: NonNegativeFloat = 0.0,
        prior_loss_weight: NonNegativeFloat = 1.0,
        scheduler: dict[str, Any] | None = None,
        latent_scale_from: Literal["base", "autoencoder"] = "base",
        max_tokens: Annotated[int, Field(gt=0, le=1024)] | None = None,
        clip_skip: PositiveInt | None = None,
        text_encoder_lr: PositiveFloat | None = None,
        quantize: Quantization = "none",
        swap_blocks: NonNegativeInt = 0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.hparams.update(adapter=adapter or ("lora" if rank or alpha else "none"), rank=rank or 16)
        refuse_without_adapter(self.hparams)
        if text_encoder_lr and not train_text_encoder:
            raise UserError("model.text_encoder_lr needs model.train_text_encoder=true.")
        self.family = StableDiffusion.of(self.hparams)
        own_resolution, factor = self.family.geometry()
        chosen = {"prediction_type": prediction_type, "rescale_betas_zero_snr": zero_terminal_snr}
        self.hparams.update(
            resolution=resolution or own_resolution,
            **{
                key: list(preset if self.hparams[key] == "kohya" else self.hparams[key])
                for key, preset in _KOHYA.items()
            },
            scheduler={
                **self.family.schedule(),
                **(scheduler or {}),
                **{k: v for k, v in chosen.items() if v is not None},
            },
        )
        text = PipelineText(self.family, max_tokens, clip_skip)
        self.text, self.factor, self.adapter = text, factor, Adapter.of(self.hparams)
        self.objective = ddpm_objective(self.hparams["scheduler"], min_snr_gamma)
        self._set_autoencoder(autoencoder)

        self.model, late = self.family.lazy_network() if quantize != "none" else (self.family.network(), None)
        if train_text_encoder:
            text.trained = True
            for suffix, network in zip(text.suffixes, text.network, strict=True):
                self.add_module(f"text_encoder{suffix}", network)
        for network in self.trained_networks().values():
            network.train().requires_grad_(True)
        if self.adapter:
            self._adapt(self.adapter)
            self.rest_on(FrozenBase(self.model, self.family.attention_blocks(self.model), quantize, swap_blocks, late))

    def _adapt(self, adapter: Adapter) -> None:
        encoders = self.trained_networks()
        adapter.add_to(encoders.pop("unet"), self.hparams["targets"], "model.targets")
        targets, layers = self.hparams["text_targets"], [adaptable_layers(network) for network in encoders.values()]
        for network, own in zip(encoders.values(), layers, strict=True):
            # SDXL's second encoder has layers that the first lacks.
            kept = [one for one in targets if named_by(own, [one]) or not named_by(layers[-1], [one])]
            adapter.add_to(network, kept or targets, "model.text_targets")

    def _set_autoencoder(self, name: str | None) -> None:
        own = self.family.autoencoder()
        self.autoencoder = Autoencoder(name, like=self.family.source) if name else own
        space = self.autoencoder.latent_space()
        if name:
            if self.autoencoder.geometry != self.family.latent_geometry():
                raise UserError(f"model.autoencoder={name} has latents of another shape than {self.family.name}'s own.")
            if self.hparams["latent_scale_from"] == "base":
                space = self.family.latent_space()
            elif space.scale != (trained := self.family.latent_space()).scale:
                scales = space.scale[0], trained.scale[0]
                log.warning(
                    "model.autoencoder scales by %g, and the UNet expects %g. See model.latent_scale_from.", *scales
                )
        self.set_latent_space(space.scale, space.shift)

    @classmethod
    def full_size_defaults(cls, config: Mapping[str, Any]) -> list[str]:
        if config["model"]["pretrained"] in MINIATURES:
            return []
        return ["lora", "sd", "sdxl"] if StableDiffusion.of(config["model"]).xl else ["lora", "sd"]

    def setup(self, stage: str) -> None:
        if self.hparams["quantize"] != "none":
            self.load_base()
        # Only for training: sampling and merging start again from the full weights.
        dtype = torch.float16 if self.trainer.precision == "16-mixed" else torch.bfloat16
        if stage == "fit" and self.hparams["half_precision_base"] and self.trainer.precision != "32-true":
            for parameter in self.parameters():
                if not parameter.requires_grad:
                    parameter.data = parameter.data.to(dtype)
        super().setup(stage)

    def learning_rates(self) -> Mapping[str, float]:
        rate = self.hparams["text_encoder_lr"]
        return {"text_encoder": rate} if rate else {}

    def unwanted(self, sampling: Prompting) -> Condition:
        condition = super().unwanted(sampling)
        if sampling.negative_prompt is None and self.family.zeros_for_empty_prompt:
            return {name: torch.zeros_like(tensor) for name, tensor in condition.items()}
        return condition

    # Other programs' files.

    @classmethod
    def read_lora_file(cls, path: Path, settings: Mapping[str, Any]) -> tuple[ReadLora, dict[str, Any]]:
        family = StableDiffusion.of({"pretrained": "miniature", **settings})
        text = PipelineText(family)
        with torch.device("meta"):
            networks = {
                "unet": family.network(),
                **{f"text_encoder{end}": part for end, part in zip(text.suffixes, text.load(), strict=True)},
            }
        lora = read_lora(path, networks, partial(family.aliases, unet=networks["unet"]))
        if "unet" not in lora.targets:
            raise UserError(f"{path} adapts no layer of the UNet, which this recipe always trains.")
        # Layers that only one of two text encoders has in the file start afresh in the other.
        of_text = sorted({name for part, names in lora.targets.items() if part != "unet" for name in names})
        found: dict[str, Any] = {"targets": lora.targets["unet"], **({"text_targets": of_text} if of_text else {})}
        for key, targets in found.items():
            parts = [network for part, network in networks.items() if (part == "unet") == (key == "targets")]
            layers = [name for network in parts for name in adaptable_layers(network)]
            if settings.get(key) == "kohya" and named_by(layers, _KOHYA[key]) == named_by(layers, targets):
                found[key] = "kohya"
        return lora, {**found, **({"train_text_encoder": True} if of_text else {})}

    @classmethod
    def stated_settings(cls, notes: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, Any]:
        stated = {key: int(notes[note]) for key, note in _NOTES.items() if _COUNT.fullmatch(notes.get(note, ""))}
        # kohya's scripts record a clip skip for SDXL too, without using it.
        if stated.get("clip_skip", 0) < 2 or StableDiffusion.of({"pretrained": "miniature", **settings}).xl:
            stated.pop("clip_skip", None)
        return stated

    def base_notes(self) -> dict[str, str]:
        version, architecture = self.family.version(self.model)
        predicts_v = self.hparams["scheduler"]["prediction_type"] == "v_prediction"
        return {
            "ss_base_model_version": version,
            "modelspec.architecture": architecture + "/lora" * bool(self.adapter),
            "modelspec.prediction_type": "v" if predicts_v else "epsilon",
            **{note: str(self.hparams[key]) for key, note in _NOTES.items() if self.hparams[key]},
        }

    def formats(self, finish: ExportOptions) -> Exporters:
        names = ("diffusers", "single_file", *(("diffusers_lora", "kohya", "comfyui") if self.adapter else ()))
        return {name: partial(self._export, name, finish) for name in names}

    def _export(self, name: str, finish: ExportOptions, out: Path) -> None:
        networks, family, adapter = self.trained_networks(), self.family, self.adapter
        kohya_name = partial(family.kohya_name, xl_unet=self.model if family.xl else None)
        if name in ("diffusers", "single_file"):
            self.refuse_subclass(name)
        if name == "diffusers":
            with pipeline_folder(out) as folder:
                self._merged_pipeline(finish).save_pretrained(folder)
        elif name == "single_file":
            whole = {key: note.removesuffix("/lora") for key, note in finish.notes.items()}
            single_file.write(self._merged_pipeline(finish), out, whole)
        elif name == "diffusers_lora":
            write_diffusers_lora(networks, family.diffusers_name, out, finish)
        elif adapter and self.frozen_base and name == "comfyui" and adapter.dora:
            self.frozen_base.load_whole()
            write_comfyui_dora(networks, kohya_name, out, finish)
        elif adapter:
            write_kohya_lora(networks, kohya_name, adapter, out, finish)
        for advice in self._advice(name):
            log.warning(advice)

    def _advice(self, name: str) -> Iterator[str]:
        """What the file alone will not tell another program."""
        if name == "diffusers_lora":
            yield "This file is for diffusers: ComfyUI would load none of its UNet layers. It reads format=comfyui."
        predicts_v = self.hparams["scheduler"]["prediction_type"] == "v_prediction"
        if name == "single_file":
            unknown = predicts_v and not self.family.xl  # ComfyUI reads the v_pred marker only for SDXL.
        else:
            unknown = predicts_v and name != "diffusers" and self.family.schedule()["prediction_type"] == "epsilon"
        if unknown:
            yield "The model predicts v, which ComfyUI cannot tell from this file. Add a ModelSamplingDiscrete node."
        if (skip := self.hparams["clip_skip"] or 1) > 1:
            yield f"It needs clip skip {skip}: that is {-skip} in ComfyUI, and clip_skip={skip - 1} in diffusers."

    def _merged_pipeline(self, finish: ExportOptions) -> Any:
        self.merge(finish.dtype)
        self.model.register_to_config(sample_size=self.hparams["resolution"] // self.factor)
        vae = self.autoencoder.network
        if self.hparams["autoencoder"] and self.hparams["latent_scale_from"] == "base":
            vae.register_to_config(**self.family.latent_settings())
        for network in (self.model, self.text.network, vae):
            finish.cast_network(network)
        return self.family.pipeline(self.model, vae, self.text, ddim_scheduler(self.hparams["scheduler"]))
