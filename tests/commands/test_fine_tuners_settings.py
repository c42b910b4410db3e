"""Previews from prompt files, samples of several prompts, epochs, restarts, optimizers, and `checkpoint=`."""

import json
import math
import signal

import numpy as np
import pytest
import torch
from lightning import Callback
from PIL import Image
from transformers import get_cosine_with_hard_restarts_schedule_with_warmup

from lightning_diffusion import UserError, load_model
from lightning_diffusion.config.schema import Schedule
from lightning_diffusion.data.captioned.prompt_file import read_prompts
from tests.recipes.flow_finetune.parts import folder_of, train_flow
from tests.running import assert_same_run, checkpoint, command, configuration, refusal, series, train

ENTRY = {
    "prompt": "sks dog",
    "negative_prompt": "blurry, bad",
    "width": 64,
    "height": 96,
    "guidance": 4.5,
    "steps": 2,
    "seed": 3,
}
TABLE = {"negative_prompt": "blurry, bad", "width": 64, "height": 96, "scale": 4.5, "sample_steps": 2}
FILES = {
    "a.txt": "# mine\n\nsks dog --n blurry, bad --W 64 --h 96 --l 4.5, --s 2 --d 3 --ss euler_a --f 1\n",
    "a.json": json.dumps([{"prompt": "sks dog", "seed": 3, **TABLE}]),
    "a.toml": "\n".join(
        ["[prompt]", *(f"{k} = {v!r}" for k, v in TABLE.items()), "[[prompt.subset]]\nprompt = 'sks dog'\nseed = 3"]
    ),
}


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


