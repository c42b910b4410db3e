"""Builds the parts of Stable Diffusion for `TextToImageModule`, which has the loss."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from lightning_diffusion.config.sections import Section
from lightning_diffusion.diffusion.ddpm import Prediction
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.adapters.dropout import RankDropout
from lightning_diffusion.models.adapters.lora import Adapter, LoKrShapes, adaptable_layers, named_by
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.encoders.latent_codec import LatentCodec
from lightning_diffusion.models.encoders.text import Condition
from lightning_diffusion.models.families.ddpm_schedule import ddpm_objective
from lightning_diffusion.models.families.stable_diffusion import PipelineText, StableDiffusion
from lightning_diffusion.models.frozen_base import FrozenBase, refuse_without_adapter
from lightning_diffusion.models.packing import Quantization
from lightning_diffusion.models.pretrained import MINIATURES
from lightning_diffusion.recipes.text_to_image import fine_tuning
from lightning_diffusion.recipes.text_to_image.module import Prompting, TextToImageModule
from lightning_diffusion.recipes.text_to_image.sd_finetune import files
from lightning_diffusion.training.exporting import Exporters
from lightning_diffusion.training.importing import ForeignWeights, ImportedModel

log = logging.getLogger(__name__)

Targets = Annotated[Sequence[str], Field(min_length=1)] | Literal["kohya"]


class _Defaults(fine_tuning.FineTuningDefaults):
    def for_full_size(self, model: Section) -> list[str]:
        if model.pretrained in MINIATURES:
            return []
        return ["lora", "sd", "sdxl"] if StableDiffusion.of(model).xl else ["lora", "sd"]

    def inherited_keys(self, model: Section) -> list[str]:
        return ["latent_scale_from"]


class SDFinetuneModule(TextToImageModule):
    """Fine-tunes Stable Diffusion 1.x, 2.x or XL under its DDPM objective.

    Args:
        pretrained: A Hub id, a diffusers folder, a `.safetensors` or `.ckpt` file, `miniature` or `miniature-xl`.
        single_file_config: A diffusers folder with a single file's architecture, for use without the Hub.
        autoencoder: A Hub id, folder or file that replaces the pipeline's VAE.
        latent_scale_from: Whose scaling factor a replacement VAE's latents get: the `base`'s or the `autoencoder`'s.
        adapter: `lora`, `dora` or `lokr`; `none` trains every weight of the UNet.
        rank: The adapter's rank; 16 by default. Its weight update is (alpha/rank)·B·A.
        alpha: The adapter's alpha; by default its rank.
        lokr_factor: The largest side of a LoKr's first factor; 8 by default, and -1 makes the two factors alike.
        lokr_shapes: The factors' shapes by the layers' name endings, as a LoKr in `init_from` sets it.
        dropout: The probability with which each step leaves out each rank component of a LoRA.
        targets: The name endings of the UNet's layers to adapt, or `kohya` for those that kohya's scripts adapt.
        train_text_encoder: Also trains the text encoders, in the same way as the UNet.
        text_targets: The same as `targets`, for the text encoders.
        text_encoder_lr: The text encoders' learning rate; by default `optimizer.lr`.
        max_tokens: The longest caption; 77 by default. Longer ones are encoded in chunks, as in kohya's scripts.
        clip_skip: Reads the text encoder's n-th layer from the end, as kohya's scripts count it. Not for SDXL.
        half_precision_base: Keeps the frozen weights in 16 bits while training.
        quantize: Stores the frozen base as `int8`, which also multiplies in int8, `int8_weights`, `fp8` or `nf4`.
        swap_blocks: How many blocks of the frozen base stay in host memory between their uses.
        prediction_type: `epsilon` or `v_prediction`; by default the base's.
        zero_terminal_snr: Rescales the noise schedule to end in pure noise; by default as the base does.
        min_snr_gamma: The γ of Min-SNR loss weighting; 5 is usual.
        offset_noise: The strength of offset noise; 0.1 is usual.
        prior_loss_weight: The weight of the class images' loss in prior preservation.
        preservation_weight: The weight of output preservation, which keeps the base's predictions without the trigger.
    """

    defaults = _Defaults()
    architecture_keys = (
        "adapter",
        "rank",
        "alpha",
        "lokr_factor",
        "lokr_shapes",
        "targets",
        "text_targets",
        "train_text_encoder",
    )
    free_keys = ("single_file_config", "half_precision_base", "quantize", "swap_blocks")
    single_file_keys = ("single_file_config",)
    takes_export_options, memory_savings = True, fine_tuning.MEMORY_SAVINGS

    family: StableDiffusion
    text: PipelineText

    def __init__(
        self,
        pretrained: str = "miniature",
        *,
        single_file_config: str | None = None,
        autoencoder: str | None = None,
        resolution: PositiveInt | None = None,
        adapter: Literal["none", "lora", "dora", "lokr"] | None = None,
        rank: PositiveInt | None = None,
        alpha: PositiveFloat | None = None,
        targets: Targets = files.ATTENTION,
        train_text_encoder: bool = False,
        text_targets: Targets = files.TEXT_ATTENTION,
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
        lokr_factor: fine_tuning.LoKrFactor | None = None,
        lokr_shapes: LoKrShapes | None = None,
        dropout: fine_tuning.Dropout = 0.0,
        preservation_weight: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.hparams.update(adapter=adapter or ("lora" if rank or alpha else "none"), rank=rank or 16)
        refuse_without_adapter(self.hparams.adapter, quantize, swap_blocks)
        if text_encoder_lr and not train_text_encoder:
            raise UserError("model.text_encoder_lr needs model.train_text_encoder=true.")
        self.family = StableDiffusion.of(self.hparams)
        own_resolution, factor = self.family.geometry()
        chosen = {"prediction_type": prediction_type, "rescale_betas_zero_snr": zero_terminal_snr}
        self.hparams.update(
            resolution=resolution or own_resolution,
            **{
                key: list(preset if self.hparams[key] == "kohya" else self.hparams[key])
                for key, preset in files.KOHYA_TARGETS.items()
            },
            scheduler={
                **self.family.schedule(),
                **(scheduler or {}),
                **{k: v for k, v in chosen.items() if v is not None},
            },
        )
        text = PipelineText(self.family, max_tokens, clip_skip)
        self.text, self.factor, self.adapter = text, factor, fine_tuning.adapter_of(self.hparams)
        self.objective = ddpm_objective(self.hparams.scheduler, min_snr_gamma)
        self.codec, self.side_multiple = self._codec(autoencoder), factor
        self.learning_rates = {"text_encoder": text_encoder_lr} if text_encoder_lr else {}

        self.model, lazy = self.family.lazy_network() if quantize != "none" else (self.family.network(), None)
        self.channels = self.model.config.in_channels
        if train_text_encoder:
            text.trained = True
            for suffix, network in zip(text.suffixes, text.network, strict=True):
                self.add_module(f"text_encoder{suffix}", network)
        for network in fine_tuning.trained_networks(self).values():
            network.train().requires_grad_(True)
        if self.adapter:
            self._adapt(self.adapter)
            self.rank_dropout = RankDropout(self, dropout) if dropout else None
            self.frozen_base = FrozenBase(
                self.model, self.family.attention_blocks(self.model), quantize, swap_blocks, lazy
            ).load_unless_postponed()

    def _adapt(self, adapter: Adapter) -> None:
        encoders = fine_tuning.trained_networks(self)
        adapter.add_to(encoders.pop("unet"), self.hparams.targets, "model.targets")
        targets, layers = self.hparams.text_targets, [adaptable_layers(network) for network in encoders.values()]
        for network, own in zip(encoders.values(), layers, strict=True):
            # SDXL's second encoder has layers that the first lacks.
            kept = [one for one in targets if named_by(own, [one]) or not named_by(layers[-1], [one])]
            adapter.add_to(network, kept or targets, "model.text_targets")

    def _codec(self, name: str | None) -> LatentCodec:
        vae = Autoencoder(name, like=self.family.source) if name else self.family.autoencoder()
        space = vae.latent_space()
        if name:
            if vae.geometry != self.family.latent_geometry():
                raise UserError(f"model.autoencoder={name} has latents of another shape than {self.family.name}'s own.")
            if self.hparams.latent_scale_from == "base":
                space = self.family.latent_space()
            elif space.scale != (trained := self.family.latent_space()).scale:
                scales = space.scale[0], trained.scale[0]
                log.warning(
                    "model.autoencoder scales by %g, and the UNet expects %g. See model.latent_scale_from.", *scales
                )
        return LatentCodec(vae, space.scale, space.shift)

    def blocks(self) -> Iterable[nn.Module]:
        return self.family.blocks(self)  # Trained text encoders have blocks too.

    def pretrained_parts(self) -> dict[str, Callable[[], str]]:
        return fine_tuning.pipeline_hashes(self)

    def on_fit_start(self) -> None:
        fine_tuning.warn_of_high_learning_rate(self)

    def setup(self, stage: str) -> None:
        if self.frozen_base and self.frozen_base.quantize != "none":
            self.frozen_base.load()
        # Only for training: sampling and merging start again from the full weights.
        dtype = torch.float16 if self.trainer.precision == "16-mixed" else torch.bfloat16
        if stage == "fit" and self.hparams.half_precision_base and self.trainer.precision != "32-true":
            for parameter in self.parameters():
                if not parameter.requires_grad:
                    parameter.data = parameter.data.to(dtype)
        super().setup(stage)

    def uncond(self, sampling: Prompting) -> Condition:
        condition = super().uncond(sampling)
        if sampling.negative_prompt is None and self.family.zeros_for_empty_prompt:
            return {name: torch.zeros_like(tensor) for name, tensor in condition.items()}
        return condition

    def write_adapter(self, out: Path) -> None:
        files.write_for_comfyui(self, out)

    def exporters(self) -> Exporters:
        return files.exporters(self)

    @classmethod
    def read_foreign(cls, path: Path, settings: Mapping[str, Any]) -> ForeignWeights | None:
        return files.read_foreign_lora(path, settings) if fine_tuning.is_foreign_lora(path) else None

    @classmethod
    def import_original(cls, source: Path, settings: Mapping[str, Any]) -> ImportedModel:
        return fine_tuning.import_lora(cls, source, settings)
