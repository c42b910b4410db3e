"""A glTF scene's triangles at rest: placed by their nodes or joints, and morphed by the default weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np
from scipy.spatial.transform import Rotation

from lightning_diffusion.recipes.ultratex.meshes.gltf import Document, Json
from lightning_diffusion.recipes.ultratex.meshes.limits import FAN, STRIP, TRIANGLES
from lightning_diffusion.recipes.ultratex.meshes.mesh import unit


@dataclass(frozen=True)
class Placed:
    """One primitive of one node's mesh, with its vertices and normals in world space."""

    node: Json
    number: int
    primitive: Json
    faces: np.ndarray
    vertices: np.ndarray
    normals: np.ndarray | None


def sets_of(primitive: Json, name: str) -> list[int]:
    """Returns the accessors of the attributes `<name>_0`, `<name>_1` and so on, such as the `TEXCOORD` sets."""
    found = (primitive["attributes"].get(f"{name}_{number}") for number in count())
    return list(takewhile(lambda accessor: accessor is not None, found))


def placed_primitives(document: Document) -> Iterator[Placed]:
    nodes, scenes = document.all("nodes"), document.all("scenes")
    children = {child for node in nodes for child in node.get("children", ())}
    roots = [number for number in range(len(nodes)) if number not in children]
    matrices = _world_matrices(nodes, roots)  # A skin's joints need not be in the scene.
    for number in _world_matrices(nodes, scenes[document.json.get("scene", 0)].get("nodes", []) if scenes else roots):
        node = nodes[number]
        mesh = document.json["meshes"][node["mesh"]] if "mesh" in node else {"primitives": []}
        for place, primitive in enumerate(mesh["primitives"]):
            if "POSITION" not in primitive["attributes"] or not len(faces := faces_of(document, primitive)):
                continue
            weights = node.get("weights", mesh.get("weights", []))
            is_skinned = "skin" in node and sets_of(primitive, "JOINTS")
            matrix = (
                _skinning(document, primitive, node["skin"], matrices) if is_skinned else matrices[number][None, :3]
            )
            x, y, z, shift = matrix.transpose(2, 0, 1)
            vertices, normals = _combined((x, y, z), _morphed(document, primitive, "POSITION", weights)) + shift, None
            if "NORMAL" in primitive["attributes"]:
                cofactors = np.cross(y, z), np.cross(z, x), np.cross(x, y)
                normals = unit(_combined(cofactors, np.nan_to_num(_morphed(document, primitive, "NORMAL", weights))))
            yield Placed(node, place, primitive, faces, vertices, normals)


def _combined(axes: tuple[np.ndarray, ...], rows: np.ndarray) -> np.ndarray:
    return axes[0] * rows[:, :1] + axes[1] * rows[:, 1:2] + axes[2] * rows[:, 2:3]


def _world_matrices(nodes: list[Json], roots: list[int]) -> dict[int, np.ndarray]:
    matrices, pending = {}, [(root, np.eye(4)) for root in reversed(roots)]
    while pending:
        number, outer = pending.pop()
        if number in matrices:
            raise ValueError(f"node {number} has several parents")
        matrices[number] = outer @ _matrix(nodes[number])
        pending += [(child, matrices[number]) for child in reversed(nodes[number].get("children", ()))]
    return matrices


def _matrix(node: Json) -> np.ndarray:
    if "matrix" in node:
        return np.reshape(node["matrix"], (4, 4)).T
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(node.get("rotation", (0, 0, 0, 1))).as_matrix() * node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def faces_of(document: Document, primitive: Json) -> np.ndarray:
    if "indices" in primitive:
        corners = document.stored(primitive["indices"])[:, 0].astype(np.int64)
    else:
        corners = np.arange(document.json["accessors"][primitive["attributes"]["POSITION"]]["count"])
    mode, first = primitive.get("mode", TRIANGLES), np.arange(len(corners) - 2)
    if mode == STRIP:
        return corners[np.column_stack([first, first + 1 + first % 2, first + 2 - first % 2])]
    if mode == FAN:
        return corners[np.column_stack([first + 1, first + 2, 0 * first])]
    return corners[: len(corners) // 3 * 3 if mode == TRIANGLES else 0].reshape(-1, 3)


def _morphed(document: Document, primitive: Json, name: str, weights: list[float]) -> np.ndarray:
    rows = document.values(primitive["attributes"][name])
    for weight, target in zip(weights, primitive.get("targets", ()), strict=False):
        if weight and name in target:
            rows += weight * document.values(target[name])
    return rows


def _skinning(document: Document, primitive: Json, number: int, matrices: dict[int, np.ndarray]) -> np.ndarray:
    """Returns each vertex's 3×4 skinning matrix. The skinned node's own transform is ignored."""
    skin = document.json["skins"][number]
    joints = np.array([matrices[joint][:3] for joint in skin["joints"]])
    if "inverseBindMatrices" in skin:
        joints = joints @ document.values(skin["inverseBindMatrices"]).reshape(-1, 4, 4)[: len(joints)].mT
    chosen = np.hstack([document.stored(accessor) for accessor in sets_of(primitive, "JOINTS")]).astype(int)
    weights = np.hstack([document.values(accessor) for accessor in sets_of(primitive, "WEIGHTS")])
    weights[weights.sum(1) == 0, 0] = 1
    weights /= weights.sum(1, keepdims=True)
    total = np.zeros((len(weights), 3, 4))
    for joint, weight in zip(chosen.T, weights.T, strict=True):
        total += weight[:, None, None] * joints[joint]
    return total
