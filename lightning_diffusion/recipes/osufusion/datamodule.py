"""Maps and their songs, split by song."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, cast

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from lightning_diffusion.cache.fault_lists import report_problems
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.stream import BatchPlan, Examples
from lightning_diffusion.data.twins import ExampleHashes
from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.osufusion.audio import BINS, require_osu_libraries
from lightning_diffusion.recipes.osufusion.data.dataset import MapEntry, find_entries
from lightning_diffusion.recipes.osufusion.data.examples import Cropping, MapExamples, Mode
from lightning_diffusion.recipes.osufusion.data.generated import built_in_songs
from lightning_diffusion.recipes.osufusion.data.prepare import UNSUITED, prepare_songs, report
from lightning_diffusion.training.datamodule import DiffusionData, shaped


class OsuFusionData(DiffusionData):
    """Reads a prepared set of beatmaps.

    Args:
        root: A folder from `prepare`; by default generated songs.
        batch_size: The examples on each device.
        num_workers: The data loader's processes.
        mode: `subsequence` crops `frames` frames, `random_length` half to twice that, and `full` takes whole maps.
        frames: The length of a crop, at 8 ms a frame. Shorter maps are skipped.
        max_length: Skips maps with more frames than this; 0 is no limit.
        flip: Mirrors each cursor axis with probability ½.
        augment: Changes each crop's tempo by up to 12%, its pitch by up to 3 semitones, and its level by up to 4 dB.
        rerate: Computes each crop's star rating, instead of taking that of the whole map.
        skip_unreadable: Lists faulty files and trains without them.
        val_size: How many songs to hold out, with all of their maps: a fraction if below 1, else a count.
        val_max: The most validation songs taken by a fraction.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        batch_size: PositiveInt = 4,
        num_workers: NonNegativeInt = 0,
        mode: Mode = "subsequence",
        frames: Annotated[int, Field(ge=32)] = 4096,
        max_length: NonNegativeInt = 0,
        flip: bool = True,
        rerate: bool = False,
        skip_unreadable: bool = False,
        val_size: NonNegativeFloat = 0.1,
        val_max: PositiveInt = 32,
        seed: int = 0,
        augment: bool = False,
    ) -> None:
        super().__init__(root, batch_size, num_workers, seed)
        self.cropping, self.max_length, self.flip, self.rerate = Cropping(mode, frames), max_length, flip, rerate
        self.skip_unreadable, self.val_size, self.val_max, self.augment = skip_unreadable, val_size, val_max, augment

    @cached_property
    def found(self) -> list[MapEntry]:
        require_osu_libraries()
        return find_entries(self.root or built_in_songs(), self.skip_unreadable, history=self.history)

    @cached_property
    def entries(self) -> tuple[list[MapEntry], list[MapEntry]]:
        """The training maps and the held-out maps. All maps of a song are in the same split."""
        usable = [e for e in self.found if e.frames in self.cropping.usable and not 0 < self.max_length < e.frames]
        if not usable:
            lengths = sorted(entry.frames for entry in self.found)
            raise UserError(
                f"The maps have {lengths[0]:,} to {lengths[-1]:,} frames. None suits data.mode={self.cropping.mode} "
                f"with data.frames={self.cropping.frames} and data.max_length={self.max_length}."
            )
        songs = list(dict.fromkeys(entry.song for entry in usable))
        _, chosen = self.hold_out(len(songs), lambda: ExampleHashes.of(songs), self.val_size, self.val_max)
        held = {songs[index] for index in chosen}
        return [e for e in usable if e.song not in held], [e for e in usable if e.song in held]

    def open(self) -> tuple[Examples, Examples | None]:
        train, held_out = self.entries
        validation = MapExamples(held_out, self.cropping, rerate=self.rerate) if held_out else None
        return MapExamples(train, self.cropping, self.flip, self.rerate, self.augment), validation

    def assume(self) -> None:  # type: ignore[override]
        usable = self.cropping.usable
        ends = (usable.start, min(usable[-1], self.max_length or usable[-1]))
        self.entries = [MapEntry(Path(), Path(), frames, "", "") for frames in ends], []

    def extreme_batches(self, module: Any) -> list[Mapping[str, Tensor]]:
        frames, count = [entry.frames for entry in self.entries[0]], self.batch_size
        groups, size = (1, count) if self.cropping.mode == "subsequence" else (count, 1)
        return [
            {
                f"{group}/{name}": shaped(size, *shape)
                for group in range(groups)
                for name, shape in (("signal", (6, length)), ("audio", (BINS, length)), ("context", (5,)))
            }
            for length in dict.fromkeys(
                [self.cropping.length(max(frames), 1 - 1e-9), self.cropping.length(min(frames), 0)]
            )
        ]

    def example_sizes(self) -> Callable[[BatchPlan], Sequence[int]] | None:
        return None if self.cropping.mode == "subsequence" else cast(MapExamples, self.splits[0]).sizes

    @property
    def validation_batch_size(self) -> int:
        """The validation batch size: 1 if lengths vary, as sharded ranks must make equally many forward passes."""
        return self.batch_size if self.cropping.mode == "subsequence" else 1

    def summary(self) -> str:
        train, held_out = (f"{len(part):,} maps of {len({e.song for e in part}):,} songs" for part in self.entries)
        found = f"{train} for training, {held_out} held out"
        if left_out := len(self.found) - sum(map(len, self.entries)):
            found += f", {left_out:,} left out as too short or long for data.frames and data.max_length"
        if self.root is None:
            return f"Using generated songs ({found}). Add data.root=<folder from `prepare`> to train on your own."
        return f"Using {self.root}: {found}."

    def fingerprint(self) -> str:
        train = self.entries[0]
        # Generated audio may differ between machines in its last bits.
        marks = [(entry.content, entry.song) if self.root else entry.path.parent.name for entry in train]
        return f"{len(train):,} maps with fingerprint {digest(marks)[:12]}"

    def sample_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        return {"window": self.cropping.frames, **configured}

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        return {**configured, "fixed_length": self.cropping.mode == "subsequence"}

    @classmethod
    def prepare_dataset(  # type: ignore[override]
        cls,
        source: Path,
        out: Path,
        device: torch.device,
        *,
        num_workers: NonNegativeInt | None = None,
        skip_unreadable: bool = True,
    ) -> None:
        """Converts beatmap sets to a dataset. It skips broken sets by default, as every real Songs folder has a few."""
        count, skipped = prepare_songs(source, out, num_workers)
        if not skip_unreadable:
            faults = [
                f"{entry.file}: {entry.reason} ({entry.detail})" for entry in skipped if entry.reason not in UNSUITED
            ]
            report_problems(faults, count + len(skipped), "maps", skip=False)
        report(count, skipped, out)
