"""`sample` gives the user's own scene back."""

import io
import json

import numpy as np
import pytest
import trimesh
from PIL import Image

from lightning_diffusion.recipes.ultratex.meshes.conversion import run_assimp
from lightning_diffusion.recipes.ultratex.meshes.painting import PaintedScene
from lightning_diffusion.recipes.ultratex.meshes.reading import MESH_SUFFIXES, read_scene
from lightning_diffusion.recipes.ultratex.meshes.textures import as_png
from lightning_diffusion.recipes.ultratex.texturing import bakeable
from tests.recipes.ultratex.parts import read_mesh, train
from tests.recipes.ultratex.test_mesh_formats import CASES, stripes
from tests.recipes.ultratex.validator import errors_in
from tests.running import command

GREY = as_png(Image.new("RGB", (4, 4), (0, 51, 102)))


def painted(path, out, target="albedo", unwrap=None):
    scene = read_scene(path, colours=False)
    out.write_bytes(PaintedScene(scene, bakeable(scene.mesh, 64, unwrap, path), target).to_glb(GREY))
    return out


def sample(run, mesh, out, object_photo, *words):
    words = f"mesh={mesh}", f"reference={object_photo}", "seeds=0", "texture_size=64", *words
    command("sample", f"checkpoint={run}", f"out={out}", *words)
    return read_scene(out / "000000.glb", colours=True)


def by_corner(scene, part):
    """Every attribute and morph target, in a form that does not depend on how vertices are shared."""
    sets = enumerate([part.primitive["attributes"], *part.primitive.get("targets", ())])
    return {(n, name): scene.document.stored(number)[part.faces] for n, one in sets for name, number in one.items()}


@pytest.mark.parametrize("unwrap", ["null", "true"])
def test_nodes_and_the_normal_map_stay_and_the_texture_is_also_a_png(painter, object_photo, tmp_path, unwrap):
    before = read_scene(CASES / "glb-loses-parts" / "a.gltf", colours=True)
    after = sample(painter, before.document.path, tmp_path, object_photo, f"unwrap={unwrap}")
    document, (material,) = after.document, after.document.json["materials"]
    assert document.json["nodes"] == before.document.json["nodes"]
    assert material["normalTexture"] == {"index": 1} and document.image(1) == before.document.image(1)
    for old, new in zip(before.parts, after.parts, strict=True):
        np.testing.assert_array_equal(by_corner(after, new)[0, "TEXCOORD_0"], by_corner(before, old)[0, "TEXCOORD_0"])
    assert after.mesh.materials[0].texture.uv_set == (unwrap == "true")
    np.testing.assert_array_equal(after.mesh.materials[0].texture.pixels, Image.open(tmp_path / "000000_texture.png"))
    assert errors_in(tmp_path / "000000.glb") == []


def test_holes_and_usable_uvs_stay(painter, object_photo, tmp_path):
    after = sample(painter, CASES / "gltf-alpha-mask" / "a.gltf", tmp_path, object_photo)
    assert [colour is None for colour in stripes(after.mesh, 4)] == [False, False, True, True]
    assert len(after.mesh.uv_sets) == 1


def test_roughness_and_metalness_go_to_their_own_slot(assets, object_photo, tmp_path):
    run = train(tmp_path / "run", assets, "data.target=roughness_metallic")
    after = sample(run, CASES / "gltf-spec-gloss" / "textured.gltf", tmp_path, object_photo)
    (material,) = after.mesh.materials
    np.testing.assert_array_equal(material.finish.pixels, Image.open(tmp_path / "000000_texture.png"))
    assert (material.roughness, material.metalness) == (1, 1)
    assert stripes(after.mesh, 2) == [(255, 0, 0), (0, 0, 255)]


@pytest.mark.parametrize("unwrap", [None, True])
@pytest.mark.parametrize(
    "name",
    [
        "glTF2/simple_skin/simple_skin.gltf",
        "glTF2/glTF-Sample-Models/AnimatedMorphCube-glTF/AnimatedMorphCube.gltf",
        "FBX/huesitos.fbx",
    ],
)
def test_a_rigged_animated_scene_comes_back_unchanged(test_models, tmp_path, name, unwrap):
    before = read_scene(test_models / name, colours=False)
    after = read_scene(painted(test_models / name, tmp_path / "a.glb", unwrap=unwrap), colours=True)
    old, new = before.document, after.document
    assert old.all("animations") and all(old.all(kind) == new.all(kind) for kind in ("nodes", "skins", "animations"))
    for number in range(len(old.all("accessors"))):
        np.testing.assert_array_equal(old.stored(number), new.stored(number))
    for first, second in zip(before.parts, after.parts, strict=True):
        corners = by_corner(after, second)
        for key, values in by_corner(before, first).items():
            assert key[1].startswith("TEXCOORD") or np.array_equal(values, corners[key]), key
    run_assimp(tmp_path, "export", tmp_path / "a.glb", tmp_path / "again.gltf", "-fgltf2")
    assert len(json.loads((tmp_path / "again.gltf").read_text())["animations"]) == len(old.all("animations"))


def test_another_reader_shows_the_new_texture_untinted_on_every_instance(shared, tmp_path):
    for name in ("CesiumMilkTruck.glb", "cubevc.glb"):
        path = shared / "data" / "meshes" / "assorted" / name
        theirs = trimesh.load_scene(io.BytesIO(painted(path, tmp_path / name).read_bytes()), "glb")
        assert theirs.area == pytest.approx(trimesh.load_scene(path).area)
        assert {one.visual.material.baseColorTexture.getpixel((0, 0)) for one in theirs.geometry.values()} == {
            (0, 51, 102)
        }
        assert stripes(read_mesh(tmp_path / name), 1) == [(0, 51, 102)]


@pytest.mark.slow
def test_the_validator_finds_no_error(shared, test_models, tmp_path):
    paths = [*CASES.rglob("*"), *(shared / "data" / "meshes" / "assorted").iterdir()]
    names = (
        "FBX/huesitos.fbx FBX/animation_with_skeleton.fbx FBX/maxPbrMaterial_specGloss.fbx FBX/embedded_ascii/box.FBX"
    )
    names += " OBJ/spider.obj OBJ/testmixed.obj OBJ/regr01.obj PLY/float-color.ply STL/Spider_binary.stl"
    names += " glTF2/simple_skin/simple_skin.gltf glTF2/BoxTexcoords-glTF/boxTexcoords.gltf"
    paths = [path for path in paths if path.suffix in MESH_SUFFIXES] + [test_models / name for name in names.split()]
    outputs = [
        painted(path, tmp_path / f"{path.parent.name}-{path.name}-{target}.glb", target)
        for path in paths
        for target in ("albedo", "roughness_metallic")
    ]
    assert errors_in(*outputs) == []
    outputs[0].write_bytes(outputs[0].read_bytes().replace(b'"POSITION"', b'"POSITIVE"'))
    assert errors_in(outputs[0])
