"""The training adapter, output preservation and the distribution of training times."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy import stats

from lightning_diffusion import FlowFinetuneModule, load_model
from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys
from lightning_diffusion.models.adapters.lora import set_strength
from tests.recipes.flow_finetune.parts import NAMES, assert_same_picture, draw, folder_of, ours, stock, train_flow
from tests.running import checkpoint, command, planned, refusal, series, train_text

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def adapter_and_merged_base(seed=0):
    """A LoRA of rank 2 and alpha 4, with a layer that the run's own does not adapt, and the base with it merged."""
    state, random, lora = load_file(Path(folder_of("zimage"), WEIGHTS)), torch.Generator().manual_seed(seed), {}
    for layer in ("layers.0.attention.to_q", "layers.1.feed_forward.w2", "layers.2.adaLN_modulation.0"):
        rows, columns = state[f"{layer}.weight"].shape
        down, up = 0.2 * torch.randn(2, columns, generator=random), 0.2 * torch.randn(rows, 2, generator=random)
        state[f"{layer}.weight"] += 2 * up @ down
        own = {"lora_A.weight": down, "lora_B.weight": up, "alpha": torch.tensor(4.0)}
        lora.update({f"diffusion_model.{layer}.{role}": tensor for role, tensor in own.items()})
    save_file(lora, "helper.safetensors")
    save_file(state, shutil.copytree(folder_of("zimage"), Path("merged"), dirs_exist_ok=True) / WEIGHTS)


@pytest.mark.slow
def test_a_training_adapter_acts_on_the_loss_and_on_nothing_else(captioned):
    adapter_and_merged_base()
    same = "model.half_precision_base=false", "compile=false", "data.num_workers=0", "optimizer.lr=1e-2", "eval_every=4"
    same += ("activation_checkpointing=true",)
    plain = f"model.pretrained={folder_of('zimage')}", *same
    helped = train_flow(Path("helped"), captioned, "zimage", *plain, "model.training_adapter=helper.safetensors")
    merged = train_flow(Path("on_merged"), captioned, "zimage", *same, "model.pretrained=merged")
    alone = train_flow(Path("alone"), captioned, "zimage", *plain)
    assert series(helped) == pytest.approx(series(merged), rel=1e-4)
    assert series(helped)[1] != pytest.approx(series(alone)[1], rel=1e-3)
    first = [Image.open(run / "previews" / "samples-00000000.png").tobytes() for run in (helped, alone, merged)]
    assert first[0] == first[1] != first[2]
    assert checkpoint(helped)["state_dict"].keys() == checkpoint(alone)["state_dict"].keys()

    adapter_and_merged_base(seed=1)
    assert "other weights" in refusal(command, "train", "run_dir=helped", "trainer.max_steps=5")
    Path("helper.safetensors").unlink()
    command("export", "checkpoint=helped", "out=lora.safetensors")
    command("sample", "checkpoint=lora.safetensors", "seeds=0")
    assert load_model("lora.safetensors").hparams.training_adapter is None


def test_a_distilled_base_is_refused_without_a_training_adapter(captioned):
    message = refusal(train_flow, Path("run"), captioned, "zimage", "model.distilled=true")
    assert "model.training_adapter=ostris/zimage" in message and "Tongyi-MAI/Z-Image" in message
    train_flow(Path("run"), captioned, "zimage", "model.distilled=true", "model.training_adapter=none")


def test_a_training_adapter_for_another_base_is_refused_before_anything_is_written(captioned):
    adapter_and_merged_base()
    words = Path("run"), captioned, "flux2"
    assert "is not a LoRA for" in refusal(train_flow, *words, "model.training_adapter=helper.safetensors")
    assert "is no file" in refusal(train_flow, *words, "model.training_adapter=gone.safetensors")
    assert not Path("run").exists()


