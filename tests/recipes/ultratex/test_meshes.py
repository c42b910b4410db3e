"""Reading, rendering and baking."""

import io
import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from benchmarks.texture_round_trip import round_trip_psnr
from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.ultratex.canvas import frame_views
from lightning_diffusion.recipes.ultratex.meshes.atlas import unwrapped, uv_problem
from lightning_diffusion.recipes.ultratex.meshes.baking import Baker, fill_holes
from lightning_diffusion.recipes.ultratex.meshes.rendering import REFERENCE_POSES, VIEWS, Renderer
from lightning_diffusion.recipes.ultratex.meshes.shapes import generated_shape
from lightning_diffusion.recipes.ultratex.sheets import foreground_psnr
from lightning_diffusion.recipes.ultratex.texturing import bakeable
from tests.recipes.ultratex.parts import read_mesh, to_glb
from tests.running import command

SQUARE = "v -1 -1 0\nv 1 -1 0\nv 1 1 0\nv -1 1 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\n"
# Seen from above, the square's near edge would not fit from 1.67.
DISTANCE = 0.46 + 0.46 * 1.5625 / 0.49
QUADRANTS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (128, 128, 128)]], np.uint8).repeat(16, 0).repeat(16, 1)


@pytest.fixture
def square(tmp_path):
    """A textured square that faces +z."""
    Image.fromarray(QUADRANTS).save(tmp_path / "my texture.png")
    (tmp_path / "square.mtl").write_text("newmtl skin\nKd 0.8 0.8 0.8\nmap_Kd my texture.png\n")
    (tmp_path / "square.obj").write_text(f"mtllib square.mtl\n{SQUARE}usemtl skin\nf 1/1 2/2 3/3 4/4\n")
    return tmp_path / "square.obj"


def albedo_views(mesh, side=64):
    renderer = Renderer(mesh)
    return [renderer.look(pose, side).albedo_picture() for pose in VIEWS]


def test_a_square_lands_where_the_camera_model_says(square):
    renderer = Renderer(read_mesh(square, colours=True))
    front, back = renderer.look(VIEWS[0], 256), renderer.look(VIEWS[2], 256)
    assert renderer.distance == pytest.approx(DISTANCE) and front.hit[128].sum() == pytest.approx(
        256 * 0.92 * 1.5625 / DISTANCE, abs=1
    )
    assert np.abs(np.asarray(front.normal_picture(), int)[128, 128] - (128, 0, 128, 255)).max() <= 1
    assert np.abs(np.asarray(back.normal_picture(), int)[128, 128] - (128, 255, 128, 255)).max() <= 1
    assert np.array_equal(np.asarray(front.albedo_picture())[64::128, 64::128, :3], QUADRANTS[::16, ::16])
    x = (200.5 / 256 - 0.5) * DISTANCE / 1.5625
    assert np.asarray(front.position_picture())[128, 200, 0] == round(255 * (x + 1) / 2)
    assert not renderer.look(VIEWS[1], 256).hit.any()


def test_each_view_looks_from_its_side_with_its_own_up(tmp_path):
    trimesh.creation.icosphere(3).export(tmp_path / "ball.glb")
    renderer = Renderer(read_mesh(tmp_path / "ball.glb", colours=False))
    x, y, z = np.eye(3)
    assert renderer.distance == 1.67
    for pose, (towards, up, right) in zip(
        VIEWS, [(z, y, x), (-x, y, z), (-z, y, -x), (x, y, -z), (y, -z, x), (-y, -z, -x)], strict=True
    ):
        p = np.asarray(renderer.look(pose, 64).position_picture())[..., :3] / 127.5 - 1
        np.testing.assert_allclose(p[32, 32], 0.46 * towards, atol=0.02)
        assert (p[12, 32] - p[52, 32]) @ up > 0.4 and (p[32, 52] - p[32, 12]) @ right > 0.4


def test_a_cube_is_never_cropped(tmp_path):
    trimesh.creation.box().export(tmp_path / "cube.glb")
    renderer = Renderer(read_mesh(tmp_path / "cube.glb", colours=False))
    front = renderer.look(VIEWS[0], 32)  # The file has no normals, and the cube's edges stay hard.
    assert np.abs(np.asarray(front.normal_picture(), int)[front.hit] - (128, 0, 128, 255)).max() <= 1
    for pose in (*VIEWS, *REFERENCE_POSES):
        hit = renderer.look(pose, 128).hit
        assert hit.sum() == hit[1:-1, 1:-1].sum() > 128**2 / 4


