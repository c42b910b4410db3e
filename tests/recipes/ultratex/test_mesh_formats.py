"""Mesh files are read as their formats' specifications say."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

from lightning_diffusion import UltraTexData, UserError
from lightning_diffusion.recipes.ultratex.meshes.conversion import run_assimp
from lightning_diffusion.recipes.ultratex.meshes.mesh import Points, face_normals, to_srgb
from lightning_diffusion.recipes.ultratex.meshes.reading import read_scene
from lightning_diffusion.recipes.ultratex.meshes.rendering import VIEWS, Renderer, cast, ray_caster
from tests.recipes.ultratex.parts import read_mesh, train
from tests.running import command, series

CASES = Path(__file__).parent / "cases"
COLOURS = {"R": (255, 0, 0), "G": (0, 255, 0), "B": (0, 0, 255), "W": (255, 255, 255), ".": None}


def area(mesh):
    return np.linalg.norm(face_normals(mesh.vertices, mesh.faces), axis=1).sum() / 2


def seen_at(mesh, places):
    """Colours from the front, at these shares of the width and height."""
    low, size = mesh.vertices.min(0), np.ptp(mesh.vertices, axis=0)
    origins = low + np.column_stack([places, np.ones(len(places))]) * size + (0, 0, 1)
    hit, faces, weights = cast(ray_caster(mesh.vertices, mesh.faces), origins, np.tile([0, 0, -1], (len(origins), 1)))
    points = Points(mesh, faces, weights)
    colours = iter(zip((to_srgb(points.base_colour[:, :3]) * 255).round().tolist(), points.in_holes, strict=True))
    return [
        tuple(colour) if not hole else None for colour, hole in (next(colours) if one else (0, True) for one in hit)
    ]


def stripes(mesh, count):
    return seen_at(mesh, [((number + 0.5) / count, 0.7) for number in range(count)])


@pytest.mark.parametrize(
    ("name", "wanted", "size"),
    [
        ("obj-relative-indices/a.obj", "R.B", (3, 1, 0)),
        ("obj-concave/a.obj", "R.R", (3, 3, 0)),
        ("obj-two-mtllibs/a.obj", "R.B", None),
        ("obj-some-faces-no-uv/a.obj", "RB..??", None),
        ("obj-texture-beside-mtl/a.obj", "RB", None),
        ("obj-map-options/a.obj", "RB", None),
        ("gltf-spec-gloss/factor.gltf", "RR", None),
        ("gltf-spec-gloss/palette.gltf", "RB", None),
        ("gltf-spec-gloss/textured.gltf", "RB", None),
        ("gltf-uv16/a.gltf", "RRBB", None),
        ("gltf-skinned/a.gltf", "R", (1, 2, 0)),
        ("gltf-identity-transform/a.gltf", "RB", None),
        ("gltf-alpha-mask/a.gltf", "G.", None),
        ("gltf-clamp/a.gltf", "RBBB", None),
    ],
)
def test_cases(name, wanted, size):
    mesh = read_mesh(CASES / name)
    assert all(COLOURS.get(one, found) == found for one, found in zip(wanted, stripes(mesh, len(wanted)), strict=True))
    assert size is None or np.ptp(mesh.vertices, axis=0) == pytest.approx(size, abs=1e-5)
    assert "concave" not in name or area(mesh) == 7


def changed(tmp_path, case, name, old, new):
    folder = shutil.copytree(CASES / case, tmp_path / case)
    text = (folder / name).read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new))
    return folder / "a.obj"


@pytest.mark.parametrize(
    ("case", "name", "old", "new", "wanted"),
    [
        ("obj-map-options", "a.mtl", "-s 1 1 1", "-s 2 1 1", "RBRB"),
        ("obj-map-options", "a.mtl", "-o 0 0 0", "-bm 1  -o 0.5", "BR"),
        ("obj-map-options", "a.mtl", "-s 1 1 1", "-clamp on -s 2", "RBBB"),
        ("obj-two-mtllibs", "a.obj", "r.mtl\nmtllib b", "r.mtl b", "R.B"),
        ("obj-map-options", "a.obj", "vt 1 0\n", "vt 1\n", "RB"),
        ("obj-map-options", "a.obj", "v 0 0 0\n", "v .0 -.0 0.\n", "RB"),
        ("obj-map-options", "a.mtl", "Kd 1 1 1", "map_Pr gone.png", "RB"),
        ("obj-two-mtllibs", "a.obj", "usemtl red\n", "", "W.B"),
        ("obj-some-faces-no-uv", "a.obj", "o b\n", "", "RB..??"),
    ],
)
def test_other_spellings_of_an_obj(tmp_path, case, name, old, new, wanted):
    found = stripes(read_mesh(changed(tmp_path, case, name, old, new)), len(wanted))
    assert [COLOURS.get(one, colour) for one, colour in zip(wanted, found, strict=True)] == found


def test_rays_go_on_through_holes(tmp_path):
    content = json.loads((CASES / "gltf-alpha-mask" / "a.gltf").read_text())
    content["nodes"].append({"mesh": 0, "translation": [1, 0, -0.01], "scale": [-1, 1, 1]})
    del content["scenes"]
    (tmp_path / "a.gltf").write_text(json.dumps(content))
    one, both = (
        Renderer(read_mesh(root / "a.gltf")).look(VIEWS[0], 64) for root in (CASES / "gltf-alpha-mask", tmp_path)
    )
    assert one.hit[32, [16, 48]].tolist() == [True, False]
    assert [both.albedo_picture().getpixel((x, 32)) for x in (16, 48)] == [(0, 255, 0, 255)] * 2


def test_khronos_arrows_point_at_their_green_ticks(test_models):
    """Each lower square's transform decides whether its arrow meets a green, a yellow or a red mark."""
    scene = read_scene(test_models / "glTF2" / "textureTransform" / "TextureTransformTest.gltf", colours=True)
    view = Renderer(scene.mesh).look(VIEWS[0], 700).albedo_picture()
    tips = [view.getpixel(place)[:3] for place in [(126, 493), (333, 423), (522, 460)]]
    assert tips == [(0, 0, 0)] * 3 and view.getpixel((90, 170))[:3] == (0, 192, 0)


