"""What the data modules over the layouts of docs/data.md share: their split, and its fingerprints."""

from abc import abstractmethod
from functools import cached_property
from typing import cast

import numpy as np

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.labelled.examples import LabelledExamples
from lightning_diffusion.data.labelled.image_files import ImageFiles
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.data.splitting import report_leaks
from lightning_diffusion.diffusion.randomness import shuffled
from lightning_diffusion.training.datamodule import DiffusionData


class LabelledData(DiffusionData):
    flip: bool
    val_size: float
    val_max: int

    @cached_property
    @abstractmethod
    def dataset(self) -> LabelledDataset: ...

    def labelled_splits(self) -> tuple[LabelledExamples, LabelledExamples | None]:
        """Returns the dataset's own splits, or else holds examples out."""
        source, val = self.dataset.train, self.dataset.val
        if val is not None:
            chosen = shuffled(0, "validation", len(val))[: self.val_max].numpy()
            if isinstance(source, ImageFiles):
                report_leaks(source.hashes(), val.hashes(), chosen.tolist(), val.name)
            return LabelledExamples(source, range(len(source)), self.flip), LabelledExamples(val, chosen)
        originals = len(source) // 2 if source.mirrored else len(source)
        train, held = self.hold_out(originals, source.hashes, self.val_size, self.val_max)
        if source.mirrored:  # A held-out image's mirror image must not be trained on.
            train = np.concatenate([train, train + originals])
        return LabelledExamples(source, train, self.flip), LabelledExamples(source, held) if len(held) else None

    def fingerprint(self) -> str:
        indices = np.asarray(self.splits[0].indices, np.int64)
        return f"{len(indices):,} examples with fingerprint {digest(self.dataset.train.fingerprint, indices)[:12]}"

    def validation_fingerprint(self) -> str:
        held_out = cast(LabelledExamples | None, self.splits[1])
        if held_out is None:
            return ""
        source, indices = held_out.source, held_out.indices
        contents = self.history.split_record["contents"] or source.fingerprint
        return digest(contents, source.labels[indices], source.shape)
