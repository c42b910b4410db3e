"""A mesh with all of its nodes placed, and its base colour at any point."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_diffusion.files.cache import digest

LONGEST_SIDE = 0.92


@dataclass(frozen=True)
class Material:
    texture: np.ndarray | None = None  # uint8 sRGB (height, width, 3)
    factor: tuple[float, ...] = (1.0, 1.0, 1.0)  # linear


@dataclass(frozen=True)
class Mesh:
    vertices: np.ndarray  # as in the file
    faces: np.ndarray
    normals: np.ndarray
    uv: np.ndarray  # v upwards; zeros where the file has none
    colours: np.ndarray  # linear, by vertex
    face_materials: np.ndarray
    materials: list[Material]
    has_colour: bool = True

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

    def fingerprint(self) -> str:
        looks = (part for material in self.materials for part in (material.texture, material.factor))
        return digest(self.vertices, self.faces, self.normals, self.uv, self.colours, self.face_materials, *looks)

    def albedo(self, faces: np.ndarray, uv: np.ndarray, colours: np.ndarray) -> np.ndarray:
        """Linear colour of points with these faces, texture coordinates and vertex colours."""
        albedo, owners = colours.copy(), self.face_materials[faces]
        for index in np.unique(owners):
            material, mine = self.materials[index], owners == index
            texel = 1 if material.texture is None else to_linear(_sample(material.texture, uv[mine]))
            albedo[mine] *= texel * np.array(material.factor, np.float32)
        return albedo


def to_linear(srgb: np.ndarray) -> np.ndarray:
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def to_srgb(linear: np.ndarray) -> np.ndarray:
    linear = linear.clip(0, 1)
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def face_normals(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Each as long as twice its face's area."""
    a, b, c = points[faces].transpose(1, 0, 2)
    return np.cross(b - a, c - a)


def _sample(texture: np.ndarray, uv: np.ndarray) -> np.ndarray:
    """Bilinear and repeating, as glTF's default sampler is."""
    height, width = texture.shape[:2]
    x, y = uv[:, 0] % 1 * width - 0.5, (1 - uv[:, 1] % 1) * height - 0.5
    left, top = np.floor(x).astype(int), np.floor(y).astype(int)
    across, down = (x - left)[:, None], (y - top)[:, None]
    upper, lower = (
        texture[row % height, left % width] * (1 - across) + texture[row % height, (left + 1) % width] * across
        for row in (top, top + 1)
    )
    return (upper * (1 - down) + lower * down) / 255