@pytest.mark.parametrize("name", FILES)
def test_the_three_forms_of_a_prompt_file(name, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    (line,) = read_prompts(tmp_path / name, "prompts")
    assert line.entry == ENTRY and list(line.unused) == ["--ss"] * (name == "a.txt")


@pytest.mark.parametrize("line", ["a --w wide", "a --fs 0", "a --s"])
def test_an_option_without_its_number_names_its_line(line, tmp_path):
    (tmp_path / "a.txt").write_text(f"fine\n{line}")
    with pytest.raises(UserError, match=r"a\.txt line 2: --\w+ needs"):
        read_prompts(tmp_path / "a.txt", "prompts")


def test_each_preview_has_its_lines_options_and_step_0_shows_the_base(captioned, tmp_path, capsys):
    (file := tmp_path / "a.txt").write_text(
        "[trigger] dog --n red --w 70 --h 96 --d 3 --l 4 --s 2 --fs 3 --g 1\na cat --w 96 --h 64"
    )
    keys = [
        f"model.pretrained={folder_of('flux2')}",
        f"sample.prompts={file}",
        "data.trigger=sks",
        "data.buckets=false",
    ]
    run = train_flow(tmp_path / "run", captioned, "flux2", *keys, "eval_every=4", "optimizer.lr=1e-2")
    assert "left out: --g" in capsys.readouterr().err
    first, last = (pixels(run / "previews" / f"samples-{step:08d}.png") for step in (0, 4))
    line = f"prompts={file}"
    for grid, strength in ((first, 0), (last, 1)):
        command("sample", f"checkpoint={run}", line, f"lora_scale={strength}", f"out={tmp_path / str(strength)}")
        np.testing.assert_allclose(
            grid[2:98, 2:66], pixels(tmp_path / str(strength) / "prompt-01" / "000003.png"), atol=1
        )
    assert first.shape == (100, 198, 3) and np.abs(first.astype(int) - last).max() > 5
    with Image.open(tmp_path / "1" / "prompt-01" / "000003.png") as picture:
        assert picture.info["prompt"] == "sks dog" and json.loads(picture.info["settings"])["mu"] == math.log(3)
    assert load_model(run).sampling().prompts == ["sks dog", "a cat"]


class CtrlCInPreviews(Callback):
    passes = 0

    def on_fit_start(self, trainer, module):
        def count(network, inputs, output):
            CtrlCInPreviews.passes += not network.training
            if CtrlCInPreviews.passes == 3:
                signal.raise_signal(signal.SIGINT)

        module.model.register_forward_hook(count)


def test_previews_yield_to_ctrl_c_and_the_resumed_run_draws_them(tmp_path):
    keys = ["eval_every=2", "sample.steps=10", "trainer.max_steps=4", "callbacks.validation=null"]
    with pytest.raises(SystemExit) as stop:
        train(tmp_path / "parts", *keys, f"+callbacks.stop={{_target_:{__name__}.CtrlCInPreviews}}")
    assert (stop.value.code, CtrlCInPreviews.passes, checkpoint(tmp_path / "parts")["global_step"]) == (130, 3, 2)
    assert_same_run(train(tmp_path / "whole", *keys), train(tmp_path / "parts", *keys, "+callbacks.stop=null"))
    assert len(list(tmp_path.glob("parts/previews/*"))) == 2


def test_a_prompt_draws_four_pictures_and_keeps_the_last_prompts(captioned, tiny_dinov2, tmp_path):
    run, out = train_flow(tmp_path / "run", captioned, "flux2", "trainer.max_steps=1"), tmp_path / "samples"
    for prompt in ("sks dog: red?", "a cat", "a cat"):
        command("sample", f"checkpoint={run}", f"prompt={prompt}", f"out={out}")
    names = [*(f"00000{seed}.png" for seed in range(4)), "grid.png"]
    found = sorted(path.relative_to(out).as_posix() for path in out.rglob("*.png"))
    assert found == sorted([*names, *(f"earlier/sks dog_ red_/{name}" for name in names)])
    command("evaluate", f"images={out}", f"reference={captioned}", *tiny_dinov2, f"out={tmp_path / 'a.json'}")
    assert json.loads((tmp_path / "a.json").read_text())["count"] == 4
    for prompt in ("a dog", "a cat"):
        command("sample", f"checkpoint={run}", "lora_scale=0,1", f"prompt={prompt}", f"out={tmp_path / 'compared'}")
    assert len(list(tmp_path.glob("compared/strength-*/earlier/a dog/000000.png"))) == 2
    twice, scores = f"checkpoint={run},{next(run.glob('loras/*'))}", tmp_path / "b.json"
    command(
        "evaluate", twice, "prompt=a dog, red", "seeds=0,1", f"reference={captioned}", *tiny_dinov2, f"out={scores}"
    )
    assert [row["sampling"]["prompt"] for row in json.loads(scores.read_text())] == ["a dog, red"] * 2
    assert "Type the word" in refusal(
        command, "sample", f"checkpoint={next(run.glob('loras/*'))}", "prompt=[trigger]", f"out={out}"
    )


def test_saving_and_previews_by_epoch(captioned, tmp_path):
    keys = ["data.val_size=0", "trainer.max_steps=13", "keep_checkpoints=null", "save_every_epochs=2"]  # 3 steps each
    run = train_flow(tmp_path, captioned, "flux2", *keys)
    assert sorted(int(path.stem[-8:]) for path in run.glob("checkpoints/step-*")) == [6, 12, 13]
    command("train", f"run_dir={run}", "trainer.max_steps=17", "save_every=8", "eval_every_epochs=5")
    assert sorted(int(path.stem[-8:]) for path in run.glob("loras/*")) == [6, 12, 13, 16, 17]
    assert sorted(int(path.stem[-8:]) for path in run.glob("previews/*")) == [15, 17]
    assert "either save_every or" in refusal(train, tmp_path / "other", "save_every=1", "save_every_epochs=1")


def test_cosine_restarts_are_transformers(tmp_path):
    theirs = get_cosine_with_hard_restarts_schedule_with_warmup(
        torch.optim.SGD([torch.zeros(1)]), 10, 100, 3
    ).lr_lambdas[0]
    ours = Schedule(shape="cosine", warmup_steps=10, cycles=3)
    assert [ours.factor(step, 100) for step in range(10, 110)] == pytest.approx(
        [theirs(step) for step in range(10, 110)]
    )
    assert "needs schedule.shape" in refusal(train, tmp_path, "schedule.shape=constant", "schedule.cycles=2")


@pytest.mark.parametrize(("name", "rate"), [("prodigy", 1.0), ("adafactor", 1e-4)])
def test_an_optimizer_gets_its_learning_rate_and_resumes_exactly(name, rate, tmp_path):
    assert configuration("experiment=sdxl_lora", f"optimizer={name}")["optimizer"]["lr"] == rate
    assert configuration("experiment=sdxl_lora", f"optimizer={name}", "optimizer.lr=0.5")["optimizer"]["lr"] == 0.5
    both = ["experiment=sdxl_lora", "optimizer=prodigy", "model.text_encoder_lr=0.5", "data.root=pics"]
    assert "one step size" in refusal(command, "train", *both)
    keys = [f"optimizer={name}", "schedule.shape=constant"]
    whole = train(tmp_path / "whole", *keys)
    train(tmp_path / "parts", *keys, "trainer.max_steps=3")
    assert_same_run(whole, train(tmp_path / "parts", *keys))
    assert series(whole) != series(train(tmp_path / "still", "optimizer.lr=0"))


@pytest.mark.slow
def test_every_verb_takes_a_pattern_or_a_list_of_checkpoints(trained, tiny_dinov2, tmp_path):
    first, last = sorted(trained.glob("checkpoints/step-*"))
    for number, spelling in enumerate([trained / "checkpoints" / "step-*", f"{first},{last}", f"[{first}, {last}]"]):
        out, word = tmp_path / str(number), f"checkpoint={spelling}"
        command("export", word, f"out={out / 'a.safetensors'}")
        command("evaluate", word, "seeds=0-1", *tiny_dinov2, f"out={out / 'scores.json'}")
        assert sorted(path.name for path in out.glob("*.safetensors")) == [
            f"a-{one.stem}.safetensors" for one in (first, last)
        ]
        assert [row["step"] for row in json.loads((out / "scores.json").read_text())] == [6, 12]
    one = f"checkpoint={trained / 'checkpoints' / 'step-*6.ckpt'}"
    command("export", one, f"out={tmp_path / 'one.safetensors'}")
    command("evaluate", one, "seeds=0-1", *tiny_dinov2, f"out={tmp_path / 'one.json'}")
    assert (tmp_path / "one.safetensors").exists() and json.loads((tmp_path / "one.json").read_text())["step"] == 6
