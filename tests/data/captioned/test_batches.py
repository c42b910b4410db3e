import re
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_diffusion import SDFinetuneData, SDFinetuneModule
from lightning_diffusion.data.captioned.buckets import BucketOrder, BucketSpec
from lightning_diffusion.data.captioned.examples import Augmentation
from lightning_diffusion.data.stream import BatchPlan, Stream
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.recipes.text_to_image.datamodule import CaptionedData
from tests.running import assert_same_run, refusal, series, train_text


def test_kohyas_buckets():
    framing = CaptionedData(resolution=512, buckets=True).framing
    assert len(framing.sizes) == 17
    assert [framing.bucket(size) for size in [(1920, 1080), (4032, 3024), (10, 10)]] == [
        (640, 384),
        (576, 448),
        (512, 512),
    ]
    small = BucketSpec(resolution=512, buckets=True, no_upscale=True)
    assert [small.bucket(size) for size in [(300, 200), (2048, 1024)]] == [(256, 192), (704, 320)]
    assert small.place((300, 200), (256, 192)) == ((300, 200), 22, 4)


def test_a_frame_is_a_resize_then_a_crop_of_the_mirrored_picture():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 100, 3), dtype=np.uint8))
    whole = np.asarray(image.resize((40, 16), Image.Resampling.LANCZOS), int).transpose(2, 0, 1)
    framing = BucketSpec(resolution=16)
    np.testing.assert_allclose(framing.frame(image, (16, 16)), whole[..., 12:28], atol=1)
    np.testing.assert_allclose(framing.frame(image, (16, 16), True, 0.0), whole[..., ::-1][..., :16], atol=1)
    assert framing.place(image.size, (16, 16), 0.9999) == ((40, 16), 24, 0)


