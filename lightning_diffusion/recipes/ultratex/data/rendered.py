"""Writing an asset folder from a mesh."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_diffusion.cache.folders import shared_folder
from lightning_diffusion.files.atomic import atomic_folder
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.files.text import read_json
from lightning_diffusion.recipes.ultratex.data.assets import LIGHTINGS, NORMALS
from lightning_diffusion.recipes.ultratex.meshes.mesh import LONGEST_SIDE, Mesh
from lightning_diffusion.recipes.ultratex.meshes.rendering import (
    FOCAL_LENGTH,
    REFERENCE_POSES,
    VIEWS,
    Pose,
    Renderer,
    Surface,
    Vector,
)
from lightning_diffusion.recipes.ultratex.meshes.shapes import generated_shape
from lightning_diffusion.runtime.threads import map_in_threads

BUILT_IN_COUNT = 100

_FINISH = "roughness_metallic"
_EDGE_ON = 0.02  # A pose is edge-on if it shows less than this fraction of the best pose's foreground.


def built_in_assets(side: int) -> Path:
    def fill(folder: Path) -> None:
        def write(index: int) -> None:
            name, mesh = generated_shape(index)
            render_asset(mesh, name, folder / f"{name}_{side}", side)

        list(map_in_threads(write, range(BUILT_IN_COUNT), "Rendering shapes"))

    return shared_folder(cache_folder() / "ultratex-shapes-2" / str(side), fill)


def render_asset(mesh: Mesh, name: str, path: Path, side: int, origin: str | None = None) -> None:
    renderer = Renderer(mesh)
    with atomic_folder(path) as folder:
        substitutes = _substitute_poses(renderer)
        (folder / "uv").mkdir()
        for index, pose in enumerate(VIEWS):
            surface = renderer.look(pose, side)
            pictures = {
                **_training_images(surface),
                _FINISH: surface.picture(surface.finish),
                "position": surface.position_picture(),
            }
            pictures |= {f"render_{n}": surface.lit_picture(n) for n in range(LIGHTINGS) if VIEWS[0] not in substitutes}
            for kind, picture in pictures.items():
                _save(picture, folder / kind, index)
            (folder / "uv" / f"{index:03d}.png").write_bytes(_uv_png(surface))
        for index, pose in enumerate(REFERENCE_POSES):
            surface = renderer.look(substitutes.get(pose, pose), side)
            for lighting in range(LIGHTINGS):
                _save(surface.lit_picture(lighting), folder / f"render_ref_{lighting}", index)
        scale = LONGEST_SIDE / mesh.longest_side
        notes = {
            "mesh": name,
            "origin": origin,
            "content": mesh.fingerprint(),
            "res": side,
            "distance": renderer.distance,
            "fx_over_width": FOCAL_LENGTH,
            "longest_side": LONGEST_SIDE,
            "rig": [{"direction": _z_up(pose.direction), "up": _z_up(pose.up)} for pose in VIEWS],
            "normalize": {"centre": mesh.centre.tolist(), "source_longest_side": mesh.longest_side, "scale": scale},
        }
        (folder / "meta.json").write_text(json.dumps(notes, indent=2) + "\n")


def shows_mesh(folder: Path, mesh: Mesh, name: str) -> bool:
    """Returns whether the asset in `folder` was rendered from this mesh, whatever the folder is called."""
    notes = read_json(folder / "meta.json") if (folder / "meta.json").is_file() else {}
    return notes.get("mesh") == name and notes.get("content") == mesh.fingerprint()


def _substitute_poses(renderer: Renderer) -> dict[Pose, Pose]:
    """Maps each reference pose that sees a flat object edge-on, and so shows nothing, to the pose that shows most."""
    covered = {pose: renderer.look(pose, 64).hit.sum() for pose in (*REFERENCE_POSES, *VIEWS)}
    best = max(covered, key=covered.__getitem__)
    return {pose: best for pose in (*REFERENCE_POSES, VIEWS[0]) if covered[pose] < _EDGE_ON * covered[best]}


def _training_images(surface: Surface) -> dict[str, Image.Image]:
    return {"albedo": surface.albedo_picture(), NORMALS: surface.normal_picture()}


def _save(image: Image.Image, folder: Path, index: int) -> None:
    folder.mkdir(exist_ok=True)
    image.save(folder / f"{index:03d}.webp", lossless=True, method=1, quality=25)


def _z_up(vector: Vector) -> Vector:
    return vector[0], -vector[2], vector[1]


def _uv_png(surface: Surface) -> bytes:
    """Encodes a view's UVs as a 16-bit RGBA PNG, which Pillow cannot write. UVs outside [0, 1] are wrapped."""
    uv, side = surface.at(surface.mesh.uv), len(surface.hit)
    pixels = np.zeros((side, side, 4), ">u2")
    wrapped = np.where((uv < 0) | (uv > 1), uv % 1, uv)
    pixels[surface.hit] = (np.column_stack([wrapped, np.zeros(len(uv)), np.ones(len(uv))]) * 65535).round()
    rows = np.pad(pixels.view(np.uint8).reshape(side, -1), ((0, 0), (1, 0)))  # Each row begins with filter type 0.
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", side, side, 16, 6, 0, 0, 0),
        b"IDAT" + zlib.compress(rows.tobytes(), 1),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
