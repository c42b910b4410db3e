"""Fine-tuning a flow transformer as a Lightning module."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from lightning_diffusion.config.build import TimeShift
from lightning_diffusion.diffusion.flow import Flow, flow_times
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.export.pipeline_folder import pipeline_folder
from lightning_diffusion.models.adapters.lora import Adapter, adapted_layers, target_endings
from lightning_diffusion.models.adapters.reading import ReadLora, read_lora
from lightning_diffusion.models.adapters.writing import ExportOptions, write_comfyui_dora, write_diffusers_lora
from lightning_diffusion.models.encoders.latent_codec import TOKEN_SIDE, TokenAutoencoder
from lightning_diffusion.models.encoders.text import Condition
from lightning_diffusion.models.families.flow_text import FlowTextEncoder
from lightning_diffusion.models.families.flow_transformer import FlowTransformer
from lightning_diffusion.models.families.registry import FamilyName, open_family
from lightning_diffusion.models.frozen_base import FrozenBase, refuse_without_adapter
from lightning_diffusion.models.packing import Quantization
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE
from lightning_diffusion.recipes.text_to_image.fine_tuning import Exporters, FineTuningModule
from lightning_diffusion.recipes.text_to_image.module import Prompting
from lightning_diffusion.runtime.ragged import padded, unpadded

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class FlowTextSampling(Prompting):
    mu: TimeShift | None = None  # None: the pipeline's own times


class _PictureFlow(Flow):
    """For pictures of so many tokens."""

    def __init__(self, family: FlowTransformer, tokens: int, mu: float | None) -> None:
        super().__init__(family.training_shift(tokens) if mu is None else mu)
        self.family, self.tokens = family, tokens

    def times(self, options: FlowTextSampling) -> list[float]:
        if options.mu is None:
            return self.family.sampling_times(self.tokens, options.steps)
        return flow_times(options.steps, options.mu)


class FlowFinetuneModule(FineTuningModule):
    """Settings left at None follow the pretrained model. docs/flow-transformers.md describes every argument."""

    sampling_type, denoiser_name, factor = FlowTextSampling, "transformer", TOKEN_SIDE
    architecture_keys = ("family", "adapter", "rank", "alpha", "targets")
    free_keys = ("distilled", "half_precision_base", "quantize", "swap_blocks")
    derived_keys: ClassVar = {"pretrained": ("distilled",)}

    family: FlowTransformer
    text: FlowTextEncoder
    autoencoder: TokenAutoencoder

    def __init__(
        self,
        pretrained: str = MINIATURE,
        *,
        family: FamilyName | None = None,
        base_pipeline: str | None = None,
        distilled: bool | None = None,
        autoencoder: str | None = None,
        resolution: PositiveInt | None = None,
        adapter: Literal["none", "lora", "dora"] = "lora",
        rank: PositiveInt = 32,
        alpha: PositiveFloat | None = None,
        targets: Annotated[Sequence[str], Field(min_length=1)] | None = None,
        half_precision_base: bool = False,
        quantize: Quantization = "none",
        swap_blocks: NonNegativeInt = 0,
        mu: TimeShift | None = None,
        offset_noise: NonNegativeFloat = 0.0,
        prior_loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        refuse_without_adapter(self.hparams)
        self.family, self.adapter = open_family(pretrained, family, base_pipeline), Adapter.of(self.hparams)
        self.family.distilled = distilled
        self.hparams.update(family=self.family.key, resolution=resolution or self.family.resolution)
        self.samples_posterior, self.objective = self.family.samples_posterior, Flow()
        self.half_base = half_precision_base and self.adapter is not None

        self.model, late = self.family.lazy_network(torch.bfloat16 if self.half_base else torch.float32)
        self.text = FlowTextEncoder(self.family, self.family.text_width(self.model.config))
        self.text.stored_dtype = self.text_dtype("32-true")
        self._set_autoencoder(autoencoder)
        self.model.train().requires_grad_(True)
        if self.adapter:
            usual = target_endings(self.model, self.family.usual_targets(self.model))
            self.hparams.update(targets=list(targets or usual))
            self.adapter.add_to(self.model, self.hparams["targets"], "model.targets")
            self.rest_on(FrozenBase(self.model, list(self.blocks()), quantize, swap_blocks, late))
        elif targets:
            raise UserError("model.targets places adapters, so it needs model.adapter=lora or dora.")
        elif late:
            late.fill()

    def _set_autoencoder(self, name: str | None) -> None:
        family = self.family
        pictures = (
            TokenAutoencoder(name, like=family.source)
            if name
            else TokenAutoencoder(family.source, "vae", family.source_key)
        )
        if pictures.token_width != (width := family.token_width(self.model.config)):
            raise UserError(f"{pictures.origin} makes tokens of {pictures.token_width} values, not {width}.")
        self.autoencoder, self.patch, (mean, deviation) = pictures, pictures.patch, pictures.token_statistics()
        self.register_buffer("latent_scale", 1 / deviation, persistent=False)
        self.register_buffer("latent_shift", mean, persistent=False)

    @classmethod
    def full_size_defaults(cls, config: Mapping[str, Any]) -> list[str]:
        model = config["model"]
        if model["pretrained"] == MINIATURE:
            return []
        family = open_family(model["pretrained"], model.get("family"), model.get("base_pipeline"))
        return ["lora", "flow", "krea2"] if family.key == "krea2" else ["lora", "flow"]

    def text_dtype(self, precision: str) -> torch.dtype:
        # Never fp16, in which a language model's hidden states overflow.
        return torch.float32 if precision == "32-true" and not self.half_base else torch.bfloat16

    def blocks(self) -> Iterable[nn.Module]:
        return self.family.blocks(self.model)

    @property
    def side_multiple(self) -> int:
        return self.family.side_multiple

    @property
    def latent_geometry(self) -> tuple[int, int]:
        return len(self.latent_scale) // self.patch**2, TOKEN_SIDE // self.patch

    # Training.

    def scale_latents(self, latents: Tensor) -> Tensor:
        return super().scale_latents(functional.pixel_unshuffle(latents, self.patch))

    def unscale_latents(self, samples: Tensor) -> Tensor:
        return functional.pixel_shuffle(super().unscale_latents(samples), self.patch)

    def latent_mask(self, mask: Tensor) -> Tensor:
        """Each latent keeps its own weight within a token."""
        channels, factor = self.latent_geometry
        return functional.pixel_unshuffle(functional.avg_pool2d(mask, factor), self.patch).repeat(1, channels, 1, 1)

    def objective_for(self, latents: Tensor) -> Flow:
        return _PictureFlow(self.family, latents.shape[2] * latents.shape[3], self.hparams["mu"])

    def forward(self, x: Tensor, timesteps: Tensor, condition: Condition) -> Tensor:
        kind = x.device.type
        texts = [text.float() for text in unpadded(condition)]
        # A base in bf16 runs in bf16, whatever the rest does.
        with (
            torch.autocast(kind, torch.bfloat16)
            if self.half_base and not torch.is_autocast_enabled(kind)
            else nullcontext()
        ):
            return self.family.velocity(self.model, x, timesteps, texts).float()

    # Sampling.

    def sampling(self, **options: Any) -> FlowTextSampling:
        return super().sampling(**{**self.family.sampling_defaults(), **self.run.sampling, **options})

    def prepare_sampling(self, samplings: Sequence[FlowTextSampling], device: torch.device) -> None:
        super().prepare_sampling(samplings, device)
        if not self.family.is_miniature:
            is_distilled, reason = self.family.distillation
            state, other = ("distilled", "false") if is_distilled else ("not distilled", "true")
            log.info("The base is taken as %s, since %s. model.distilled=%s changes that.", state, reason, other)
        for sampling in samplings:
            for prompt in {
                *(sampling.prompts if sampling.prompt is None else ()),
                sampling.prompt or "",
                sampling.negative_prompt or "",
            }:
                self.text.stored(prompt, device)
        self.text.unload()

    def embed(self, prompts: Sequence[str]) -> Condition:
        return self.text.embed(prompts, self.device)

    def check_sampling(self) -> None:
        self.family.sampling_times(1, 2)

    def joined(self, conditions: Sequence[Condition]) -> Condition:
        return padded([text for condition in conditions for text in unpadded(condition)])

    def noise(self, seed: int, rows: int, columns: int) -> Tensor:
        fold, random = self.family.noise_fold, torch.Generator().manual_seed(seed)
        drawn = torch.randn(len(self.latent_scale) // fold**2, rows * fold, columns * fold, generator=random)
        return functional.pixel_unshuffle(drawn, fold)

    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor]:
        # Sharded ranks must all make the same number of passes.
        return super().preview(count, batch_size if self.family.takes_batches else 1)

    # Other programs' files.

    @classmethod
    def read_lora_file(cls, path: Path, settings: Mapping[str, Any]) -> tuple[ReadLora, dict[str, Any]]:
        family = open_family(
            settings.get("pretrained", MINIATURE), settings.get("family"), settings.get("base_pipeline")
        )

        def aliases(part: str, layer: str) -> Iterator[tuple[str, int]]:
            for name, place in ((layer, 0), family.native_name(layer)):
                for prefix in (
                    "transformer.",
                    "diffusion_model.",
                    "lora_unet_",
                    "lora_transformer_",
                    "base_model.model.",
                    "",
                ):
                    yield prefix + name, place

        with torch.device("meta"):
            network = family.network()
        lora = read_lora(path, {"transformer": network}, aliases)
        return lora, {"targets": lora.targets["transformer"]}

    def base_notes(self) -> dict[str, str]:
        return {"ss_base_model_version": self.family.key}

    def formats(self, finish: ExportOptions) -> Exporters:
        formats: Exporters = {"diffusers": partial(self._export_pipeline, finish)}
        if self.adapter:
            formats.update(
                {name: partial(self._export_adapter, name, finish) for name in ("diffusers_lora", "comfyui")}
            )
        return formats

    def _export_adapter(self, name: str, finish: ExportOptions, out: Path) -> None:
        assert self.adapter and self.frozen_base
        networks, inside = self.trained_networks(), tuple(f"{blocks}." for blocks in self.family.main_blocks)
        if name == "comfyui" and self.adapter.dora:
            self.frozen_base.load_whole()
            write_comfyui_dora(networks, lambda part, layer: f"{part}.{layer}", out, finish)
        else:
            write_diffusers_lora(networks, lambda part, layer: layer, out, finish)
            if self.adapter.dora:
                log.warning("ComfyUI would skip this DoRA's magnitudes. For ComfyUI, use format=comfyui.")
        if outside := [layer for layer in adapted_layers(self.model) if not layer.startswith(inside)]:
            log.warning("ComfyUI may skip layers outside the main blocks: %s.", listing(outside, 3))

    def _export_pipeline(self, finish: ExportOptions, out: Path) -> None:
        self.refuse_subclass("diffusers")
        self.merge(finish.dtype)
        finish.cast_network(self.model)
        family = self.family
        pipeline = family.pipeline(family.text_encoder("auto"), self.model, self.autoencoder.network, family.scheduler)
        with pipeline_folder(out) as folder:
            pipeline.save_pretrained(folder)
