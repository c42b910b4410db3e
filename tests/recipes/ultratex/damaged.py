"""Damaging mesh files, and taking them through all that `prepare` and `sample` do to a mesh."""

import json
import math

import numpy as np
from PIL import Image

from lightning_diffusion.recipes.ultratex.meshes.baking import baked_alpha
from lightning_diffusion.recipes.ultratex.meshes.painting import PaintedScene
from lightning_diffusion.recipes.ultratex.meshes.reading import read_scene
from lightning_diffusion.recipes.ultratex.meshes.rendering import VIEWS, Renderer
from lightning_diffusion.recipes.ultratex.meshes.textures import as_png
from lightning_diffusion.recipes.ultratex.texturing import bakeable

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    10**6,
    0.5,
    1e300,
    math.nan,
    "",
    "a",
    "MASK",
    "VEC4",
    5121,
    [],
    [0],
    [1, "a"],
    {},
]
ODD_VALUES += [[0.5] * 3, [math.inf] * 4, {"index": 0}]
ODD_WORDS = ["\nKd", "\nd", "\nTr", "\nNs", "\nPr", "\nKe", "\nmap_Kd", "\nmap_Pr", "\nmap_d", "\nbump", "\nnewmtl"]
ODD_WORDS += ["-s", "-o", "-clamp", "on", "nan", "1e999", "-1", "0", "1,5", "#", ".", "spectral", "a"]


def places_in(content, name=""):
    """Yields each value's container, its key there and its path."""
    for key, value in content.items() if isinstance(content, dict) else enumerate(content):
        yield content, key, f"{name}/{key}"
        if isinstance(value, dict | list):
            yield from places_in(value, f"{name}/{key}")


def use_mesh(path, target, unwrap):
    scene = read_scene(path, colours=True)
    points = Renderer(scene.mesh).look(VIEWS[0], 8)
    assert np.isfinite(points.base_colour).all() and np.isfinite(points.finish).all()
    layout = bakeable(scene.mesh, 16, unwrap or None, path)
    if scene.mesh.has_holes:
        baked_alpha(layout, 16)
    glb = PaintedScene(scene, layout, target).to_glb(as_png(Image.new("RGB", (1, 1))))
    assert json.loads(glb[20 : 20 + int.from_bytes(glb[12:16], "little")])["images"]
