"""Captioned pictures at the model's resolution, with class pictures for prior preservation (Ruiz et al., 2023)."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import PositiveInt
from torch import Tensor

from lightning_diffusion.config.build import checked
from lightning_diffusion.data.captioned.buckets import Size
from lightning_diffusion.data.captioned.examples import CaptionedExamples
from lightning_diffusion.data.captioned.items import Item, check_records
from lightning_diffusion.data.captioned.layouts import find_records
from lightning_diffusion.data.captioned.records import PictureFile, Record
from lightning_diffusion.files.cache import digest
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.files.images import save_png
from lightning_diffusion.models.families.single_file import states_prediction
from lightning_diffusion.models.families.stable_diffusion import StableDiffusion
from lightning_diffusion.models.pretrained import MINIATURES, weights_digest
from lightning_diffusion.recipes.sd_finetune.module import SDFinetuneModule
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.progress import progress_bar
from lightning_diffusion.tasks.captioned_data import CaptionedData
from lightning_diffusion.tasks.text_to_image import TextToImageModule

log = logging.getLogger(__name__)


class SDFinetuneData(CaptionedData):
    """Class pictures come from `prior_root`. With a `class_prompt`, the base draws the rest of `prior_count`."""

    free_keys = (*CaptionedData.free_keys, "prior_root")

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        prior_root: Path | None = None,
        class_prompt: str | None = None,
        prior_count: PositiveInt = 100,
        **options: Any,
    ) -> None:
        super().__init__(root, **checked(CaptionedData, options, "data."))
        self.prior_root, self.class_prompt, self.prior_count = prior_root, class_prompt, prior_count
        self._prior_items: list[Item] = []

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        base = StableDiffusion(configured["pretrained"], configured.get("single_file_config"))
        if configured["pretrained"] in MINIATURES:
            log.info("Using a miniature pipeline (%s). Add model.pretrained=<hub id, folder or file>.", base.source)
        file = Path(configured["pretrained"])
        if file.is_file() and not configured.get("prediction_type") and not states_prediction(file):
            assumed = base.schedule()["prediction_type"]
            log.warning(
                "%s does not say what it predicts; %s is assumed. Set model.prediction_type.", file.name, assumed
            )
        self.resolution = self.resolution or base.geometry()[0]
        return {**configured, "resolution": self.resolution}

    def all_items(self) -> list[Item]:
        return [*super().all_items(), *self._prior_items]

    def _checked_prior(self, records: list[Record], name: str) -> list[Item]:
        # Square, so that any of them can join a batch from any bucket.
        framing, tolerance = (
            replace(self.framing, buckets=False),
            replace(self.tolerance, default_caption=self.class_prompt),
        )
        return check_records(records, framing, tolerance, digest(name, self.class_prompt))

    @cached_property
    def _given_prior(self) -> list[Item]:
        if self.prior_root is None:
            return []
        records = find_records(Path(self.prior_root), self.reading, "data.prior_root").train
        return self._checked_prior(records, str(self.prior_root))

    def fingerprint(self) -> str:
        given = [(item.content, item.captions, item.repeats) for item in self._given_prior]
        return super().fingerprint() + (f" and {len(given):,} class pictures {digest(given)[:12]}" if given else "")

    def depends_on(self) -> Sequence[str]:
        draws = self.class_prompt and self.prior_count > len(self._given_prior)
        keys = ("steps", "guidance", "guidance_rescale", "guidance_interval", "solver", "spacing", "negative_prompt")
        return [f"sample.{key}" for key in keys] if draws else ()

    def batch_of(self, size: Size, module: TextToImageModule) -> dict[str, Tensor]:
        tensors = super().batch_of(size, module)
        if self.prior_root or self.class_prompt:
            prior = super().batch_of((self.framing.resolution,) * 2, module)
            tensors.update({f"prior.{name}": tensor for name, tensor in prior.items()})
        return tensors

    def encode_for(self, module: TextToImageModule, device: torch.device) -> None:
        if self.prior_root or self.class_prompt:
            lacking = self.prior_count - len(self._given_prior)
            drawn = self._drawn(module, device, self.class_prompt, lacking) if self.class_prompt else []
            self._prior_items = [*self._given_prior, *self._checked_prior(drawn, "drawn")]
            prior = CaptionedExamples(self._prior_items, self.framing, self.encoding, self.augmentation, repeat=True)
            cast(CaptionedExamples, self.splits[0]).prior = prior
            log.info("Using %s class pictures for prior preservation.", len(self._prior_items))
        super().encode_for(module, device)

    def _drawn(self, module: TextToImageModule, device: torch.device, prompt: str, count: int) -> list[Record]:
        """Into the cache, since `prior_root` is the user's. A fresh base draws them, whatever the run has learnt."""
        if count <= 0:
            return []
        keys = ("pretrained", "single_file_config", "autoencoder", "resolution", "scheduler")
        base = SDFinetuneModule(**{key: module.hparams[key] for key in keys}).eval()
        sampling = module.sampling(prompt=prompt, prompts=(), width=None, height=None)
        precision = self.trainer.precision_plugin.forward_context if self.trainer else nullcontext
        identity = digest(weights_digest(base.model), sampling, [module.hparams[key] for key in keys[2:]])
        paths = [cache_folder() / "class-pictures-1" / identity / f"{seed:06d}.png" for seed in range(count)]
        for seeds in (range(ranks.rank(), count, ranks.world_size()), range(count)):
            missing = [seed for seed in seeds if not paths[seed].exists()]
            with progress_bar("Drawing class pictures", len(missing)) as bar, precision():
                for seed in missing:
                    save_png(base.to(device).pictures([seed], sampling)[0], paths[seed])
                    bar.update()
            ranks.highest(0)
        return [Record(PictureFile(path), (prompt,)) for path in paths]
