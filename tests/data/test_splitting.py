import logging
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from lightning_diffusion import LatentUNetData, MaskDiTData, OsuFusionData, UltraTexData, UserError
from lightning_diffusion.data.history import History
from lightning_diffusion.data.splitting import split_by_content
from lightning_diffusion.data.twins import ExampleHashes
from tests.awkward import picture
from tests.running import command, refusal, train


def random_hashes(random, count, distinct):
    """Some examples are exact copies, and some others have a perceptual hash that differs in a few bits."""
    group = np.concatenate([np.arange(distinct), random.integers(distinct, size=count - distinct)])
    content = random.integers(2**64, size=distinct, dtype=np.uint64)[group]
    perceptual = random.integers(2**64, size=(2, distinct), dtype=np.uint64)[:, group]
    for index in range(distinct, count, 2):
        content[index] = random.integers(2**64, dtype=np.uint64)
        perceptual[:, index] = perceptual[::-1, index] ^ np.uint64(0b10101)  # mirrored, and saved again
    return ExampleHashes(content, perceptual), group


@pytest.mark.parametrize("size", [0.05, 0.2, 3])
def test_the_held_out_share_is_right_at_every_size_and_twins_share_a_side(size):
    random = np.random.default_rng(0)
    for count in range(1 if size < 1 else 8, 320):
        for distinct in {count, max(1, count * 9 // 10), max(1, count // 2)}:
            hashes, group = random_hashes(random, count, distinct)
            train, val = split_by_content(hashes, size, 2048)
            assert sorted([*train, *val]) == list(range(count)) and len(train)
            assert not set(group[train]) & set(group[val])
            wanted = size if size >= 1 else max(1, size * count)
            if distinct == count > 1 and wanted < 10:
                assert len(val) == round(wanted)
            assert len(val) <= max(4, 1.5 * wanted)
            assert len(val) >= wanted / 2 - 1 and (len(val) or count < 16)


def test_one_or_two_of_thirty_are_held_out_though_no_hash_is_low():
    content = np.random.default_rng(0).integers(2**62, 2**64, size=30, dtype=np.uint64)
    assert len(split_by_content(ExampleHashes(content), 0.05, 256)[1]) == 2
    assert len(split_by_content(ExampleHashes(np.append(content, content.min())), 0.05, 256)[1]) == 2


def test_a_large_set_keeps_its_examples_on_their_sides_as_it_grows():
    content, trained = np.random.default_rng(0).integers(2**64, size=3000, dtype=np.uint64), set()
    for count in range(400, 3001, 50):
        train, val = map(set, split_by_content(ExampleHashes(content[:count]), 0.05, 2048))
        assert not val & trained
        trained = train


def test_a_run_never_holds_out_what_it_has_trained_on_or_trains_on_a_twin_of_what_it_holds_out():
    random = np.random.default_rng(1)
    for count in range(2, 300, 3):
        everything, group = random_hashes(random, count, max(1, count * 3 // 4))
        record, trained, held_out = None, set(), None
        for _ in range(4):  # Each launch finds other examples.
            present = np.flatnonzero(random.random(count) < 0.8)
            hashes = ExampleHashes(everything.content[present], everything.perceptual[:, present])
            history = History(split=record)
            try:
                train, val = (present[side] for side in history.split(len(present), lambda: hashes, 0.2, 2048))  # noqa: B023
            except UserError:  # Nothing is left to train on.
                break
            record, held_out = history.split_record, set(group[val]) if held_out is None else held_out
            trained |= set(train)
            assert not trained & set(val) and set(group[val]) <= held_out
            assert not set(group[train]) & set(group[val])


@pytest.mark.parametrize("data", [MaskDiTData, LatentUNetData])
@pytest.mark.parametrize("kind", ["saved", "halved", "mirrored"])
def test_real_copies_share_a_side(data, kind, shared, tmp_path):
    for number, path in enumerate(sorted(shared.glob("data/photos/*/*.jpg"))[::4]):
        image = Image.open(shutil.copyfile(path, tmp_path / f"{number}.jpg"))
        copy = {"saved": image, "halved": image.reduce(2), "mirrored": ImageOps.mirror(image)}[kind]
        copy.save(tmp_path / f"{number}.copy.jpg", quality=70)
    options = {"default_caption": "a"} if data is LatentUNetData else {}
    train, val = (
        {Path(name).name.split(".")[0] for name in side} for side in sides(data(tmp_path, val_size=0.3, **options))
    )
    assert len(val) >= 6 and not train & val


@pytest.mark.parametrize("data", [MaskDiTData, LatentUNetData])
def test_a_leak_in_the_users_own_split_is_reported(data, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning_diffusion"), "propagate", True)
    for number in range(6):
        picture(tmp_path / "train" / f"{number}.png", number, "a")
        picture(tmp_path / "val" / f"v{number}.png", number + 4, "a")
    assert len(sides(data(tmp_path))[1]) == 6
    assert "2 of 6 validation images have a copy" in caplog.text and "v1.png" in caplog.text


@pytest.mark.slow
def test_a_run_names_its_held_out_files_and_keeps_them_when_pictures_come_and_go(tmp_path):
    for number in range(30):
        picture(tmp_path / "data" / f"{number}.png", number)
    words = [f"data.root={tmp_path / 'data'}", "data.val_size=6", "allow_changes=[data.root]", "keep_best=1"]
    run = train(tmp_path / "run", *words, "trainer.max_steps=1", "eval_every=1")
    held = (run / "held_out.txt").read_text().splitlines()
    Path(held[0]).unlink()
    for number in range(30, 90):
        picture(tmp_path / "data" / f"{number}.png", number)
    train(run, *words, "trainer.max_steps=2", "eval_every=1")
    assert len(held) == 6 and (run / "held_out.txt").read_text().splitlines() == held[1:]
    assert (run / "best-until-1" / "step-00000001.ckpt").exists() and (run / "best" / "best.ckpt").exists()
    command("sample", f"checkpoint={run}/checkpoints/step-*", f"out={tmp_path / 'page'}")
    page = (tmp_path / "page" / "index.html").read_text()
    assert "cannot be compared" in page and ">lowest<" not in page
    assert "data.val_size=6" in refusal(
        train, run, *words, "data.val_size=9", "allow_changes=[data.root,data.val_size]"
    )

    later = train(tmp_path / "later", *words, f"init_from={run}", "trainer.max_steps=1")
    assert (later / "held_out.txt").read_text().splitlines() == held[1:]


def sides(data):
    return [{split.name(index) for index in split.indices} for split in data.splits]


@pytest.mark.parametrize("data", [MaskDiTData, LatentUNetData])
def test_seven_pictures_more_leave_four_hundred_on_their_sides(data, tmp_path):
    for number in range(400):
        picture(tmp_path / f"{number}.png", number, "a", side=8)
    before = sides(data(tmp_path))
    for number in range(400, 407):
        picture(tmp_path / f"{number - 400}b.png", number, "a", side=8)
    (tmp_path / "5.txt").write_text("edited")
    assert 10 < len(before[1]) < 30
    assert all(old <= new for old, new in zip(before, sides(data(tmp_path)), strict=True))


def test_prepared_latents_hold_out_the_pictures_that_their_source_does(pictures, tiny_autoencoder, tmp_path):
    words = [f"source={pictures}", f"model.autoencoder={tiny_autoencoder}", "data.resolution=16", "data.flip=true"]
    command("prepare", "recipe=maskdit", f"out={tmp_path / 'latents'}", *words)
    raw, prepared = (MaskDiTData(root, val_size=3).splits for root in (pictures, tmp_path / "latents"))
    assert list(raw[1].indices) == list(prepared[1].indices)
    assert not {index % 12 for index in prepared[0].indices} & set(raw[1].indices)


@pytest.mark.parametrize(("data", "fixture"), [(UltraTexData, "assets"), (partial(OsuFusionData, frames=64), "maps")])
def test_assets_and_songs_keep_their_sides_when_another_goes(data, fixture, request, tmp_path):
    root = shutil.copytree(request.getfixturevalue(fixture), tmp_path / "data")
    for path in (root / "train.json", root / "eval.json"):
        path.unlink(missing_ok=True)
    before = sides(data(root, val_size=1))
    for folder in [path for path in root.iterdir() if path.is_dir()]:
        if any(folder.name in name for name in before[1]):
            continue
        folder.rename(tmp_path / "away")
        train, val = sides(data(root, val_size=1))
        assert train < before[0] and val == before[1]
        (tmp_path / "away").rename(folder)