def test_nodes_materials_and_gamma(tmp_path):
    scene = trimesh.Scene()
    for x, mirror, factor in ((-1, 1, (0.2, 0, 0, 1)), (1, -1, (0, 0, 1.0, 1))):
        box = trimesh.creation.box()
        box.visual = trimesh.visual.TextureVisuals(material=trimesh.visual.material.PBRMaterial(baseColorFactor=factor))
        scene.add_geometry(box, transform=trimesh.transformations.compose_matrix((mirror, 1, 1), translate=(x, 0, 0)))
    scene.export(tmp_path / "two.glb")
    front = Renderer(read_mesh(tmp_path / "two.glb", colours=True)).look(VIEWS[0], 64)
    assert np.asarray(front.albedo_picture())[32, [12, 32, 52]].tolist() == [
        [124, 0, 0, 255],
        [0] * 4,
        [0, 0, 255, 255],
    ]
    assert np.asarray(front.normal_picture())[32, [12, 52], 1].max() < 60


@pytest.mark.parametrize("change", ["crlf", "bom", "utf-16", "tabs", "case", "path", "texture alone"])
def test_an_obj_as_other_tools_save_it(square, change):
    wanted = read_mesh(square, colours=True).fingerprint()
    for path in (square, square.with_suffix(".mtl")):
        text = path.read_text()
        text = {
            "crlf": text.replace("\n", "\r\n\r\n"),
            "tabs": text.replace("v ", "\tv\t").replace("f ", "f  ").replace("map_Kd ", "  map_Kd\t"),
            "case": text.replace("my texture.png", "My Texture.PNG").replace("square.mtl", "SQUARE.MTL"),
            "path": text.replace("my texture", "C:\\art\\my texture"),
            "texture alone": text.replace("Kd 0.8 0.8 0.8\n", ""),
        }.get(change, text)
        path.write_bytes(text.encode({"bom": "utf-8-sig", "utf-16": "utf-16"}.get(change, "utf-8")))
    assert read_mesh(square.rename(square.with_name("Square.OBJ")), colours=True).fingerprint() == wanted


@pytest.mark.parametrize("lines", ["Kd 0.2", "Kd 0,2 0,2 0,2", "kd .2 .2 .2 # grey", "Ks 0.5\nKd 0.2 0.2 0.2\nKa 1 1"])
def test_a_colour_as_other_tools_write_it(square, lines):
    square.with_suffix(".mtl").write_text(f"newmtl skin\n{lines}\n")
    assert albedo_views(read_mesh(square, colours=True))[0].getpixel((32, 32)) == (51, 51, 51, 255)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.obj", "", "empty"),
        ("a.obj", "v 0 0 0\nv 1 0 0\n", "empty"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n", "no area"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv nan 1 0\nf 1 2 3\n", "not finite"),
        ("a.obj", f"{SQUARE}f 1/1 2/2 3/3\n", "no texture"),
        ("a.obj", f"mtllib gone.mtl\n{SQUARE}usemtl skin\nf 1/1 2/2 3/3\n", "gone.mtl"),
        ("a.glb", "<html>", "not a GLB"),
        ("a.gltf", "{", "Cannot read"),
        ("a.gltf", '{"extensionsRequired": ["KHR_draco_mesh_compression"]}', "draco"),
        ("a.fbx", "", "Cannot read"),
        ("a.ply", "ply\nformat ascii 1.0\nelement face 99999999\nend_header\n", "more than 10,000,000 faces"),
        ("a.blend", "", "not a mesh file"),
    ],
)
def test_a_bad_mesh_is_named_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name}.*{cause}|{cause}.*{name}"):
        read_mesh(tmp_path / name, colours=True)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"not a picture")])
def test_a_lost_texture_matters_only_for_training(square, damage):
    damage(square.with_name("my texture.png"))
    assert len(read_mesh(square, colours=False).faces) == 2
    with pytest.raises(UserError, match=r"my texture\.png"):
        read_mesh(square, colours=True)


