"""Large files of weights, whose tensors are listed from the header and then read one at a time.

The safetensors library maps a whole file in order to open it, with any of its backends. Windows counts that against
its commit limit, and Linux refuses it for a file that is larger than the memory.
"""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from safetensors import safe_open
from torch import Tensor

from lightning_diffusion.errors import UserError, first_line, require_extra
from lightning_diffusion.files.tensors import read_weights

_MAX_HEADER_BYTES = 10**8
_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.safetensors)", re.IGNORECASE)
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    "BOOL": torch.bool,
}


class StoredTensor(NamedTuple):
    """A tensor in a file. `read(may_map)` returns it, and with `may_map` the result may be mapped from the file."""

    shape: tuple[int, ...]
    is_quantized: bool
    read: Callable[[bool], Tensor]


StoredTensors = dict[str, StoredTensor]


def shards_of(path: Path) -> list[Path]:
    """Returns all the files of a set such as `model-00001-of-00003.safetensors`, or else the one file."""
    if not (match := _SHARD.fullmatch(path.name)):
        return [path]
    paths = [path.with_name(f"{match[1]}-{n:05d}-of-{match[2]}{match[3]}") for n in range(1, int(match[2]) + 1)]
    if missing := [shard.name for shard in paths if not shard.is_file()]:
        raise UserError(f"{path} is one of {len(paths)} files, and {missing[0]} is not beside it.")
    return paths


def list_tensors(path: Path) -> tuple[StoredTensors, dict[str, str]]:
    """Returns the tensors and the metadata of a safetensors, GGUF or PyTorch file."""
    if path.suffix.lower() == ".gguf":
        return _in_gguf(path), {}
    if path.suffix.lower() in (".bin", ".ckpt", ".pt", ".pth"):
        loaded = {name: value for name, value in read_weights(path).items() if isinstance(value, Tensor)}
        return {name: StoredTensor(t.shape, False, partial(_given, t)) for name, t in loaded.items()}, {}
    try:
        return _in_safetensors(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as safetensors: {first_line(error)}.") from error


def _given(tensor: Tensor, may_map: bool) -> Tensor:
    return tensor if may_map else tensor.clone()


def _in_safetensors(path: Path) -> tuple[StoredTensors, dict[str, str]]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(_MAX_HEADER_BYTES, size - 8):
            raise ValueError("it has no header")
        header = json.loads(file.read(length))
    metadata, mapping = dict(header.pop("__metadata__", None) or {}), cache(lambda: safe_open(path, "pt"))
    # Mapped weights are shared between ranks, and need no memory on their way to a GPU.
    is_mappable = os.name == "posix" and size < psutil.virtual_memory().total

    def read(name: str, entry: Mapping[str, Any], may_map: bool) -> Tensor:
        if may_map and is_mappable:
            return mapping().get_tensor(name)
        start, stop = entry["data_offsets"]
        return _read_bytes(path, 8 + length + start, stop - start).view(_DTYPES[entry["dtype"]]).view(entry["shape"])

    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} has the type {entry['dtype']}")
        (start, stop), item = entry["data_offsets"], _DTYPES[entry["dtype"]].itemsize
        if 8 + length + stop > size:
            raise ValueError("it is cut short, as an interrupted download is")
        if start < 0 or stop - start != math.prod(entry["shape"]) * item:
            raise ValueError(f"the header is wrong about {name}")
        tensors[name] = StoredTensor(tuple(entry["shape"]), item == 1, partial(read, name, entry))
    return tensors, metadata


def _read_bytes(path: Path, start: int, count: int) -> Tensor:
    content = torch.empty(count, dtype=torch.uint8, device="cpu")
    try:
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(content.numpy().data) != count:
                raise UserError(f"{path} was cut short while it was being read.")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return content


def _in_gguf(path: Path) -> StoredTensors:
    """Lists a GGUF file, whose tensors diffusers dequantises. Its `load_gguf_checkpoint` would copy all at once."""
    require_extra(f"Reading {path.name}", "quantize", "gguf")
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter, dequantize_gguf_tensor
    from gguf import GGUFReader

    def read(start: int, count: int, kind: Any, row: int, shape: tuple[int, ...], may_map: bool) -> Tensor:
        content = _read_bytes(path, start, count)
        if kind.name in _DTYPES:
            return content.view(_DTYPES[kind.name]).view(shape)
        return dequantize_gguf_tensor(GGUFParameter(content.view(-1, row), quant_type=kind)).view(shape)

    try:
        reader, tensors = GGUFReader(path), {}
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise UserError(f"Cannot read {path}: it is cut short, or not a GGUF file.") from error
    for one in reader.tensors:
        kind = one.tensor_type
        if kind.name not in _DTYPES and kind not in SUPPORTED_GGUF_QUANT_TYPES:
            raise UserError(
                f"{path} is quantised as {kind.name}, which diffusers cannot read. Q8_0 and Q4_K are usual."
            )
        # ComfyUI-GGUF's converter reshapes some tensors to suit the blocks, and notes their shapes.
        noted = reader.get_field(f"comfy.gguf.orig_shape.{one.name}")
        shape = tuple(map(int, noted.contents() if noted else reversed(one.shape)))
        place = one.data_offset, int(one.n_bytes), kind, one.data.shape[-1], shape
        tensors[one.name] = StoredTensor(shape, kind.name not in _DTYPES, partial(read, *place))
    return tensors
