"""A pretrained network that exists before its weights are read, and then reads them a few at a time."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.tensors import read_weights
from lightning_diffusion.models.contents import weight_files
from lightning_diffusion.models.pretrained import read_first

# Returns memory-mapped tensors. Their pages are released when the last of the tensors is freed.
Reader = Callable[[], Mapping[str, Tensor]]

_ALWAYS_COPIED = 2**22


class LazyWeights:
    """A network whose parameters are NaN and take no memory until `fill` reads them. They may be renamed meanwhile."""

    def __init__(self, cls: Any, config: Mapping[str, Any], dtype: torch.dtype, read: Reader, origin: str) -> None:
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            self.network: Any = cls.from_config(config).eval()
        self.read, self.origin, self._checked = read, origin, False
        self._names: dict[nn.Parameter, str] = {}
        for name, empty in list(self.network.named_parameters()):
            exact = not set(name.split(".")).isdisjoint(cls._keep_in_fp32_modules or ())
            unknown = torch.tensor(torch.nan, dtype=torch.float32 if exact else dtype).expand(empty.shape)
            owner, _, leaf = name.rpartition(".")
            setattr(self.network.get_submodule(owner), leaf, parameter := nn.Parameter(unknown))
            self._names[parameter] = name

    def fill(self, parameters: Iterable[nn.Parameter] | None = None, copy: bool = False) -> None:
        """Reads those of `parameters` (default: all) that are unread. Without `copy`, they may stay memory-mapped."""
        weights = self.read()
        if not self._checked:
            self._check(weights)
        for parameter in list(self._names if parameters is None else parameters):
            if name := self._names.pop(parameter, None):
                # On a CPU, a matrix-vector product's rounding depends on memory alignment, which a file does not keep.
                small = parameter.numel() <= _ALWAYS_COPIED
                parameter.data = weights[name].to(parameter.dtype, copy=copy or small).contiguous()

    def _check(self, weights: Mapping[str, Tensor]) -> None:
        shapes = {name: parameter.shape for parameter, name in self._names.items()}
        problems = [f"{name} is missing" for name in shapes if name not in weights]
        for name, tensor in weights.items():
            if name not in shapes:
                problems.append(f"{name} is not in the model")
            elif tensor.shape != shapes[name]:
                problems.append(f"{name} has shape {tuple(tensor.shape)}, not {tuple(shapes[name])}")
        if problems:
            raise UserError(f"{self.origin} does not fit its configuration: {listing(problems, 4, '; ')}.")
        self._checked = True


def folder_reader(name: str, key: str, subfolder: str) -> Reader:
    """Returns a reader of a diffusers model in a folder or on the Hub. Nothing is downloaded until it is called."""
    files = cache(lambda: read_first(weight_files, name, key, [subfolder])[0])
    return lambda: {entry: tensor for path in files() for entry, tensor in read_weights(path).items()}
