"""Each mistake ends with a short message that names its key, before anything is written."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

from lightning_diffusion import EMA
from lightning_diffusion.commands.cli import VERBS
from lightning_diffusion.config.arguments import as_argument, to_overrides
from lightning_diffusion.config.build import build
from lightning_diffusion.config.compose import compose
from tests.running import command, configuration, refusal, series, train, train_text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("recipe=maskdt", "Did you mean maskdit?"),
        ("experiment=maskdit_imagenet265", "Did you mean maskdit_imagenet256?"),
        ("recipe=sd15_lora", "Did you mean experiment=sd15_lora?"),
        ("experiment=ultratex", "Did you mean recipe=ultratex?"),
        ("max_steps=3", "Did you mean trainer.max_steps?"),
        ("lr=1e-3", "Did you mean optimizer.lr?"),
        ("model._target_=elsewhere.Module", "PYTHONPATH"),
        ("data.batchsize=4", "Did you mean data.batch_size?"),
        ("+model.widht=4", "Did you mean model.width?"),
        ("trainer.max_step=4", "Did you mean max_steps?"),
        ("trainer.val_check_interval=5", "Use eval_every"),
        ("trainer.precision=half", "trainer.precision=half"),
        ("trainer.accelerator=tpu", "trainer.accelerator=tpu"),
        ("trainer.accumulate_grad_batches=0", "trainer.accumulate_grad_batches=0"),
        ("trainer.devices=0", "devices"),
        ("data.batch_size=0", "data.batch_size=0"),
        ("data.batch_size=many", "data.batch_size=many"),
        ("data.resolution=-8", "data.resolution=-8"),
        ("data.resolution=9", "model.patch=2 does not divide"),
        ("data.root=nowhere", "nowhere does not exist"),
        ("data.root=", "data.root is empty"),
        ("data.val_size=5000", "data.val_size=5000"),
        ("model.heads=3", "model.heads=3"),
        ("model.classes=4", "model.classes=4"),
        ("model.preset=DiT-XXL/2", "Did you mean DiT-XL/2?"),
        ("model.mask_schedule=cos4", "cosine4"),
        ("model.mask_ratio=1", "model.mask_ratio=1"),
        ("optimizer.lr=-1", "learning rate"),
        ("optimizer.lr=fast", "optimizer.lr=fast"),
        ("optimizer.lr=1,2", "-m"),
        ("callbacks.ema.decay=2", "callbacks.ema.decay=2"),
        ("sample.steps=1", "sample.steps=1"),
        ("save_every=-1", "save_every=-1"),
        ("compile=inducter", "Did you mean inductor?"),
        ("init_from=nowhere", "nowhere does not exist"),
        ("maskdit", "key=value"),
        ("data=photos", "data.root="),
        ("schedule=cosine", "schedule.shape="),
        ("+callbacks.x={_target_:lightning.pytorch.callbacks.EarlyStopping}", "monitor"),
        ("trainer.strategy=deepspeed", "'ddp' or 'fsdp'"),
        ("trainer.num_nodes=2", "MASTER_ADDR"),
        ("fsdp.cpu_offload=true", "trainer.strategy=fsdp"),
    ],
)
def test_training(tmp_path, word, message):
    assert message in refusal(train, tmp_path / "run", word)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("class_idx=10", "from 0 to 9"),
        ("prompt=cat", "prompt does not apply to this model. Its sampling keys are: "),
        ("step=3", "Did you mean steps?"),
        ("batchsize=3", "Did you mean batch_size?"),
        ("solver=rk4", "solver=rk4"),
        ("guidance=nan", "guidance=nan"),
        ("model.heads=4", "fixed by the weights"),
        ("seeds=9-1", "seeds"),
        ("batch_size=0", "batch_size=0"),
        ("checkpoint=nowhere", "checkpoint=nowhere does not exist"),
        ("recipe=osufusion", "belongs to the recipe maskdit"),
    ],
)
def test_sampling(trained, tmp_path, word, message):
    assert message in refusal(command, "sample", f"checkpoint={trained}", f"out={tmp_path / 'out'}", word)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train", "recipe=maskdit"),
        ("train data.root=x", "recipe=maskdit"),
        ("train experiment=maskdit_imagenet256", "data.root is required"),
        ("train experiment=maskdit_imagenet256_finetune data.root=x", "init_from is required"),
        ("sample", "checkpoint is required"),
        ("prepare source=a out=b", "recipe=maskdit"),
        ("prepare recipe=maskdit source=nowhere out=b", "source=nowhere does not exist"),
        ("prepare recipe=maskdit source=a out=b data.flp=true", "Did you mean flip?"),
        ("evaluate", "either checkpoint="),
        ("evaluate images=.", "reference is required"),
        ("import recipe=maskdit source=nowhere out=b", "nowhere does not exist"),
    ],
)
def test_other_verbs(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(command, *words.split())
    assert not list(tmp_path.iterdir())


def test_folders(pictures, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "has no images" in refusal(train, tmp_path / "run", f"data.root={tmp_path / 'empty'}")
    assert "lies inside" in refusal(train, pictures / "run", f"data.root={pictures}")
    assert "Cannot write to run_dir" in refusal(train, pictures / "ant" / "0.png" / "run")


@pytest.mark.parametrize("part", ["checkpoints", "checkpoints/last.ckpt"])
def test_a_part_of_a_run_as_run_dir(trained, part):
    assert f"Give run_dir={trained} to resume" in refusal(train, trained / part)


def test_a_dataset_json_of_the_users_own_is_no_prepared_set(captioned, tmp_path):
    root = shutil.copytree(captioned, tmp_path / "captioned")
    (root / "dataset.json").write_text('{"format": "mine"}')
    assert list(series(train_text("sd_finetune", tmp_path / "run", root, "trainer.max_steps=1"))) == [1]


@pytest.mark.parametrize("value", [None, True, 3, 1e-8, "DiT-S/2", (0.9, 0.99), [], [[1, None]], {"a": [False]}])
def test_an_advised_word_gives_its_value(value):
    words = shlex.split(as_argument("+model.extra", value))
    assert compose("train", ["recipe=maskdit", *to_overrides(words)])["model"]["extra"] == json.loads(json.dumps(value))


def test_an_ending_that_belies_the_format(trained, tmp_path):
    for name, ending in (("original", "safetensors"), ("safetensors", "pt")):
        words = [f"checkpoint={trained}", f"format={name}", f"out={tmp_path}/model.{ending}"]
        assert "ending" in refusal(command, "export", *words)
    assert not list(tmp_path.iterdir())


def test_weights_of_another_shape(trained, tmp_path):
    message = refusal(train, tmp_path, f"init_from={trained}", "model.heads=4")
    assert "has model.heads=2, but this run has model.heads=4" in message
    assert "model.mask_token is not in the model" in refusal(
        train, tmp_path, f"init_from={trained}", "model.mae_loss_coef=0"
    )


def test_files_that_are_not_our_checkpoints(trained, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, ours = tmp_path / "file.ckpt", torch.load(trained / "checkpoints" / "last.ckpt")
    function = {"model": {"_target_": "os.mkdir", "path": str(tmp_path / "ran")}}
    for content, message in [
        (Hostile(), "not safe to load"),
        ({**ours, "config": function}, "is not a DiffusionModule"),
        ({"state_dict": {}}, "not a lightning_diffusion checkpoint"),
        ({**ours, "format_version": 99}, "format version 99"),
    ]:
        torch.save(content, path)
        assert message in refusal(command, "sample", f"checkpoint={path}", f"out={tmp_path}")
    for size in (5000, 3, 0):
        os.truncate(path, size)
        assert "cut short" in refusal(command, "sample", f"checkpoint={path}", f"out={tmp_path}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("verb", VERBS)
def test_help_shows_an_example_without_loading_torch(verb):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lightning_diffusion", verb, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"lightning-diffusion {verb} " in result.stdout
    assert "Keys" in result.stdout
    assert "torch" not in result.stderr


def test_the_way_to_turn_a_callback_on_again_is_given_and_works():
    words = ["experiment=sd15_lora", "data.root=x"]
    message = refusal(command, "train", *words, "callbacks.ema.decay=0.9")
    section = configuration(*words, message.split('"')[1])["callbacks"]["ema"]
    assert build(section, EMA, "callbacks.ema").decay == 0.9


def test_an_export_cannot_take_the_working_directory_s_place(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Name a file or folder inside it" in refusal(command, "export", f"checkpoint={trained}", "out=.")


def test_a_guidance_interval_without_guidance_is_refused(trained, tmp_path):
    words = ["sample", f"checkpoint={trained}", f"out={tmp_path}", "seeds=0", "steps=2", "guidance_interval=[0.2,0.8]"]
    assert "Give guidance= too" in refusal(command, *words)
    command(*words, "guidance=1")
    assert (tmp_path / "000000.png").exists()
