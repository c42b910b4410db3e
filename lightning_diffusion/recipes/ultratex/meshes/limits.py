"""Refusing a mesh that is too large, before parsing it can take minutes and all of the memory."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_diffusion.errors import UserError

MAX_FACES = 10_000_000
MAX_BYTES = 2**31

TRIANGLES, STRIP, FAN = 4, 5, 6


def check_faces(path: Path, count: int) -> None:
    if count > MAX_FACES:
        raise UserError(f"{path} has more than {MAX_FACES:,} faces. Simplify it.")


def check_file(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 30} GB.")
    with path.open("rb") as file:
        kind, start = path.suffix.lower(), file.read(2**16)
        if kind == ".obj":  # Each line makes one triangle or more, so this count is never too high.
            check_faces(
                path, sum(piece.count(b"\nf ") for piece in iter(lambda: file.read(2**24), b"")) + start.count(b"\nf ")
            )
    if kind == ".ply" and (declared := re.search(rb"element +face +(\d{1,30})", start)):
        check_faces(path, int(declared[1]))
    if kind == ".stl" and path.stat().st_size == 84 + 50 * (count := int.from_bytes(start[80:84], "little")):
        check_faces(path, count)


def check_gltf(path: Path, header: Mapping[str, Any]) -> None:
    """Refuses a glTF header that declares too many faces or too long an array.

    Even a small file can declare arrays of any length, and instance one mesh any number of times.
    """
    counts = [accessor["count"] for accessor in header.get("accessors", ())]

    def faces(primitive: Mapping[str, Any]) -> int:
        accessor = primitive.get("indices", primitive["attributes"].get("POSITION"))
        corners = 0 if accessor is None else counts[accessor]
        return {TRIANGLES: corners // 3, STRIP: corners - 2, FAN: corners - 2}.get(primitive.get("mode", 4), 0)

    sizes = [sum(map(faces, mesh["primitives"])) for mesh in header.get("meshes", ())]
    check_faces(path, sum(sizes[node["mesh"]] for node in header.get("nodes", ()) if "mesh" in node))
    check_faces(path, max(counts, default=0) // 3)
