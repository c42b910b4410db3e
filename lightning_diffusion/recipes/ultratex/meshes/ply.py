"""Reading PLY files with trimesh, since Assimp keeps only one face's UVs for a vertex, and drops face colours."""

import io
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lightning_diffusion.recipes.ultratex.meshes.conversion import converted
from lightning_diffusion.recipes.ultratex.meshes.gltf import INDICES, Document, Json
from lightning_diffusion.recipes.ultratex.meshes.materials import PBR
from lightning_diffusion.recipes.ultratex.meshes.mesh import PLAIN_ROUGHNESS, to_linear, unit

_INDICES = ("vertex_indices", "vertex_index")
_EMPTY = b'{"asset": {"version": "2.0"}, "scene": 0, "scenes": [{"nodes": [0]}], "nodes": [{}]}'


def read_ply(path: Path) -> Document:
    from trimesh.exchange.ply import load_ply

    data, document = path.read_bytes(), Document(_EMPTY, path, binary=False)
    header = data[: data.find(b"end_header")]
    pictures = re.findall(rb"(?im)^comment +TextureFile +(.*\S)", header)
    if len(pictures) > 1:
        raise ValueError("it has several textures, which PLY readers do not agree on. Export it as OBJ or glTF")
    if data.startswith(b"ply") and not re.search(rb"element +(face|tristrips)", data[: 2**16]):
        return document
    try:
        found = load_ply(io.BytesIO(data), skip_materials=True, fix_texture=False)
    except ValueError:
        if b"format binary" not in data[:100] or b"texcoord" in header:
            raise
        document = converted(path)  # In a binary file, trimesh reads only faces of one size.
        if re.search(rb"element +face.*\s+(property.*\s+)*property +\w+ +red", header):
            document.unrendered.append("colours for faces of mixed sizes")
        return document
    elements = found["metadata"]["_ply_raw"]
    if "vertices" not in found or not len(faces := _triangles(elements)):
        return document
    rows = {"POSITION": found["vertices"]}
    if (normals := found.get("vertex_normals")) is not None and normals.any(1).all():
        rows["NORMAL"] = unit(normals)
    if (colours := found.get("vertex_colors")) is not None:
        rows["COLOR_0"] = _linear(colours)
    if (uv := getattr(found.get("visual"), "uv", None)) is not None:
        rows["TEXCOORD_0"] = uv * (1, -1) + (0, 1)
    if len({len(values) for values in rows.values()}) > 1:
        raise ValueError("its properties differ in length")
    if of_corners := _corner_attributes(found, elements, len(faces)):
        rows = {name: values[faces.ravel()] for name, values in rows.items()} | of_corners
        faces = np.arange(faces.size)
    is_textured = pictures and "TEXCOORD_0" in rows
    if is_textured:  # A scan keeps the same colours in both, and a renderer would multiply them.
        rows.pop("COLOR_0", None)
    attributes = {
        name: document.add_accessor(np.asarray(values, np.float32), bounded=name == "POSITION")
        for name, values in rows.items()
    }
    primitive: Json = {
        "attributes": attributes,
        "indices": document.add_accessor(faces.reshape(-1, 1).astype(np.uint32), INDICES),
    }
    if is_textured:
        texture = document.add("textures", {"source": document.add("images", {"uri": pictures[0].decode()})})
        surface = {"baseColorTexture": {"index": texture}, "metallicFactor": 0, "roughnessFactor": PLAIN_ROUGHNESS}
        primitive["material"] = document.add("materials", {PBR: surface, "doubleSided": True})
    document.json["nodes"][0]["mesh"] = document.add("meshes", {"primitives": [primitive]})
    return document


def _lists(elements: Json, element: str, *names: str) -> Any:
    """Returns each row's list under the first of these properties that the element has."""
    data = elements.get(element, {}).get("data")
    known = () if data is None else data if isinstance(data, dict) else data.dtype.names
    for name in filter(known.__contains__, names):
        rows = data[name] if isinstance(data, dict) else data[name]["f1"]
        return rows.reshape(1, -1) if elements[element]["length"] == 1 else rows
    return []


def _triangles(elements: Json) -> np.ndarray:
    triangles = [_fans(_lists(elements, "face", *_INDICES))]
    for row in _lists(elements, "tristrips", *_INDICES):
        corners = np.asarray(row, np.int64)
        for strip in np.split(corners, np.flatnonzero(corners < 0)):  # −1 begins another strip.
            strip = strip[strip >= 0]
            first = np.arange(len(strip) - 2)
            triangles.append(strip[np.column_stack([first, first + 1 + first % 2, first + 2 - first % 2])])
    return np.concatenate(triangles).astype(np.int64)


def _fans(polygons: Any) -> np.ndarray:
    """Returns three of the polygons' corner values for each triangle, in the polygons' order."""
    if isinstance(polygons, np.ndarray) and polygons.ndim == 2:
        second = np.arange(1, polygons.shape[1] - 1)
        return polygons[:, np.column_stack([0 * second, second, second + 1])].reshape(-1, 3)
    return np.array([(one[0], *pair) for one in polygons for pair in pairwise(one[1:])]).reshape(-1, 3)


def _corner_attributes(found: Json, elements: Json, triangles: int) -> dict[str, np.ndarray]:
    """Returns the UVs and colours that belong to faces and not to vertices, with a row for each triangle's corner."""
    rows, polygons = {}, _lists(elements, "face", *_INDICES)
    if len(uvs := _lists(elements, "face", "texcoord")):
        if any(len(uv) != 2 * len(polygon) for uv, polygon in zip(uvs, polygons, strict=True)):
            raise ValueError("only some of its faces have UVs. Export it as OBJ or glTF")
        u, v = (_fans(uvs[:, axis::2] if uvs.ndim == 2 else [uv[axis::2] for uv in uvs]) for axis in (0, 1))
        rows["TEXCOORD_0"] = np.column_stack([u.ravel(), 1 - v.ravel()])
    if found.get("vertex_colors") is None and found.get("face_colors") is not None:
        own = elements["face"]["data"]
        colours = np.column_stack([own[name] for name in ("red", "green", "blue")])
        rows["COLOR_0"] = _linear(colours).repeat([3 * max(0, len(polygon) - 2) for polygon in polygons], 0)
    if any(len(values) != 3 * triangles for values in rows.values()):
        raise ValueError("it has both triangle strips and faces with UVs or colours")
    return rows


def _linear(colours: np.ndarray) -> np.ndarray:
    return to_linear(colours[:, :3] / (255 if colours.dtype.kind in "iu" else 1)).clip(0, 1)
