"""Fine-tunes an unconditional UNet on pixels, whole or with an adapter."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from lightning_diffusion.config.build import checked
from lightning_diffusion.config.sections import Section
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.diffusion.ddpm import DDPMSampling
from lightning_diffusion.errors import UserError
from lightning_diffusion.export.pipeline_folder import pipeline_folder, pipeline_usage, write_model_card
from lightning_diffusion.files.images import from_pixels, to_pixels
from lightning_diffusion.models.adapters.lora import Adapter, merge_adapters
from lightning_diffusion.models.families.ddpm_schedule import ddpm_objective
from lightning_diffusion.models.pretrained import lasting_name
from lightning_diffusion.recipes.ddpm_finetune.base import KEY, MINIATURE, PixelPipeline
from lightning_diffusion.training.defaults import RecipeDefaults
from lightning_diffusion.training.exporting import Exporters, refuse_subclass
from lightning_diffusion.training.image_module import ImageModule
from lightning_diffusion.training.importing import ImportedModel

_USUAL_TARGETS = ("to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2")
_SCHEDULE_KEYS = ("num_train_timesteps", "beta_", "trained_betas", "prediction_type", "rescale_betas", "steps_offset")


class _Defaults(RecipeDefaults):
    def for_full_size(self, model: Section) -> list[str]:
        return [] if model.pretrained == MINIATURE else ["ddpm"]

    def for_method(self, model: Section, data: Section) -> list[str]:
        return ["whole_model"] if model.pretrained != MINIATURE and model.adapter == "none" else []

    def toy_advice(self, module: Any) -> str | None:
        return f"Add {KEY}=google/ddpm-cifar10-32, or another." if module.hparams.pretrained == MINIATURE else None


class DDPMFinetuneModule(ImageModule):
    """Fine-tunes the `UNet2DModel` of a diffusers `DDPMPipeline` under its own noise schedule.

    Args:
        pretrained: A Hub id, a diffusers folder, or `miniature`.
        adapter: `lora` or `dora`; `none` trains every weight.
        rank: The adapter's rank. Its weight update is (alpha/rank)·B·A.
        alpha: The adapter's alpha; by default its rank.
        targets: The name endings of the layers to adapt; by default attention and the residual blocks' convolutions.
    """

    sampling_type, defaults = DDPMSampling, _Defaults()
    architecture_keys = ("adapter", "rank", "alpha", "targets")
    batch_names = ("pixels",)
    fp8_excluded = ("lora_", "time_emb_proj")

    model: Any

    def __init__(
        self,
        pretrained: str = MINIATURE,
        *,
        resolution: PositiveInt | None = None,
        adapter: Literal["none", "lora", "dora"] = "none",
        rank: PositiveInt = 16,
        alpha: PositiveFloat | None = None,
        targets: Annotated[Sequence[str], Field(min_length=1)] = _USUAL_TARGETS,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.base, self.adapter = PixelPipeline(pretrained), Adapter.of(self.hparams)
        self.hparams.update(resolution=resolution or self.base.side, targets=list(targets))
        if self.hparams.resolution % self.base.side_multiple:
            raise UserError(f"data.resolution={resolution} must be a multiple of {self.base.side_multiple}.")
        schedule = {key: value for key, value in self.base.scheduler.items() if key.startswith(_SCHEDULE_KEYS)}
        self.objective = replace(ddpm_objective(schedule, None), clip=self.base.scheduler.get("clip_sample", True))
        self.model = self.base.network().train().requires_grad_(True)
        if self.adapter:
            self.adapter.add_to(self.model, self.hparams.targets, "model.targets")

    def blocks(self) -> Iterable[nn.Module]:
        return [part for part in self.model.modules() if type(part).__name__ in ("ResnetBlock2D", "Attention")]

    def pretrained_parts(self) -> dict[str, Callable[[], str]]:
        return {f"{KEY}/unet": self.base.weights_hash}

    def forward(self, x: Tensor, timesteps: Tensor) -> Tensor:
        return self.model(x, timesteps, return_dict=False)[0].float()

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        clean, channels = from_pixels(batch["pixels"]), self.base.channels
        clean = clean.mean(1, keepdim=True) if channels == 1 else clean.expand(-1, channels, -1, -1)
        return {"loss": self.objective.loss(self, clean, batch.random)}

    def sampling(self, **options: Any) -> DDPMSampling:
        sampling = super().sampling(**options)
        self.objective.check(sampling)
        if sampling.is_guided or sampling.guidance_rescale or tuple(sampling.guidance_interval) != (0, 1):
            raise UserError("This model has no condition, so guidance does not apply to it. Leave that out.")
        return sampling

    @torch.no_grad()
    def generate(self, seeds: Sequence[int], sampling: DDPMSampling) -> Tensor:
        shape = self.base.channels, self.hparams.resolution, self.hparams.resolution
        noise = torch.stack([torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        return self.objective.sample(lambda x, time, guide: self(x, time), noise.to(self.device), sampling)

    def decode(self, samples: Tensor) -> Tensor:
        return to_pixels(samples, rounded=True)

    def picture_side(self) -> int:
        return self.hparams.resolution

    def sample_batch_size(self, sampling: Any) -> int:
        return max(1, min(64, 2**20 // self.hparams.resolution**2))

    def exporters(self) -> Exporters:
        return {**super().exporters(), "diffusers": self._write_pipeline}

    def _write_pipeline(self, out: Path) -> None:
        from diffusers import DDPMPipeline, DDPMScheduler

        refuse_subclass(self, "diffusers")
        merge_adapters(self.model)
        self.model.register_to_config(sample_size=self.hparams.resolution)
        with pipeline_folder(out) as folder:
            DDPMPipeline(self.model, DDPMScheduler(**self.base.scheduler)).save_pretrained(folder)
            usage = pipeline_usage("batch_size=1", custom=False)
            facts = {"Resolution": self.hparams.resolution, "Training steps": self.progress.step}
            write_model_card(folder, "unconditional-image-generation", "A fine-tuned DDPM.", usage, facts)

    @classmethod
    def import_original(cls, source: Path, settings: Mapping[str, Any]) -> ImportedModel:
        """Wraps a pipeline as it is, so that `sample` and `evaluate` take it."""
        settings = {**settings, "pretrained": lasting_name(source.as_posix())}
        return ImportedModel(cls(**checked(cls, settings, "model.")), None, 0, {}, ["pretrained"])
