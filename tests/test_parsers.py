"""Seeded properties of our parsers: what was written comes back, and damage ends in a UserError or a valid result.

The `.osu` reader's are in tests/recipes/osufusion, and the damage to metadata and IDX files is in tests/data.
"""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lightning_diffusion import UserError
from lightning_diffusion.config.seeds import parse_seeds
from lightning_diffusion.data.labelled.idx import read_idx
from lightning_diffusion.data.labelled.marker import LatentsMarker
from lightning_diffusion.data.prepared import read_versioned
from lightning_diffusion.recipes.osufusion.data.dataset import MapsMarker
from lightning_diffusion.recipes.text_to_image.latent_unet.prepared import EncodedMarker
from lightning_diffusion.recipes.ultratex.data.manifests import AssetsMarker, read_manifest, read_ratios
from tests.data.captioned.test_layouts import captions
from tests.data.labelled.test_layouts import idx_bytes

V1 = Path(__file__).parent / "formats" / "v1"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


def any_text(draw):
    return "x" + "".join(draw.choices([*"ab,;\t\"'\\{}[]=$é猫 0", "null"], k=draw.randint(0, 8))) + "y"


def test_seed_ranges_come_back():
    draw = random.Random(0)
    for _ in range(500):
        spans = [(first := draw.randrange(40), first + draw.randrange(4)) for _ in range(draw.randint(1, 5))]
        parts = [f"{a}{draw.choice(['-', ' - ', '–'])}{b}" if b > a else f"{a:0{draw.randint(1, 4)}}" for a, b in spans]
        text = draw.choice(["{}", "[{}]", " {} "]).format(draw.choice([",", ", ", " ", ";"]).join(parts))
        named = [seed for first, last in spans for seed in range(first, last + 1)]
        assert parse_seeds(text) == parse_seeds(parts) == sorted(set(named), key=named.index)


def test_any_text_is_seeds_or_refused():
    draw, read = random.Random(0), 0
    for _ in range(3000):
        try:
            seeds = parse_seeds("".join(draw.choices("0159--, []'.e²٣", k=draw.randint(0, 6))))
        except UserError:
            continue
        assert len(set(seeds)) == len(seeds) > 0 and min(seeds) >= 0
        read += 1
    assert 100 < read < 2900


def test_idx_arrays_come_back(tmp_path):
    draw = np.random.default_rng(0)
    for number in range(100):
        array = draw.integers(256, size=draw.integers(1, 9, size=draw.choice([1, 3])))
        (tmp_path / "file").write_bytes((gzip.compress if number % 2 else bytes)(idx_bytes(array)))
        np.testing.assert_array_equal(read_idx(tmp_path / "file", array.ndim), array)


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_captions_come_back(ending, tmp_path):
    draw = random.Random(0)
    for name in "ab":
        Image.new("RGB", (16, 16)).save(tmp_path / f"{name}.png")
    for _ in range(100):
        rows, text = [{"file_name": f"{name}.png", "text": any_text(draw)} for name in "ab"], io.StringIO()
        if ending == "csv":
            writer = csv.DictWriter(text, list(rows[0]), delimiter=draw.choice(",;\t"))
            writer.writeheader()
            writer.writerows(rows)
        else:
            text.writelines(json.dumps(row, ensure_ascii=draw.random() < 0.5) + "\n" for row in rows)
        (tmp_path / f"metadata.{ending}").write_bytes(text.getvalue().encode(draw.choice(ENCODINGS)))
        assert captions(tmp_path) == [(" ".join(row["text"].split()),) for row in rows]


def test_asset_manifests_come_back(tmp_path):
    draw, path = random.Random(0), tmp_path / "train.json"
    for _ in range(200):
        wanted = [(any_text(draw).replace("\\", ""), any_text(draw)) for _ in range(draw.randint(1, 3))]
        entries = [{"id": name, "image_dir": str(tmp_path / name), "prompt": prompt} for name, prompt in wanted]
        text = json.dumps(entries, ensure_ascii=draw.random() < 0.5, indent=draw.choice([None, 2]))
        path.write_bytes(text.encode(draw.choice(ENCODINGS)))
        assert [(asset.id, asset.prompt, asset.folder) for asset in read_manifest(path)] == [
            (name, prompt, tmp_path / name) for name, prompt in wanted
        ]


def mutated(value, draw):
    """With one part, at any depth, dropped or replaced by something of another kind."""
    if isinstance(value, dict | list) and value and draw.random() < 0.9:
        value = value.copy()
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if draw.random() < 0.2:
            del value[key]
        else:
            value[key] = mutated(value[key], draw)
        return value
    return draw.choice([None, True, -1, 0, 0.5, 10**30, "", "..", "a/b", "\0", "\ud800", "x" * 5000, [], {}, [[]]])


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("assets/train.json", read_manifest),
        ("assets/foreground_ratios.json", read_ratios),
        ("assets/ultratex.json", lambda path: read_versioned(path, AssetsMarker)),
        ("maps/osufusion.json", lambda path: read_versioned(path, MapsMarker)),
        ("captioned/encoded.json", lambda path: read_versioned(path, EncodedMarker)),
        ("latents/dataset.json", lambda path: read_versioned(path, LatentsMarker)),
    ],
)
def test_a_damaged_manifest_is_read_or_named(name, read, tmp_path):
    draw, path, outcomes = random.Random(0), tmp_path / Path(name).name, set()
    clean = json.loads((V1 / name).read_text())
    for _ in range(300):
        text = json.dumps(mutated(clean, draw))
        path.write_text(text if draw.random() < 0.9 else text[: draw.randrange(len(text))])
        try:
            read(path)
            outcomes.add("read")
        except UserError as error:
            assert path.name in str(error)
            outcomes.add("named")
    assert outcomes == {"read", "named"}
