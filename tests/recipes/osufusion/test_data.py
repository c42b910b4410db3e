"""Audio, `prepare`, and the examples."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import librosa
import numpy as np
import pytest
import soundfile
import torch

from lightning_diffusion import OsuFusionData, UserError
from lightning_diffusion.data.stream import BatchPlan, EpochOrder, Stream
from lightning_diffusion.recipes.osufusion import audio, mp3
from lightning_diffusion.recipes.osufusion.data import examples
from lightning_diffusion.recipes.osufusion.data.dataset import read_features, read_map
from tests.recipes.osufusion.parts import prepare, train
from tests.running import refusal


def song_of(shared, name):
    with zipfile.ZipFile(shared / "data" / "osu" / "sets" / f"{name}.osz") as archive:
        (member,) = (member for member in archive.namelist() if member.endswith((".mp3", ".ogg")))
        return audio.spectrogram(audio.read_audio(archive.read(member)))


def test_the_spectrogram_agrees_with_the_original_s(shared):
    ours = song_of(shared, "circle-the-halls")
    difference = np.abs(ours[:, :5120] - np.load(shared / "reference" / "osufusion" / "life_mp3" / "spec.npz")["a"])
    assert ours.shape == (96, 13_680) and np.median(difference) < 1e-4 and np.percentile(difference, 99) < 0.1


def test_a_spectrogram_made_in_pieces_equals_librosa_s(monkeypatch):
    samples = np.random.default_rng(0).normal(size=176 * 900 + 17).astype(np.float32)
    monkeypatch.setattr(audio, "_FRAMES_AT_ONCE", 300)
    wanted = librosa.vqt(samples, sr=22_050, hop_length=176, fmin=librosa.note_to_hz("C0"), n_bins=96)
    np.testing.assert_allclose(np.exp(audio.spectrogram(samples)), np.abs(wanted), atol=1e-3)


@pytest.mark.parametrize(("ending", "rate", "channels"), [("wav", 48_000, 2), ("ogg", 44_100, 2), ("mp3", 44_100, 1)])
def test_any_format_gives_the_same_tone(tmp_path, ending, rate, channels):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(path := tmp_path / f"a.{ending}", np.tile(tone[:, None], channels), rate)
    samples = audio.read_audio(path.rename(tmp_path / "MISNAMED.MP3"))
    assert len(samples) == 22_050
    np.testing.assert_allclose(
        samples[2000:-2000], 0.5 * np.sin(2 * np.pi * 440 * np.arange(2000, 20_050) / 22_050), atol=0.05
    )


@pytest.mark.parametrize(
    ("samples", "rate", "cause"),
    [
        (np.zeros(9000), 8000, "silent"),
        (np.ones(9), 8000, "less than"),
        (np.arange(4000.0) % 2, 1, "longer than 60"),
        (None, 0, "decoded"),
    ],
)
def test_unusable_audio(tmp_path, samples, rate, cause):
    (path := tmp_path / "a.wav").write_text("<html>")
    if samples is not None:
        soundfile.write(path, samples, rate)
    with pytest.raises(UserError, match=rf"a\.wav.*{cause}"):
        audio.read_audio(path)


def test_prepare_writes_the_original_s_layout(maps):
    assert sorted(str(p.relative_to(maps / "set 0")) for p in (maps / "set 0").rglob("*.npz")) == [
        "easy.map.npz",
        "map.map.npz",
        "song_wav/spec.npz",
    ]
    stored = {**np.load(maps / "set 0" / "map.map.npz"), **np.load(maps / "set 0" / "song_wav" / "spec.npz")}
    frames = 1 + 3 * 22_050 // 176
    assert {name: (array.shape, array.dtype.str[1:]) for name, array in stored.items()} == {
        "x": ((6, frames), "f8"),
        "c": ((5,), "f4"),
        "a": ((96, frames), "f4"),
        "spec_path": ((), "U17"),
    }
    assert str(stored["spec_path"]) == "song_wav/spec.npz"


def test_archives_and_any_letter_case_give_the_same_dataset(songs, maps, tmp_path):
    (source := tmp_path / "deep" / "source").mkdir(parents=True)
    for folder in songs.iterdir():
        with zipfile.ZipFile(source / f"{folder.name}.OSZ", "w") as archive:
            archive.writestr("../../SONG.WAV", (folder / "song.wav").read_bytes())
            for name in ("easy", "map"):
                archive.writestr(f"..\\..\\{name}.OSU", (folder / f"{name}.osu").read_bytes())
    out = prepare(source, tmp_path / "deep" / "out")
    assert OsuFusionData(out, frames=256).fingerprint() == OsuFusionData(maps, frames=256).fingerprint()
    assert {
        path.parts[0] for path in (p.relative_to(tmp_path / "deep") for p in tmp_path.rglob("*") if p.is_file())
    } == {"source", "out"}


def test_what_cannot_be_used_is_counted_and_listed(songs, tmp_path, capsys):
    folder = shutil.copytree(songs / "set 0", tmp_path / "songs" / "set")
    text = (folder / "map.osu").read_text()
    (folder / "noise.mp3").write_text("noise")
    variants = {
        "other game mode": text.replace("Mode: 0", "Mode: 3"),
        "no objects": text.partition("[HitObjects]")[0],
        "missing audio": text.replace("song.wav", "../set/song.wav"),
        "unusable audio": text.replace("song.wav", "noise.mp3"),
        "unreadable map": text + "1,2\n",
    }
    (folder / "cut short.osu").write_text(text + "0,0,9000,1,0\n")
    for reason, variant in variants.items():
        (folder / f"{reason}.osu").write_text(variant)
    (tmp_path / "songs" / "cut.osz").write_bytes(b"PK")
    with (
        zipfile.ZipFile(tmp_path / "songs" / "bomb.osz", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("a.osu", "w") as member,
    ):
        for _ in range(400):
            member.write(bytes(2**20))
    out = prepare(tmp_path / "songs", tmp_path / "out")
    skipped = {Path(e["file"]).name: e for e in json.loads((out / "osufusion.json").read_text())["skipped"]}
    assert {name: entry["reason"] for name, entry in skipped.items()} == {
        **{f"{reason}.osu": reason for reason in variants},
        "cut short.osu": "unusable audio",
        "cut.osz": "unreadable set",
        "bomb.osz": "unreadable set",
    }
    assert "100 times" in skipped["bomb.osz"]["detail"] and len(list(out.rglob("*.map.npz"))) == 2
    assert "Left out 8 (unreadable set: 2, unusable audio: 2" in capsys.readouterr().err
    assert "no osu!standard map" in refusal(prepare, folder / "no objects.osu", tmp_path / "none")
    assert "other files" in refusal(prepare, songs, folder)


def test_prepare_redoes_only_what_is_missing_or_edited(songs, tmp_path):
    source = shutil.copytree(songs / "set 0", tmp_path / "set")
    out = prepare(source, tmp_path / "out") / "set"

    def rewritten():
        before = {path: path.stat().st_mtime_ns for path in out.rglob("*.npz")}
        prepare(source, tmp_path / "out")
        return [path.name for path in out.rglob("*.npz") if before.get(path) != path.stat().st_mtime_ns]

    assert rewritten() == []
    (out / "easy.map.npz").unlink()
    assert rewritten() == ["easy.map.npz"]
    shutil.copy(source / "easy.osu", source / "map.osu")
    os.utime(source / "map.osu", (0, 0))
    assert rewritten() == ["map.map.npz"]
    (source / "easy.osu").rename(source / "...And - Yet [Easy].osu")
    assert rewritten() == ["And - Yet [Easy].map.npz"] and not (out / "easy.map.npz").exists()
    shutil.copy(songs / "set 1" / "song.wav", source)
    assert len(rewritten()) == 3


def test_the_original_s_dataset_opens(shared):
    data = OsuFusionData(shared / "reference" / "osufusion")
    assert "2 maps of 1 songs for training, 0 maps" in data.summary()
    assert data.splits[0].batch(BatchPlan([0, 1], [0, 1]))["0/audio"].shape == (2, 96, 4096)


@pytest.mark.parametrize("fault", ["shorter", "no song", "pickle", "nan", "cut"])
def test_a_faulty_file_is_named_before_training(maps, tmp_path, fault):
    copy = shutil.copytree(maps, tmp_path / "maps")
    path = copy / "set 1" / "map.map.npz"
    stored = dict(np.load(path))
    changes = {
        "shorter": {"x": stored["x"][:, 1:]},
        "no song": {"spec_path": "gone.npz"},
        "pickle": {"c": np.array([{}])},
    }
    np.savez(path, **{**stored, **changes.get(fault, {"x": stored["x"] * np.nan})})
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:500])
    assert str(path) in refusal(train, tmp_path / "run", copy)
    assert len(OsuFusionData(copy, skip_unreadable=True).found) == 7


def test_songs_are_held_out_whole_even_across_sets(maps, tmp_path):
    copy = shutil.copytree(maps, tmp_path / "maps")
    for number in range(4):
        shutil.copytree(copy / f"set {number}", copy / f"again {number}")
    train_entries, held_out = OsuFusionData(copy, frames=256, val_size=1).entries
    assert (len(train_entries), len(held_out), len({entry.path.parent.name[-1] for entry in held_out})) == (12, 4, 1)


@pytest.mark.parametrize(
    ("settings", "count", "lengths"),
    [
        ({"frames": 450}, 4, (450, 450)),
        ({"frames": 450, "max_length": 520}, 2, (450, 450)),
        ({"mode": "random_length", "frames": 800}, 6, (400, 564)),
        ({"mode": "random_length", "frames": 32}, 8, (16, 64)),
        ({"mode": "full", "frames": 32}, 6, (376, 502)),
    ],
)
def test_modes_choose_maps_and_lengths(maps, settings, count, lengths):
    examples = OsuFusionData(maps, val_size=0, **settings).splits[0]
    sizes = examples.sizes(BatchPlan([index % count for index in range(6000)], list(range(6000))))
    assert (len(examples.indices), (min(sizes), max(sizes))) == (count, lengths)
    with pytest.raises(UserError, match="376 to 564 frames"):
        OsuFusionData(maps).summary()


def test_crops_align_and_only_the_cursor_flips(maps):
    data = OsuFusionData(maps, frames=256, val_size=0)
    signal, context, song = read_map(data.entries[0][0].path)
    features, batch, signs = read_features(song), data.splits[0].batch(BatchPlan([0] * 40, list(range(40)))), set()
    for crop, heard in zip(batch["0/signal"].numpy(), batch["0/audio"].numpy(), strict=True):
        (start,) = np.flatnonzero((features == heard[:, :1]).all(0))
        ratio = np.sign((crop * signal[:, start : start + 256]).sum(1))
        np.testing.assert_array_equal(crop, ratio[:, None] * signal[:, start : start + 256])
        signs.add(tuple(ratio))
    assert signs == {(1, 1, 1, 1, x, y) for x in (1, -1) for y in (1, -1)}
    rerated = (
        OsuFusionData(maps, frames=64, val_size=0, rerate=True).splits[0].batch(BatchPlan([0] * 9, list(range(9))))
    )
    torch.testing.assert_close(rerated["0/context"][:, :4], torch.from_numpy(context[:4]).expand(9, -1))
    assert len(rerated["0/context"][:, 4].unique()) > 2


def test_augmentation_stretches_the_audio_with_the_map_and_leaves_whole_maps_whole(maps, monkeypatch):
    """Both are replaced by their frames' numbers, and the audio's change of level is taken off."""
    entries = OsuFusionData(maps, frames=256, val_size=0).entries[0]
    numbers = np.arange(entries[0].frames, dtype=np.float32)
    monkeypatch.setattr(examples, "arrays_of_map", lambda _: (np.tile(numbers, (6, 1)), np.zeros(5, "f4")))
    monkeypatch.setattr(examples, "features_of", lambda _: np.tile(numbers, (96, 1)))
    plan = BatchPlan([0] * 40, list(range(40)))
    batch = OsuFusionData(maps, frames=256, val_size=0, augment=True).splits[0].batch(plan)
    frames = batch["0/signal"][:, 0]
    assert torch.equal(batch["0/audio"][:, 0].round(), frames)
    speeds = (frames[:, -1] - frames[:, 0]) / 255
    assert 0.88 < speeds.min() < 0.93 and 1.07 < speeds.max() < 1.13
    whole = OsuFusionData(maps, mode="full", frames=1024, val_size=0, augment=True).splits[0].batch(plan)
    assert all(whole[f"{place}/signal"][0, 0].tolist() == numbers.tolist() for place in range(40))


def test_weights_are_shares_of_the_whole_step_on_any_rank():
    def sizes(plan):
        return [10 * (index + 1) for index in plan.indices]

    order = EpochOrder(range(7), 0)
    shares = [Stream(order, 0, 2, 3, rank, 2).weighted(sizes, 8) for rank in range(2)]
    for _ in range(3):
        plans = [next(share) for _ in range(2) for share in shares]
        lengths = np.concatenate([sizes(plan) for plan in plans])
        np.testing.assert_allclose(np.concatenate([plan.weights for plan in plans]) / 8, lengths / lengths.sum())


@pytest.mark.parametrize(("rate", "channels"), [(44_100, 2), (22_050, 1)])
@pytest.mark.parametrize("lead", [b"", bytes(999), b"ID3\x03\0\0\0\0\0\x02ab" + bytes(77)])
def test_an_mp3_of_varying_rate_is_read_whole_without_its_header(rate, channels, lead):
    loud = (
        np.random.default_rng(0).normal(size=(6 * rate, channels))
        * np.where(np.arange(6 * rate) < rate, 0.2, 1e-4)[:, None]
    )
    loud[5 * rate : 5 * rate + 50] = 0.5
    soundfile.write(buffer := io.BytesIO(), loud[rate // 2 :], rate, format="MP3", bitrate_mode="VARIABLE")
    data = buffer.getvalue()
    bare = data[mp3._frame_size(data[:4]) :]
    assert b"Xing" in data[:50] and b"Xing" not in bare[:50]
    whole, mended = audio.read_audio(data), audio.read_audio(lead + bare)
    assert np.array_equal(audio.read_audio(lead + data), whole) and 0 <= len(mended) - len(whole) < 2500
    assert abs(np.argmax(mended[40_000:] > 0.25) - np.argmax(whole[40_000:] > 0.25)) <= 1105  # the codec's delay
