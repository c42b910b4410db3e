"""A mesh with all node transforms applied, and its materials' values at any point of its surface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.recipes.ultratex.meshes.textures import Texture

LONGEST_SIDE = 0.92
PLAIN_ROUGHNESS = 0.7  # where a file gives none


@dataclass(frozen=True)
class Material:
    texture: Texture | None = None  # sRGB
    factor: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)  # linear
    cutoff: float | None = None  # Where alpha is below it, the surface has a hole.
    finish: Texture | None = None  # roughness in green and metalness in blue
    roughness: float = PLAIN_ROUGHNESS
    metalness: float = 0.0
    is_glossy: bool = False  # Then `roughness` and the alpha of `finish` are glossiness.


@dataclass(frozen=True)
class Mesh:
    vertices: np.ndarray  # as in the file
    faces: np.ndarray
    normals: np.ndarray
    uv: np.ndarray  # the UVs that a texture is baked with; v upwards, and zeros where the file has none
    colours: np.ndarray  # linear RGBA, by vertex
    face_materials: np.ndarray
    materials: list[Material]
    uv_sets: tuple[np.ndarray, ...]  # the file's own UV sets, which its texture maps use

    @cached_property
    def centre(self) -> np.ndarray:
        return (self.vertices.min(0) + self.vertices.max(0)) / 2

    @cached_property
    def longest_side(self) -> float:
        return float(np.ptp(self.vertices, axis=0).max())

    @cached_property
    def points(self) -> np.ndarray:
        """The vertices, centred and scaled for the cameras."""
        return ((self.vertices - self.centre) * (LONGEST_SIDE / self.longest_side)).astype(np.float32)

    @property
    def has_holes(self) -> bool:
        return any(material.cutoff is not None for material in self.materials)

    def fingerprint(self) -> str:
        hashes: dict[int, str] = {}  # Many materials may share one large image.

        def described(texture: Texture | None) -> object:
            if texture and id(texture.pixels) not in hashes:
                hashes[id(texture.pixels)] = digest(texture.pixels.shape, texture.pixels)
            return texture and (hashes[id(texture.pixels)], texture.uv_set, texture.wrap, texture.transform)

        looks = [
            (described(m.texture), described(m.finish), replace(m, texture=None, finish=None)) for m in self.materials
        ]
        return digest(self.vertices, self.faces, self.normals, self.colours, self.face_materials, *self.uv_sets, looks)


@dataclass(frozen=True)
class Points:
    """Points on a mesh's surface, each given by a face index and barycentric weights."""

    mesh: Mesh
    faces: np.ndarray
    weights: np.ndarray  # of the face's corners

    def at(self, by_vertex: np.ndarray, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.einsum("pk,pkc->pc", self.weights[chosen], by_vertex[self.mesh.faces[self.faces[chosen]]])

    @cached_property
    def base_colour(self) -> np.ndarray:
        """The base colour at each point, as linear RGBA."""
        colour = self.at(self.mesh.colours)
        for material, mine, look_up in self._by_material():
            texel = look_up(material.texture)
            colour[mine] *= np.column_stack([to_linear(texel[:, :3]), texel[:, 3]]) * np.array(
                material.factor, np.float32
            )
        return colour

    @property
    def in_holes(self) -> np.ndarray:
        cutoffs = np.array([material.cutoff or 0 for material in self.mesh.materials])
        return self.base_colour[:, 3] < cutoffs[self.mesh.face_materials[self.faces]]

    @property
    def finish(self) -> np.ndarray:
        """The roughness and metalness at each point, in glTF's channel order: (0, roughness, metalness)."""
        values = np.zeros((len(self.faces), 3))
        for material, mine, look_up in self._by_material():
            texel = look_up(material.finish)
            values[mine, 1] = (
                1 - material.roughness * texel[:, 3] if material.is_glossy else material.roughness * texel[:, 1]
            )
            values[mine, 2] = material.metalness * texel[:, 2]
        return values

    def _by_material(self) -> Iterator[tuple[Material, np.ndarray, Callable[[Texture | None], np.ndarray]]]:
        owners, sets = self.mesh.face_materials[self.faces], self.mesh.uv_sets
        for index in np.unique(owners):

            def look_up(texture: Texture | None, mine: np.ndarray = owners == index) -> np.ndarray:
                return (
                    texture.at(self.at(sets[min(texture.uv_set, len(sets) - 1)], mine)) if texture else np.ones((1, 4))
                )

            yield self.mesh.materials[index], owners == index, look_up


def to_linear(srgb: np.ndarray) -> np.ndarray:
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def to_srgb(linear: np.ndarray) -> np.ndarray:
    linear = linear.clip(0, 1)
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def face_normals(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Returns each face's unnormalised normal, whose length is twice the face's area."""
    a, b, c = points[faces].transpose(1, 0, 2)
    return np.cross(b - a, c - a)
