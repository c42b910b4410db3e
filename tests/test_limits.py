"""Input past a limit of docs/limits.md is refused, with far too little memory to read it."""

import json
import os
import shutil
import struct
import sys
import zipfile
import zlib

import numpy as np
import pytest
import soundfile
from PIL import Image

from tests.limits import memory_cap
from tests.running import command, refusal, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")


def capped(function, *words):
    with memory_cap(400):
        return refusal(function, *words)


def prepare(recipe, source, *words):
    command("prepare", f"recipe={recipe}", f"source={source}", f"out={source}-out", "data.num_workers=1", *words)


def sparse_file(path, size):
    path.touch()
    os.truncate(path, size)
    return path


@pytest.mark.parametrize("side", [13_100, 100_000])
def test_pixels(pictures, side, tmp_path):
    Image.new("RGB", (1, 1)).save(path := pictures / "ant" / "huge.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    message = capped(train, tmp_path / "run", f"data.root={pictures}", "data.resolution=16")
    assert "huge.png: it has more than 170,000,000 pixels" in message


def test_idx_size(tmp_path):
    (folder := tmp_path / "idx").mkdir()
    (folder / "train-images-idx3-ubyte").write_bytes(struct.pack(">4B3I", 0, 0, 8, 3, 9 * 2**10, 2**10, 2**10))
    (folder / "train-labels-idx1-ubyte").write_bytes(struct.pack(">4BI", 0, 0, 8, 1, 9 * 2**10) + bytes(9 * 2**10))
    assert "8 GiB" in capped(train, tmp_path / "run", f"data.root={folder}")


def test_audio_length_and_size(mapper, tmp_path):
    soundfile.write(tmp_path / "long.wav", np.arange(36_000.0) % 2, 1)  # Ten hours: 3 GB once resampled.
    words = ["sample", f"checkpoint={mapper}", f"out={tmp_path / 'out'}"]
    assert "longer than 60 minutes" in capped(command, *words, f"audio={tmp_path / 'long.wav'}")
    assert "larger than 1,024 MB" in capped(command, *words, f"audio={sparse_file(tmp_path / 'big.wav', 2**30 + 1)}")


def test_beatmap_size(songs, tmp_path):
    source = shutil.copytree(songs / "set 0", tmp_path / "songs")
    sparse_file(source / "map.osu", 2**30)
    assert "larger than 16 MB" in capped(prepare, "osufusion", source, "data.skip_unreadable=false")


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "name"), [("osufusion", "set.osz"), ("ultratex", "bucket.zip")])
def test_archive_expansion(recipe, name, tmp_path):
    (source := tmp_path / "source").mkdir()
    with zipfile.ZipFile(source / name, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("map.osu", "w") as member:
        for _ in range(512):
            member.write(bytes(2**20))
    assert "more than 100 times its size" in capped(prepare, recipe, source, "data.skip_unreadable=false")


def gltf(corners, placements):
    return json.dumps(
        {
            "asset": {"version": "2.0"},
            "accessors": [{"count": corners, "type": "VEC3", "componentType": 5126}],
            "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
            "nodes": [{"mesh": 0}] * placements,
            "scenes": [{"nodes": list(range(placements))}],
        }
    )


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("many.obj", lambda path: path.write_text("v 0 0 0\n" * 3 + "f 1 2 3\n" * 10_000_100), "10,000,000 faces"),
        ("declared.gltf", lambda path: path.write_text(gltf(3 * 10**9, 1)), "10,000,000 faces"),
        ("placed.gltf", lambda path: path.write_text(gltf(3 * 10**5, 101)), "10,000,000 faces"),
        ("big.glb", lambda path: sparse_file(path, 2**31 + 1), "larger than 2 GB"),
    ],
    ids=["obj", "declared", "placed", "bytes"],
)
def test_mesh_size(painter, object_photo, name, write, cause, tmp_path):
    write(tmp_path / name)
    words = [f"checkpoint={painter}", f"reference={object_photo}", f"out={tmp_path / 'out'}"]
    assert cause in capped(command, "sample", *words, f"mesh={tmp_path / name}")


@pytest.mark.parametrize("verb", ["sample", "evaluate"])
def test_seed_count(trained, verb, tmp_path):
    words = [verb, f"checkpoint={trained}", f"out={tmp_path / 'out'}", "seeds=0-99999999999"]
    assert "between 1 and 1,000,000" in capped(command, *words)
