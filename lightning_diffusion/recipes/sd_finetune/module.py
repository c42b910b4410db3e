"""Stable Diffusion fine-tuning as a Lightning module."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from lightning_diffusion.data.autoencoder import Autoencoder
from lightning_diffusion.data.pretrained import MINIATURES
from lightning_diffusion.data.text_encoder import Condition
from lightning_diffusion.diffusion.ddpm import Prediction
from lightning_diffusion.errors import UserError
from lightning_diffusion.files import atomic_folder
from lightning_diffusion.recipes.sd_finetune import lora_files, single_file
from lightning_diffusion.recipes.sd_finetune.base import Base, PipelineText
from lightning_diffusion.training.adapters import add_adapters, merge_adapters
from lightning_diffusion.training.text_module import TextSampling, TextToImageModule

log = logging.getLogger(__name__)

Targets = Annotated[Sequence[str], Field(min_length=1)]


class SDFinetuneModule(TextToImageModule):
    """Settings left at None follow the pretrained model. docs/stable-diffusion.md describes every argument."""

    architecture_keys = ("adapter", "rank", "alpha", "targets", "text_targets", "train_text_encoder")
    free_keys = ("single_file_config", "half_precision_base")
    free_savings: ClassVar = {"half_precision_base": True}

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
        self.base = Base(pretrained, single_file_config)
        own_resolution, factor = self.base.geometry()
        chosen = {"prediction_type": prediction_type, "rescale_betas_zero_snr": zero_terminal_snr}
        self.hparams.update(
            resolution=resolution or own_resolution,
            alpha=alpha or float(rank),
            targets=list(targets),
            text_targets=list(text_targets),
            scheduler={
                **self.base.schedule(),
                **(scheduler or {}),
                **{k: v for k, v in chosen.items() if v is not None},
            },
        )
        pictures, text = Autoencoder(autoencoder) if autoencoder else self.base.autoencoder(), PipelineText(self.base)
        if autoencoder and pictures.geometry != self.base.autoencoder().geometry:
            raise UserError(f"model.autoencoder={autoencoder} has latents of another shape than {pretrained}'s own.")
        space = pictures.latent_space()
        self.assemble(pictures, text, factor, space.scale, space.shift)

        self.model = self.base.unet()
        if train_text_encoder:
            text.trained = True
            for suffix, network in zip(text.suffixes, text.networks, strict=True):
                self.add_module(f"text_encoder{suffix}", network)
        for part, network in self.trained_networks().items():
            network.train().requires_grad_(True)
            if adapter != "none":
                key = "targets" if part == "unet" else "text_targets"
                add_adapters(network, self.hparams[key], rank, self.hparams["alpha"], adapter == "dora", f"model.{key}")

    def trained_networks(self) -> dict[str, nn.Module]:
        """By their names in a pipeline."""
        return {"unet" if name == "model" else name: network for name, network in self.named_children()}

    def setup(self, stage: str) -> None:
        # Only for training: sampling and merging start again from the full weights.
        dtype = torch.float16 if self.trainer.precision == "16-mixed" else torch.bfloat16
        if self.hparams["half_precision_base"] and self.trainer.precision != "32-true":
            for parameter in self.parameters():
                if not parameter.requires_grad:
                    parameter.data = parameter.data.to(dtype)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.hparams["pretrained"] not in MINIATURES and (rate := max(self._base_rates)) > 1e-3:
            log.warning("optimizer.lr=%g can ruin a pretrained model. Usual rates are 1e-4 for LoRA, else 1e-5.", rate)

    def unwanted(self, sampling: TextSampling) -> Condition:
        condition = super().unwanted(sampling)
        if sampling.negative_prompt is None and self.base.zeros_for_empty_prompt:
            return {name: torch.zeros_like(tensor) for name, tensor in condition.items()}
        return condition

    def exporters(self) -> dict[str, Callable[[Path], None]]:
        formats = {
            **super().exporters(),
            "diffusers": self._export_pipeline,
            "single_file": lambda out: single_file.write(self._merged_pipeline(), out),
        }
        if self.hparams["adapter"] != "none":
            networks, rank, alpha = self.trained_networks(), self.hparams["rank"], self.hparams["alpha"]
            formats["diffusers_lora"] = lambda out: lora_files.write_diffusers_lora(networks, out)
            formats["kohya"] = lambda out: lora_files.write_kohya_lora(networks, self.base.xl, rank, alpha, out)
        return formats

    def _merged_pipeline(self) -> Any:
        """Merging is in place, which spares a copy of the UNet and leaves this module fit only for sampling."""
        for network in self.trained_networks().values():
            merge_adapters(network)
        self.model.register_to_config(sample_size=self.hparams["resolution"] // self.factor)
        return self.base.pipeline(self.model, self.autoencoder.network, self.text, self.ddim_scheduler())

    def _export_pipeline(self, out: Path) -> None:
        with atomic_folder(out) as folder:
            self._merged_pipeline().save_pretrained(folder)
