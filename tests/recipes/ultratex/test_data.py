"""Asset folders, manifests, buckets, the order of examples, and the caches."""

import hashlib
import io
import json
import random
import shutil
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.ultratex import UltraTexData
from lightning_diffusion.recipes.ultratex.data.assets import Asset
from lightning_diffusion.recipes.ultratex.data.manifests import reserve
from lightning_diffusion.recipes.ultratex.data.order import LengthOrder
from lightning_diffusion.recipes.ultratex.prompts import Prompts
from tests.recipes.ultratex.parts import BACKBONES, module_of, train
from tests.running import assert_same_run, command, refusal

CPU = torch.device("cpu")


@pytest.fixture
def copy(assets, tmp_path):
    return shutil.copytree(assets, tmp_path / "assets")


def prepare(source, out, *words):
    command("prepare", "recipe=ultratex", f"source={source}", f"out={out}", "data.resolution=64", *words)


def test_prepare_writes_the_original_s_layout(assets):
    train_entries, (held_out,) = (json.loads((assets / name).read_text()) for name in ("train.json", "eval.json"))
    assert len(train_entries) == 4 and held_out.keys() == {"prompt", "image_dir", "id", "id_only"}
    assert f"{held_out['id_only']}_64" == held_out["id"]
    assert {entry["prompt"] for entry in [held_out, *train_entries]} == {"", "red wood"}
    folder = assets / held_out["id"]
    counts = Counter(path.parent.name for path in folder.glob("*/*.webp"))
    sixes = ("albedo", "bump_normal_world", "position", "roughness_metallic", "render_0", "render_1", "render_2")
    assert counts == {**dict.fromkeys(sixes, 6), **{f"render_ref_{k}": 4 for k in range(3)}}
    alphas = [Image.open(path).getchannel("A").resize((128, 128), Image.BILINEAR) for path in folder.glob("albedo/*")]
    ratios = json.loads((assets / "foreground_ratios.json").read_text())
    assert ratios[held_out["id"]] == pytest.approx(np.mean(np.array(alphas) > 0))
    texts = load_file(assets / "text_cache_qwen21.safetensors")
    assert texts.keys() == {hashlib.sha1(prompt).hexdigest() for prompt in (b"", b"red wood")}
    assert all(text.dtype == torch.bfloat16 and text.shape[1:] == (16,) for text in texts.values())


def test_prepare_continues_and_names_what_it_cannot_use(meshes, assets, copy, tmp_path):
    source = shutil.copytree(meshes, tmp_path / "meshes")
    (source / "hollow.obj").write_text("# nothing\n")
    kept, lost = sorted(copy.glob("*_64"))[:2]
    before = (kept / "meta.json").stat().st_mtime_ns
    for out in (copy, tmp_path / "new"):
        assert "hollow.obj is empty" in refusal(prepare, source, out)
    assert "partly prepared" in refusal(train, tmp_path / "run", tmp_path / "new")
    assert UltraTexData(copy).fingerprint() == UltraTexData(assets).fingerprint()  # The earlier set still opens.
    shutil.rmtree(lost)
    prepare(source, copy, "data.skip_unreadable=true")
    assert (kept / "meta.json").stat().st_mtime_ns == before
    assert UltraTexData(copy).fingerprint() == UltraTexData(assets).fingerprint()
    assert "other files" in refusal(prepare, meshes, source)
    assert "multiple of 16" in refusal(prepare, meshes, tmp_path / "odd", "data.resolution=100")


@pytest.mark.slow
def test_an_edited_mesh_is_replaced_but_a_namesake_from_another_folder_is_added(meshes, tmp_path):
    def listed(folder, mesh):
        (tmp_path / folder).mkdir(exist_ok=True)
        shutil.copy(meshes / mesh, tmp_path / folder / "model.glb")
        prepare(tmp_path / folder, tmp_path / "out", "data.resolution=16")
        return [(entry["id"], entry["prompt"]) for entry in json.loads((tmp_path / "out" / "train.json").read_text())]

    (tmp_path / "first").mkdir()
    (tmp_path / "first" / "model.txt").write_text("a box")
    (box,) = listed("first", "box000.glb")
    kept, ball = listed("second", "ball001.glb")
    assert (kept, ball[1]) == (box, "")
    assert listed("first", "box000.glb") == listed("second", "ball001.glb") == [box, ball]
    kept, ring = listed("second", "ring004.glb")
    assert kept == box and ring not in (box, ball)


