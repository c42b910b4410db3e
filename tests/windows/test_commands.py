"""The commands on Windows' own Python, with spaces and CJK in every path. `make test-windows` runs them under Wine."""

import json
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from lightning import Callback
from PIL import Image

from lightning_diffusion.checkpoint.format import read_checkpoint
from lightning_diffusion.config.arguments import as_argument
from tests.running import TINY, assert_same_run, command, finish, planned, process, series, train

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="it needs Windows' Python")


class CtrlC(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if module.progress.step == 1:
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "My 猫 files").mkdir()
    monkeypatch.chdir(folder)
    return folder


def test_from_photos_to_a_lora(captioned, bases, home):
    shutil.copytree(captioned, "猫 pics")
    base = shutil.copytree(bases("zimage"), home / "模型 folder")
    lines = ["recipe: flow_finetune", f"model.pretrained: {base}", r"data.root: .\猫 pics", "data.trigger: 猫猫"]
    lines += ["data.resolution: 32", "data.buckets: false", "trainer.max_steps: 4", "save_every: 2", "log_every: 1"]
    (home / "my job.yaml").write_text(
        "\n".join([*lines, "sample.steps: 2", "callbacks.previews.count: 1"]), "utf-8-sig"
    )
    job = ["my job.yaml", "model.quantize=int8", "trainer.precision=32"]
    assert planned(home, *job, "card=16gb")["fits"]

    command("train", *job, "run_dir=whole", "data.num_workers=0")
    with pytest.raises(SystemExit) as stop:
        command(
            "train", *job, r"run_dir=runs\猫 1", "data.num_workers=0", f"+callbacks.stop={{_target_:{__name__}.CtrlC}}"
        )
    run = home / "runs" / "猫 1"
    assert stop.value.code == 130 and list(series(run)) == [1, 2]
    command("train", *job, r"run_dir=runs\猫 1", "data.num_workers=1", "+callbacks.stop=null")
    assert_same_run(home / "whole", run)

    command("export", r"checkpoint=runs\猫 1", r"out=Comfy UI\loras\猫.safetensors")
    command("sample", r"checkpoint=runs\猫 1\loras\*4.safetensors", "prompt=猫猫, on a beach", "out=样本 a")
    for prompt in ('a sign: "what?"', "another"):
        command("sample", r"checkpoint=Comfy UI\loras\猫.safetensors", f"prompt={prompt}", "seeds=0", "out=样本 b")
    with Image.open(next((home / "样本 b").glob("earlier/*/000000.png"))) as picture:
        assert picture.info["prompt"] == 'a sign: "what?"'


def test_a_checkpoint_that_is_open_elsewhere_does_not_end_the_run(home):
    train(home, "trainer.max_steps=2")
    read = read_checkpoint(home / "checkpoints" / "last.ckpt")  # as `sample` holds one
    train(home, "trainer.max_steps=3", "keep_checkpoints=1")
    assert [path.name for path in sorted((home / "checkpoints").iterdir())] == ["last.ckpt", "step-00000003.ckpt"]
    with (home / "checkpoints" / "last.ckpt").open("rb"):
        train(home, "trainer.max_steps=4")
    train(home, "trainer.max_steps=5")
    assert read["global_step"] == 2 and read_checkpoint(home / "checkpoints" / "last.ckpt")["global_step"] == 5


def test_a_sweep_stops_at_ctrl_c_and_goes_on(tmp_path):
    """A console sends Ctrl-C to all of its processes. Wine has no console here, so each process raises its own."""
    sweep, done = tmp_path / "猫 sweep", threading.Event()
    words = ["train", "-m", *TINY, "seed=1,2", f"run_dir={sweep}"]

    def press():
        while not done.wait(0.01):
            if any(sweep.glob("*/config.yaml")):
                return signal.raise_signal(signal.SIGINT)
        return None

    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(SystemExit) as stop:
        command(*words, f"+callbacks.stop={{_target_:{__name__}.CtrlC}}")
    done.set()
    (saved,) = sweep.glob("*/checkpoints/last.ckpt")
    assert stop.value.code == 130 and read_checkpoint(saved)["global_step"] == 2
    command(*words, "+callbacks.stop=null")
    assert [max(series(path.parent)) for path in sweep.glob("*/metrics.jsonl")] == [6, 6]


def test_redirected_output_is_utf8():
    with process("猫", stdin=subprocess.DEVNULL) as child:
        assert "There is no verb '猫'" in finish(child, 1)


def test_two_processes_give_the_losses_of_one(tmp_path):
    alone, two = train(tmp_path / "one"), train(tmp_path / "猫 two", "trainer.devices=2", "data.batch_size=4")
    assert series(two) == pytest.approx(series(alone), rel=1e-4)


def test_advice_is_quoted_for_the_command_prompt():
    words = [as_argument("data.root", r"C:\My pics"), as_argument("allow_changes", ["a", "b"]), as_argument("seed", 1)]
    line = subprocess.list2cmdline([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"])
    output = subprocess.run(f"{line} {' '.join(words)}", capture_output=True, check=True, input=b"").stdout
    assert json.loads(output) == [r"data.root=C:\My pics", "allow_changes=[a,b]", "seed=1"]
