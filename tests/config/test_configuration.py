import random

import pytest
import torch

from lightning_diffusion import UserError
from lightning_diffusion.config.arguments import to_overrides
from lightning_diffusion.config.build import build
from lightning_diffusion.config.compose import compose
from lightning_diffusion.config.seeds import parse_seeds
from lightning_diffusion.training.module import DiffusionModule
from tests.running import command, configuration, refusal

PUBLISHED = {
    # side, mask ratio, batch, GPUs, rate, steps, precision
    "maskdit_imagenet256": (32, 0.5, 128, 8, 1e-4, 2_000_000, "16-mixed"),
    "maskdit_imagenet256_finetune": (32, 0, 64, 8, 5e-5, 100_000, "32-true"),
    "maskdit_imagenet512": (64, 0.5, 32, 32, 1e-4, 2_000_000, "16-mixed"),
    "maskdit_imagenet512_finetune": (64, 0, 16, 32, 5e-5, 50_000, "32-true"),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_experiments_are_the_published_configurations(name):
    config = configuration(f"experiment={name}", "data.root=x", "init_from=y")
    with torch.device("meta"):
        module = build(config["model"], DiffusionModule, "model")
    shape, batch, trainer = module.shape, config["data"]["batch_size"], config["trainer"]
    assert (shape.width, shape.depth, shape.patch, shape.channels, shape.classes) == (1152, 28, 2, 4, 1000)
    assert PUBLISHED[name] == (
        *(shape.resolution, module.mask_ratio(0), batch, config["published_batch_size"] / batch),
        *(config["optimizer"]["lr"], trainer["max_steps"], trainer["precision"]),
    )
    assert (config["callbacks"]["ema"]["decay"], config["callbacks"]["ema"]["warmup"]) == (0.9999, False)
    assert (config["schedule"]["warmup_steps"], config["sample"]["steps"]) == (0, 40)
    assert config["run_dir"].endswith(f"runs/{name}")


def test_the_fast_imagenet_experiment_builds_without_a_download():
    config = configuration("experiment=maskdit_imagenet256_fast", "data.root=x")
    with torch.device("meta"):
        module = build(config["model"], DiffusionModule, "model")
    assert (module.span, module.hparams["repa_block"], module.projector[-1].out_features) == (range(2, 25), 7, 768)
    assert sum(parameter.numel() for parameter in module.model.parameters()) == pytest.approx(675e6, rel=0.005)


@pytest.mark.parametrize(
    ("recipe", "section", "key"),
    [
        ("maskdit", "model", "label_dropout"),
        ("latent_unet", "data", "caption_dropout"),
        ("sd_finetune", "data", "caption_dropout"),
        ("osufusion", "model", "context_dropout"),
    ],
)
def test_condition_dropout_and_the_recipes_own_name_for_it_both_work(recipe, section, key):
    for name in ("condition_dropout", f"{section}.{key}"):
        assert configuration(f"recipe={recipe}", f"{name}=0.3")[section][key] == 0.3


def test_a_config_dir_adds_experiments_and_cannot_shadow_ours(tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    (path := tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\ndefaults: [sd15_lora]\nseed: 71")
    words = ["train", f"--config-dir={tmp_path}", "--cfg"]
    command(*words, "experiment=mine")
    assert {"seed: 71", "recipe: sd_finetune"} <= set(capsys.readouterr().out.splitlines())
    assert "Did you mean mine?" in refusal(command, *words, "experiment=mien")
    assert "no experiment named" in refusal(command, "train", "experiment=mine")
    path.write_text("seed: [")
    assert "not valid YAML" in refusal(command, *words, "experiment=mine")
    path.rename(path.with_stem("sd15_lora"))
    assert "Rename it" in refusal(command, *words)


@pytest.mark.slow
def test_any_text_arrives_as_typed():
    pieces, draw = [*"\\'\"${}[](),=:?*# é猫\n0a", "${seed}", "???", "\\${"], random.Random(0)
    texts = ["007", "1e3", "true", "???", *("".join(draw.choices(pieces, k=draw.randint(1, 8))) for _ in range(25))]
    for text in texts:
        config = compose("train", to_overrides(["recipe=maskdit", f"run_dir={text}"]))
        assert config["run_dir"] == config["logger"]["tensorboard"]["save_dir"] == text


@pytest.mark.parametrize(
    ("text", "seeds"),
    [
        (7, [7]),
        ("007", [7]),
        ("0-3", [0, 1, 2, 3]),
        ("[5, 1,10 - 11]", [5, 1, 10, 11]),
        ("3 1;1–2", [3, 1, 2]),
        ([4, "6-7"], [4, 6, 7]),
    ],
)
def test_seed_lists(text, seeds):
    assert parse_seeds(text) == seeds


@pytest.mark.parametrize("text", ["", "[]", "-1", "5-2", "1-2-3", "x", "1.5", "0-99999999999999", "9" * 5000])
def test_bad_seed_lists(text):
    with pytest.raises(UserError, match="seeds"):
        parse_seeds(text)
