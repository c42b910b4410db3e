import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.awkward import editing_pairs
from tests.running import train

pytest_plugins = ["tests.conformance.user", "tests.recipes.osufusion.fixtures", "tests.recipes.ultratex.fixtures"]

if os.environ.get("PYTEST_XDIST_WORKER"):  # There is a worker for each core. Commands started from it must agree.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker("gpu")
        if item.path.parent.name == "windows":
            item.add_marker("windows")


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI must not skip it")
    pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("torch")))
        if sys.platform != "win32":
            patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        yield


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        unavailable("../shared (real data and the originals' outputs) is absent")
    return SHARED


@pytest.fixture(scope="session")
def fashion_mnist():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        unavailable("the Debian package dataset-fashion-mnist is not installed")
    return folder


def hub_model(name, *files, mirrored=True):
    """Hub mirrors do not always carry the models that are not `mirrored`. Their refusal skips a test even in CI."""
    from huggingface_hub import hf_hub_download

    try:
        for file in files:
            hf_hub_download(name, file)
    except Exception as error:
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if not mirrored and status in (403, 404):
            pytest.skip(f"the hub answers {status} for {name}")
        unavailable(f"{name} cannot be downloaded ({type(error).__name__})")
    return name


@pytest.fixture(scope="session")
def sd_autoencoder():
    return hub_model("stabilityai/sd-vae-ft-mse", "config.json", "diffusion_pytorch_model.safetensors", mirrored=False)


@pytest.fixture(scope="session")
def dinov2():
    return hub_model("facebook/dinov2-small", "config.json", "model.safetensors")


@pytest.fixture(scope="session")
def tiny_autoencoder(tmp_path_factory):
    """A real AutoencoderKL that halves each side."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("autoencoder")
    AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        latent_channels=2,
        scaling_factor=0.5,
        shift_factor=0.25,
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_teacher(tmp_path_factory):
    """A small, random Dinov2Model."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("dinov2")
    config = Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28, initializer_range=0.3
    )
    Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    """A small, random ResNetModel."""
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("resnet")
    config = ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 8], depths=[1, 1, 1], layer_type="basic")
    ResNetModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_dinov2(tiny_teacher):
    """The keys that score with it."""
    return ["features=dinov2", f"dinov2_model={tiny_teacher}", "dinov2_size=28"]


@pytest.fixture(scope="session")
def tiny_repa(tiny_teacher):
    """The keys that align with it."""
    return ["model.repa_weight=0.5", f"model.repa_teacher={tiny_teacher}", "model.repa_hidden=12"]


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three class folders of four 16 px colour pictures. Tests must not change them."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name in ("ant", "bee", "cow"):
        (folder / name).mkdir()
        for index in range(4):
            pixels = random.integers(256, size=(16, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


@pytest.fixture
def pictures(photos, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(photos, tmp_path / "pictures")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run on the digits. Tests must not change it."""
    return train(tmp_path_factory.mktemp("trained"), "trainer.max_steps=12", "eval_every=6", "save_every=6")


@pytest.fixture(scope="session")
def captioned(tmp_path_factory):
    """Twelve smooth pictures of three shapes, with sidecar captions. Tests must not change them."""
    folder, random = tmp_path_factory.mktemp("captioned"), np.random.default_rng(0)
    captions = ["NA", "1984", 'a "quoted", tagged; one', "café 猫", "null", "007"]
    for index in range(12):
        coarse = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8))
        coarse.resize([(20, 20), (36, 18), (18, 36)][index % 3]).save(folder / f"{index:02d}.png")
        (folder / f"{index:02d}.txt").write_text(captions[index] if index < 6 else f"digit {index}", "utf-8")
    return folder


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """Gives a miniature as a folder of its own, which the commands take for a real base. Tests must not change it."""
    from lightning_diffusion.models.families.registry import open_family
    from lightning_diffusion.models.pretrained import locate

    root = tmp_path_factory.mktemp("bases")

    def base(name):
        if not (root / name).exists():
            stable = {"sd": "miniature", "sdxl": "miniature-xl"}.get(name)
            shutil.copytree(locate(stable) if stable else open_family("miniature", name).source, root / name)
        return root / name

    return base


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return editing_pairs(tmp_path_factory.mktemp("pairs"))