@pytest.mark.parametrize("batch", [1, 4, 7, 64])
def test_steps_stay_in_one_bucket_and_every_example_gets_its_share(batch):
    buckets = [list(range(20)), list(range(20, 25)), [25]]
    order = BucketOrder(buckets, 0, batch)
    stream = [order[position] for position in range(26 * 10 * batch)]
    steps = [set(stream[start : start + batch]) for start in range(0, len(stream), batch)]
    assert all(any(step <= set(bucket) for bucket in buckets) for step in steps)
    assert Counter(stream) == dict.fromkeys(range(26), 10 * batch)
    assert any(25 in step for step in steps[: sum(-(-len(bucket) // batch) for bucket in buckets)])
    for position in (len(stream) - 1, 3, 100):
        assert BucketOrder(buckets, 0, batch)[position] == stream[position]
    assert BucketOrder(buckets, 0, batch)[10**12] in range(26)


def test_tags_are_shuffled_and_dropped_after_the_pinned_ones():
    augmentation = Augmentation(shuffle_tags=True, keep_tokens=1, tag_dropout=0.25)
    results = [
        augmentation.rewrite("sks,a , b, c", ExampleRandom(torch.tensor([key]))).split(", ") for key in range(800)
    ]
    assert {tags[0] for tags in results} == {"sks"}
    assert len({tuple(tags) for tags in results if len(tags) == 4}) == 6
    assert sum("b" in tags for tags in results) == pytest.approx(600, abs=40)
    assert augmentation.rewrite("", ExampleRandom(torch.tensor([0]))) == ""


def test_captions_are_drawn_from_their_list_and_dropped_at_the_rate():
    data = CaptionedData(caption_dropout=0.2)
    data.encoding.tokenizers = lambda texts: {"texts": texts}
    texts = Counter(data.splits[0].batch(BatchPlan([0] * 1000, list(range(1000))))["texts"])
    first, second = data.training_items[0].captions
    assert texts == pytest.approx({"": 200, first: 400, second: 400}, abs=45)


@pytest.mark.slow
def test_an_edit_encodes_only_itself_and_a_lost_file_is_made_again(captioned, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path / "cache"))
    root = shutil.copytree(captioned, tmp_path / "data")

    def encoded(name, *words):
        train_text("latent_unet", tmp_path / name, root, *words)
        return [
            line.partition(" into")[0] for line in capsys.readouterr().err.splitlines() if line.startswith("Encoded")
        ]

    assert encoded("first") == ["Encoded 12 pictures and 13 captions"]
    assert encoded("again") == []
    files = sorted(cache_folder().glob("encoded-1/*"))
    assert len(files) == 2
    files[0].unlink()
    files[1].write_bytes(b"")
    assert encoded("mended")
    assert_same_run(tmp_path / "mended", tmp_path / "first")
    Image.new("RGB", (20, 20), "red").save(root / "00.png")
    (root / "01.txt").write_text("new")
    assert encoded("edited") == ["Encoded 1 pictures and 1 captions"]
    assert encoded("resized", "data.resolution=8") == ["Encoded 12 pictures and 0 captions"]


@pytest.mark.slow
def test_live_encoders_give_the_cached_run_and_a_cache_refuses_what_it_would_freeze(captioned, tmp_path):
    words = ["data.buckets=true", "data.flip=true", "data.caption_dropout=0.3"]
    cached = train_text("sd_finetune", tmp_path / "cached", captioned, *words)
    live = train_text(
        "sd_finetune", tmp_path / "live", captioned, *words, "data.cache_latents=false", "data.cache_text=false"
    )
    assert series(live) == pytest.approx(series(cached), rel=1e-4)
    for pair in (
        "data.cache_latents=true data.random_crop=true",
        "data.cache_text=true data.shuffle_tags=true",
        "data.cache_text=true model.train_text_encoder=true",
    ):
        assert "would freeze" in refusal(train_text, "sd_finetune", tmp_path / "no", captioned, *pair.split())


def test_the_miniature_autoencoder_averages_and_enlarges():
    pixels, autoencoder = torch.randint(256, (2, 3, 8, 12), dtype=torch.uint8), Autoencoder("miniature")
    means = autoencoder.encode(pixels)[:, :4]
    averaged = torch.nn.functional.avg_pool2d(pixels.float(), 2)
    torch.testing.assert_close(means[:, :3], averaged / 127.5 - 1, atol=1e-3, rtol=0)
    enlarged = averaged.repeat_interleave(2, 2).repeat_interleave(2, 3)
    torch.testing.assert_close(autoencoder.decode(means, rounded=True).float(), enlarged, atol=0.6, rtol=0)


def test_an_epoch_of_buckets_reaches_every_picture(captioned):
    data = CaptionedData(captioned, buckets=True)
    order = data.order(3, 0)
    assert {order[position] for position in range(3 * data.steps_for(1, 3))} == set(range(12))
    assert data.steps_for(1, 3) == 6


def test_captions_that_are_cut_are_reported(captioned, tmp_path, capsys):
    root = shutil.copytree(captioned, tmp_path / "data")
    (root / "07.txt").write_text("seven " * 15)
    train_text("latent_unet", tmp_path / "run", root, "trainer.max_steps=1")
    assert re.search(r"captions are cut at 16 tokens: .*07\.png", capsys.readouterr().err)


@pytest.mark.parametrize("toml", [False, True])
def test_each_training_image_appears_at_each_resolution(captioned, tmp_path, toml):
    root = captioned
    if toml:
        root = tmp_path / "data.toml"
        root.write_text(
            f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = '{captioned}'\nflip_aug = true\nnum_repeats = 2"
        )
    one, several = (SDFinetuneData(root, resolution=sides, val_size=3) for sides in (32, [16, 32, 8, 16]))
    several.encode_for(SDFinetuneModule(), torch.device("cpu"))
    assert several.held_out_names() == one.held_out_names() and several.fingerprint() != one.fingerprint()
    assert sorted((item.name, item.bucket) for item in several.training_items) == [
        (name, (side, side)) for name in sorted(item.name for item in one.training_items) for side in (8, 16, 32)
    ]
    assert {len(item.latents) for item in several.training_items} == {1 + toml}
    plans = islice(Stream(several.order(3, 0), 0, 3), several.steps_for(1, 3))
    widths = Counter(several.splits[0].batch(plan).tensors["moments"].shape[-1] for plan in plans)
    assert list(widths.values()) == [3 * (1 + toml)] * 3
