import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from diffusers import UNet2DConditionModel
from lightning import Trainer
from safetensors.torch import load_file, save_file

from lightning_diffusion import EMA, SDFinetuneData, SDFinetuneModule
from lightning_diffusion.config.compose import compose
from lightning_diffusion.models.pretrained import locate
from tests.conftest import unavailable
from tests.running import assert_same_run, checkpoint, refusal, series, train_text


def train(folder, data, *words):
    return train_text("sd_finetune", folder, data, *words)


@pytest.mark.parametrize("adapter", ["lora", "dora"])
def test_the_base_is_bit_identical_after_training(captioned, adapter):
    module = SDFinetuneModule(adapter=adapter, rank=2, train_text_encoder=True)
    start = {name: parameter.clone() for name, parameter in module.named_parameters()}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    Trainer(max_steps=3, callbacks=[EMA()], **quiet).fit(module, datamodule=SDFinetuneData(captioned, batch_size=4))
    changed = {name for name, parameter in module.named_parameters() if not torch.equal(parameter, start[name])}
    assert changed == {name for name in start if "lora_" in name}
    base = {name.replace(".base_layer", ""): t for name, t in module.model.state_dict().items() if "lora_" not in name}
    wanted = UNet2DConditionModel.from_pretrained(locate("miniature"), subfolder="unet").state_dict()
    torch.testing.assert_close(base, dict(wanted), rtol=0, atol=0)


def test_a_lora_checkpoints_size_follows_the_adapter(captioned, tmp_path):
    sizes, counts = [], []
    for rank in (1, 9):
        run = train(tmp_path / str(rank), captioned, "model.adapter=lora", f"model.rank={rank}")
        weights = checkpoint(run)["state_dict"]
        assert all("lora_" in name for name in weights)
        sizes.append((run / "checkpoints" / "last.ckpt").stat().st_size)
        counts.append(sum(tensor.numel() for tensor in weights.values()))
    # Four bytes each for the weight, its average and two moments.
    assert sizes[1] - sizes[0] == pytest.approx(16 * (counts[1] - counts[0]), rel=0.02)
    assert sizes[0] < (Path(locate("miniature")) / "unet" / "diffusion_pytorch_model.safetensors").stat().st_size / 4


@pytest.mark.slow
def test_prior_preservation_adds_a_weighted_term_and_draws_what_is_missing(captioned, tmp_path, capsys):
    (tmp_path / "class").mkdir()
    shutil.copy(captioned / "01.png", tmp_path / "class")
    words = [
        f"data.prior_root={tmp_path / 'class'}",
        "data.class_prompt=a thing",
        "data.prior_count=3",
        "data.buckets=true",
    ]
    run = train(tmp_path / "run", captioned, *words, "model.prior_loss_weight=0.5")
    assert "Using 3 class pictures" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "class").iterdir()] == ["01.png"]
    instance, prior = series(run, "train/instance"), series(run, "train/prior")
    assert series(run) == pytest.approx({step: instance[step] + 0.5 * prior[step] for step in instance})
    assert instance[1] == pytest.approx(series(train(tmp_path / "plain", captioned, "data.buckets=true"))[1])
    words += ["model.prior_loss_weight=0.5", "sample.steps=3"]  # It would draw other class pictures.
    assert "sample.steps: 2 there, 3 now" in refusal(train, run, captioned, *words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.adapter=lora model.targets=[to_q,to_kk]", "Did you mean to_k?"),
        ("model.pretrained=./nowhere", "model.pretrained"),
        ("data.resolution=15", "15 must be a multiple of 2"),
        ("data.buckets=true data.bucket_min=32", "data.bucket_min"),
        ("model.pretrained=miniature-xl model.zero_terminal_snr=true", "v_prediction"),
        ("data.bucket=true", "Did you mean buckets?"),
    ],
)
def test_mistakes(captioned, tmp_path, words, message):
    assert message in refusal(train, tmp_path, captioned, *words.split())


def test_a_base_with_missing_weights_is_refused(captioned, tmp_path):
    path = shutil.copytree(locate("miniature"), tmp_path / "base") / "text_encoder" / "model.safetensors"
    save_file(
        {name: t for name, t in load_file(path).items() if "final_layer_norm" not in name}, path, {"format": "pt"}
    )
    assert "lacks these weights" in refusal(train, tmp_path / "run", captioned, f"model.pretrained={tmp_path / 'base'}")


@pytest.mark.slow
def test_the_8_bit_optimizer_learns_and_resumes(captioned, tmp_path):
    if not find_spec("bitsandbytes"):
        unavailable("the 8bit extra is not installed")
    whole = train(tmp_path / "whole", captioned, "optimizer=adamw8bit")
    assert series(whole) == pytest.approx(series(train(tmp_path / "full", captioned)), rel=0.02)
    train(tmp_path / "parts", captioned, "optimizer=adamw8bit", "trainer.max_steps=2")
    assert_same_run(train(tmp_path / "parts", captioned, "optimizer=adamw8bit"), whole)
    sizes = [(tmp_path / name / "checkpoints" / "last.ckpt").stat().st_size for name in ("whole", "full")]
    assert sizes[0] < 0.85 * sizes[1]
    changed = ["optimizer.betas=[0.5,0.6]", "allow_changes=[optimizer.betas]", "trainer.max_steps=5"]
    (group,) = checkpoint(train(whole, captioned, "optimizer=adamw8bit", *changed))["optimizer_states"][0][
        "param_groups"
    ]
    assert tuple(group["betas"]) == (0.5, 0.6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sd21_original", "sd15_lora", "sdxl_lora"])
def test_experiments_run_on_a_miniature(captioned, tmp_path, name):
    assert "/" in compose("train", [f"experiment={name}"])["model"]["pretrained"]
    base = "miniature-xl" if "xl" in name else "miniature"
    run = train(tmp_path, captioned, f"experiment={name}", f"model.pretrained={base}")
    assert checkpoint(run)["global_step"] == (3 if name == "sd21_original" else 4)  # one pass over 12 pictures
    assert any("lora_" in key for key in checkpoint(run)["state_dict"]) == ("lora" in name)


@pytest.mark.slow
def test_other_class_pictures_or_another_autoencoder_do_not_resume(captioned, tiny_autoencoder, tmp_path):
    prior = f"data.prior_root={shutil.copytree(captioned, tmp_path / 'class')}"
    run = train(tmp_path / "run", captioned, prior, "trainer.max_steps=1")
    assert "model.autoencoder: None there" in refusal(train, run, captioned, prior, "model.autoencoder=miniature")
    assert "another shape" in refusal(train, run, captioned, prior, f"model.autoencoder={tiny_autoencoder}")
    (tmp_path / "class" / "00.png").unlink()
    assert "11 class pictures" in refusal(train, run, captioned, prior)


def test_the_miniatures_rate_on_another_model_draws_a_warning(captioned, tmp_path, capsys):
    for rate, warned in ((2e-3, True), (1e-4, False)):
        words = [f"model.pretrained={locate('miniature')}", f"optimizer.lr={rate}", "trainer.max_steps=1"]
        train(tmp_path / str(rate), captioned, *words)
        assert ("can ruin" in capsys.readouterr().err) == warned
