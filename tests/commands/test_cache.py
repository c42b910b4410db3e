"""Seeing and pruning the cache, and the room that it and the checkpoints need."""

import os
import shutil
import time

import pytest
import torch

from lightning_diffusion.cache.contents import cache_entries
from lightning_diffusion.cache.packs import Packs
from lightning_diffusion.cache.tensor_store import encoded_cache
from tests.awkward import picture
from tests.running import assert_same_run, command, planned, refusal, train, train_text

SMALL = ["data.resolution=64", "data.num_workers=0", "trainer.max_steps=1"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def free_space(monkeypatch):
    usage = shutil.disk_usage("/")
    return lambda size: monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=size))


@pytest.mark.slow
def test_pruning_keeps_what_runs_still_use_and_whatever_is_not_ours(cache, captioned, pictures, tmp_path, capsys):
    first = train_text("latent_unet", tmp_path / "first", captioned)
    train(tmp_path / "other", f"data.root={pictures}", "trainer.max_steps=1")
    theirs = picture(cache / "holiday-2023" / "a.png", 0)
    for path in cache.rglob("*"):
        os.utime(path, (time.time() - 40 * 86400,) * 2)
    train_text("latent_unet", tmp_path / "second", captioned)
    before = {entry.path for entry in cache_entries()}
    capsys.readouterr()

    command("cache")
    assert "latents and caption embeddings" in capsys.readouterr().out
    assert "need prune=true" in refusal(command, "cache", "max_gb=1")
    command("cache", "prune=true")
    assert len(before - {entry.path for entry in cache_entries()}) == 1  # the other run's checked pictures
    train_text("latent_unet", tmp_path / "third", captioned)
    assert "Encoded" not in capsys.readouterr().err

    command("cache", "prune=true", "max_gb=0")
    assert not list(cache_entries()) and theirs.exists()
    assert_same_run(train_text("latent_unet", tmp_path / "fourth", captioned), first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "base", "precision", "dtype"),
    [
        ("flow_finetune", "flux2", "32", torch.bfloat16),  # Its base is in bf16.
        ("sd_finetune", "sd", "bf16-mixed", torch.bfloat16),
        ("sd_finetune", "sd", "32", torch.float32),
    ],
)
def test_captions_take_the_bits_that_training_uses(recipe, base, precision, dtype, bases, captioned, cache, tmp_path):
    words = [f"model.pretrained={bases(base)}", f"trainer.precision={precision}", *SMALL]
    train_text(recipe, tmp_path / "run", captioned, *words)
    store = encoded_cache()
    entries = [store.read(key) for key in Packs(store.folder).everything()]
    assert {tensor.dtype for entry in entries for name, tensor in entry.items() if name != "moments"} == {dtype}


@pytest.mark.slow
def test_plan_sizes_the_cache_as_train_fills_it(cache, captioned, tmp_path):
    words = ["data.flip=true", "data.buckets=true", "data.resolution=128"]
    plan = planned(tmp_path, "recipe=flow_finetune", f"data.root={captioned}", *words, "card=h100")
    train_text("flow_finetune", tmp_path / "run", captioned, *words, "trainer.max_steps=1")
    stored = sum(map(len, Packs(encoded_cache().folder).everything().values()))
    assert plan["fits"] and plan["cache_gib"] * 2**30 == pytest.approx(stored, rel=0.15)  # Headers are not counted.


def test_plan_counts_kleins_captions_against_the_disk(cache, free_space, tmp_path, capsys):
    for number in range(40):
        picture(tmp_path / "data" / f"{number}.png", number, f"a, b, {number}", side=8)
    free_space(10**9)
    words = ["experiment=flux2_klein_lora", f"data.root={tmp_path / 'data'}", "data.shuffle_tags=true", "card=h100"]
    plan = planned(tmp_path, *words, "keep_checkpoints=1", "callbacks.previews=null")
    assert plan["cache_gib"] * 2**30 == pytest.approx(40 * (4 * 512 * 7680 * 2 + 64 * 128**2 * 4), rel=0.01)
    assert not plan["fits"] and "has 1.00GB free" in capsys.readouterr().out


def test_train_refuses_before_it_encodes_or_steps(cache, free_space, captioned, tmp_path):
    free_space(10**6)
    words = ["model.rank=1", "data.resolution=512"]
    assert "The encoded examples need about" in refusal(train_text, "sd_finetune", tmp_path / "a", captioned, *words)
    assert not list(cache.glob("encoded-*/*"))
    assert "1,000 further checkpoints need" in refusal(
        train, tmp_path / "b", "save_every=1", "keep_checkpoints=null", "trainer.max_steps=1000"
    )
    train(tmp_path / "b", "save_every=1", "keep_checkpoints=1")