def test_unusable_uvs_are_told_apart_and_unwrapping_mends_them(square):
    good = read_mesh(square, colours=True)
    folded = good.uv.copy()
    folded[(good.uv == (0, 1)).all(1)] = (0.9, 0.1)
    cases = {"missing": 0 * good.uv, "tile": 3 * good.uv, "no texels": 0.5 + good.uv / 100, "overlap": folded}
    assert uv_problem(good) is None and bakeable(good, 64, None, "").uv is good.uv_sets[0]
    for word, uv in cases.items():
        assert word in uv_problem(replace(good, uv=uv))
        assert uv_problem(unwrapped(replace(good, uv=uv), 256)) is None


def test_baking_a_mesh_s_own_views_recovers_its_texels(square):
    mesh = read_mesh(square, colours=True)
    renderer = Renderer(mesh)
    baked = Baker((renderer.look(pose, 256) for pose in VIEWS), 32).bake(albedo_views(mesh, 256))
    inside = np.ix_([*range(1, 15), *range(17, 31)], [*range(1, 15), *range(17, 31)])
    assert np.abs(np.asarray(baked, int)[inside] - QUADRANTS[inside]).max() <= 1


def test_holes_fill_from_their_neighbours_for_64_rounds():
    colours, known = np.zeros((1, 200, 3)), np.zeros((1, 200), bool)
    colours[0, 0], colours[0, 2], known[0, [0, 2]] = 10, 30, True
    assert fill_holes(colours, known)[0, [1, 3, 66, 67], 0].tolist() == [20, 30, 30, 20]


def test_prepare_writes_16_bit_uvs_and_the_camera(square, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    command("prepare", "recipe=ultratex", f"source={square}", f"out={out}", "data.resolution=32")
    (folder,) = out.glob("square-*_32")
    data = (folder / "uv" / "000.png").read_bytes()
    rows = np.frombuffer(zlib.decompress(data[41:-16]), np.uint8).reshape(32, -1)[:, 1:]
    uv = rows.copy().view(">u2").reshape(32, 32, 4)
    assert np.array_equal(np.asarray(Image.open(folder / "uv" / "000.png")), uv >> 8)
    offset = (24.5 / 32 - 0.5) * DISTANCE / 1.5625 / 0.92
    np.testing.assert_allclose(uv[24, 24] / 65535, (0.5 + offset, 0.5 - offset, 0, 1), atol=1e-4)
    notes = json.loads((folder / "meta.json").read_text())
    assert (notes["res"], notes["distance"], notes["normalize"]["scale"]) == (32, pytest.approx(DISTANCE), 0.46)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "assorted/fuze.obj",
        "assorted/CesiumMilkTruck.glb",
        "assorted/Duck.glb",
        "assorted/cubevc.glb",
        "restaurant/pot_A_stew.gltf",
    ],
)
def test_real_meshes_survive_baking_and_rendering_again(shared, name):
    assert round_trip_psnr(shared / "data" / "meshes" / name, 256) > 25


def test_a_gltf_without_its_buffer_or_texture_names_the_file(shared, tmp_path):
    source = shared / "data" / "meshes" / "restaurant"
    for name, lacking in (("bowl.gltf", "bowl.bin"), ("bowl.bin", "restaurantbits_texture.png")):
        shutil.copy(source / name, tmp_path)
        with pytest.raises(UserError, match=lacking):
            read_mesh(tmp_path / "bowl.gltf", colours=True)


def test_psnr_counts_only_the_foreground():
    truth = frame_views(albedo_views(generated_shape(1)[1]), 64)
    result = torch.where(truth.foreground, truth.pixels[:, :3].int() + 10, 0)
    assert foreground_psnr(result, truth) == pytest.approx(10 * np.log10(4 / (20 / 255) ** 2))


def test_dark_factors_stay_exact_and_a_damaged_embedded_texture_is_noticed(square):
    data = to_glb(read_mesh(square, colours=True), Image.new("RGB", (4, 4), "white"))
    (path := square.with_suffix(".glb")).write_bytes(data.replace(b"\x89PNG", b"????"))
    with pytest.raises(UserError, match="its image 0, which is damaged"):
        read_mesh(path, colours=True)
    for name, content in trimesh.load_scene(io.BytesIO(data), "glb").export(file_type="gltf").items():
        square.with_name(name).write_bytes(content)
    header = json.loads((path := square.with_name("model.gltf")).read_text())
    header["materials"][0]["pbrMetallicRoughness"]["baseColorFactor"] = [0.0018, 0.0056, 0.0021, 1]
    path.write_text(json.dumps(header))
    assert albedo_views(read_mesh(path, colours=True))[0].getpixel((32, 32)) == (6, 17, 7, 255)