@pytest.mark.slow
def test_plan_counts_a_training_adapter(tmp_path):
    plain, turbo = (planned(tmp_path, f"experiment=zimage_{kind}", "card=h100") for kind in ("lora", "turbo_lora"))
    assert 0.2 < turbo["peak_memory_gib"] - plain["peak_memory_gib"] < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("flow_finetune", "data.resolution=32"),
        ("flow_finetune", "data.resolution=32 model.adapter=lokr trainer.precision=bf16-mixed data.shuffle_tags=true"),
        ("sd_finetune", "model.adapter=dora data.shuffle_tags=true"),
    ],
)
def test_output_preservation_starts_at_zero_and_holds_other_prompts_in_place(captioned, recipe, words):
    words = [*words.split(), "data.trigger=sks", "model.rank=4", "trainer.max_steps=40", "optimizer.lr=5e-3"]
    words += ["callbacks.ema=null", "condition_dropout=0"]
    free = train_text(recipe, Path("free"), captioned, *words)
    held = train_text(recipe, Path("held"), captioned, *words, "data.class_word=dog", "model.preservation_weight=4")
    assert series(held, "train/preservation")[1] == pytest.approx(0, abs=1e-10)
    assert series(held, "train/preservation")[40] > 0
    assert series(held, "train/instance")[1] == pytest.approx(series(free)[1])

    def drift(run):
        module = load_model(run)
        sampling = module.sampling(prompt="dog, red", steps=4, guidance=1)
        trained = module.generate(range(8), sampling)
        set_strength(module, 0)
        return (trained - module.generate(range(8), sampling)).square().mean()

    assert drift(held) < drift(free) / 2


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("data.class_word=dog", "data.trigger"),
        ("data.class_word=dog data.trigger=sks model.preservation_weight=0", "preservation_weight"),
        ("model.preservation_weight=1 model.adapter=none", "needs an adapter"),
        ("model.time_range=[0.8,0.2]", "time_range"),
        ("model.time_distribution=uniform model.time_deviation=2", "time_deviation"),
    ],
)
def test_settings_without_a_meaning_are_refused(captioned, words, reason):
    assert reason in refusal(train_flow, Path("run"), captioned, "flux2", *words.split())


@pytest.mark.parametrize(
    ("distribution", "deviation"), [("logit_normal", 1.0), ("logit_normal", 1.7), ("uniform", 1.0)]
)
def test_training_times_follow_their_formula(distribution, deviation):
    keys = {"time_distribution": distribution, "time_deviation": deviation, "time_range": (0.2, 0.9)}
    objective, zeros = FlowFinetuneModule(mu=math.log(3), **keys).objective, torch.zeros(20_000, 1, 1, 1)
    times = objective.noised(zeros, zeros, ExampleRandom(example_keys(0, "test", torch.arange(20_000)))).time.double()
    unscaled = (times - 0.2) / 0.7
    unshifted = unscaled / (3 - 2 * unscaled)
    drawn, law = (unshifted, "uniform") if distribution == "uniform" else (unshifted.logit() / deviation, "norm")
    assert stats.kstest(drawn, law).statistic < 0.015  # A deviation that is 10% off gives 0.023.


@pytest.mark.slow
@pytest.mark.parametrize("family", NAMES)
def test_a_transformer_from_scratch_learns_and_its_pipeline_draws_our_picture(captioned, family):
    depth = {"n_layers" if family == "zimage" else "num_layers": 2}
    words = [f"model.family={family}", f"model.from_scratch={{{min(depth)}:2}}", "data.resolution=32", "log_every=30"]
    words += [
        f"model.pretrained={folder_of(family)}",
        "optimizer.lr=3e-3",
        "trainer.max_steps=60",
        "callbacks.ema=null",
    ]
    run = train_text("flow_finetune", Path("run"), captioned, *words)
    assert series(run)[60] < series(run)[30] and all(
        name.startswith("model.") for name in checkpoint(run)["state_dict"]
    )
    command("export", "checkpoint=run", "format=diffusers", "out=pipeline")
    pipeline = stock(family, "pipeline")
    assert depth.items() <= pipeline.transformer.config.items()
    assert_same_picture(ours(load_model(run)), draw(pipeline, family))