def test_a_second_uv_set_a_sparse_accessor_and_default_morph_weights(tmp_path):
    document = read_scene(CASES / "gltf-uv16" / "a.gltf", colours=True).document
    (primitive,) = document.primitives
    attributes = primitive["attributes"]
    attributes["TEXCOORD_1"] = document.add_accessor(np.float32(1 - document.values(attributes["TEXCOORD_0"])))
    document.json["materials"][0]["pbrMetallicRoughness"]["baseColorTexture"]["texCoord"] = 1
    points = document.values(attributes["POSITION"])
    top = np.flatnonzero(points[:, 1] == points[:, 1].max()).astype(np.uint8)
    sparse = {
        "count": len(top),
        "indices": {"bufferView": document.add_view(top.tobytes()), "componentType": 5121},
        "values": {"bufferView": document.add_view(np.tile(np.float32([0, 4, 0]), len(top)).tobytes())},
    }
    moves = {"componentType": 5126, "type": "VEC3", "count": len(points), "sparse": sparse}
    primitive["targets"], document.json["meshes"][0]["weights"] = (
        [{"POSITION": document.add("accessors", moves)}],
        [0.5],
    )
    (tmp_path / "a.glb").write_bytes(document.to_glb())
    mesh = read_mesh(tmp_path / "a.glb")
    assert stripes(mesh, 2) == [COLOURS["B"], COLOURS["R"]]
    assert np.ptp(mesh.vertices[:, 1]) == np.ptp(points[:, 1]) + 2


def test_assimp_finds_the_same_triangles_in_gltf_and_ply_files(shared, test_models, tmp_path):
    modes = sorted((test_models / "glTF2" / "glTF-Asset-Generator").rglob("*.gltf"))
    paths = [
        *(shared / "data" / "meshes" / "assorted").glob("*.glb"),
        *modes[4:7],
        *modes[11:],
        test_models / "PLY" / "Wuson.ply",
    ]
    for path in paths:
        run_assimp(path, "export", path, tmp_path / "a.stl", "-fstlb", "-ptv")
        mesh, theirs = read_mesh(path, colours=False), trimesh.load_mesh(tmp_path / "a.stl", process=False)
        ours = np.sort(mesh.vertices[mesh.faces].mean(1), axis=0)
        np.testing.assert_allclose(ours, np.sort(theirs.triangles_center, axis=0), atol=1e-4, err_msg=path.name)
    assert len(paths) == 13


@pytest.mark.parametrize("name", ["OBJ/spider.obj", "OBJ/WusonOBJ.obj", "STL/Spider_ascii.stl"])
def test_trimesh_finds_the_same_surface_in_the_other_formats(test_models, name):
    mesh, theirs = read_mesh(test_models / name, colours=False), trimesh.load_scene(test_models / name)
    assert area(mesh) == pytest.approx(theirs.area, rel=1e-4)
    np.testing.assert_allclose([mesh.vertices.min(0), mesh.vertices.max(0)], theirs.bounds, atol=1e-4)