@pytest.mark.slow
def test_preparing_again_keeps_the_split_and_the_user_s_edits(meshes, copy, tmp_path):
    dropped, edited, *others = json.loads((copy / "train.json").read_text())
    edited = next(entry for entry in [edited, *others] if not entry["prompt"])
    edited["prompt"] = "mine"
    kept = [
        edited,
        *(entry for entry in json.loads((copy / "train.json").read_text())[1:] if entry["id"] != edited["id"]),
    ]
    (copy / "train.json").write_text(json.dumps(kept))
    held_out = json.loads((copy / "eval.json").read_text())[0]["id"]
    prepare(meshes, copy)
    prepare(shutil.copy(meshes / "box000.glb", tmp_path / "new.glb"), copy)
    for data in (UltraTexData(copy), UltraTexData(copy, manifest=copy / "train.json")):
        (*earlier, added), (still_held,) = data.assets
        assert [(a.id, a.prompt) for a in earlier] == [(entry["id"], entry["prompt"]) for entry in kept]
        assert added.id.startswith("new-") and still_held.id == held_out != dropped["id"]


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def files_of(folder, prefix=""):
    return {f"{prefix}{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob("*.webp")}


def test_bucket_zips_of_every_form(assets, tmp_path):
    a, b, c, d, e = sorted(assets.glob("*_64"))
    (source := tmp_path / "buckets").mkdir()
    (source / "0.zip").write_bytes(zipped({**files_of(a, f"bucket/{a.name}/"), **files_of(b, f"../../{b.name}/")}))
    inner = {f"{c.name}.zip": zipped(files_of(c)), f"x/{d.name}.zip": zipped(files_of(d, "wrapper/"))}
    partial = {name: content for name, content in files_of(e).items() if name != "render_ref_2/003.webp"}
    (source / "1.ZIP").write_bytes(zipped({**inner, f"{e.name}.zip": zipped(partial), "README": b""}))
    assert f"{e.name} lacks render_ref_2/003.webp" in refusal(prepare, source, tmp_path / "deep" / "out")
    prepare(source, tmp_path / "deep" / "out", "data.skip_unreadable=true")
    found = UltraTexData(tmp_path / "deep" / "out").assets[0]
    assert {asset.id: files_of(asset.folder) for asset in found} == {f.name: files_of(f) for f in (a, b, c, d)}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["buckets", "deep"]


def test_the_split_is_the_original_s_and_small_sets_keep_most_for_training():
    items = list(range(200))
    random.Random(0).shuffle(wanted := items.copy())
    assert reserve(items, None) == (wanted[32:], wanted[:32])
    assert [len(reserve(items[:count], None)[1]) for count in (1, 4, 5, 32)] == [0, 0, 1, 6]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_manifests_open_from_the_working_directory_or_a_root(assets, tmp_path, monkeypatch, encoding):
    wanted = UltraTexData(assets).assets[0]
    monkeypatch.chdir(assets.parent)
    entries = [{"Prompt": a.prompt or None, "image_dir": f"{assets.name}\\{a.id}", "ID": a.id} for a in wanted]
    (manifest := tmp_path / "list.json").write_text(json.dumps(entries, indent=1), encoding)
    ratios = assets / "foreground_ratios.json"
    assert UltraTexData(manifest, val_size=0, foreground_ratios=ratios).assets[0] == wanted
    monkeypatch.chdir(tmp_path)
    (tmp_path / "foreground_ratios.json").write_text(json.dumps({wanted[0].id: 0.25}))
    found = UltraTexData(assets, manifest=manifest).assets[0]
    assert {a.folder: a.ratio for a in found} == {a.folder: 0.25 if a is wanted[0] else 1 for a in wanted}


@pytest.mark.parametrize("text", ["", "{}", "[1]", '[{"id": "../x"}]', '[{"id": ["a"]}]', "[]", '[{"id": "gone"}]'])
def test_a_bad_manifest_is_refused(tmp_path, text):
    (tmp_path / "list.json").write_text(text)
    with pytest.raises(UserError, match=r"list\.json|gone"):
        UltraTexData(tmp_path / "list.json").summary()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["missing", "damaged", "empty", "oblong"])
