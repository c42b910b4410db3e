"""CIFAR, Parquet and `.npy` latents, each written from its published layout or by its own library."""

import io
import json
import pickle
import shutil
import tarfile
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import CIFAR10

from lightning_diffusion import UserError
from lightning_diffusion.data.labelled.layouts import open_dataset
from tests.running import checkpoint, train

PIXELS = np.random.default_rng(0).integers(256, size=(12, 3, 32, 32), dtype=np.uint8)
LABELS, NAMES = [number % 3 for number in range(12)], ["airplane", "bird", "cat"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_read(root, names=NAMES):
    dataset = open_dataset(Path(root))
    np.testing.assert_array_equal(dataset.train.read_many(range(10)), PIXELS[:10])
    np.testing.assert_array_equal(dataset.val.read_many(range(2)), PIXELS[10:])
    assert ([*dataset.train.labels, *dataset.val.labels], dataset.class_names) == (LABELS, names)


def write_cifar(name):
    (folder := Path("download", name)).mkdir(parents=True)
    is_100, is_binary = "100" in name, "bin" in name
    batches = {"train": range(10), "test": range(10, 12)}
    if not is_100:
        batches = {**{f"data_batch_{n + 1}": range(2 * n, 2 * n + 2) for n in range(5)}, "test_batch": range(10, 12)}
    for batch, rows in batches.items():
        if is_binary:
            records = (bytes([19] * is_100 + [LABELS[row]]) + PIXELS[row].tobytes() for row in rows)
            (folder / f"{batch}.bin").write_bytes(b"".join(records))
        else:
            labels = {"fine_labels" if is_100 else "labels": [LABELS[row] for row in rows], "coarse_labels": [19] * 10}
            (folder / batch).write_bytes(pickle.dumps({"data": PIXELS[rows].reshape(-1, 3072), **labels}, 4))
    if is_binary:
        (folder / ("fine_label_names.txt" if is_100 else "batches.meta.txt")).write_text("\n".join(NAMES) + "\n\n")
    else:
        names = {"fine_label_names" if is_100 else "label_names": NAMES}
        (folder / ("meta" if is_100 else "batches.meta")).write_bytes(pickle.dumps(names, 2))
    return folder


@pytest.mark.parametrize(
    "name", ["cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary"]
)
def test_cifar_as_a_folder_a_download_or_an_archive(name):
    folder = write_cifar(name)
    with tarfile.open(archive := Path(f"{name}.tar.gz"), "w:gz") as packed:
        packed.add(folder, name)
    for root in (folder, folder.parent, archive):
        assert_read(root)
    archive.write_bytes(archive.read_bytes()[:9000])
    with pytest.raises(UserError, match="Download it again"):
        open_dataset(archive)
    batch = min(path for path in folder.iterdir() if path.name.startswith(("data", "train")))
    batch.write_bytes(batch.read_bytes()[:-9])
    with pytest.raises(UserError, match=batch.name):
        open_dataset(folder)


def test_torchvision_reads_the_same_cifar_and_code_in_a_batch_is_refused(monkeypatch):
    folder = write_cifar("cifar-10-batches-py")
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    np.testing.assert_array_equal(CIFAR10("download").data.transpose(0, 3, 1, 2), open_dataset(folder).train.pixels)
    (folder / "test_batch").write_bytes(pickle.dumps(print))
    with pytest.raises(UserError, match="only NumPy arrays"):
        open_dataset(folder)


@pytest.mark.parametrize(("image", "label", "named"), [("img", "label", True), ("image", "fine_label", False)])
def test_labelled_parquet(image, label, named):
    images = [Image.fromarray(one.transpose(1, 2, 0)) for one in PIXELS]
    table = datasets.Dataset.from_dict({image: images, label: LABELS if named else [NAMES[one] for one in LABELS]})
    table = table.cast_column(label, datasets.ClassLabel(names=NAMES)) if named else table
    for name, rows in (
        ("train-00000-of-00002", range(5)),
        ("train-00001-of-00002", range(5, 10)),
        ("test-0", (10, 11)),
    ):
        table.select(rows).to_parquet(f"hub/plain_text/{name}.parquet")
    assert_read("hub")
    table.rename_column(label, "kind").to_parquet("other.parquet")
    with pytest.raises(UserError, match=r"It has: .*kind"):
        open_dataset(Path("other.parquet"))
    Path("other.parquet").write_bytes(b"PAR1")
    with pytest.raises(UserError, match=r"Cannot read other\.parquet"):
        open_dataset(Path("other.parquet"))


def write_latents(folder):
    means = np.random.default_rng(0).normal(size=(12, 4, 8, 8)).astype(np.float32)
    names = [f"00000/img-mean-std-{number:08d}.npy" for number in range(12)]
    (folder / "00000").mkdir(parents=True)
    for name, mean in zip(names, means, strict=True):
        np.save(folder / name, np.concatenate([mean, np.full_like(mean, 0.5)]))
    (folder / "dataset.json").write_text(json.dumps({"labels": list(zip(names, LABELS, strict=True))}))
    return means


def test_edm2s_and_repas_latents_are_means_and_deviations():
    means = write_latents(Path("repa/vae-sd"))
    Path("repa/images").mkdir()
    for root in ("repa", "repa/vae-sd", shutil.make_archive("edm2", "zip", "repa/vae-sd")):
        dataset = open_dataset(Path(root), 64)
        mean, log_variance = np.split(dataset.train.read_many(range(12)), 2, 1)
        np.testing.assert_array_equal(mean, means)
        np.testing.assert_allclose(np.exp(log_variance), 0.25, rtol=1e-6)
        assert dataset.train.labels.tolist() == LABELS and dataset.latent_space.scale == (0.18215,)
    model = checkpoint(train(Path("run"), "data.root=edm2.zip"))["config"]["model"]
    assert (model["channels"], model["resolution"], model["classes"]) == (4, 8, 3)


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.ones((8, 4, 4)), "another shape"),
        (-np.ones((8, 8, 8)), "deviations"),
        (np.ones(3), "shaped"),
        (None, "03.npy"),
    ],
)
def test_a_wrong_latent_is_named(array, reason):
    write_latents(Path("latents"))
    np.save(file := io.BytesIO(), np.ones((8, 8, 8)) if array is None else array)
    Path("latents/00000/img-mean-std-00000003.npy").write_bytes(file.getvalue()[: 200 if array is None else None])
    with pytest.raises(UserError, match=reason):
        open_dataset(Path("latents"))