def test_an_fbx_is_the_obj_that_it_was_made_from_and_may_hold_its_texture(test_models):
    fbx, obj = (read_mesh(test_models / name, colours=False) for name in ("FBX/spider.fbx", "OBJ/spider.obj"))
    assert area(fbx) / fbx.longest_side**2 == pytest.approx(area(obj) / obj.longest_side**2, rel=1e-3)
    assert read_mesh(test_models / "FBX" / "embedded_ascii" / "box.FBX").materials[0].texture.pixels.std() > 10


@pytest.mark.parametrize("kind", ["vertex_colors", "face_colors"])
def test_a_plys_colours_are_as_displayed(tmp_path, kind):
    box = trimesh.creation.box()
    setattr(box.visual, kind, (200, 100, 50, 255))
    box.export(tmp_path / "a.ply")
    assert stripes(read_mesh(tmp_path / "a.ply"), 1) == [(200, 100, 50)]


def test_a_plys_faces_have_uvs_of_their_own(tmp_path):
    shutil.copy(CASES / "obj-map-options" / "t.png", tmp_path)
    lines = ["ply", "format ascii 1.0", "comment TextureFile t.png", "element vertex 4"]
    lines += [*(f"property float {axis}" for axis in "xyz"), "element face 2", "property list uchar int vertex_indices"]
    lines += ["property list uchar float texcoord", "end_header", "0 0 0", "1 0 0", "1 1 0", "0 1 0"]
    lines += ["3 0 1 2 6 0.2 0.2 0.3 0.2 0.3 0.8", "3 0 2 3 6 0.7 0.2 0.8 0.8 0.7 0.8"]
    (tmp_path / "a.ply").write_text("\n".join(lines) + "\n")
    assert seen_at(read_mesh(tmp_path / "a.ply"), [(0.2, 0.1), (0.1, 0.2)]) == [COLOURS["R"], COLOURS["B"]]


def test_a_scan_in_map_coordinates_keeps_its_detail(tmp_path):
    (tmp_path / "a.obj").write_text("v 0 5400000.01 0\nv 0.1 5400000.01 0\nv 0 5400000.04 0\nf 1 2 3\n")
    np.testing.assert_allclose(
        read_mesh(tmp_path / "a.obj", colours=False).vertices[:, 1] - 5_400_000, [0.01, 0.01, 0.04], atol=1e-6
    )


def test_the_maps_that_an_fbx_loses_are_named(tmp_path):
    path = changed(tmp_path, "obj-map-options", "a.mtl", "Kd 1 1 1", "map_d t.png")
    run_assimp(path, "export", path, path.with_suffix(".fbx"), "-ffbx")
    assert "opacity maps" in read_scene(path.with_suffix(".fbx"), colours=True).unrendered


def prepare(source, out):
    command("prepare", "recipe=ultratex", f"source={source}", f"out={out}", "data.resolution=64", "data.val_size=0")
    return UltraTexData(out).assets[0]


def test_a_flat_object_is_a_usable_asset(tmp_path):
    (asset,) = prepare(CASES / "flat-object", tmp_path / "out")
    assert Image.open(asset.files("albedo")[4]).getpixel((32, 32)) == (255, 0, 0, 255)
    assert len(series(train(tmp_path / "run", tmp_path / "out"))) == 4


def test_roughness_and_metalness_are_rendered_and_what_is_not_is_named(tmp_path, capsys):
    path = changed(tmp_path, "obj-map-options", "a.mtl", "Kd 1 1 1", "Pm 0.2\nmap_Pr t.png\nnorm t.png\ndisp t.png")
    trimesh.creation.box().export(path.with_name("print.stl"))
    (asset,) = prepare(path.parent, tmp_path / "out")
    view = Image.open(asset.files("roughness_metallic")[0])
    assert [view.getpixel((x, 32)) for x in (16, 48)] == [(0, 76, 51, 255), (0, 29, 51, 255)]  # red and blue as greys
    said = capsys.readouterr().err
    assert "leave out normal maps, in" in said and "statement disp" in said and "print.stl has no texture" in said


def test_assets_that_an_earlier_release_prepared_still_open():
    assets = UltraTexData(Path(__file__).parents[2] / "formats" / "v1_meshes").assets[0]
    meshes = {json.loads((one.folder / "meta.json").read_text())["mesh"] for one in assets}
    assert meshes == {"obj-concave/a.obj", "glb-loses-parts/a.gltf"}


