"""What both text-to-image recipes must do, beyond the conformance suite."""

import gc
import json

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
from lightning_diffusion.data.labelled.digits import DIGIT_NAMES
from lightning_diffusion.data.stream import Batch, BatchPlan
from tests.running import (
    checkpoint,
    command,
    refusal,
    series,
    train_text,
)

RECIPES = ["latent_unet", "sd_finetune"]


class CountEncoders(Callback):
    counts = ()

    def on_train_batch_start(self, *args):
        gc.collect()
        CountEncoders.counts += (sum(type(thing) in (AutoencoderKL, CLIPTextModel) for thing in gc.get_objects()),)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_encoders_leave_memory_during_training(captioned, tmp_path, recipe):
    CountEncoders.counts = ()
    CountEncoders().on_train_batch_start()
    watcher = f"+callbacks.count={{_target_:{__name__}.CountEncoders}}"
    train_text(recipe, tmp_path, captioned, watcher, "eval_every=1", "trainer.max_steps=2")
    before, *during = CountEncoders.counts
    assert during == [before] * 2


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_prompts_arrive_as_typed_and_pictures_take_any_shape(captioned, tiny_dinov2, tmp_path, recipe):
    run, prompt = train_text(recipe, tmp_path / "run", captioned), "a, b=[c] 'é' ${d} (e:1.2)"
    words = ["sample", f"checkpoint={run}", f"prompt={prompt}", "negative_prompt=", "width=24", "steps=3"]
    command(*words, f"out={tmp_path / 'one'}", "seeds=3")
    one = Image.open(tmp_path / "one" / "000003.png")
    assert (one.info["prompt"], one.size) == (prompt, (24, 16))
    assert "multiple of 2" in refusal(command, *words, "width=15")
    command("evaluate", f"checkpoint={run}", "seeds=0-3", f"out={tmp_path / 'score.json'}", *tiny_dinov2)
    assert json.loads((tmp_path / "score.json").read_text())["reference_count"] == 12


@pytest.mark.slow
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
    loss = module.loss(Batch(tensors, BatchPlan([], []), torch.arange(4000)))["loss"]
    alpha_bar = module.objective.alpha_bars[seen["timesteps"]]
    noise = seen["x"] / (1 - alpha_bar).sqrt().view(-1, 1, 1, 1)
    assert (seen["timesteps"].min(), seen["timesteps"].max()) == (0, 999)
    assert noise.mean((2, 3)).var() == pytest.approx(0.25 + 1 / 64, rel=0.05)
    torch.testing.assert_close(loss, noise.square().mean((1, 2, 3)) * (5 * (1 - alpha_bar) / alpha_bar).clamp(max=1))


@pytest.mark.quality
@pytest.mark.parametrize("recipe", [*RECIPES, "flow_finetune", "flow_finetune model.quantize=int8"])
def test_the_recipe_alone_learns_to_follow_its_prompt(tmp_path, recipe):
    command("train", *f"recipe={recipe}".split(), f"run_dir={tmp_path}")
    module = load_model(tmp_path)
    pictures = module.pictures(range(200), module.sampling(prompts=[f"the digit {name}" for name in DIGIT_NAMES]))
    drawn = torch.nn.functional.adaptive_avg_pool2d(pictures.float().mean(1), 8).flatten(1) * (16 / 255)
    digits = load_digits()
    agreement = SVC(gamma=0.001).fit(digits.data, digits.target).score(drawn, np.arange(200) % 10)
    print(recipe, "agreement:", agreement)
    assert agreement >= 0.7


@pytest.mark.slow
def test_a_run_at_several_resolutions_counts_each_tag_once_and_can_be_evaluated(captioned, tiny_dinov2, tmp_path):
    runs = [
        train_text("flow_finetune", tmp_path / name, captioned, f"data.resolution={sides}", "trainer.max_steps=1")
        for name, sides in {"one": "32", "two": "[16,32]"}.items()
    ]
    assert checkpoint(runs[0])["notes"]["tags"] == checkpoint(runs[1])["notes"]["tags"] != {}
    command("evaluate", f"checkpoint={runs[1]}", "seeds=0-3", *tiny_dinov2, f"out={tmp_path / 'score.json'}")
    assert "fd_dinov2" in (tmp_path / "score.json").read_text()
