"""Captioned images at the model's resolution, with class images that the base model generates."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import PositiveInt

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.config.build import checked
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.data.captioned.records import Record
from lightning_diffusion.data.pictures import PictureFile
from lightning_diffusion.files.cache_location import cache_folder, mark_used
from lightning_diffusion.files.images import save_png
from lightning_diffusion.models.families.single_file import stated_schedule
from lightning_diffusion.models.families.stable_diffusion import StableDiffusion
from lightning_diffusion.models.pretrained import MINIATURES
from lightning_diffusion.recipes.text_to_image.datamodule import CaptionedData
from lightning_diffusion.recipes.text_to_image.module import TextToImageModule
from lightning_diffusion.recipes.text_to_image.prior_preservation import ClassImages
from lightning_diffusion.recipes.text_to_image.sd_finetune.module import SDFinetuneModule
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.progress import progress_bar

log = logging.getLogger(__name__)


class SDFinetuneData(CaptionedData):
    """Reads captioned images, and has the base draw the class images that are lacking.

    Args:
        prior_root: A folder of class images for prior preservation.
        class_prompt: The prompt from which class images are drawn, and the caption of given ones without their own.
        prior_count: How many class images there should be, if there is a `class_prompt`.
        class_word: The word that replaces the trigger in output preservation, which it turns on.
    """

    class_images: ClassImages

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        prior_root: Path | None = None,
        class_prompt: str | None = None,
        prior_count: PositiveInt = 100,
        class_word: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(root, **checked(CaptionedData, options, "data."))
        self.class_images, self.prior_count = ClassImages(self, prior_root, class_prompt), prior_count
        self.class_word = class_word

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        base = StableDiffusion.of(configured)
        base.refuse_other_objectives()
        if configured["pretrained"] in MINIATURES and self.root is None:
            log.info("Using a miniature pipeline (%s). Add model.pretrained=<hub id, folder or file>.", base.source)
        file = Path(configured["pretrained"])
        chosen, own = configured.get("prediction_type"), base.schedule()["prediction_type"]
        is_stated = not file.is_file() or stated_schedule(file)
        if not is_stated and not chosen:
            log.warning("%s does not say what it predicts; %s is assumed. Set model.prediction_type.", file.name, own)
        elif is_stated and chosen not in (None, own):
            log.warning(
                "%s predicts %s. With model.prediction_type=%s it must learn another target, which takes long.",
                *(base.name, own, chosen),
            )
        self.resolution = self.resolution or base.geometry()[0]
        return {**configured, "resolution": self.resolution}

    def depends_on(self) -> Sequence[str]:
        draws = self.class_images.prompt and self.prior_count > len(self.class_images.given)
        keys = ("steps", "guidance", "guidance_rescale", "guidance_interval", "solver", "spacing", "negative_prompt")
        return [f"sample.{key}" for key in keys] if draws else ()

    def draw_class_images(self, module: TextToImageModule, device: torch.device) -> list[Item]:
        if not self.class_images.prompt:
            return []
        lacking = self.prior_count - len(self.class_images.given)
        return self.class_images.checked(self._drawn(module, device, self.class_images.prompt, lacking), "drawn")

    def fill_cache(self, module: TextToImageModule, device: torch.device) -> None:
        drawn = self.class_images.items[len(self.class_images.given) :]
        if drawn and ranks.highest(not all(_is_whole(Path(item.name)) for item in drawn)):
            self.draw_class_images(module, device)
        super().fill_cache(module, device)

    def _drawn(self, module: TextToImageModule, device: torch.device, prompt: str, count: int) -> list[Record]:
        """Generates class images into the cache, since `prior_root` is the user's, and returns their records.

        A fresh copy of the base model generates them, so they do not depend on what the run has learnt.
        """
        if count <= 0:
            return []
        keys = ("resolution", "scheduler", "clip_skip", "max_tokens", "latent_scale_from")
        settings = {key: module.hparams[key] for key in keys}
        sources = {key: module.hparams[key] for key in ("pretrained", "single_file_config", "autoencoder")}
        base = SDFinetuneModule(**sources, **settings).eval()
        sampling = module.sampling(prompt=prompt, prompts=(), width=None, height=None)
        contents = [find() for find in base.pretrained_parts().values()] or sources
        identity = digest(contents, sampling, settings)
        paths = [cache_folder() / "class-pictures-1" / identity / f"{seed:06d}.png" for seed in range(count)]
        mark_used(paths[0].parent)
        for seeds in (range(ranks.rank(), count, ranks.world_size()), range(count)):
            missing = [seed for seed in seeds if not _is_whole(paths[seed])]
            with progress_bar("Drawing class pictures", len(missing)) as bar, self.precision.forward_context():
                for seed in missing:
                    save_png(base.to(device).pictures([seed], sampling)[0], paths[seed])
                    bar.update()
            ranks.barrier()
        return [Record(PictureFile(str(path)), (prompt,)) for path in paths]


def _is_whole(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            image.verify()  # Each chunk has a checksum.
    except (OSError, SyntaxError, ValueError):
        return False
    return True
