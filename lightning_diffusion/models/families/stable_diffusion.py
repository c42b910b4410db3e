"""Stable Diffusion 1.x, 2.x and XL. Hub ids, folders, single files and the miniatures all end up as one layout."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diffusion.errors import UserError
from lightning_diffusion.models import ldm_names
from lightning_diffusion.models.adapters.reading import Alias
from lightning_diffusion.models.contents import weights_hash
from lightning_diffusion.models.encoders.autoencoder import LatentSpace
from lightning_diffusion.models.encoders.text import Condition, TextEncoder, Tokenizers
from lightning_diffusion.models.families.base import KEY, PretrainedFamily
from lightning_diffusion.models.families.single_file import inpainting_model, is_edm, stated_schedule, unpack
from lightning_diffusion.models.families.unet import ConditionalUNet
from lightning_diffusion.models.lazy_weights import LazyWeights, folder_tensors
from lightning_diffusion.models.pretrained import MINIATURES, load_pretrained, load_tokenizer, locate, read_first

_SCHEDULE = (
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas"),
    *("prediction_type", "rescale_betas_zero_snr", "steps_offset"),
)


class StableDiffusion(ConditionalUNet, PretrainedFamily):
    denoiser_name = "unet"
    text_parts = ("text_encoder", "text_encoder_2")

    def __init__(self, name: str, single_file_config: str | None = None, autoencoder: str | None = None) -> None:
        """Locates the pipeline, unpacking it if it is a single file. `autoencoder` is used if that file has none."""
        self.file = Path(name) if Path(name).is_file() else None
        super().__init__(name, unpack(self.file, single_file_config, autoencoder) if self.file else locate(name))

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "StableDiffusion":
        return cls(settings["pretrained"], settings.get("single_file_config"), settings.get("autoencoder"))

    @staticmethod
    def attention_blocks(unet: nn.Module) -> list[nn.Module]:
        """Returns the UNet's transformer blocks, which hold most of its linear layers."""
        return [part for part in unet.modules() if type(part).__name__ == "BasicTransformerBlock"]

    @staticmethod
    def diffusers_name(part: str, layer: str) -> str:
        """Returns the name that diffusers' LoRA files give a layer of one of the pipeline's parts."""
        return layer if part == "unet" else ldm_names.clip_name(layer)

    @staticmethod
    def kohya_name(part: str, layer: str, xl_unet: Any) -> str:
        """Returns a layer's name in kohya's LoRA files. For SDXL they follow the LDM code, which needs `xl_unet`."""
        if part == "unet":
            name = f"unet.{ldm_names.unet_module(layer, xl_unet.config) if xl_unet else layer}"
        else:
            name = f"{'te2' if part.endswith('2') else 'te1' if xl_unet else 'te'}.{ldm_names.clip_name(layer)}"
        return f"lora_{name.replace('.', '_')}"

    @classmethod
    def aliases(cls, part: str, layer: str, unet: Any) -> list[Alias]:
        """Returns every name that LoRA files may give a layer. Trainers differ on which UNets get LDM names."""
        names = [f"{part}.{layer}", f"{part}.{cls.diffusers_name(part, layer)}"]
        names += [cls.kohya_name(part, layer, style) for style in (None, unet)]
        if part == "unet":
            names += [layer, f"base_model.model.{layer}", f"lycoris_{layer}"]
        return list(map(Alias, names))

    def version(self, unet: Any) -> tuple[str, str]:
        """Returns the model's version as kohya's metadata and Stability AI's model specification name it."""
        if self.xl:
            return "sdxl_base_v1-0", "stable-diffusion-xl-v1-base"
        if unet.config.cross_attention_dim != 1024:
            return "sd_v1", "stable-diffusion-v1"
        if self.schedule()["prediction_type"] == "v_prediction":
            return "sd_v2_v", "stable-diffusion-v2-768-v"
        return "sd_v2", "stable-diffusion-v2-512"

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
        """Returns the model's native resolution, and the autoencoder's downsampling factor."""
        from diffusers import AutoencoderKL, UNet2DConditionModel

        self.index  # noqa: B018  (refuses other kinds of pipeline)
        unet, vae = self._config(UNet2DConditionModel, "unet"), self._config(AutoencoderKL, "vae")
        if unet.get("in_channels", 4) != vae.get("latent_channels", 4):
            raise inpainting_model(self.name)
        factor = 2 ** (len(vae["block_out_channels"]) - 1)
        return unet["sample_size"] * factor, factor

    def schedule(self) -> dict[str, Any]:
        from diffusers import DDIMScheduler

        config = self._config(DDIMScheduler, "scheduler")
        found = {key: config[key] for key in _SCHEDULE if config.get(key) is not None}
        return {"prediction_type": "epsilon", **found, **(stated_schedule(self.file) if self.file else {})}

    def refuse_other_objectives(self) -> None:
        from diffusers import DDIMScheduler

        scheduler = str(self._config(DDIMScheduler, "scheduler").get("_class_name"))
        if scheduler.startswith(("EDM", "FlowMatch")) or (self.file and is_edm(self.file)):
            kind = "a flow" if scheduler.startswith("Flow") else "EDM's noise levels"
            raise UserError(f"{KEY}={self.name} was trained with {kind}, which this recipe does not support.")

    def latent_geometry(self) -> tuple[int, int]:
        """Returns the number of latent channels, and the autoencoder's downsampling factor."""
        from diffusers import AutoencoderKL

        return self._config(AutoencoderKL, "vae").get("latent_channels", 4), self.geometry()[1]

    def latent_settings(self) -> dict[str, Any]:
        """Returns the entries of the autoencoder's configuration that normalise latents for the UNet."""
        from diffusers import AutoencoderKL

        config = {"scaling_factor": LatentSpace().scale[0], **self._config(AutoencoderKL, "vae")}
        return {key: config.get(key) for key in ("scaling_factor", "shift_factor", "latents_mean", "latents_std")}

    def latent_space(self) -> LatentSpace:
        return LatentSpace.of(self.name, self.latent_settings())

    def lazy_weights(self, dtype: torch.dtype) -> LazyWeights:
        from diffusers import UNet2DConditionModel

        build = partial(UNet2DConditionModel.from_config, self._config(UNet2DConditionModel, "unet"))
        return LazyWeights(build, dtype, partial(folder_tensors, self.source, KEY, "unet"), f"{KEY}={self.name}")

    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        from diffusers import UNet2DConditionModel

        return load_pretrained(UNet2DConditionModel, self.source, KEY, "unet").type(dtype)

    def weight_hashes(self, parts: Collection[str]) -> dict[str, Callable[[], str]]:
        if self.name in MINIATURES:
            return {}
        if self.file:
            return {f"{KEY}/unet": partial(weights_hash, self.name, KEY)}
        return {f"{KEY}/{part}": partial(self.hash_of, part) for part in self.index if part == "unet" or part in parts}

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
    """A pipeline's CLIP encoders.

    As in kohya's scripts, long captions are chunked and `clip_skip=1` is the last layer.
    """

    def __init__(self, family: StableDiffusion, max_tokens: int | None = None, clip_skip: int | None = None) -> None:
        if clip_skip and family.xl:
            raise UserError("SDXL always reads its text encoders' last layers but one. Leave model.clip_skip out.")
        self.source, self.suffixes = family.source, ("", "_2") if family.xl else ("",)
        self.max_tokens, self.clip_skip = max_tokens, clip_skip or 1
        self.kind = "PipelineText" + (f" with clip skip {clip_skip}" if self.clip_skip > 1 else "")

    def load(self) -> nn.ModuleList:
        from transformers import CLIPTextModel, CLIPTextModelWithProjection

        pairs = zip((CLIPTextModel, CLIPTextModelWithProjection), self.suffixes, strict=False)
        return nn.ModuleList(load_pretrained(cls, self.source, KEY, f"text_encoder{end}") for cls, end in pairs).float()

    def load_tokenizers(self) -> Tokenizers:
        from transformers import CLIPTokenizer

        loaded = [load_tokenizer(CLIPTokenizer, self.source, KEY, f"tokenizer{s}") for s in self.suffixes]
        length = loaded[0].model_max_length
        return Tokenizers(loaded, length, max(1, math.ceil(((self.max_tokens or length) - 2) / (length - 2))))

    def run(self, tokens: Tensor, mask: Tensor) -> Condition:
        count, chunks = len(tokens), self.tokenize.chunks
        condition = self._of_chunks([own.reshape(count * chunks, -1) for own in tokens.unbind(1)])
        if chunks == 1:
            return condition
        # Only the first start token and the last end token are kept. The pooled vector is the first chunk's.
        hidden = condition["hidden"].unflatten(0, (count, chunks))
        joined = torch.cat([hidden[:, 0, :1], hidden[:, :, 1:-1].flatten(1, 2), hidden[:, -1, -1:]], 1)
        return {**{name: values[::chunks] for name, values in condition.items()}, "hidden": joined}

    def _of_chunks(self, tokens: list[Tensor]) -> Condition:
        if len(tokens) == 1 and self.clip_skip == 1:
            return {"hidden": self.network[0](tokens[0]).last_hidden_state}
        first, *second = (
            network(own, output_hidden_states=True) for network, own in zip(self.network, tokens, strict=True)
        )
        if second:
            hidden = torch.cat([first.hidden_states[-2], second[0].hidden_states[-2]], dim=-1)
        elif self.clip_skip >= len(first.hidden_states):
            raise UserError(f"model.clip_skip={self.clip_skip} is more than the text encoder has layers.")
        else:
            norm = getattr(self.network[0], "text_model", self.network[0]).final_layer_norm
            hidden = norm(first.hidden_states[-self.clip_skip])
        if self.trained:  # The first encoder's last layer goes unused, and DDP would wait for its gradient.
            hidden = hidden + 0 * first.last_hidden_state[..., :1]
        return {"hidden": hidden, **({"pooled": second[0].text_embeds} if second else {})}
