"""What fuzzing found, and Assimp's own test files."""

import json
import math
import random
import shutil
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from lightning_diffusion import UserError
from tests.recipes.ultratex.damaged import ODD_VALUES, places_in, use_mesh
from tests.recipes.ultratex.parts import read_mesh

CASES = Path(__file__).parent / "cases"
SURFACE = ("materials", 0, "pbrMetallicRoughness")
TRANSFORM = (*SURFACE, "baseColorTexture", "extensions", "KHR_texture_transform")


def copied(case, tmp_path):
    path = Path(shutil.copytree(CASES / case, tmp_path / "case"), "a.gltf")
    return path, json.loads(path.read_text())


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ((*SURFACE, "baseColorFactor"), [1, {}, 1, 1], "baseColorFactor is not 4 usable numbers"),
        ((*SURFACE, "baseColorFactor"), [1, 1, 1], "baseColorFactor is not 4 usable numbers"),
        ((*SURFACE, "roughnessFactor"), math.nan, "roughnessFactor is not a usable number"),
        ((*TRANSFORM, "texCoord"), [0.5], "texCoord is not a usable number"),
        ((*TRANSFORM, "scale"), [1e300, 1], "scale is not 2 usable numbers"),
        (("meshes", 0, "primitives", 0, "material"), None, "a value of the wrong type"),
        (("meshes", 0, "primitives", 0, "attributes", "_OWN"), 99, "a part that it lacks"),
    ],
)
def test_a_damaged_gltf_file_is_refused_with_the_cause(tmp_path, place, value, cause):
    path, content = copied("gltf-identity-transform", tmp_path)
    reduce(getitem, place[:-1], content)[place[-1]] = value
    path.write_text(json.dumps(content))
    with pytest.raises(UserError, match=cause):
        use_mesh(path, "albedo", unwrap=True)


@pytest.mark.parametrize("statement", ["Kd nan", "Ns 1e999", "Kd spectral a.rfl", "Kd # none"])
def test_an_mtl_file_without_its_numbers_is_refused(tmp_path, statement):
    (tmp_path / "a.mtl").write_text(f"newmtl a\n{statement}\n")
    (tmp_path / "a.obj").write_text("mtllib a.mtl\nusemtl a\nv 0 0 0\nv 1 0 0\nv 1 1 0\nf 1 2 3\n")
    with pytest.raises(UserError, match="in the place of numbers"):
        read_mesh(tmp_path / "a.obj")


@pytest.mark.parametrize("case", ["gltf-skinned", "gltf-alpha-mask"])
def test_any_changed_value_gives_a_result_or_a_refusal(tmp_path, case):
    (path, _), draw, used = copied(case, tmp_path), random.Random(0), 0
    original = path.read_text()
    for _ in range(100):
        owner, key, _ = draw.choice(list(places_in(content := json.loads(original))))
        owner[key] = draw.choice([value for value in ODD_VALUES if value != 10**6])
        path.write_text(json.dumps(content))
        with suppress(UserError):
            use_mesh(path, "albedo", unwrap=False)
            used += 1
    assert 0 < used < 100


def test_an_empty_solid_and_a_point_cloud(test_models):
    assert len(read_mesh(test_models / "STL" / "triangle_with_empty_solid.stl", colours=False).faces) == 1
    with pytest.raises(UserError, match="it has no faces"):
        read_mesh(test_models / "PLY" / "pond.0.ply")