SQUARE = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\n{}f 1 2 3 4\n"


@pytest.mark.parametrize("ending", ["", "\n\0", "\r\n\0\0\r\n"])
def test_zbrushs_polypaint_replaces_the_materials_grey(tmp_path, ending):
    (tmp_path / "a.mtl").write_text("newmtl clay\nKd 0.5 0.5 0.5\n")
    paint = f"#MRGB {'ffc86432' * 3}\n#MRGB 00c86432\n"
    (tmp_path / "a.obj").write_bytes(f"mtllib a.mtl\nusemtl clay\n{SQUARE.format(paint)}{ending}".encode())
    assert stripes(read_mesh(tmp_path / "a.obj"), 1) == [(200, 100, 50)]
    (tmp_path / "a.obj").write_text(SQUARE.format("#MRGB ffc86432\n"))
    with pytest.raises(UserError, match="4 vertices, and #MRGB colours for 1"):
        read_mesh(tmp_path / "a.obj")


def test_fbx_vertex_colours_are_srgb():
    assert stripes(read_mesh(CASES / "fbx-vertex-colours" / "a.fbx"), 1) == [(255, 55, 49)]


def write_ply(path, binary, element, properties, rows, comment=""):
    """A unit square with (200, 100, 50) at its vertices. Each row has struct's codes and the values."""
    head = [f"ply\nformat {'binary_little_endian' if binary else 'ascii'} 1.0{comment}", "element vertex 5"]
    head += [f"property float {axis}" for axis in "xyz"] + [
        f"property uchar {name}" for name in ("red", "green", "blue")
    ]
    head += [f"element {element} {len(rows)}", *(f"property list {one}" for one in properties), "end_header\n"]
    rows = [("3f3B", (x, y, 0, 200, 100, 50)) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0.5))] + rows
    lines = [
        struct.pack(f"<{codes}", *row) if binary else f"{' '.join(map(str, row))}\n".encode() for codes, row in rows
    ]
    path.write_bytes("\n".join(head).encode() + b"".join(lines))
    return read_mesh(path)


@pytest.mark.parametrize("binary", [False, True])
def test_plys_with_seams_strips_and_mixed_polygons(tmp_path, binary):
    path, corners = tmp_path / "a.ply", "uchar int vertex_indices"
    strips = write_ply(
        path, binary, "tristrips", ["int int vertex_indices"], [("10i", (9, 0, 1, 4, 2, -1, 4, 2, 3, -1))]
    )
    mixed = write_ply(path, binary, "face", [corners], [("B4i", (4, 0, 1, 2, 4)), ("B3i", (3, 4, 2, 3))])
    for mesh in (strips, mixed):
        assert area(mesh) == pytest.approx(1) and stripes(mesh, 2) == [(200, 100, 50)] * 2
        assert (face_normals(mesh.vertices, mesh.faces)[:, 2] > 0).all()
    Image.fromarray(np.uint8([[COLOURS["R"], COLOURS["B"]]]).repeat(4, 1)).save(tmp_path / "t.png")
    faces = [("B3iB6f", (3, 0, 1, 2, 6, *[0.25] * 6)), ("B3iB6f", (3, 0, 2, 3, 6, *[0.75] * 6))]
    seams = write_ply(path, binary, "face", [corners, "uchar float texcoord"], faces, "\ncomment TextureFile t.png")
    assert seen_at(seams, [(0.8, 0.1), (0.1, 0.8)]) == [COLOURS["R"], COLOURS["B"]]


def test_a_binary_ply_of_mixed_polygons_names_the_face_colours_that_it_loses(tmp_path):
    head = ["ply", "format binary_little_endian 1.0", "element vertex 5", *(f"property float {axis}" for axis in "xyz")]
    head += ["element face 2", "property list uchar int vertex_indices"]
    head += [*(f"property uchar {name}" for name in ("red", "green", "blue")), "end_header\n"]
    points = np.float32([(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0), (2, 0, 0)]).tobytes()
    faces = struct.pack("<B4i3BB3i3B", 4, 0, 1, 2, 3, 9, 9, 9, 3, 1, 4, 2, 9, 9, 9)
    (tmp_path / "a.ply").write_bytes("\n".join(head).encode() + points + faces)
    with pytest.raises(UserError, match="colours for faces of mixed sizes"):
        read_mesh(tmp_path / "a.ply")
