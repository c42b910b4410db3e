"""Scoring the rows of a comparison against their run's own images, and ranking those images by their loss."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lightning_diffusion.commands.inference import InferenceDevice
from lightning_diffusion.data.stream import BatchPlan
from lightning_diffusion.diffusion.objective import Objective
from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import open_image
from lightning_diffusion.files.images import centre_crop, to_array
from lightning_diffusion.metrics.features import DINOv2
from lightning_diffusion.metrics.fine_tuning import RealImages, Samples, recommend
from lightning_diffusion.runtime.progress import progress_bar
from lightning_diffusion.sampling.comparison_page import Advice, RankedImage
from lightning_diffusion.training.datamodule import DiffusionData

log = logging.getLogger(__name__)

MAX_IMAGES = 2000  # Beyond that a model hardly copies, and `evaluate` tells more.
_DINOV2_SIZE, _FEATURE_BATCH = 224, 16
_LOSS_PASSES, _DRAWS = 320, (2, 16)  # in all, and the fewest and most noise levels for each image


def can_be_scored(module: Any) -> bool:
    """Returns whether the module draws pictures from a pretrained base, which the scores compare it with."""
    return "pretrained" in module.hparams and "adapter" in module.hparams and module.hparams.get("from_scratch") is None


class Judge:
    """Reads a run's data and its features. This must happen before the module is placed on its device."""

    def __init__(self, module: Any, dinov2_model: str, runtime: InferenceDevice) -> None:
        config, self.runtime, self.side = module.run.config, runtime, module.picture_side()
        if not can_be_scored(module):
            raise UserError("The scores are for fine-tuning runs. `evaluate` scores the others.")
        if getattr(module.sampling(), "reference_sizing", None):
            raise UserError("This run learnt an edit, which `evaluate` scores.")
        if config.data.class_path is None:
            raise UserError("An exported file does not know its images. Compare the run's checkpoints/ instead.")
        resolution = config.data.get("resolution") or module.hparams.resolution
        self.data: Any = module.run.reopen_data(DiffusionData, resolution=resolution)
        train, held_out = self.data.splits
        self.indices = _distinct(train)
        if len(self.indices) > MAX_IMAGES:
            raise UserError(f"The scores are for runs of up to {MAX_IMAGES:,} images. `evaluate` scores larger ones.")
        self.extractor = DINOv2(dinov2_model, _DINOV2_SIZE)
        features = self._features(map(train.image, self.indices))
        others = self._features(map(held_out.image, _distinct(held_out))) if held_out else features[:0]
        self.real = RealImages(features, others)
        self.data.precompute(module, runtime.device, runtime.precision)

    def _features(self, images: Iterable[Image.Image]) -> Tensor:
        """Returns the features of square crops. Real images are first brought to the samples' size, to blur alike."""
        side, parts = min(self.side, _DINOV2_SIZE), []
        crops = (torch.from_numpy(to_array(centre_crop(image.convert("RGB"), side))) for image in images)
        while batch := list(islice(crops, _FEATURE_BATCH)):
            parts.append(self.extractor(torch.stack(batch).to(self.runtime.device)).cpu())
        return torch.cat(parts)

    def _samples(self, files: Sequence[Path], subject: Sequence[range], others: Sequence[range]) -> Samples:
        features = self._features(map(open_image, files))
        return Samples(*([features[list(columns)] for columns in prompts] for prompts in (subject, others)))

    def advice(
        self,
        rows: Sequence[Sequence[Path]],
        prompts: tuple[Sequence[range], Sequence[range]],
        restore: Callable[[int], Any],
    ) -> Advice:
        """Scores each row's files, of which the first are the base's.

        Args:
            prompts: The columns of each prompt for the subject, and of each of the others.
            restore: Returns the module with the weights of a row.
        """
        samples = [self._samples(files, *prompts) for files in rows]
        scores = [self.real.score(own, samples[0]) for own in samples]
        best, reason = recommend(scores[1:], scores[0])
        recommended = None if best is None else best + 1
        ranked_row = recommended or len(rows) - 1
        losses, train = self._losses(restore(ranked_row)), self.data.splits[0]
        images = zip(self.indices, losses, self.real.typicality().tolist(), strict=True)
        ranked = [
            RankedImage(train.name(index), loss, alike, partial(train.image, index)) for index, loss, alike in images
        ]
        ranked.sort(key=lambda image: -image.loss)
        return Advice(
            [one._asdict() for one in scores], recommended, reason, self.real.uses_held_out, ranked, ranked_row
        )

    def _losses(self, module: Any) -> list[float]:
        """Returns each training image's loss at high noise, as a multiple of the median image's.

        At low noise the loss mostly measures how much fine detail an image has. At high noise the model must guess the
        image from its caption and from what the others have taught it.
        """
        draws = min(max(_LOSS_PASSES // len(self.indices), _DRAWS[0]), _DRAWS[1])
        keys, rows = _noisy_keys(module.objective, draws), []
        with progress_bar("Ranking the images", len(self.indices)) as bar:
            for index in self.indices:
                plans = (BatchPlan([index] * len(part), part.tolist()) for part in keys.split(self.data.batch_size))
                terms = (module.loss(self.data.splits[0].batch(plan).to(module.device)) for plan in plans)
                rows.append(torch.cat([own.get("instance", own["loss"]) for own in terms]).cpu())
                bar.update()
        losses = torch.stack(rows)
        return (losses / losses.median(0).values.clamp_min(1e-12)).mean(1).tolist()


def _noisy_keys(objective: Objective, count: int) -> Tensor:
    """Returns fixed random keys under which `objective` draws from the noisiest quarter of its levels."""
    keys = example_keys(0, "ranking", torch.arange(4 * count))
    noise = torch.ones(len(keys), 1, 64, 64)
    return keys[objective.noised(0 * noise, noise, ExampleRandom(keys)).input[:, 0, 0, 0].topk(count).indices]


def _distinct(examples: Any) -> list[int]:
    """Returns one index for each image. Repeats and further resolutions would list it again."""
    by_name = {examples.name(index): int(index) for index in reversed(list(dict.fromkeys(examples.indices)))}
    return sorted(by_name.values())
