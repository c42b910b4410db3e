"""Stable Diffusion 1.x, 2.x and XL. Hub ids, folders, single files and the miniatures all end up as one layout."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diffusion.errors import UserError
from lightning_diffusion.models import ldm_names
from lightning_diffusion.models.families.base import KEY, Family
from lightning_diffusion.models.families.single_file import unpack
from lightning_diffusion.models.pretrained import load_pretrained, load_tokenizer, locate, read_first
from lightning_diffusion.models.text_encoder import Condition, TextEncoder, Tokenizers

_SCHEDULE = (
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas"),
    *("prediction_type", "rescale_betas_zero_snr", "steps_offset"),
)


class StableDiffusion(Family):
    def __init__(self, name: str, single_file_config: str | None = None) -> None:
        super().__init__(name, unpack(Path(name), single_file_config) if Path(name).is_file() else locate(name))

    @staticmethod
    def blocks(networks: nn.Module) -> list[nn.Module]:
        kinds = ("ResnetBlock2D", "BasicTransformerBlock", "CLIPEncoderLayer")
        return [part for part in networks.modules() if type(part).__name__ in kinds]

    @staticmethod
    def predict(unet: Any, x: Tensor, timesteps: Tensor, condition: Condition) -> Tensor:
        """The UNet's ε or v, in float32."""
        xl = "pooled" in condition
        added = {"text_embeds": condition["pooled"], "time_ids": condition["sizes"].float()} if xl else None
        return unet(x, timesteps, condition["hidden"].float(), added_cond_kwargs=added, return_dict=False)[0].float()

    @staticmethod
    def diffusers_name(part: str, layer: str) -> str:
        """A layer of one of the pipeline's parts, as diffusers' LoRA files name it."""
        return layer if part == "unet" else ldm_names.clip_name(layer)

    @staticmethod
    def kohya_name(part: str, layer: str, xl_unet: Any) -> str:
        """The same in kohya's files, which for SDXL follow the LDM code and so need its UNet."""
        if part == "unet":
            return f"unet.{ldm_names.unet_module(layer, xl_unet.config) if xl_unet else layer}"
        return f"{'te2' if part.endswith('2') else 'te1' if xl_unet else 'te'}.{ldm_names.clip_name(layer)}"

    def _config(self, cls: Any, subfolder: str | None) -> dict[str, Any]:
        return dict(read_first(cls.load_config, self.source, KEY, [subfolder])[0])

    @cached_property
    def index(self) -> dict[str, Any]:
        from diffusers import DiffusionPipeline

        index = self._config(DiffusionPipeline, None)
        if not all((index.get(part) or [None])[0] for part in ("unet", "vae", "text_encoder")):
            raise UserError(f"{KEY}={self.name} is a {index.get('_class_name')}, not Stable Diffusion 1.x, 2.x or XL.")
        return index

    @property
    def xl(self) -> bool:
        return "text_encoder_2" in self.index

    def geometry(self) -> tuple[int, int]:
        """The model's own resolution, and the pixels along a latent's side."""
        from diffusers import AutoencoderKL, UNet2DConditionModel

        self.index  # noqa: B018  (refuses other kinds of pipeline)
        unet, vae = self._config(UNet2DConditionModel, "unet"), self._config(AutoencoderKL, "vae")
        if unet.get("in_channels", 4) != vae.get("latent_channels", 4):
            raise UserError(
                f"{KEY}={self.name} takes more than latents, as inpainting models do, which is not supported."
            )
        factor = 2 ** (len(vae["block_out_channels"]) - 1)
        return unet["sample_size"] * factor, factor

    def schedule(self) -> dict[str, Any]:
        from diffusers import DDIMScheduler

        config = self._config(DDIMScheduler, "scheduler")
        return {"prediction_type": "epsilon", **{key: config[key] for key in _SCHEDULE if config.get(key) is not None}}

    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        from diffusers import UNet2DConditionModel

        return load_pretrained(UNet2DConditionModel, self.source, KEY, "unet").type(dtype)

    def pipeline(self, unet: Any, vae: Any, text: "PipelineText", scheduler: Any) -> Any:
        from diffusers import StableDiffusionPipeline, StableDiffusionXLPipeline

        parts = {"unet": unet, "vae": vae, "scheduler": scheduler}
        for suffix, network, tokenizer in zip(text.suffixes, text.network, text.tokenize.tokenizers, strict=True):
            parts.update({f"text_encoder{suffix}": network, f"tokenizer{suffix}": tokenizer})
        if self.xl:
            return StableDiffusionXLPipeline(**parts, force_zeros_for_empty_prompt=self.zeros_for_empty_prompt)
        return StableDiffusionPipeline(
            **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
        )

    @property
    def zeros_for_empty_prompt(self) -> bool:
        return self.xl and self.index.get("force_zeros_for_empty_prompt", True)


class PipelineText(TextEncoder):
    kind = "PipelineText"

    def __init__(self, family: StableDiffusion) -> None:
        self.source, self.suffixes = family.source, ("", "_2") if family.xl else ("",)

    def load(self) -> nn.Module:
        from transformers import CLIPTextModel, CLIPTextModelWithProjection

        pairs = zip((CLIPTextModel, CLIPTextModelWithProjection), self.suffixes, strict=False)
        return nn.ModuleList(load_pretrained(cls, self.source, KEY, f"text_encoder{end}") for cls, end in pairs).float()

    def load_tokenizers(self) -> Tokenizers:
        from transformers import CLIPTokenizer

        loaded = [load_tokenizer(CLIPTokenizer, self.source, KEY, f"tokenizer{s}") for s in self.suffixes]
        return Tokenizers(loaded, loaded[0].model_max_length)

    def run(self, tokens: Tensor, mask: Tensor) -> Condition:
        if len(self.network) == 1:
            return {"hidden": self.network[0](tokens[:, 0]).last_hidden_state}
        first, second = (network(tokens[:, i], output_hidden_states=True) for i, network in enumerate(self.network))
        hidden = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1)
        if self.trained:  # SDXL never uses the first encoder's last layer, whose gradient DDP would wait for.
            hidden = hidden + 0 * first.last_hidden_state[..., :1]
        return {"hidden": hidden, "pooled": second.text_embeds}
