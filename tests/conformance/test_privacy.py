"""No export holds a caption or a local path, unless it is asked for."""

import json
import shutil

import pytest
from safetensors import safe_open

from lightning_diffusion import load_model
from lightning_diffusion.models.tiny.flow_transformers import flow_miniature
from tests.conformance.recipes import SHORT
from tests.running import MINIATURE_ENCODERS, TINY, command, files_of, refusal

CAPTION, FOLDER = "zebracorn", "hushhush"
ENDINGS = {"diffusers": "", "peft": "", "original": ".pt"}


@pytest.fixture
def private(request, captioned, bases, tmp_path):
    """Copies a fixture or a base into a folder with a private name, and gives the captions a private word."""

    def private(name):
        source = bases(name) if name in ("sd", "sdxl", "flux2", "zimage") else request.getfixturevalue(name)
        copy = shutil.copytree(source, tmp_path / FOLDER / f"{FOLDER}-{name}", dirs_exist_ok=True)
        for path in copy.glob("*.txt") if name == "captioned" else ():
            path.write_text(f"{CAPTION}, one")
        return copy

    return private


def runs(private, request, tmp_path):
    text, small = f"data.root={private('captioned')}", "data.resolution=64 data.num_workers=0 model.rank=1"

    def maskdit():
        source = [f"source={private('photos')}", f"model.autoencoder={private('tiny_autoencoder')}"]
        command("prepare", "recipe=maskdit", *source, "data.resolution=16", f"out={tmp_path / FOLDER / 'latents'}")
        teacher = f"model.repa_weight=0.5 model.repa_hidden=4 model.repa_teacher={private('tiny_teacher')}"
        return f"{' '.join(TINY)} data.root={tmp_path / FOLDER / 'latents'} {teacher}"

    def ultratex(stage):
        base = shutil.copytree(flow_miniature("flux2", "Flux2Transformer2DModel"), tmp_path / FOLDER / FOLDER)
        words = f"recipe=ultratex model.backbone=flux2 model.pretrained={base} data.root={private('assets')}"
        return f"{words} data.resolution=32 data.num_workers=0 {stage}"

    song = private("songs") / "set 3" / "song.wav"
    return {
        "maskdit": maskdit,
        "latent_unet": lambda: (
            f"recipe=latent_unet {text} model.autoencoder={private('sd')} model.text_encoder={private('sd')}"
        ),
        "custom_pipeline": lambda: (
            f"recipe=latent_unet {text} {MINIATURE_ENCODERS[1]} model.autoencoder={private('tiny_autoencoder')}"
        ),
        "sd_finetune": lambda: (
            f"recipe=sd_finetune {text} {small} model.pretrained={private('sdxl')} sample.prompt={CAPTION}"
        ),
        "flow_finetune": lambda: f"recipe=flow_finetune {text} {small} model.pretrained={private('flux2')}",
        "ultratex": lambda: ultratex(f"model.rank=1 sample.prompt={CAPTION}"),
        "decoder": lambda: ultratex("stage=decoder"),
        "osufusion": lambda: (
            f"recipe=osufusion data.root={private('maps')} model.pretrained={private('mapper')} "
            f"model.rank=1 sample.title={CAPTION} sample.audio={shutil.copy(song, song.parents[1])}"
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["maskdit", "latent_unet", "custom_pipeline", "sd_finetune", "flow_finetune", "ultratex", "decoder", "osufusion"],
)
def test_no_byte_of_any_format_has_a_caption_or_a_folders_name(name, private, request, tmp_path):
    run, words = tmp_path / FOLDER / "run", runs(private, request, tmp_path)[name]().split()
    command("train", *SHORT.split(), *words, f"run_dir={run}", "trainer.max_steps=1")
    assert FOLDER.encode() in (run / "checkpoints" / "last.ckpt").read_bytes()
    for kind in load_model(run).exporters():
        out = tmp_path / "exports" / f"{kind}{ENDINGS.get(kind, '.safetensors')}"
        command("export", f"checkpoint={run}", f"format={kind}", f"out={out}")
    secrets = [word.encode() for word in (CAPTION, FOLDER, tmp_path.parent.name, "lightning_diffusion/miniature")]
    files = files_of(tmp_path / "exports")
    assert [(file, word) for file, data in files.items() for word in secrets if word in data] == []
    assert len(files) > 1
    load_model(tmp_path / "exports" / "safetensors.safetensors")  # Its maker's cache knows the paths.


@pytest.mark.slow
def test_captions_on_request_and_a_local_base_on_another_machine(private, tmp_path, monkeypatch):
    base, run, out = private("sd"), tmp_path / "run", tmp_path / "out.safetensors"
    words = [f"data.root={private('captioned')}", f"model.pretrained={base}", "data.num_workers=0", "sample.steps=1"]
    command("train", "recipe=sd_finetune", *SHORT.split(), *words, f"run_dir={run}", "trainer.max_steps=1")
    command("export", f"checkpoint={run}", "format=kohya", f"out={out}", "captions=true")
    with safe_open(out, "pt") as file:
        assert json.loads(file.metadata()["ss_tag_frequency"]) == {"dataset": {CAPTION: 12, "one": 12}}
    command("export", f"checkpoint={run}", f"out={out}", "captions=true", "overwrite=true")
    assert load_model(out).sampling().prompts == [f"{CAPTION}, one"] and FOLDER.encode() not in out.read_bytes()

    monkeypatch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path / "their cache"))
    sample = ["sample", f"checkpoint={out}", f"out={tmp_path / 'samples'}", "seeds=0"]
    assert "Give model.pretrained=..." in refusal(command, *sample)
    command(*sample, f"model.pretrained={base}")
