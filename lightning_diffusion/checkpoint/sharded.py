"""Sharded checkpoints: a `torch.distributed.checkpoint` folder for the large tensors, with `meta.pt` for the rest."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_diffusion.checkpoint.nested import map_leaves
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.atomic import WriteError, sync_file, sync_folder, writing
from lightning_diffusion.files.checksums import checksum, have_checksums
from lightning_diffusion.files.partial import discard
from lightning_diffusion.files.tensors import DamagedFileError, read_torch_file, write_torch_file
from lightning_diffusion.runtime.sharding import shard_like

META = "meta.pt"
FORMAT_VERSION = 2

_LARGE = ("state_dict/", "ema/", "optimizer_states/", "posthoc_ema/")
_INDEX = ".metadata"

K = TypeVar("K")

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
warnings.filterwarnings("ignore", "TypedStorage is deprecated", module=r"torch\.distributed\.checkpoint")


class _ShardWriter(dcp.FileSystemWriter):
    """A writer that raises the `OSError` of a full disk itself.

    `torch.save` wraps it in a `RuntimeError`, whose context would not reach the other ranks.
    """

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


class ShardedSave:
    """The saving of one sharded checkpoint to `path`. Every rank must call `write` and then `commit`, in any thread.

    All ranks pass the same temporary folder `partial`, and a process `group` that nothing else uses meanwhile.
    """

    def __init__(self, checkpoint: Mapping[str, Any], path: Path, partial: Path, group: Any) -> None:
        self.path, self.partial, self.group = path, partial, group
        self.tensors: dict[str, Tensor] = {}
        self.meta = {**map_leaves(self._set_apart, checkpoint), "format_version": FORMAT_VERSION}

    def _set_apart(self, value: Any, name: str) -> Any:
        is_large = type(value) in (Tensor, nn.Parameter) and value.ndim and value.numel() and name.startswith(_LARGE)
        if is_large or isinstance(value, DTensor):
            self.tensors[name] = value.detach()
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else deepcopy(value)

    def write(self) -> None:
        """Writes this rank's shards to the temporary folder. After this, training may change the tensors."""
        # Copying ahead would open a context on this thread's default GPU, which is another rank's.
        writer = _ShardWriter(self.partial, sync_files=False, per_thread_copy_ahead=0)
        with self._reporting_write_errors():
            dcp.save(self.tensors, storage_writer=writer, process_group=self.group, no_dist=self.group is None)
        self.tensors = {}

    def commit(self) -> None:
        rank = 0 if self.group is None else dist.get_rank()
        with self._reporting_write_errors():
            shares: list[Any] = [self._sync_and_checksum(rank)]
            if self.group is not None:
                mine, shares = shares[0], [None] * dist.get_world_size()
                dist.all_gather_object(shares, mine, group=self.group)
            if failure := next((share for share in shares if isinstance(share, OSError)), None):
                raise failure
            if rank == 0:
                checksums = {name: value for share in shares for name, value in share.items()}
                write_torch_file(self.partial / META, {**self.meta, "checksums": checksums})
                self.partial.rename(self.path)
                sync_folder(self.path.parent)

    def _sync_and_checksum(self, rank: int) -> dict[str, int] | OSError:
        """Flushes this rank's files to disk and returns their checksums, or the error."""
        try:
            files = list(self.partial.glob(f"__{rank}_*"))
            if rank == 0:
                files.append(self.partial / _INDEX)
            for file in files:
                sync_file(file)
            return {file.name: checksum(file) for file in files}
        except OSError as error:
            return error

    def rewrite_meta(self) -> None:
        """Rewrites only `meta.pt`, for a step that is already saved and whose large tensors cannot have changed."""
        write_torch_file(self.path / META, {**self.meta, "checksums": read_meta(self.path)["checksums"]})

    @contextmanager
    def _reporting_write_errors(self) -> Iterator[None]:
        try:
            with writing(self.path):
                try:
                    yield
                except dcp.CheckpointException as error:
                    cause = next(iter(error.failures.values()))[0]
                    raise (cause if isinstance(cause, OSError) else OSError(first_line(cause))) from error
        except WriteError:
            discard(self.partial)
            raise


@dataclass(frozen=True)
class Unread:
    """A placeholder for a tensor of a sharded checkpoint that has not been read from disk yet."""

    folder: Path
    name: str
    shape: torch.Size
    dtype: torch.dtype


def read_meta(folder: Path) -> Any:
    """Returns the checkpoint with `Unread` placeholders for its large tensors."""
    if not (folder / META).is_file():
        raise DamagedFileError(f"Cannot read {folder}: it has no {META}.")

    def unread(value: Any, name: str) -> Any:
        return Unread(folder, name, value.shape, value.dtype) if isinstance(value, Tensor) and value.is_meta else value

    return map_leaves(unread, read_torch_file(folder / META))


def shards_are_intact(folder: Path) -> bool:
    return have_checksums(folder, read_meta(folder).get("checksums", {}))


def read_whole(value: Any, into: Mapping[str, Tensor] | None = None) -> Any:
    """Returns `value` with each `Unread` read in full: into the tensor of that name in `into`, or else to the host."""
    targets: dict[Unread, Tensor] = {}

    def allocate(leaf: Any, name: str) -> Any:
        if not isinstance(leaf, Unread):
            return leaf
        offered = (into or {}).get(name)
        return targets.setdefault(leaf, torch.empty(leaf.shape, dtype=leaf.dtype) if offered is None else offered)

    result = map_leaves(allocate, value)
    _read(targets)
    return result


def placed_like(values: Mapping[K, Any], weights: Mapping[K, Tensor]) -> dict[K, Any]:
    """Returns stored tensors, each sharded and placed like its weight. Only this rank's shard is read or copied."""
    placed, targets = {}, {}
    for key, weight in weights.items():
        if isinstance(value := values[key], Unread):
            placed[key] = targets[value] = torch.empty_like(weight.detach(), dtype=value.dtype)
        else:
            placed[key] = shard_like(value, weight)
    _read(targets)
    return placed


def _read(targets: Mapping[Unread, Tensor]) -> None:
    if not targets:
        return
    folder = next(iter(targets)).folder
    try:
        dcp.load(
            {entry.name: tensor for entry, tensor in targets.items()}, storage_reader=_Reader(folder), no_dist=True
        )
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise UserError(f"Cannot read {folder}: {first_line(cause)}") from cause


class _Reader(dcp.FileSystemReader):
    """A reader that restricts unpickling. PyTorch's own would load any object that the index file names."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with Path(self.path, _INDEX).open("rb") as file:
            index = _IndexUnpickler(file).load()
        # Entries other than tensors are pickles too.
        if not all(isinstance(entry, dcp.TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it holds more than tensors")
        return index


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = vars(dcp.metadata).get(name) if module == dcp.metadata.__name__ else None
        if isinstance(found, type) and found.__module__ == module:
            return found
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if (module, name) in ((dcp.filesystem.__name__, "_StorageInfo"), ("torch.serialization", "_get_layout")):
            return super().find_class(module, name)
        if module.startswith("pathlib"):  # The index records the path that it was written to.
            return PurePath
        raise pickle.UnpicklingError(f"its index asks for {module}.{name}, which is not safe to load")
