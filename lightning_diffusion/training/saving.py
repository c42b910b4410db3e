"""Writing a checkpoint while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
from lightning import Trainer
from torch import Tensor
from torch.utils.serialization import config as serialization

from lightning_diffusion.checkpoint.nested import map_leaves
from lightning_diffusion.checkpoint.sharded import ShardedSave
from lightning_diffusion.files.partial import partial_beside
from lightning_diffusion.files.tensors import write_torch_file
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.hardware import spare_bytes
from lightning_diffusion.runtime.sharding import is_gathered, keeping_shards, local
from lightning_diffusion.training.lightning_internals import checkpoint_of

Job = Callable[[], None]


class Saver:
    """A writer of one checkpoint at a time. Training waits only for a copy to RAM, or without room, for the write."""

    def __init__(self, sharded: bool) -> None:
        self.sharded = sharded
        self._pending: Future[None] | None = None

    def save(self, trainer: Trainer, path: Path, afterwards: Job, background: bool) -> None:
        """Saves a checkpoint. Every rank must call this, and rank 0 calls `afterwards` once it is complete."""
        self.wait()
        # A step that is saved again keeps its form, since a folder and a file cannot replace each other at once.
        exists, is_folder, partial = ranks.gather((path.exists(), path.is_dir(), partial_beside(path).name))[0]
        sharded = is_folder if exists else self.sharded
        with keeping_shards(sharded):
            checkpoint = checkpoint_of(trainer)
        if sharded:
            jobs = self._shards(
                ShardedSave(checkpoint, path, path.with_name(partial), self._group), exists, trainer, background
            )
        else:
            jobs = _one_file(checkpoint, path, background) if trainer.is_global_zero else []
        if trainer.is_global_zero:
            jobs.append(afterwards)
        thread = ThreadPoolExecutor(1, "saving")
        self._pending = thread.submit(_run, jobs)
        thread.shutdown(wait=False)
        if not background:
            self.wait()

    def _shards(self, save: ShardedSave, exists: bool, trainer: Trainer, background: bool) -> list[Job]:
        if exists:
            return [save.rewrite_meta] if trainer.is_global_zero else []
        tensors = list(save.tensors.values())
        # State that is on the host already is written straight away: the system's cache is then the only copy.
        if background and any(not local(t).is_cpu for t in tensors) and _has_room(tensors, trainer.num_devices):
            save.tensors = {name: tensor.to("cpu", copy=True) for name, tensor in save.tensors.items()}
            return [save.write, save.commit]
        # `commit` has checksums of its own, and does not block.
        with cast(Any, serialization).patch("save.compute_crc32", False):
            save.write()
        return [save.commit]

    @cached_property
    def _group(self) -> Any:
        return ranks.new_host_group() if dist.is_available() and dist.is_initialized() else None

    def wait(self) -> None:
        """Waits for the pending save, and raises its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def check(self) -> None:
        if self._pending and self._pending.done():
            self.wait()


def _one_file(checkpoint: dict[str, Any], path: Path, background: bool) -> list[Job]:
    live: dict[object, Tensor] = {}
    map_leaves(lambda value, _: live.update({_place(value): value}) if _is_live(value) else None, checkpoint)
    if not (background and _has_room(list(live.values()), 1)):
        write_torch_file(path, checkpoint)
        return []
    copies = {place: tensor.detach().to("cpu", copy=True) for place, tensor in live.items()}

    def frozen(value: Any, name: str) -> Any:
        return copies[_place(value)] if _is_live(value) else value if isinstance(value, Tensor) else deepcopy(value)

    snapshot = map_leaves(frozen, checkpoint)
    return [lambda: write_torch_file(path, snapshot)]


def _is_live(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_gathered(value)


def _place(tensor: Tensor) -> object:
    """Returns a key for the tensor's memory, which is the same for tied weights."""
    if type(tensor) is not Tensor or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _has_room(tensors: list[Tensor], processes: int) -> bool:
    return 2 * sum(local(tensor).nbytes for tensor in tensors) < spare_bytes(processes)


def _run(jobs: list[Job]) -> None:
    while jobs:
        jobs.pop(0)()  # Each job's tensors are freed as it ends.
