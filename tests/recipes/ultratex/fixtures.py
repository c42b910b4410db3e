from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lightning_diffusion.recipes.ultratex.meshes.shapes import generated_shape
from tests.conftest import unavailable
from tests.recipes.ultratex.parts import real_autoencoder, to_glb, train
from tests.running import command


@pytest.fixture(scope="session")
def meshes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    for index in range(5):
        name, mesh = generated_shape(index)
        (folder / f"{name}.glb").write_bytes(to_glb(mesh))
    (folder / "ball001.txt").write_text("red wood\n")
    return folder


@pytest.fixture(scope="session")
def object_photo(tmp_path_factory):
    """A speckled square on white."""
    pixels = np.full((24, 24, 3), 255, np.uint8)
    pixels[4:20, 4:20] = np.random.default_rng(0).integers(200, size=(16, 16, 3))
    Image.fromarray(pixels).save(path := tmp_path_factory.mktemp("object") / "photo.png")
    return path


@pytest.fixture(scope="session")
def assets(meshes, tmp_path_factory):
    """Four training assets and a held-out one, at 64 px. Tests must not change them."""
    folder = tmp_path_factory.mktemp("assets")
    command("prepare", "recipe=ultratex", f"source={meshes}", f"out={folder}", "data.resolution=64")
    return folder


@pytest.fixture(scope="session")
def painter(assets, tmp_path_factory):
    return train(tmp_path_factory.mktemp("painter"), assets, "save_every=2", "eval_every=2")


@pytest.fixture(scope="session")
def video_autoencoder(tmp_path_factory):
    real_autoencoder("krea2").save_pretrained(folder := tmp_path_factory.mktemp("vae"))
    return folder


@pytest.fixture(scope="session")
def test_models():
    """Files from many exporters, with some of Khronos' samples."""
    if not (folder := Path("/usr/share/assimp/models")).is_dir():
        unavailable("the Debian package assimp-testmodels is not installed")
    return folder
