"""Upstream's six cameras, and ray casting from them without antialiasing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from lightning_diffusion.recipes.ultratex.meshes.mesh import Mesh, Points, face_normals, to_srgb, unit

DISTANCE = 1.67
FOCAL_LENGTH = 1.5625  # in image widths

_FILL = 0.98  # the largest fraction of the image's width that the object may span
_RAYS_AT_ONCE = 2**20
_LAYERS, _PAST = 64, 1e-5  # how many transparent faces a ray may pass, and how far behind each it restarts

Vector = tuple[float, float, float]


@dataclass(frozen=True)
class Pose:
    direction: Vector  # from the origin to the camera
    up: Vector = (0, 1, 0)

    @classmethod
    def at(cls, azimuth: float, elevation: float) -> "Pose":
        a, e = math.radians(azimuth), math.radians(elevation)
        return cls((math.sin(a) * math.cos(e), math.sin(e), math.cos(a) * math.cos(e)))

    @cached_property
    def axes(self) -> np.ndarray:
        """The camera's axes as rows: the image's right, its up, and towards the camera."""
        back = np.array(self.direction, np.float32)
        right = unit(np.cross(-back, np.array(self.up, np.float32)))
        return np.stack([right, np.cross(back, right), back])


VIEWS = (
    *(Pose(direction) for direction in ((0, 0, 1), (-1, 0, 0), (0, 0, -1), (1, 0, 0))),
    *(Pose(direction, (0, 0, -1)) for direction in ((0, 1, 0), (0, -1, 0))),
)
REFERENCE_POSES = (Pose.at(0, 20), Pose.at(-35, 25), Pose.at(35, 30), Pose.at(15, 10))
# The ambient light, then the key light's strength and its direction from the camera's point of view.
LIGHTINGS = ((0.55, 0.5, (-0.4, 0.6, 0.7)), (0.35, 0.8, (0.6, 0.5, 0.6)), (0.75, 0.3, (0.0, 0.9, 0.4)))


def ray_caster(points: np.ndarray, faces: np.ndarray) -> Any:
    from embreex import mesh_construction, rtcore_scene

    scene = rtcore_scene.EmbreeScene(robust=True)  # Otherwise rays slip through shared edges.
    mesh_construction.TriangleMesh(scene, points.astype(np.float32), faces.astype(np.int32))
    return scene


def cast(scene: Any, origins: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Casts rays, and returns the mask of those that hit, and each hit's face index and barycentric weights."""
    found = scene.run(origins.astype(np.float32), rays.astype(np.float32), output=1)
    hit = found["geomID"] >= 0
    u, v = found["u"][hit], found["v"][hit]
    return hit, found["primID"][hit], np.column_stack([1 - u - v, u, v])


@dataclass(frozen=True)
class Surface(Points):
    """What a camera sees: a point for each pixel that is on the object."""

    pose: Pose
    hit: np.ndarray  # bool (side, side)
    rays: np.ndarray

    @cached_property
    def normals(self) -> np.ndarray:
        """The shading normal at each point. Faces are two-sided, so normals seen from behind are flipped."""
        flat = unit(face_normals(self.mesh.points, self.mesh.faces[self.faces]))
        smooth = unit(self.at(self.mesh.normals))
        agreement = (smooth * flat).sum(1, keepdims=True)
        facing = np.where((flat * self.rays).sum(1, keepdims=True) > 0, -1, 1).astype(np.float32)
        return np.where(agreement == 0, flat, smooth * np.sign(agreement)) * facing

    @property
    def albedo(self) -> np.ndarray:
        return self.base_colour[:, :3]

    def picture(self, values: np.ndarray) -> Image.Image:
        pixels = np.zeros((*self.hit.shape, 4), np.uint8)
        pixels[self.hit] = np.column_stack([(values.clip(0, 1) * 255).round(), np.full(len(values), 255)])
        return Image.fromarray(pixels)

    def albedo_picture(self) -> Image.Image:
        return self.picture(to_srgb(self.albedo))

    def normal_picture(self) -> Image.Image:
        return self.picture((self.normals[:, [0, 2, 1]] * (1, -1, -1) + 1) / 2)

    def position_picture(self) -> Image.Image:
        return self.picture((self.at(self.mesh.points) + 1) / 2)

    def lit_picture(self, lighting: int) -> Image.Image:
        ambient, strength, direction = LIGHTINGS[lighting]
        light = unit(np.array(direction, np.float32)) @ self.pose.axes
        diffuse = (self.normals @ light).clip(0)[:, None]
        highlight = (self.normals * unit(light - self.rays)).sum(1, keepdims=True).clip(0) ** 32
        return self.picture(to_srgb(self.albedo * (ambient + strength * diffuse) + 0.1 * strength * highlight))


class Renderer:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self._scene = mesh, ray_caster(mesh.points, mesh.faces)
        self.distance = self.distance_for(VIEWS)

    def distance_for(self, poses: Sequence[Pose]) -> float:
        """Returns upstream's camera distance, or a larger one if that is needed to keep a bulky shape in frame."""
        seen = (self.mesh.points @ pose.axes.T for pose in poses)
        needed = (points[:, 2] + np.abs(points[:, :2]).max(1) * 2 * FOCAL_LENGTH / _FILL for points in seen)
        return max(DISTANCE, *(float(distances.max()) for distances in needed))

    def look(self, pose: Pose, side: int) -> Surface:
        """Ray casts the mesh from `pose` at `side` pixels. The six views share one distance; others get their own."""
        distance = self.distance if pose in VIEWS else self.distance_for([pose])
        offsets = (((np.arange(side) + 0.5) / side - 0.5) / FOCAL_LENGTH).astype(np.float32)
        right, up, back = pose.axes
        pieces = []
        for rows in np.array_split(offsets, -(-(side**2) // _RAYS_AT_ONCE)):
            rays = unit(offsets[None, :, None] * right - rows[:, None, None] * up - back).reshape(-1, 3)
            hit, faces, weights = self._first_solid(np.tile(back * np.float32(distance), (len(rays), 1)), rays)
            pieces.append((hit, faces, weights, rays[hit]))
        hit, faces, weights, rays = map(np.concatenate, zip(*pieces, strict=True))
        return Surface(self.mesh, faces, weights, pose, hit.reshape(side, side), rays)

    def _first_solid(self, origins: np.ndarray, rays: np.ndarray, layers: int = _LAYERS) -> tuple[np.ndarray, ...]:
        hit, faces, weights = cast(self._scene, origins, rays)
        points = Points(self.mesh, faces, weights)
        if not (layers and self.mesh.has_holes and (clear := points.in_holes).any()):
            return hit, faces, weights
        onward = rays[hit][clear]
        again, *behind = self._first_solid(points.at(self.mesh.points, clear) + _PAST * onward, onward, layers - 1)
        places, solid = np.flatnonzero(clear)[again], ~clear
        (faces[places], weights[places]), solid[places] = behind, True
        hit[hit] = solid
        return hit, faces[solid], weights[solid]
