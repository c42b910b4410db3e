"""What Lightning iterates over: a data module's stream, and its validation set."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_diffusion.data.stream import Batch, BatchPlan, Examples, Stream
from lightning_diffusion.diffusion.randomness import example_keys
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.runtime import ranks
from lightning_diffusion.training.recovery import Failure, attempt
from lightning_diffusion.training.workers import Workers, prepare_worker


def stream_loader(data: Any) -> DataLoader[Any]:
    return _Loader(
        _Batches(data.splits[0]),
        sampler=(_Plans if data.endless else _EpochOfPlans)(data),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=data.num_workers,
        persistent_workers=data.num_workers > 0 and not data.endless,
        worker_init_fn=prepare_worker,
        pin_memory=bool(data.trainer and data.trainer.strategy.root_device.type == "cuda"),
    )


class _Plans(DistributedSampler[BatchPlan]):
    """A sampler of batch plans from the module's stream position. Its base class keeps Lightning from sharding it."""

    __len__: Any = None

    def __init__(self, data: Any) -> None:
        trainer, self.data = data.trainer, data
        self.rank, self.num_replicas = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        self.accumulation = trainer.accumulate_grad_batches if trainer else 1
        self.global_batch = data.batch_size * self.num_replicas * self.accumulation

    def __iter__(self) -> Iterator[BatchPlan]:
        data, sizes = self.data, self.data.example_sizes()
        start = data.trainer.lightning_module.progress.position if data.trainer else 0
        stream = Stream(
            data.order(self.global_batch, start), data.seed, data.batch_size, start, self.rank, self.num_replicas
        )
        yield from stream.weighted(sizes, self.global_batch) if sizes else stream


class _EpochOfPlans(_Plans):
    """One epoch of batch plans, in whole optimizer steps, so that epoch boundaries do not affect training."""

    def __len__(self) -> int:
        return self.data.steps_for(1, self.global_batch) * self.accumulation

    def __iter__(self) -> Iterator[BatchPlan]:
        return islice(super().__iter__(), len(self))


class _Loader(DataLoader[Any]):
    @cached_property
    def _workers(self) -> Workers:
        return Workers()

    def __iter__(self) -> Any:
        return self._batches(self._workers.start(super().__iter__))

    def _batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from iterator
        except Exception as error:
            problem = self._workers.death() or f"The data loader failed: {first_line(error)}"
            yield from repeat(Failure(None, 0, problem))

    def state_dict(self) -> dict[str, Any]:
        """Returns no state, since the module stores the position. Lightning warns on resuming if this is missing."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class ValidationBatches:
    def __init__(self, data: Any, count: int) -> None:
        self.data, self.shares = data, list(ranks.split_batches(range(count), data.validation_batch_size))

    def __len__(self) -> int:
        return len(self.shares)

    def __iter__(self) -> Iterator[Batch | Failure]:
        for positions, count in self.shares:
            plan = self.data.validation_plan(positions)
            yield attempt(self.data.splits[1], plan if count else plan._replace(weights=[0.0]), 1)


class _Batches(Dataset[Batch | Failure]):
    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def __getitem__(self, plan: BatchPlan) -> Batch | Failure:
        return attempt(self.examples, plan, 0)


def _unchanged(batch: Any) -> Any:
    return batch


def as_batch(given: Any, module: Any, purpose: str, start: int) -> Batch:
    """Wraps a batch from a user's own DataLoader as a `Batch`.

    Its examples get the random keys of the stream positions from `start` on, under Lightning's seed.
    """
    if isinstance(given, Batch):
        return given
    if isinstance(given, list | tuple) and len(given) == len(module.batch_names):
        given = dict(zip(module.batch_names, given, strict=True))
    if not isinstance(given, Mapping):
        raise UserError(
            f"{type(module).__name__} takes a batch as a dictionary of tensors, not a {type(given).__name__}."
        )
    if "pixels" in given and given["pixels"].is_floating_point() and (name := module.float_batch_name):
        given = {name if key == "pixels" else key: tensor for key, tensor in given.items()}
    if "pixels" in given and given["pixels"].dtype != torch.uint8:
        raise UserError("A batch's pixels must be uint8, as torchvision's PILToTensor gives them.")
    count = module.check_batch(given)
    positions = start + module.global_rank * count + torch.arange(count)
    keys = example_keys(int(os.environ.get("PL_GLOBAL_SEED", 0)), purpose, positions)
    return Batch(given, BatchPlan(positions.tolist(), keys.tolist()), keys.to(module.device, non_blocking=True))