def test_a_faulty_asset_is_named_and_never_replaced(copy, tmp_path, fault):
    folder = UltraTexData(copy).assets[0][1].folder
    if fault == "missing":
        (folder / "bump_normal_world" / "004.webp").unlink()
    elif fault == "damaged":
        (folder / "render_ref_1" / "002.webp").write_bytes(b"RIFF")
    for path in folder.glob("albedo/*") if fault in ("empty", "oblong") else ():
        Image.new("RGBA", (64, 64 if fault == "empty" else 32)).save(path, lossless=True)
    for words in ([], ["data.check_pictures=false"]):
        assert folder.name in refusal(train, tmp_path / "run", copy, *words)
    assert len(UltraTexData(copy, skip_unreadable=True).assets[0]) == 3


def test_all_fifteen_references_are_reachable(tmp_path):
    asset = Asset("a", tmp_path)
    picked = [{asset.references()[asset.reference_number(v, d / 12 + 0.01)] for d in range(12)} for v in range(4)]
    assert picked[:3] == [{tmp_path / f"render_ref_{k}" / f"00{p}.webp" for p in range(4)} for k in range(3)]
    assert picked[3] == {tmp_path / f"render_{k}" / "000.webp" for k in range(3)}


@pytest.mark.parametrize(("count", "batch"), [(203, 8), (3, 8), (64, 1)])
def test_the_order_covers_every_example_and_changes(count, batch):
    ratios = np.random.default_rng(0).uniform(size=count)
    order = LengthOrder(ratios, 0, batch)
    stream = [order[position] for position in range(8 * count)]
    assert sorted(stream[: 4 * count]) == sorted(stream[4 * count :]) == list(range(4 * count))
    assert stream[: 4 * count] != stream[4 * count :]
    assert LengthOrder(ratios, 0, batch, start=5 * batch)[7 * count + 1] == stream[7 * count + 1]


def test_a_step_s_examples_are_alike_in_length_and_steps_are_in_no_order():
    ratios = np.random.default_rng(0).uniform(size=1003)
    order = LengthOrder(ratios, 0, 8)
    assets = np.array([order[position] // 4 for position in range(8 * 500)]).reshape(-1, 8)
    assert np.median(np.ptp(ratios[assets], axis=1)) < 0.03
    assert abs(np.corrcoef(np.arange(125), ratios[assets[:125]].mean(1))[0, 1]) < 0.3
    assert len({frozenset(step) for step in assets.tolist()}) > 490


@pytest.mark.slow
def test_live_and_cached_latents_give_one_run(painter, assets, tmp_path):
    words = ["data.cache_latents=false", "data.num_workers=1", "save_every=2", "eval_every=2"]
    assert_same_run(train(tmp_path, assets, *words), painter)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", BACKBONES)
def test_text_caches(backbone, tmp_path):
    path, width = tmp_path / "cache.safetensors", module_of(backbone).prompts.width
    Prompts(backbone, "miniature").write(path, ["", "red", "blue"], CPU)
    cached = Prompts(backbone, "no such model", str(path), width)
    red, blue = (cached.embed(prompt, CPU) for prompt in ("red", "blue"))
    assert red.shape[1] == width and red.isfinite().all() and not torch.equal(red, blue)
    assert json.loads(path.with_suffix(".json").read_text())["text_dim"] == width
    with pytest.raises(UserError, match="lacks these prompts: 'green'"):
        cached.places(["green"], CPU)
    with pytest.raises(UserError, match=f"is for {backbone}"):
        Prompts("flux2" if backbone != "flux2" else "krea2", "miniature", str(path)).embed("", CPU)
