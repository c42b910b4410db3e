"""Reading PLY files with trimesh, since Assimp keeps only one face's UVs for a vertex, and drops face colours."""

import io
import re
from pathlib import Path

import numpy as np

from lightning_diffusion.recipes.ultratex.meshes.gltf import INDICES, Document, Json
from lightning_diffusion.recipes.ultratex.meshes.materials import PBR
from lightning_diffusion.recipes.ultratex.meshes.mesh import PLAIN_ROUGHNESS, to_linear, unit

_EMPTY = b'{"asset": {"version": "2.0"}, "scene": 0, "scenes": [{"nodes": [0]}], "nodes": [{}]}'


def read_ply(path: Path) -> Document:
    from trimesh.exchange.ply import load_ply
    from trimesh.geometry import triangulate_quads

    data, document = path.read_bytes(), Document(_EMPTY, path, binary=False)
    found = load_ply(io.BytesIO(data), skip_materials=True)
    if found.get("faces") is None or not len(found["faces"]):
        return document
    faces, rows = triangulate_quads(found["faces"]), {"POSITION": found["vertices"]}
    if (normals := found.get("vertex_normals")) is not None and normals.any(1).all():
        rows["NORMAL"] = unit(normals)
    if (uv := getattr(found.get("visual"), "uv", None)) is not None:
        rows["TEXCOORD_0"] = uv * (1, -1) + (0, 1)
    if (colours := found.get("vertex_colors")) is not None:
        rows["COLOR_0"] = _linear(colours)
    elif (colours := found.get("face_colors")) is not None and len(colours) == len(faces):
        rows = {
            **{name: values[faces.ravel()] for name, values in rows.items()},
            "COLOR_0": _linear(colours).repeat(3, 0),
        }
        faces = np.arange(faces.size)
    elif colours is not None:
        document.unrendered.append("the colours of faces that are not triangles")
    if len({len(values) for values in rows.values()}) > 1:
        raise ValueError("its properties differ in length")
    attributes = {
        name: document.add_accessor(np.asarray(values, np.float32), bounded=name == "POSITION")
        for name, values in rows.items()
    }
    primitive: Json = {
        "attributes": attributes,
        "indices": document.add_accessor(faces.reshape(-1, 1).astype(np.uint32), INDICES),
    }
    pictures = re.findall(rb"(?im)^comment +TextureFile +(.*\S)", data[: data.find(b"end_header")])
    if len(pictures) > 1:
        raise ValueError("it has several textures, which PLY readers do not agree on. Export it as OBJ or glTF")
    if pictures and uv is not None:
        texture = document.add("textures", {"source": document.add("images", {"uri": pictures[0].decode()})})
        surface = {"baseColorTexture": {"index": texture}, "metallicFactor": 0, "roughnessFactor": PLAIN_ROUGHNESS}
        primitive["material"] = document.add("materials", {PBR: surface, "doubleSided": True})
    document.json["nodes"][0]["mesh"] = document.add("meshes", {"primitives": [primitive]})
    return document


def _linear(colours: np.ndarray) -> np.ndarray:
    return to_linear(colours[:, :3] / (255 if colours.dtype.kind in "iu" else 1)).clip(0, 1)
