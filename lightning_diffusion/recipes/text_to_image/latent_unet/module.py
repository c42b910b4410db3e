"""Builds a text-conditional UNet from scratch for `TextToImageModule`, which has the loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from lightning_diffusion.config.sections import Section
from lightning_diffusion.diffusion.ddpm import Prediction
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.encoders.latent_codec import LatentCodec
from lightning_diffusion.models.encoders.text import AnyTextEncoder, Condition
from lightning_diffusion.models.families.ddpm_schedule import ddpm_objective
from lightning_diffusion.models.families.unet import ConditionalUNet
from lightning_diffusion.recipes.text_to_image.latent_unet.diffusers_export import write_unet_folder
from lightning_diffusion.recipes.text_to_image.latent_unet.prepared import is_encoded
from lightning_diffusion.recipes.text_to_image.latent_unet.supplied import read_array
from lightning_diffusion.recipes.text_to_image.module import Prompting, TextSampling, TextToImageModule
from lightning_diffusion.sampling.files import SampleRequest
from lightning_diffusion.training.defaults import RecipeDefaults
from lightning_diffusion.training.exporting import Exporters

_REAL_WIDTH = 192  # A narrower UNet is a toy.


@dataclass(frozen=True, kw_only=True)
class LatentUNetSampling(TextSampling):
    """The latent UNet's sampling options.

    Args:
        embeddings: A file of (N, tokens, width) to use in the place of prompts; seed n gets row n, cyclically.
    """

    embeddings: Path | None = None


class _Defaults(RecipeDefaults):
    def for_full_size(self, model: Section) -> list[str]:
        widths = model.get("widths")
        is_real = isinstance(widths, list) and any(isinstance(width, int) and width >= _REAL_WIDTH for width in widths)
        return ["from_scratch"] if is_real else []

    def for_method(self, model: Section, data: Section) -> list[str]:
        root = data.get("root")
        return ["encoders"] if root and not is_encoded(Path(root)) else []

    def toy_advice(self, module: Any) -> str | None:
        if max(module.hparams.widths) >= _REAL_WIDTH:
            return None
        return "For a real one, add experiment=latent_unet_original data.resolution=256."


class LatentUNetModule(TextToImageModule):
    """Trains a UNet on latents under the DDPM objective (Rombach et al., 2022).

    The data decides the first four arguments: the latents' `channels`, the embeddings' `text_width`, the `resolution`
    in pixels, and the `factor` by which the autoencoder shrinks it.

    Args:
        autoencoder: A diffusers Hub id or folder; by default a prepared set's own, or a miniature for the digits.
        text_encoder: A CLIP, T5 or BERT-like Hub id or folder, with the same default.
        max_tokens: Captions are padded or truncated to this length, or to the tokenizer's own limit.
        widths: The channels of each level.
        attention: Whether each level has attention, as a list; by default all but the first do.
        depth: The residual blocks in each level.
        heads: The attention heads.
        unet: Further arguments of diffusers' `UNet2DConditionModel`, as in `{dropout:0.1}`.
        prediction_type: The training target. `epsilon` needs `zero_terminal_snr=false`.
        zero_terminal_snr: Rescales the noise schedule to end in pure noise.
        beta_schedule: The noise schedule, by diffusers' name for it.
        timesteps: The number of training timesteps.
        min_snr_gamma: The γ of Min-SNR loss weighting; 5 is usual.
        offset_noise: The strength of offset noise; 0.1 is usual.
    """

    sampling_type, defaults, family = LatentUNetSampling, _Defaults(), ConditionalUNet()
    architecture_keys = ("channels", "text_width", "widths", "depth", "attention", "heads", "unet")

    null_embedding: Tensor

    def __init__(
        self,
        channels: PositiveInt,
        text_width: PositiveInt,
        resolution: PositiveInt,
        factor: PositiveInt,
        *,
        widths: Annotated[Sequence[PositiveInt], Field(min_length=1)] = (32, 32),
        attention: Sequence[bool] | None = None,
        depth: PositiveInt = 1,
        heads: PositiveInt = 2,
        unet: dict[str, Any] | None = None,
        prediction_type: Prediction = "v_prediction",
        zero_terminal_snr: bool = True,
        beta_schedule: str = "squaredcos_cap_v2",
        timesteps: PositiveInt = 1000,
        min_snr_gamma: PositiveFloat | None = None,
        offset_noise: NonNegativeFloat = 0.0,
        autoencoder: str | None = None,
        text_encoder: str | None = None,
        max_tokens: PositiveInt = 77,
        supplied_embeddings: bool = False,
        latent_scale: Sequence[float] = (1.0,),
        latent_shift: Sequence[float] = (0.0,),
        scheduler: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        attention = [level > 0 or len(widths) == 1 for level in range(len(widths))] if attention is None else attention
        schedule = {
            "num_train_timesteps": timesteps,
            "beta_schedule": beta_schedule,
            "prediction_type": prediction_type,
            "rescale_betas_zero_snr": zero_terminal_snr,
        }
        lists = {"widths": widths, "attention": attention, "latent_scale": latent_scale, "latent_shift": latent_shift}
        self.hparams.update(
            {key: list(value) for key, value in lists.items()}, scheduler={**(scheduler or {}), **schedule}
        )
        self.model = _build_unet(self.hparams)
        if supplied_embeddings:
            self.register_buffer("null_embedding", torch.zeros(max_tokens, text_width))
        self.codec = LatentCodec(Autoencoder(autoencoder) if autoencoder else None, latent_scale, latent_shift)
        self.channels, self.factor, self.side_multiple = self.model.config.in_channels, factor, factor
        self.text = AnyTextEncoder(text_encoder, max_tokens) if text_encoder else None
        self.objective = ddpm_objective(self.hparams.scheduler, min_snr_gamma)

    def pretrained_parts(self) -> dict[str, Callable[[], str]]:
        if self.run.data is not None and self.run.data.root and is_encoded(self.run.data.root):
            return {}  # Such a run may never load its encoders, and its data is known by their output.
        encoders = {"model.autoencoder/vae": self.codec.autoencoder, "model.text_encoder/text_encoder": self.text}
        return {name: cast(Any, encoder).weights_hash for name, encoder in encoders.items() if encoder}

    def _given_embeddings(self, sampling: Any) -> Any:
        """Returns the embeddings in the user's file, or for previews without prompts, some of the training set's."""
        if getattr(sampling, "embeddings", None):
            return read_array(sampling.embeddings)
        data = self.run.data
        if data and self.hparams.supplied_embeddings and not (self.text and self.run.config.sample.get("prompts")):
            return data.arrays.embeddings[data.splits[0].indices[:16]]
        return None

    def cond(self, seeds: Sequence[int], sampling: Any) -> Condition:
        rows = self._given_embeddings(sampling)
        condition = (
            super().cond(seeds, sampling)
            if rows is None
            else {"hidden": torch.stack([torch.tensor(rows[seed % len(rows)].tolist()) for seed in seeds])}
        )
        shape = tuple(condition["hidden"].shape[1:])
        if (
            shape != (needed := tuple(self.uncond(sampling)["hidden"].shape[1:]))
            or shape[-1] != self.hparams.text_width
        ):
            raise UserError(f"The embeddings have shape {shape} each, and this model needs {needed}.")
        return condition

    def uncond(self, sampling: Prompting) -> Condition:
        if self.hparams.supplied_embeddings and not sampling.negative_prompt:
            return {"hidden": self.null_embedding[None]}
        return super().uncond(sampling)

    def write_samples(self, request: SampleRequest, sampling: Any) -> None:
        if request.decode and self.codec.autoencoder is None:
            raise UserError(
                "This model was trained on supplied latents. Give decode=false, or model.autoencoder=... with the "
                '"model.latent_scale=[...]" that they were multiplied by.'
            )
        super().write_samples(request, sampling)

    def exporters(self) -> Exporters:
        return {**super().exporters(), "diffusers": lambda out: write_unet_folder(self, out)}


def _build_unet(settings: Mapping[str, Any]) -> Any:
    from diffusers import UNet2DConditionModel

    widths, attention, heads = settings["widths"], settings["attention"], settings["heads"]
    if len(attention) != len(widths) or any(width % 8 or width % heads for width in widths):
        raise UserError(
            f"model.widths={widths} must be multiples of 8 and of model.heads={heads}, "
            "and model.attention must have an entry for each."
        )
    config = {
        "sample_size": settings["resolution"] // settings["factor"],
        "in_channels": settings["channels"],
        "out_channels": settings["channels"],
        "block_out_channels": widths,
        "layers_per_block": settings["depth"],
        "down_block_types": ["CrossAttnDownBlock2D" if on else "DownBlock2D" for on in attention],
        "up_block_types": ["CrossAttnUpBlock2D" if on else "UpBlock2D" for on in reversed(attention)],
        "cross_attention_dim": settings["text_width"],
        "attention_head_dim": heads,  # diffusers' name for the count of heads
        "norm_num_groups": math.gcd(32, *(width // 4 for width in widths)),
    }
    try:
        return UNet2DConditionModel(**{**config, **(settings["unet"] or {})})
    except (TypeError, ValueError) as error:
        raise UserError(f"model.unet is not valid: {first_line(error)}") from error
