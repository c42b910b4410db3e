"""Stable Diffusion fine-tuning as a Lightning module."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from lightning_diffusion.diffusion.ddpm import Prediction
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import atomic_folder
from lightning_diffusion.models.autoencoder import Autoencoder
from lightning_diffusion.models.families import single_file
from lightning_diffusion.models.families.ddpm_schedule import ddim_scheduler, ddpm_objective
from lightning_diffusion.models.families.stable_diffusion import PipelineText, StableDiffusion
from lightning_diffusion.models.lora import Adapter, merge_adapters
from lightning_diffusion.models.lora_files import write_diffusers_lora, write_kohya_lora
from lightning_diffusion.models.pretrained import MINIATURES
from lightning_diffusion.models.text_encoder import Condition
from lightning_diffusion.tasks.text_to_image import TextSampling, TextToImageModule

log = logging.getLogger(__name__)

Targets = Annotated[Sequence[str], Field(min_length=1)]


class SDFinetuneModule(TextToImageModule):
    """Settings left at None follow the pretrained model. docs/stable-diffusion.md describes every argument."""

    architecture_keys = ("adapter", "rank", "alpha", "targets", "text_targets", "train_text_encoder")
    free_keys = ("single_file_config", "half_precision_base")
    free_savings: ClassVar = {"half_precision_base": True}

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
        adapter: Literal["none", "lora", "dora"] = "none",
        rank: PositiveInt = 16,
        alpha: PositiveFloat | None = None,
        targets: Targets = ("to_q", "to_k", "to_v", "to_out.0"),
        train_text_encoder: bool = False,
        text_targets: Targets = ("q_proj", "k_proj", "v_proj", "out_proj"),
        half_precision_base: bool = False,
        prediction_type: Prediction | None = None,
        zero_terminal_snr: bool | None = None,
        min_snr_gamma: PositiveFloat | None = None,
        offset_noise: NonNegativeFloat = 0.0,
        prior_loss_weight: NonNegativeFloat = 1.0,
        scheduler: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.family = StableDiffusion(pretrained, single_file_config)
        own_resolution, factor = self.family.geometry()
        chosen = {"prediction_type": prediction_type, "rescale_betas_zero_snr": zero_terminal_snr}
        self.hparams.update(
            resolution=resolution or own_resolution,
            targets=list(targets),
            text_targets=list(text_targets),
            scheduler={
                **self.family.schedule(),
                **(scheduler or {}),
                **{k: v for k, v in chosen.items() if v is not None},
            },
        )
        pictures, text = (
            Autoencoder(autoencoder) if autoencoder else self.family.autoencoder(),
            PipelineText(self.family),
        )
        if autoencoder and pictures.geometry != self.family.autoencoder().geometry:
            raise UserError(f"model.autoencoder={autoencoder} has latents of another shape than {pretrained}'s own.")
        space = pictures.latent_space()
        self.autoencoder, self.text, self.factor, self.adapter = pictures, text, factor, Adapter.of(self.hparams)
        self.objective = ddpm_objective(self.hparams["scheduler"], min_snr_gamma)
        self.set_latent_space(space.scale, space.shift)

        self.model = self.family.network()
        if train_text_encoder:
            text.trained = True
            for suffix, network in zip(text.suffixes, text.network, strict=True):
                self.add_module(f"text_encoder{suffix}", network)
        for part, network in self.trained_networks().items():
            network.train().requires_grad_(True)
            if self.adapter:
                key = "targets" if part == "unet" else "text_targets"
                self.adapter.add_to(network, self.hparams[key], f"model.{key}")

    def trained_networks(self) -> dict[str, nn.Module]:
        """By their names in a pipeline."""
        return {"unet" if name == "model" else name: network for name, network in self.named_children()}

    def setup(self, stage: str) -> None:
        # Only for training: sampling and merging start again from the full weights.
        dtype = torch.float16 if self.trainer.precision == "16-mixed" else torch.bfloat16
        if stage == "fit" and self.hparams["half_precision_base"] and self.trainer.precision != "32-true":
            for parameter in self.parameters():
                if not parameter.requires_grad:
                    parameter.data = parameter.data.to(dtype)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        optimizer = self.trainer.optimizers[0]
        rate = max(group.get("lr") or 0 for group in optimizer.param_groups)
        # Optimizers that find their own step size take a rate of about 1.
        if self.hparams["pretrained"] not in MINIATURES and 1e-3 < rate < 0.5:
            log.warning("optimizer.lr=%g can ruin a pretrained model. Usual rates are 1e-4 for LoRA, else 1e-5.", rate)

    def unwanted(self, sampling: TextSampling) -> Condition:
        condition = super().unwanted(sampling)
        if sampling.negative_prompt is None and self.family.zeros_for_empty_prompt:
            return {name: torch.zeros_like(tensor) for name, tensor in condition.items()}
        return condition

    def exporters(self) -> dict[str, Callable[[Path], None]]:
        formats = {
            **super().exporters(),
            "diffusers": self._export_pipeline,
            "single_file": lambda out: single_file.write(self._merged_pipeline(), out),
        }
        if adapter := self.adapter:
            networks, family = self.trained_networks(), self.family
            kohya_name = partial(family.kohya_name, xl_unet=self.model if family.xl else None)
            formats["diffusers_lora"] = partial(write_diffusers_lora, networks, family.diffusers_name)
            formats["kohya"] = partial(write_kohya_lora, networks, kohya_name, adapter)
        return formats

    def _merged_pipeline(self) -> Any:
        """Merging is in place, which spares a copy of the UNet and leaves this module fit only for sampling."""
        for network in self.trained_networks().values():
            merge_adapters(network)
        self.model.register_to_config(sample_size=self.hparams["resolution"] // self.factor)
        return self.family.pipeline(
            self.model, self.autoencoder.network, self.text, ddim_scheduler(self.hparams["scheduler"])
        )

    def _export_pipeline(self, out: Path) -> None:
        with atomic_folder(out) as folder:
            self._merged_pipeline().save_pretrained(folder)
