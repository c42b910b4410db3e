"""The base data module: a recipe says how to read examples, and this decides which ones, when and where."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from lightning import LightningDataModule
from lightning.pytorch.plugins import Precision
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.history import History
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.data.splitting import Split, split_by_position
from lightning_diffusion.data.stream import Batch, BatchPlan, EpochOrder, Examples, Order
from lightning_diffusion.data.twins import ExampleHashes
from lightning_diffusion.diffusion.randomness import example_keys
from lightning_diffusion.errors import DataError, UserError
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.hardware import without_full_collections
from lightning_diffusion.training.loaders import ValidationBatches, stream_loader
from lightning_diffusion.training.recovery import Failure, Substitution, attempt, recovered


class DiffusionData(LightningDataModule, ABC):
    # Arguments that may change on resuming, since they do not shape the examples or `fingerprint` covers them.
    free_keys: ClassVar[tuple[str, ...]] = ("num_workers", "resolution", "skip_unreadable")

    states_batch_size = False  # whether the data's own files decide it
    is_precomputed = False  # whether `train` has called `precompute`, so that `setup` need not
    endless = False  # whether Lightning sees one epoch without an end
    validation_limit: int | float = 1.0  # a count of batches, or a share of the examples

    def __init__(self, root: str | Path | None, batch_size: int, num_workers: int, seed: int) -> None:
        super().__init__()
        self.root = None if root is None else Path(root)
        self.batch_size, self.num_workers, self.seed = batch_size, num_workers, seed
        self.allow_zero_length_dataloader_with_multiple_devices = True  # There may be no validation set.
        self.history, self.substitutions = History(self.root), list[Substitution]()
        self.precision = Precision()  # in which the model will train

    @abstractmethod
    def open(self) -> tuple[Examples, Examples | None]:
        """Finds, checks and returns the training examples, and the held-out ones if there are any."""

    @abstractmethod
    def summary(self) -> str:
        """Returns a one-line description of the data that was found."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Returns a hash that differs between training sets, but not between copies of one."""

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the model's settings, completed with those that the data decides."""
        return dict(configured)

    def sample_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the sampling options, completed with those that the data decides."""
        return dict(configured)

    def depends_on(self) -> Sequence[str]:
        """Returns the keys outside `data.*` that affect the examples, and that a resumed run must therefore keep."""
        return ()

    @property
    def validation_batch_size(self) -> int:
        return self.batch_size

    def reference(self, autoencoder: str | None) -> LabelledDataset:
        """Returns the real images that samples are scored against. The model's `autoencoder` decodes any latents."""
        raise UserError(f"{type(self).__name__} has no pictures to score against. Give reference=<folder or .npz>.")

    @classmethod
    def prepare_dataset(cls, source: Path, out: Path, device: torch.device, **options: Any) -> None:
        """Turns raw files into a training set, for the `prepare` verb."""
        raise UserError("This recipe needs no preparation: train with data.root set to the raw files.")

    def extreme_batches(self, module: Any) -> list[Mapping[str, Tensor]]:
        """Returns the largest batch, and any others that bound a step's cost, for `plan`. Only their shapes matter."""
        indices = list(islice(cycle(self.splits[0].indices), self.batch_size))
        return [self.splits[0].batch(BatchPlan(indices, [0] * len(indices))).tensors]

    def assume(self, **shapes: Any) -> None:
        """Makes the data module stand for data of the `assumed.data` shapes without reading files, for `plan`."""
        raise UserError(f"{type(self).__name__} cannot be planned without its data. Give data.root.")

    @cached_property
    def splits(self) -> tuple[Examples, Examples | None]:
        return self.open()

    def reset(self, history: History) -> None:
        """Clears what has been read, so that the data is next read with a stored run's `history`."""
        for name in [name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)]:
            delattr(self, name)
        self.history = history

    def hold_out(self, count: int, hashes: Callable[[], ExampleHashes], size: float, limit: int) -> Split:
        """Returns the training and validation indices. `size` is a fraction if below 1, else a count."""
        if self.root is None:  # The built-in data never changes.
            return split_by_position(count, size, limit)
        return self.history.split(count, hashes, size, limit)

    def held_out_names(self) -> list[str]:
        held_out = self.splits[1]
        return [] if held_out is None else [held_out.name(index) for index in held_out.indices]

    def validation_fingerprint(self) -> str:
        """Returns a hash that differs between validation sets, whose losses must not be compared."""
        return digest(self.history.split_record["contents"], [Path(name).name for name in self.held_out_names()])

    def cache_bytes(self, module: Any) -> int:
        """Returns about how many bytes the encoded examples would add to an empty cache."""
        return 0

    def precompute(self, module: Any, device: torch.device, precision: Precision) -> None:
        """Runs the module's frozen encoders over the data, before training. Every rank must call this."""
        self.precision = precision
        with ranks.in_step(), without_full_collections():
            self.encode_for(module, device)

    def setup(self, stage: str) -> None:
        """Precomputes under a plain Lightning `Trainer`."""
        if (trainer := self.trainer) and not self.is_precomputed:
            self.precompute(trainer.lightning_module, trainer.strategy.root_device, trainer.precision_plugin)

    def encode_for(self, module: Any, device: torch.device) -> None:
        """Does a recipe's part of `precompute`, which for most is to fill the cache."""
        self.fill_cache(module, device)

    def fill_cache(self, module: Any, device: torch.device) -> None:
        """Encodes whatever the cache lacks. Every rank must call this."""

    def refuse_unreadable(self, problems: Sequence[str]) -> None:
        """Refuses unreadable examples that `fill_cache` found, unless `skip_unreadable` lets others replace them."""
        if problems and not getattr(self, "skip_unreadable", False):
            lines = fault_list(sorted(set(problems)), 10, "\n")
            raise DataError(f"{lines}\nMend that, or add data.skip_unreadable=true to have other examples stand in.")

    def order(self, global_batch: int, start: int) -> Order:
        """Returns the order of the training examples, for a run that begins at stream position `start`."""
        return EpochOrder(self.splits[0].indices, self.seed)

    def example_sizes(self) -> Callable[[BatchPlan], Sequence[int]] | None:
        """Returns a function that gives a batch's example sizes without loading it, if sizes weight the loss."""
        return None

    def steps_for(self, epochs: int, global_batch: int) -> int:
        """Returns the number of steps after which every example has been seen `epochs` times."""
        return self.order(global_batch, 0).steps_for(epochs, global_batch)

    def train_dataloader(self) -> DataLoader[Any]:
        if self.trainer and cast(Any, self.trainer).overfit_batches:
            raise UserError("overfit_batches cannot repeat batches of a stream. Give the data module a smaller root.")
        return stream_loader(self)

    def val_dataloader(self) -> Any:
        held_out, limit = self.splits[1], self.validation_limit
        total = 0 if held_out is None else len(held_out.indices)
        count = min(total, limit * self.batch_size) if isinstance(limit, int) else round(total * limit)
        return ValidationBatches(self, count) if count else []

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return recovered(self, batch) if isinstance(batch, Batch | Failure) else batch

    def validation_plan(self, positions: Sequence[int]) -> BatchPlan:
        """Returns the plan of the held-out examples at `positions` in the split.

        Each gets the same noise every time.
        """
        keys = example_keys(self.seed, "validation", torch.tensor(positions)).tolist()
        return BatchPlan([int(cast(Examples, self.splits[1]).indices[position]) for position in positions], keys)

    def validation_batch(self, positions: Sequence[int]) -> Batch:
        """Loads the held-out examples at `positions` as a batch. Every rank must call this."""
        return recovered(self, attempt(cast(Examples, self.splits[1]), self.validation_plan(positions), 1))


def shaped(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns a meta tensor, which takes no memory, for `extreme_batches`."""
    return torch.empty(shape, dtype=dtype, device="meta")
