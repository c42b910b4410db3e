"""The base data module: a recipe says how to read examples, and this decides which ones, when and where."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_diffusion.cluster.signals import STOP_SIGNALS
from lightning_diffusion.data.examples import Examples
from lightning_diffusion.data.source import Dataset as Pictures
from lightning_diffusion.data.stream import Batch, EpochOrder, Order, Plan, Stream
from lightning_diffusion.diffusion.randomness import example_keys, shuffled
from lightning_diffusion.errors import UserError


class DiffusionData(LightningDataModule, ABC):
    def __init__(self, root: str | Path | None, batch_size: int, num_workers: int, seed: int) -> None:
        super().__init__()
        self.root = None if root is None else Path(root)
        self.batch_size, self.num_workers, self.seed = batch_size, num_workers, seed

    @abstractmethod
    def open(self) -> tuple[Examples, Examples | None]:
        """Find and check the training examples, and the held-out ones if there are any."""

    @abstractmethod
    def summary(self) -> str:
        """One line on what was found."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Differs between training sets, but not between copies of one."""

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        """The model's settings, completed with what the data decides."""
        return dict(configured)

    def sample_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        """The sampling options, completed likewise."""
        return dict(configured)

    def depends_on(self) -> Sequence[str]:
        """Keys outside `data.*` that shape the examples, and that a resumed run must therefore keep."""
        return ()

    @property
    def validation_batch_size(self) -> int:
        return self.batch_size

    def reference(self, autoencoder: str | None) -> Pictures:
        """The real pictures that samples are scored against. Latents are decoded by the model's `autoencoder`."""
        raise UserError(f"{type(self).__name__} has no pictures to score against. Give reference=<folder or .npz>.")

    @classmethod
    def prepare_dataset(cls, source: Path, out: Path, device: torch.device, **options: Any) -> None:
        """Turn raw files into a training set, for the `prepare` verb."""
        raise UserError("This recipe needs no preparation: train with data.root set to the raw files.")

    def extreme_batches(self, module: Any) -> list[Mapping[str, Tensor]]:
        """For the `plan` verb: the largest batch, and any others that bound a step's cost. Only their shapes matter."""
        indices = list(islice(cycle(self.splits[0].indices), self.batch_size))
        return [self.splits[0].batch(Plan(indices, [0] * len(indices))).tensors]

    def assume(self, **shapes: Any) -> None:
        """For the `plan` verb: read no files, and stand for data of the `assumed.data` shapes."""
        raise UserError(f"{type(self).__name__} cannot be planned without its data. Give data.root.")

    @cached_property
    def splits(self) -> tuple[Examples, Examples | None]:
        return self.open()

    def order(self, global_batch: int, start: int) -> Order:
        """Which example has which position, for a run that begins at `start`."""
        return EpochOrder(self.splits[0].indices, self.seed)

    def example_sizes(self) -> Callable[[Plan], Sequence[int]] | None:
        """If larger examples count for more in a step's loss: a way to their sizes that loads nothing."""
        return None

    def steps_for(self, epochs: int, global_batch: int) -> int:
        """The steps after which every example has been seen `epochs` times."""
        return self.order(global_batch, 0).steps_for(epochs, global_batch)

    def train_dataloader(self) -> DataLoader[Any]:
        trainer = cast(Any, self.trainer)
        start = trainer.lightning_module.progress.position
        global_batch, sizes = (
            self.batch_size * trainer.world_size * trainer.accumulate_grad_batches,
            self.example_sizes(),
        )
        stream = Stream(
            self.order(global_batch, start), self.seed, self.batch_size, start, trainer.global_rank, trainer.world_size
        )
        return DataLoader(
            _Batches(self.splits[0]),
            sampler=stream.weighted(sizes, global_batch) if sizes else stream,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            worker_init_fn=_ignore_stop_signals,
            pin_memory=trainer.strategy.root_device.type == "cuda",
        )

    def on_before_batch_transfer(self, batch: Batch | UserError, dataloader_idx: int) -> Batch:
        if isinstance(batch, UserError):
            raise batch
        return batch

    def validation_batch(self, positions: Sequence[int]) -> Batch:
        """Held-out examples by their place in the split, each with the same noise every time."""
        examples = cast(Examples, self.splits[1])
        keys = example_keys(self.seed, "validation", torch.tensor(positions)).tolist()
        return examples.batch(Plan([int(examples.indices[position]) for position in positions], keys))


def shaped(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor for `extreme_batches`, which takes no memory."""
    return torch.empty(shape, dtype=dtype, device="meta")


def hold_out(count: int, size: float, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation indices. `size` is a fraction if below 1, else a count.

    The split ignores the run's seed, so that runs with different seeds are validated on the same examples.
    """
    held = int(size) if size >= 1 else min(max(round(size * count), size > 0), limit, count - 1)
    if held >= count:
        raise UserError(f"data.val_size={size:g} leaves none of the {count} examples to train on.")
    order = shuffled(0, "hold out", count).numpy()
    return np.sort(order[held:]), order[:held]


class _Batches(Dataset[Batch | UserError]):
    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def __getitem__(self, plan: Plan) -> Batch | UserError:
        try:
            return self.examples.batch(plan)
        except UserError as error:
            return error  # Raised in a worker, it would arrive with a traceback in its message.


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_stop_signals(worker: int) -> None:
    # Terminals and schedulers signal every process, and a dying worker would abort the parent's save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
