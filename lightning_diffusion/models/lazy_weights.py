"""A pretrained network that exists before its weights are read, and then reads them a few at a time."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.stored_tensors import StoredTensors, list_tensors
from lightning_diffusion.models.contents import weight_files
from lightning_diffusion.models.frozen import without_autocast
from lightning_diffusion.models.pretrained import read_first

_ALWAYS_COPIED = 2**22


class LazyWeights:
    """A network whose parameters are NaN and take no memory until `fill` reads them. They may be renamed meanwhile.

    `find` lists the stored tensors under the network's names. Those that begin with one of `optional` may be absent.
    """

    def __init__(
        self,
        build: Callable[[], Any],
        dtype: torch.dtype,
        find: Callable[[], StoredTensors],
        origin: str,
        optional: tuple[str, ...] = (),
    ) -> None:
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            self.network: Any = build().eval()
        self.find, self.origin, self.optional = find, origin, optional
        self._names: dict[nn.Parameter, str] = {}
        for name, empty in list(self.network.named_parameters(remove_duplicate=False)):
            exact = not set(name.split(".")).isdisjoint(self.network._keep_in_fp32_modules or ())
            unknown = torch.tensor(torch.nan, dtype=torch.float32 if exact else dtype).expand(empty.shape)
            owner, _, leaf = name.rpartition(".")
            setattr(self.network.get_submodule(owner), leaf, parameter := nn.Parameter(unknown))
            self._names[parameter] = name

    @cached_property
    def stored(self) -> StoredTensors:
        tensors = self.find()
        shapes = {name: parameter.shape for parameter, name in self._names.items()}
        absent = [name for name in shapes if name not in tensors and name.startswith(self.optional)]
        if problems := misfits(tensors, shapes, absent):
            raise UserError(f"{self.origin} does not fit its configuration: {listing(problems, 4, '; ')}.")
        return tensors

    def check(self) -> None:
        """Refuses stored tensors with other names or shapes than the network's. It reads only the files' headers."""
        _ = self.stored

    def fill(self, parameters: Iterable[nn.Parameter] | None = None, copy: bool = False) -> None:
        """Reads those of `parameters` (default: all) that are unread. Without `copy`, they may be memory-mapped."""
        stored = self.stored
        for parameter in list(self._names if parameters is None else parameters):
            if tensor := stored.get(self._names.pop(parameter, "")):
                # On a CPU, a matrix-vector product's rounding depends on memory alignment, which a file does not keep.
                may_map = not copy and parameter.numel() > _ALWAYS_COPIED
                with without_autocast(torch.device("cpu")):
                    parameter.data = tensor.read(may_map).to(parameter.dtype).reshape(parameter.shape).contiguous()


def misfits(tensors: StoredTensors, shapes: Mapping[str, Sequence[int]], absent: Collection[str] = ()) -> list[str]:
    """Describes how `tensors` differ from a network's `shapes`. Axes of length 1 do not count, as formats drop them."""
    problems = [f"{name} is missing" for name in shapes if name not in tensors and name not in absent]
    for name, tensor in tensors.items():
        if name not in shapes:
            problems.append(f"{name} is not in the model")
        elif [size for size in tensor.shape if size != 1] != [size for size in shapes[name] if size != 1]:
            problems.append(f"{name} has shape {tuple(tensor.shape)}, not {tuple(shapes[name])}")
    return problems


def folder_tensors(name: str, key: str, subfolder: str) -> StoredTensors:
    """Lists the tensors of a diffusers model in a folder or on the Hub, from where it is downloaded if need be."""
    files = read_first(weight_files, name, key, [subfolder])[0]
    return {entry: tensor for path in files for entry, tensor in list_tensors(path)[0].items()}
