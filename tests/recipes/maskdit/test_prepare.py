import json
import signal

import lmdb
import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderTiny
from PIL import Image

from lightning_diffusion import MaskDiTData, load_model
from lightning_diffusion.data.labelled.layouts import open_dataset
from lightning_diffusion.models.tiny.weights import averaging_autoencoder
from tests.forks import forked
from tests.running import command, finish, refusal, train, wait_until


def prepare(source, out, autoencoder, *words):
    keys = [f"source={source}", f"out={out}", f"model.autoencoder={autoencoder}", "data.resolution=16"]
    command("prepare", "recipe=maskdit", *keys, "trainer.accelerator=cpu", *words)
    return out


def test_the_layout_is_the_originals_and_mirrors_are_encoded(pictures, tiny_autoencoder, tmp_path):
    out = prepare(pictures, tmp_path / "latents", tiny_autoencoder, "data.flip=true", "data.batch_size=5")
    with lmdb.open(str(out / "train"), readonly=True, lock=False) as environment, environment.begin() as transaction:
        records = dict(transaction.cursor())
    assert (records[b"length"], records[b"y-5"], records[b"y-17"], len(records)) == (b"24", b"1", b"1", 49)
    x = torch.tensor(np.array(Image.open(pictures / "bee" / "1.png"))).permute(2, 0, 1)[None] / 127.5 - 1
    for key, picture in ((b"z-5", x), (b"z-17", x.flip(-1))):
        moments = AutoencoderKL.from_pretrained(tiny_autoencoder).encode(picture).latent_dist.parameters.detach()
        np.testing.assert_allclose(np.frombuffer(records[key], "<f4"), moments.flatten(), atol=1e-5)

    training, held_out = MaskDiTData(out, val_size=3).splits
    assert len(training.indices) == 18
    assert not {index % 12 for index in training.indices} & set(held_out.indices)


def test_samples_are_decoded_with_the_autoencoders_own_scale(pictures, tiny_autoencoder, tmp_path):
    latents = prepare(pictures, tmp_path / "latents", tiny_autoencoder)
    run = train(tmp_path / "run", f"data.root={latents}", "eval_every=6")
    for decode in ("true", "false"):
        command("sample", f"checkpoint={run}", f"out={tmp_path}", "seeds=0", "class_idx=bee", f"decode={decode}")
    latent = torch.from_numpy(np.load(tmp_path / "000000.npy"))[None]
    decoded = AutoencoderKL.from_pretrained(tiny_autoencoder).decode(latent / 0.5 + 0.25).sample[0].permute(1, 2, 0)
    picture = Image.open(tmp_path / "000000.png")
    np.testing.assert_allclose(picture, ((decoded.detach() + 1) * 127.5).clamp(0, 255).floor(), atol=1)
    assert picture.info["class_idx"] == "1"
    assert load_model(run).codec.normalize(torch.full((1, 2, 1, 1), 1.25)).tolist() == [[[[0.5]], [[0.5]]]]


def test_an_autoencoder_without_a_posterior_and_a_validation_split(pictures, tmp_path):
    blocks = {"num_encoder_blocks": (1, 1), "num_decoder_blocks": (1, 1)}
    AutoencoderTiny(encoder_block_out_channels=(4, 4), decoder_block_out_channels=(4, 4), **blocks).save_pretrained(
        tmp_path / "pipeline" / "vae"
    )
    (tmp_path / "source").mkdir()
    for split in ("train", "val"):
        (tmp_path / "source" / split).symlink_to(pictures)
    dataset = open_dataset(prepare(tmp_path / "source", tmp_path / "out", tmp_path / "pipeline", "data.flip=true"))
    assert (len(dataset.train), len(dataset.val), dataset.train.shape) == (24, 12, (8, 8, 8))
    assert (dataset.val.read(0)[4:] == -30).all()


@pytest.mark.slow
def test_a_killed_preparation_continues(tiny_autoencoder, tmp_path, capsys):
    (tmp_path / "source").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(300, 16, 16, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / "source" / f"{index}.png")
    out, database = tmp_path / "out", tmp_path / "out" / "train" / "data.mdb"
    keys = [f"source={tmp_path / 'source'}", f"model.autoencoder={tiny_autoencoder}", "data.resolution=16"]
    with forked(command, "prepare", "recipe=maskdit", f"out={out}", "data.batch_size=1", *keys) as child:
        wait_until(lambda: database.exists() and database.stat().st_size > 60_000, child, 0.001)
        child.kill()
        finish(child, -signal.SIGKILL)
    assert "run it again" in refusal(train, tmp_path / "run", f"data.root={out}")

    prepare(tmp_path / "source", out, tiny_autoencoder)
    assert "already has" in capsys.readouterr().err
    whole = prepare(tmp_path / "source", tmp_path / "whole", tiny_autoencoder)
    np.testing.assert_allclose(*(open_dataset(root).train.read_many(range(300)) for root in (out, whole)), atol=1e-4)


def test_nothing_is_overwritten(pictures, tiny_autoencoder, tmp_path):
    out = prepare(pictures, tmp_path / "out", tiny_autoencoder)
    before = (out / "train" / "data.mdb").read_bytes()
    prepare(pictures, out, tiny_autoencoder)
    assert "another data.resolution" in refusal(prepare, pictures, out, tiny_autoencoder, "data.resolution=8")
    Image.new("RGB", (16, 16), "red").save(pictures / "bee" / "2.png")
    assert "another source" in refusal(prepare, pictures, out, tiny_autoencoder)
    assert (out / "train" / "data.mdb").read_bytes() == before
    assert "lies inside" in refusal(prepare, pictures, pictures / "latents", tiny_autoencoder)
    assert "other files" in refusal(prepare, pictures, tmp_path, tiny_autoencoder)
    assert "multiple of 2" in refusal(prepare, pictures, tmp_path / "odd", tiny_autoencoder, "data.resolution=15")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pretrained", "averaging"])
def test_photos_to_a_score(shared, dinov2, tmp_path, request, kind):
    if kind == "pretrained":
        autoencoder = request.getfixturevalue("sd_autoencoder")
    else:
        averaging_autoencoder(halvings=3, smooth=True).save_pretrained(autoencoder := tmp_path / "autoencoder")
    photos, latents = shared / "data" / "photos", tmp_path / "latents"
    command(
        "prepare",
        "recipe=maskdit",
        f"source={photos}",
        f"out={latents}",
        "data.resolution=64",
        f"model.autoencoder={autoencoder}",
    )
    dataset = open_dataset(latents)
    assert (len(dataset.train), dataset.classes, dataset.train.shape) == (158, 30, (8, 8, 8))

    module = load_model(train(tmp_path / "run", f"data.root={latents}"))
    means = torch.from_numpy(dataset.train.read_many([0, 100]))[:, :4]
    originals = open_dataset(photos, 64).train.read_many([0, 100])
    assert np.abs(module.decode(module.codec.normalize(means)).numpy().astype(int) - originals).mean() < (
        16 if kind == "pretrained" else 32
    )

    command("sample", f"checkpoint={tmp_path / 'run'}", f"out={tmp_path / 'samples'}", "seeds=0-3")
    keys = [f"images={tmp_path / 'samples'}", f"reference={photos}", "features=dinov2", "dinov2_size=56"]
    command("evaluate", *keys, f"out={tmp_path / 'score.json'}")
    score = json.loads((tmp_path / "score.json").read_text())
    assert (score["count"], score["reference_count"], score["resolution"]) == (4, 158, 64)
