"""Pictures and folders of the kinds that are easy to misread."""

import io
import json

import numpy as np
from PIL import Image, ImageCms

_SRGB = ImageCms.createProfile("sRGB")
# sRGB with red and blue exchanged, whose right reading is known without any colour management.
SWAPPED = ImageCms.ImageCmsProfile(_SRGB).tobytes().replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ")
SWAPPED = SWAPPED.replace(b"????", b"bXYZ")


def noise(seed, side=16):
    return np.random.default_rng(seed).integers(256, size=(side, side, 3), dtype=np.uint8)


def picture(path, seed, caption=None, side=16, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(seed, side)).save(path, **options)
    if caption:
        path.with_suffix(".txt").write_text(caption)
    return path


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    file.seek(0)
    return file


def chunks(root, labelled=True):
    """As EDM's dataset_tool writes it: twelve pictures of two classes, in three folders."""
    names = [f"{number // 4:05d}/img{number:08d}.png" for number in range(12)]
    for number, name in enumerate(names):
        picture(root / name, number, side=8)
    labels = [[name, number % 2] for number, name in enumerate(names)]
    (root / "dataset.json").write_text(json.dumps({"labels": labels if labelled else None}))
    return root


def mixed(root):
    """One of each kind of file whose reading depends on a run's data rules, in a kohya folder."""
    folder = root / "3_sks cat"
    for number in range(6):
        picture(folder / f"{number}.png", number, f"digit {number}")
    picture(folder / "0-masklabel.png", 10)
    picture(folder / "profiled.png", 11, "one", icc_profile=SWAPPED)
    picture(folder / "Dog.png", 12, "two")
    picture(folder / "dog.png", 13, "three")
    Image.fromarray(noise(14)[:10, :, 0]).save(folder / "turned.tif", tiffinfo={274: 6})
    Image.fromarray((noise(15)[..., 0] // 128).astype(np.uint16) * 999).save(folder / "deep.png", transparency=0)
    return folder


def small_sets(root):
    """The data of the runs in tests/formats/v2_runs. None of the twenty pictures has a hash below 5%."""
    for number in range(20):
        picture(root / "twenty" / f"{number}.png", 20 + number, f"digit {number}")
    (root / "faded").mkdir()
    for number in range(3):
        Image.fromarray(np.dstack([noise(number), np.full((16, 16), 127, np.uint8)])).save(root / f"faded/{number}.png")
        picture(root / "dated" / "2023_holiday" / f"{number}.png", number, "holiday")
    picture(root / "dated" / "garden" / "0.png", 9, "garden")
    start = "[[datasets]]\nresolution = 16\n[[datasets.subsets]]\n"
    (root / "plain.toml").write_text(f"{start}image_dir = 'twenty'\nnum_repeats = 2\nflip_aug = true")
    (root / "alpha.toml").write_text(f"{start}image_dir = 'faded'\nclass_tokens = 'dog'\nalpha_mask = true")


def texture(seed, size, detail=6):
    """A smooth random picture, with `detail` blobs along each side."""
    coarse = np.random.default_rng(seed).integers(30, 226, (detail, detail, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def editing_pairs(root, count=12):
    """The folders `before` and `after`. An instruction says whether the result is inverted."""
    for folder in ("before", "after"):
        (root / folder).mkdir(parents=True)
    for number in range(count):
        source = texture(100 + number, (48, 48), detail=3)
        source.save(root / "before" / f"{number}.png")
        source.point(lambda value: 255 - value if number % 2 else value // 2).save(root / "after" / f"{number}.png")  # noqa: B023
        (root / "after" / f"{number}.txt").write_text("white" if number % 2 else "black")
    return root
