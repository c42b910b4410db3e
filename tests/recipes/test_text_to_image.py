"""What both text-to-image recipes must do."""

import gc
import json
import shutil
import signal

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from lightning import Callback
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from transformers import CLIPTextModel

from lightning_diffusion import LatentUNetModule, load_model
from lightning_diffusion.data.digits import DIGIT_NAMES
from lightning_diffusion.data.stream import Batch, Plan
from tests.running import (
    QUICK,
    assert_same_run,
    assert_same_weights,
    command,
    finish,
    process,
    refusal,
    series,
    train_text,
    wait_until,
)

RECIPES = ["latent_unet", "sd_finetune"]
BUCKETS = ["data.buckets=true", "data.flip=true", "data.val_size=3", "optimizer.eps=1e-4"]
CASES = {
    "latent_unet": ("latent_unet", BUCKETS),
    "sd": ("sd_finetune", [*BUCKETS, "data.random_crop=true", "data.shuffle_tags=true", "model.offset_noise=0.1"]),
    "sdxl_lora": (
        "sd_finetune",
        [
            *BUCKETS,
            "model.pretrained=miniature-xl",
            "model.adapter=lora",
            "model.train_text_encoder=true",
            "data.class_prompt=a thing",
            "data.prior_count=2",
            "model.min_snr_gamma=5",
            "activation_checkpointing=true",
        ],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_resume_is_exact_and_accumulation_matches(captioned, tmp_path, case):
    recipe, words = CASES[case]
    whole = train_text(recipe, tmp_path / "whole", captioned, *words, "trainer.max_steps=6")
    train_text(recipe, tmp_path / "parts", captioned, *words, "trainer.max_steps=2")
    assert_same_run(train_text(recipe, tmp_path / "parts", captioned, *words, "trainer.max_steps=6"), whole)
    halves = ["data.batch_size=2", "trainer.accumulate_grad_batches=2", "trainer.max_steps=6", "eval_every=3"]
    accumulated = train_text(recipe, tmp_path / "halves", captioned, *words, *halves)
    assert series(accumulated) == pytest.approx(series(whole), rel=1e-4)
    assert {path.name for path in (accumulated / "previews").glob("*6.png")} == {
        "samples-00000006.png",
        "validation-00000006.png",
    }


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("case", CASES)
def test_two_processes_match_one(captioned, tmp_path, case, strategy):
    recipe, words = CASES[case]
    words = [*words, "eval_every=2", "callbacks.previews.count=3"]  # uneven shares
    two = ["trainer.devices=2", f"trainer.strategy={strategy}", "data.batch_size=2", f"run_dir={tmp_path / 'two'}"]
    with process("train", f"recipe={recipe}", *QUICK, f"data.root={captioned}", *words, *two) as child:
        finish(child)
    one = train_text(recipe, tmp_path / "one", captioned, *words)
    for key in ("train/loss", "train/grad_norm", "val/loss", "val/loss_ema"):
        assert series(tmp_path / "two", key) == pytest.approx(series(one, key), rel=1e-4), key
    assert_same_weights(tmp_path / "two", one, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["latent_unet", "sdxl_lora"])
def test_sigkill_with_buckets_workers_and_accumulation(captioned, tmp_path, case):
    recipe, words = CASES[case]
    words, run = [*words, "data.num_workers=2", "trainer.accumulate_grad_batches=2", "save_every=3"], tmp_path / "run"
    start = ["train", f"recipe={recipe}", *QUICK, f"data.root={captioned}", f"run_dir={run}", "trainer.max_steps=9999"]
    with process(*start, *words) as child:
        wait_until(lambda: 5 in series(run), child)
        child.send_signal(signal.SIGKILL)
        child.wait()
    words.append(f"trainer.max_steps={max(series(run)) + 4}")
    assert_same_run(
        train_text(recipe, run, captioned, *words), train_text(recipe, tmp_path / "whole", captioned, *words)
    )


class CountEncoders(Callback):
    counts = ()

    def on_train_batch_start(self, *args):
        gc.collect()
        CountEncoders.counts += (sum(type(thing) in (AutoencoderKL, CLIPTextModel) for thing in gc.get_objects()),)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_encoders_leave_memory_during_training(captioned, tmp_path, recipe):
    CountEncoders.counts = ()
    CountEncoders().on_train_batch_start()
    watcher = f"+callbacks.count={{_target_:{__name__}.CountEncoders}}"
    train_text(recipe, tmp_path, captioned, watcher, "eval_every=1", "trainer.max_steps=2")
    before, *during = CountEncoders.counts
    assert during == [before] * 2


@pytest.mark.parametrize("recipe", RECIPES)
def test_prompts_arrive_as_typed_and_a_seed_is_the_same_in_any_batch(captioned, tiny_dinov2, tmp_path, recipe):
    run, prompt = train_text(recipe, tmp_path / "run", captioned), "a, b=[c] 'é' ${d} (e:1.2)"
    words = ["sample", f"checkpoint={run}", f"prompt={prompt}", "negative_prompt=", "width=24", "steps=3"]
    command(*words, f"out={tmp_path / 'many'}", "seeds=0-4")
    command(*words, f"out={tmp_path / 'one'}", "seeds=3")
    many, one = (Image.open(tmp_path / name / "000003.png") for name in ("many", "one"))
    assert (one.info["prompt"], one.size) == (prompt, (24, 16))
    np.testing.assert_allclose(np.asarray(many, int), one, atol=1)
    assert "multiple of 2" in refusal(command, *words, "width=15")
    command("evaluate", f"checkpoint={run}", "seeds=0-3", f"out={tmp_path / 'score.json'}", *tiny_dinov2)
    assert json.loads((tmp_path / "score.json").read_text())["reference_count"] == 12


@pytest.mark.parametrize(
    "words",
    [
        "trainer.precision=bf16-mixed",
        "trainer.precision=bf16-true",
        "trainer.precision=16-mixed",
        "trainer.precision=fp8",
    ],
)
def test_precisions_with_a_half_precision_base(captioned, tmp_path, words):
    lora = [
        "model.adapter=lora",
        "model.half_precision_base=true",
        "model.train_text_encoder=true",
        "trainer.max_steps=2",
    ]
    full = train_text("sd_finetune", tmp_path / "full", captioned, *lora)
    low = train_text("sd_finetune", tmp_path / "low", captioned, *lora, words, "eval_every=2")
    assert series(low) != series(full)
    assert series(low) == pytest.approx(series(full), rel=0.02)


def test_timesteps_offset_noise_and_min_snr_reach_the_loss():
    sizes = {"supplied_embeddings": True, "max_tokens": 2, "zero_terminal_snr": False, "prediction_type": "epsilon"}
    module = LatentUNetModule(4, 8, 8, 1, offset_noise=0.5, min_snr_gamma=5, **sizes)
    seen = {}
    module.forward = lambda x, timesteps, condition: seen.update(x=x, timesteps=timesteps) or torch.zeros_like(x)
    tensors = {"latents": torch.zeros(4000, 4, 8, 8), "hidden": torch.zeros(4000, 2, 8)}
    loss = module.loss(Batch(tensors, Plan([], []), torch.arange(4000)))["loss"]
    alpha_bar = module.alpha_bars[seen["timesteps"]]
    noise = seen["x"] / (1 - alpha_bar).sqrt().view(-1, 1, 1, 1)
    assert (seen["timesteps"].min(), seen["timesteps"].max()) == (0, 999)
    assert noise.mean((2, 3)).var() == pytest.approx(0.25 + 1 / 64, rel=0.05)
    torch.testing.assert_close(loss, noise.square().mean((1, 2, 3)) * (5 * (1 - alpha_bar) / alpha_bar).clamp(max=1))


def test_another_recipes_weights_are_refused(trained, captioned, tmp_path):
    assert "belongs to the recipe maskdit" in refusal(
        train_text, "latent_unet", tmp_path / "a", captioned, f"init_from={trained}"
    )
    assert "recipe: maskdit there" in refusal(
        train_text, "latent_unet", shutil.copytree(trained, tmp_path / "b"), captioned
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_recipe_alone_learns_to_follow_its_prompt(tmp_path, recipe):
    command("train", f"recipe={recipe}", f"run_dir={tmp_path}")
    module = load_model(tmp_path)
    pictures = module.pictures(range(200), module.sampling(prompts=[f"the digit {name}" for name in DIGIT_NAMES]))
    drawn = torch.nn.functional.avg_pool2d(pictures.float().mean(1), 2).flatten(1) * (16 / 255)
    digits = load_digits()
    agreement = SVC(gamma=0.001).fit(digits.data, digits.target).score(drawn, np.arange(200) % 10)
    print(recipe, "agreement:", agreement)
    assert agreement >= 0.7
