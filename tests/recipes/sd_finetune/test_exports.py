"""Stock diffusers loads each export and draws our picture from the same noise."""

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, StableDiffusionPipeline, StableDiffusionXLPipeline
from PIL import Image
from safetensors.torch import load_file

from lightning_diffusion import load_model
from lightning_diffusion.models.pretrained import locate
from tests.running import assert_same_run, command, refusal, train_text

LORA = ["model.rank=4", "model.alpha=10", "model.train_text_encoder=true", "optimizer.lr=0.01", "callbacks.ema=null"]
FORMATS = {
    "none": ["diffusers", "single_file"],
    "lora": ["diffusers", "single_file", "diffusers_lora", "kohya"],
    "dora": ["diffusers", "diffusers_lora"],
}


@pytest.fixture(scope="module")
def runs(captioned, tmp_path_factory):
    folders = {}

    def run(base, adapter):
        if (base, adapter) not in folders:
            words = [f"model.pretrained={base}", f"model.adapter={adapter}", *(LORA if adapter != "none" else [])]
            folders[base, adapter] = train_text("sd_finetune", tmp_path_factory.mktemp("run"), captioned, *words)
        return folders[base, adapter]

    return run


def draw(pipeline, output="latent"):
    options = {"num_inference_steps": 4, "guidance_scale": 3, "height": 16, "width": 24, "output_type": output}
    return pipeline("digit seven", generator=torch.Generator().manual_seed(9), **options).images[0]


@pytest.mark.slow
@pytest.mark.parametrize("base", ["miniature", "miniature-xl"])
@pytest.mark.parametrize(("adapter", "format"), [(a, format) for a, formats in FORMATS.items() for format in formats])
def test_stock_diffusers_draws_our_picture(runs, tmp_path, base, adapter, format):
    run = runs(base, adapter)
    out = tmp_path / ("export.safetensors" if format in ("kohya", "single_file") else "export")
    command("export", f"checkpoint={run}", f"format={format}", f"out={out}")
    for decode in ("true", "false"):
        words = ["seeds=9", "prompt=digit seven", "steps=4", "width=24", f"decode={decode}"]
        command("sample", f"checkpoint={run}", f"out={tmp_path}", *words)
    ours = np.load(tmp_path / "000009.npy")

    pipeline = DiffusionPipeline.from_pretrained(locate(base))
    assert np.abs(draw(pipeline).numpy() - ours).max() > 0.05 * np.abs(ours).max()  # training has changed it
    if format == "diffusers":
        pipeline = DiffusionPipeline.from_pretrained(out)
    elif format == "single_file":
        pipeline = type(pipeline).from_single_file(str(out), config=locate(base))
    else:
        pipeline.load_lora_weights(out)
    np.testing.assert_allclose(draw(pipeline), ours, atol=1e-4 * np.abs(ours).max())
    np.testing.assert_allclose(np.asarray(draw(pipeline, "pil"), int), Image.open(tmp_path / "000009.png"), atol=1)


def test_kohya_files_have_the_true_alpha_and_no_dora(runs, tmp_path):
    command("export", f"checkpoint={runs('miniature', 'lora')}", "format=kohya", f"out={tmp_path / 'a.safetensors'}")
    assert {float(t) for name, t in load_file(tmp_path / "a.safetensors").items() if name.endswith(".alpha")} == {10}
    assert "DoRA" in refusal(
        command, "export", f"checkpoint={runs('miniature', 'dora')}", "format=kohya", f"out={tmp_path / 'b'}"
    )
    assert "need a run with model.adapter=lora" in refusal(
        command, "export", f"checkpoint={runs('miniature', 'none')}", "format=kohya", f"out={tmp_path / 'b'}"
    )


@pytest.mark.slow
def test_an_overridden_prediction_type_reaches_exports_and_comes_back_from_a_single_file(captioned, tmp_path):
    words = ["model.pretrained=miniature-xl", "model.prediction_type=v_prediction", "model.zero_terminal_snr=true"]
    run = train_text("sd_finetune", tmp_path / "run", captioned, *words)
    for format, name in (("diffusers", "folder"), ("single_file", "file.safetensors")):
        command("export", f"checkpoint={run}", f"format={format}", f"out={tmp_path / name}")
    schedule = StableDiffusionXLPipeline.from_pretrained(tmp_path / "folder").scheduler.config
    assert (schedule.prediction_type, schedule.rescale_betas_zero_snr) == ("v_prediction", True)
    assert {"v_pred", "ztsnr"} <= load_file(tmp_path / "file.safetensors").keys()

    single = [f"model.pretrained={tmp_path / 'file.safetensors'}", "model.single_file_config=miniature-xl"]
    from_file = train_text("sd_finetune", tmp_path / "from-file", captioned, *single)
    assert ((objective := load_model(from_file).objective).prediction, objective.alpha_bars[-1]) == ("v_prediction", 0)
    assert_same_run(
        from_file,
        train_text("sd_finetune", tmp_path / "from-folder", captioned, f"model.pretrained={tmp_path / 'folder'}"),
    )


@pytest.mark.slow
def test_a_ckpt_file_and_a_folder_of_fp16_files_load(runs, captioned, tmp_path):
    command(
        "export", f"checkpoint={runs('miniature', 'none')}", "format=single_file", f"out={tmp_path / 'a.safetensors'}"
    )
    torch.save({"state_dict": load_file(tmp_path / "a.safetensors")}, tmp_path / "a.ckpt")
    StableDiffusionPipeline.from_pretrained(locate("miniature")).to(torch.float16).save_pretrained(
        tmp_path / "half", variant="fp16"
    )
    words = ["model.adapter=lora", "model.single_file_config=miniature", "trainer.max_steps=1"]
    for name, wanted in (
        ("a.ckpt", load_model(runs("miniature", "none"))),
        ("half", load_model(runs("miniature", "lora"))),
    ):
        module = load_model(
            train_text(
                "sd_finetune", tmp_path / f"run-{name}", captioned, f"model.pretrained={tmp_path / name}", *words
            )
        )
        torch.testing.assert_close(module.model.conv_in.weight, wanted.model.conv_in.weight, atol=1e-4, rtol=0)
