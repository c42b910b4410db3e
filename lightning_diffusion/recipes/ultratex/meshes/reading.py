"""Reading a mesh file into the triangles that are rendered."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_diffusion.errors import UserError, first_line, listing
from lightning_diffusion.recipes.ultratex.meshes import limits, require_mesh_libraries
from lightning_diffusion.recipes.ultratex.meshes.conversion import converted
from lightning_diffusion.recipes.ultratex.meshes.gltf import Document
from lightning_diffusion.recipes.ultratex.meshes.materials import Materials
from lightning_diffusion.recipes.ultratex.meshes.mesh import Mesh, face_normals, unit
from lightning_diffusion.recipes.ultratex.meshes.ply import read_ply
from lightning_diffusion.recipes.ultratex.meshes.posing import Placed, placed_primitives, sets_of

MESH_SUFFIXES = (".glb", ".gltf", ".obj", ".fbx", ".ply", ".stl")

_SMOOTH = math.cos(math.radians(20))  # Without normals in the file, sharper corners stay flat.
_HARMLESS = (
    "KHR_materials_",
    "KHR_texture_",
    "EXT_texture_",
    "KHR_mesh_quantization",
    "KHR_lights_",
    "KHR_xmp",
    "FB_ngon",
)


@dataclass(frozen=True)
class Scene:
    document: Document
    parts: list[Placed]
    mesh: Mesh  # has the parts' faces, in their order

    @property
    def unrendered(self) -> list[str]:
        document = self.document
        others = [name for name in document.all("extensionsUsed") if not name.startswith(_HARMLESS)]
        if any(primitive.get("mode", limits.TRIANGLES) < limits.TRIANGLES for primitive in document.primitives):
            others.append("points and lines")
        return list(dict.fromkeys([*document.unrendered, *others]))


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Turns the block's exceptions into a refusal of the file, whose JSON may hold anything anywhere."""
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"Cannot read {path}: it lacks {error}.") from error
    except IndexError as error:
        raise UserError(f"Cannot read {path}: it refers to a part that it lacks ({first_line(error)}).") from error
    except (TypeError, AttributeError) as error:
        raise UserError(f"Cannot read {path}: it has a value of the wrong type ({first_line(error)}).") from error
    except Exception as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from error


def read_scene(path: Path, *, colours: bool) -> Scene:
    """Reads a mesh file of any supported format. With `colours`, it refuses one whose base colour is unavailable."""
    require_mesh_libraries()
    if (kind := path.suffix.lower()) not in MESH_SUFFIXES:
        raise UserError(f"{path} is not a mesh file. Give one of {', '.join(MESH_SUFFIXES)}.")
    with refusing_damage(path):
        limits.check_file(path)
        if kind in (".glb", ".gltf"):
            document = Document(path.read_bytes(), path, binary=kind == ".glb")
        else:
            document = read_ply(path) if kind == ".ply" else converted(path)
        with np.errstate(invalid="ignore"):
            parts = list(placed_primitives(document))
        if not parts:
            raise UserError(f"{path} is empty: it has no faces.")
        if not all(np.isfinite(part.vertices[part.faces]).all() for part in parts):
            raise UserError(f"{path} has vertices that are not finite.")
        mesh = _joined(document, parts, Materials(document, colours))
    if not mesh.longest_side or not face_normals(mesh.points, mesh.faces).any():
        raise UserError(f"{path} is empty: its faces have no area.")
    if colours and document.lost:
        raise UserError(f"{path} needs {listing(document.lost)}, which is damaged, unsupported or not in its folder.")
    if colours and not any("material" in part.primitive or sets_of(part.primitive, "COLOR") for part in parts):
        unread = f" Its {listing(document.unrendered)} cannot be read." if document.unrendered else ""
        raise UserError(f"{path} has no texture, material or vertex colours to learn from.{unread}")
    return Scene(document, parts, mesh)


def _joined(document: Document, parts: list[Placed], materials: Materials) -> Mesh:
    numbers = [part.primitive.get("material") for part in parts]
    order = {number: place for place, number in enumerate(dict.fromkeys(numbers))}
    sets = max(1, *(len(sets_of(part.primitive, "TEXCOORD")) for part in parts))
    pieces, faces, start = [], [], 0
    for part in parts:
        used, corners, normals = _shaded(part)
        uv, colours = np.zeros((len(used), sets, 2), np.float32), np.ones((len(used), 4), np.float32)
        for number, accessor in enumerate(sets_of(part.primitive, "TEXCOORD")):
            uv[:, number] = np.nan_to_num(document.values(accessor)[used], posinf=0, neginf=0) * (1, -1) + (0, 1)
        for accessor in sets_of(part.primitive, "COLOR")[:1]:
            tint = np.nan_to_num(document.values(accessor)[used], posinf=1, neginf=0)
            colours[:, : tint.shape[1]] = tint
        pieces.append((part.vertices[used], normals.astype(np.float32), uv, colours))
        faces.append(corners.reshape(-1, 3) + start)
        start += len(used)
    vertices, normals, uv, colours = map(np.concatenate, zip(*pieces, strict=True))
    owners = np.repeat([order[number] for number in numbers], list(map(len, faces)))
    looks = list(map(materials.read, order))
    return Mesh(vertices, np.concatenate(faces), normals, uv[:, 0], colours, owners, looks, tuple(uv.swapaxes(0, 1)))


def _shaded(part: Placed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the indices of the vertices to keep, each face corner's index among them, and the vertices' normals."""
    if part.normals is not None:
        used, corners = np.unique(part.faces, return_inverse=True)  # Stray vertices would stretch the bounding box.
        return used, corners, part.normals[used]
    # Averaged normals would round off hard edges, so each corner gets a vertex of its own.
    used, flat = part.faces.ravel(), unit(face_normals(part.vertices, part.faces)).repeat(3, 0)
    points = part.vertices[part.faces]
    onward, back = (unit(np.roll(points, shift, 1) - points) for shift in (-1, 1))
    sums = np.zeros_like(part.vertices)
    np.add.at(sums, used, flat * np.arccos((onward * back).sum(2).clip(-1, 1)).reshape(-1, 1))
    smooth = unit(sums)[used]
    return used, np.arange(len(used)), np.where((smooth * flat).sum(1, keepdims=True) > _SMOOTH, smooth, flat)
