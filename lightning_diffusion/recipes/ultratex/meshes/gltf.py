"""A glTF file as its own JSON and bytes, so that whatever is not edited is written back as it was."""

import base64
import json
import struct
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import numpy as np

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.text import decode_text
from lightning_diffusion.recipes.ultratex.meshes import limits
from lightning_diffusion.recipes.ultratex.meshes.neighbours import find_neighbour

Json = dict[str, Any]

VERTICES, INDICES = 34962, 34963  # glTF's codes for a buffer view's `target`

_DTYPES = {5120: "<i1", 5121: "<u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_COMPRESSIONS = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"}


class Document:
    def __init__(self, data: bytes, path: Path, binary: bool) -> None:
        """Parses `data` as GLB (`binary`) or glTF. `path` is the user's file, beside which other files are found."""
        self.path, chunk = path, memoryview(b"")
        if binary:
            if not data.startswith(b"glTF"):
                raise UserError(f"{path} is not a GLB file.")
            end = 20 + int.from_bytes(data[12:16], "little")
            data, chunk = data[20:end], memoryview(data)[end + 8 :]
        self.json: Json = json.loads(decode_text(data, path, "any"))
        if compressed := _COMPRESSIONS.intersection(self.all("extensionsRequired")):
            raise UserError(f"{path} uses {listing(sorted(compressed))}, which is not supported. Export it without.")
        if str(self.json.get("asset", {}).get("version", "2")).startswith("1"):
            raise UserError(f"{path} is glTF 1, which is not supported. Export it as glTF 2.")
        limits.check_gltf(path, self.json)
        self._buffers = [self._buffer(buffer["uri"]) if "uri" in buffer else chunk for buffer in self.all("buffers")]
        self.lost: list[str] = []  # missing or damaged files that its materials need
        self.unrendered: list[str] = []  # features that its conversion has left out
        for name in _COMPRESSIONS:  # Optional compression comes with uncompressed data too, and only that is edited.
            self.drop_extension(name)

    def all(self, kind: str) -> list[Any]:
        return self.json.get(kind, [])

    def add(self, kind: str, entry: Any) -> int:
        self.json.setdefault(kind, []).append(entry)
        return len(self.json[kind]) - 1

    @property
    def primitives(self) -> list[Json]:
        return [primitive for mesh in self.all("meshes") for primitive in mesh["primitives"]]

    def use_extension(self, name: str) -> None:
        if name not in self.all("extensionsUsed"):
            self.add("extensionsUsed", name)

    def drop_extension(self, name: str) -> None:
        for owner in [*self.primitives, *self.all("bufferViews"), *self.all("materials")]:
            owner.get("extensions", {}).pop(name, None)
        for key in ("extensionsUsed", "extensionsRequired"):
            self.json[key] = [other for other in self.all(key) if other != name]

    def _buffer(self, uri: str) -> memoryview:
        if (data := self._fetch(uri)) is None:
            raise UserError(f"Cannot read {self.path}: {uri} is missing.")
        return memoryview(data)

    def _fetch(self, uri: str) -> bytes | None:
        if uri.startswith("data:"):
            kind, _, content = uri.partition(",")
            return base64.b64decode(content) if kind.endswith("base64") else unquote_to_bytes(content)
        if not (path := find_neighbour(uri, self.path.parent) or find_neighbour(unquote(uri), self.path.parent)):
            return None
        limits.check_file(path)
        return path.read_bytes()

    def view(self, number: int) -> memoryview:
        view = self.json["bufferViews"][number]
        return self._buffers[view["buffer"]][view.get("byteOffset", 0) :][: view["byteLength"]]

    def image(self, number: int) -> bytes | None:
        image = self.json["images"][number]
        return self._fetch(image["uri"]) if "uri" in image else bytes(self.view(image["bufferView"]))

    def stored(self, number: int) -> np.ndarray:
        """Returns an accessor's rows in their stored dtype."""
        accessor = self.json["accessors"][number]
        dtype, width = np.dtype(_DTYPES[accessor["componentType"]]), _WIDTHS[accessor["type"]]
        rows = self._rows(accessor, accessor["count"], width, dtype)
        if sparse := accessor.get("sparse"):
            places = self._rows(
                sparse["indices"], sparse["count"], 1, np.dtype(_DTYPES[sparse["indices"]["componentType"]])
            )
            rows[places[:, 0]] = self._rows(sparse["values"], sparse["count"], width, dtype)
        return rows

    def _rows(self, source: Json, count: int, width: int, dtype: np.dtype[Any]) -> np.ndarray:
        if "bufferView" not in source:
            return np.zeros((count, width), dtype)
        stride = self.json["bufferViews"][source["bufferView"]].get("byteStride") or width * dtype.itemsize
        data = self.view(source["bufferView"])
        return np.ndarray((count, width), dtype, data, source.get("byteOffset", 0), (stride, dtype.itemsize)).copy()

    def values(self, number: int) -> np.ndarray:
        """Returns an accessor's rows as floats, with normalised integers scaled to [0, 1] or [−1, 1]."""
        rows = self.stored(number)
        if self.json["accessors"][number].get("normalized") and rows.dtype.kind in "iu":
            return np.maximum(rows / np.iinfo(rows.dtype).max, -1)
        return rows.astype(float)

    def add_view(self, data: bytes, **fields: int) -> int:
        self._buffers.append(memoryview(data))
        return self.add("bufferViews", {"buffer": len(self._buffers) - 1, "byteLength": len(data), **fields})

    def remove_last_view(self) -> None:
        del self._buffers[-1], self.json["bufferViews"][-1]

    def add_accessor(
        self, rows: np.ndarray, target: int | None = VERTICES, normalized: bool = False, bounded: bool = False
    ) -> int:
        count, width = rows.shape
        padded = np.pad(rows, ((0, 0), (0, -rows[0].nbytes % 4 // rows.itemsize))) if target == VERTICES else rows
        fields = {"target": target} if target else {}
        fields |= {"byteStride": padded[0].nbytes} if target == VERTICES else {}
        accessor = {
            "bufferView": self.add_view(padded.tobytes(), **fields),
            "componentType": next(code for code, dtype in _DTYPES.items() if rows.dtype == dtype),
            "type": next(name for name, size in _WIDTHS.items() if size == width),
            "count": count,
        }
        accessor |= {"normalized": True} if normalized else {}
        accessor |= {"min": rows.min(0).tolist(), "max": rows.max(0).tolist()} if bounded else {}
        return self.add("accessors", accessor)

    def to_glb(self) -> bytes:
        """Returns the document as a GLB file. All images must already be in buffer views."""
        pieces, views, size = [], [], 0
        for number, view in enumerate(self.all("bufferViews")):
            views.append({**view, "buffer": 0, "byteOffset": size})
            pieces += [data := self.view(number), memoryview(bytes(-len(data) % 4))]
            size += len(data) + len(pieces[-1])
        content = {**self.json, "bufferViews": views, "buffers": [{"byteLength": size}]}
        text = json.dumps({key: value for key, value in content.items() if value != []}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 4)
        start = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + size, len(text), b"JSON")
        return b"".join([start, text, struct.pack("<I4s", size, b"BIN"), *pieces])
