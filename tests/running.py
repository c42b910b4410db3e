"""Running the commands as a user would, in this process or in a real one, and reading what they leave."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

from lightning_diffusion.commands.cli import main
from lightning_diffusion.commands.resolve import resolve
from lightning_diffusion.config.arguments import to_overrides
from lightning_diffusion.config.compose import compose
from lightning_diffusion.config.verbs import OPEN_KEYS
from lightning_diffusion.planning.weightless import without_weights
from lightning_diffusion.recipes.text_to_image.latent_unet.prepared import is_encoded
from tests.forks import first_to_end, forked, kill_group

TINY = [
    *("recipe=maskdit", "model.width=16", "model.depth=1", "model.heads=2"),
    *("model.decoder_width=8", "model.decoder_depth=1", "model.decoder_heads=2"),
    *("data.batch_size=8", "trainer.accelerator=cpu", "trainer.max_steps=6", "schedule.warmup_steps=2"),
    *("log_every=1", "eval_every=0", "sample.steps=2"),
]

QUICK = ["data.batch_size=4", "trainer.accelerator=cpu", "trainer.max_steps=4", "schedule.warmup_steps=0"]
QUICK += ["log_every=1", "eval_every=0", "sample.steps=2", "callbacks.previews.count=2"]
MINIATURE_ENCODERS = ["model.autoencoder=miniature", "model.text_encoder=miniature"]


def command(*words):
    main(words=[str(word) for word in words])


def train(folder, *words):
    command("train", *TINY, f"run_dir={folder}", *words)
    return folder


def train_text(recipe, folder, data, *words):
    encoders = MINIATURE_ENCODERS if recipe == "latent_unet" and not is_encoded(Path(data)) else []
    command("train", f"recipe={recipe}", *QUICK, *encoders, f"run_dir={folder}", f"data.root={data}", *words)
    return folder


def planned(folder, *words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        command("plan", *words, f"out={folder / 'plan.json'}")
    return json.loads((folder / "plan.json").read_text())


def refusal(function, *words):
    """The message of a command that must end as a user's mistake does."""
    with pytest.raises(SystemExit) as stop:
        function(*words)
    assert str(stop.value.code).startswith("error: ")
    assert "Traceback" not in stop.value.code
    return stop.value.code


@contextmanager
def process(*words, module="lightning_diffusion", **options):
    """A command in a process group of its own, none of which outlives the block."""
    with subprocess.Popen(
        [sys.executable, "-m", module, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        start_new_session=True,
        **options,
    ) as child:
        try:
            yield child
        finally:
            kill_group(child)


def training(folder, *words, **options):
    return process("train", *TINY, f"run_dir={folder}", *words, **options)


def forked_training(folder, *words):
    """Like `training`, for one process and without the seconds that its imports take."""
    return forked(command, "train", *TINY, f"run_dir={folder}", *words)


def on_two_ranks(*words):
    """The output of a command with `trainer.devices=2`, whose ranks are forks and not our launcher's."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NODE_RANK": "0", "WORLD_SIZE": "2"}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(forked(command, *words, **meeting, RANK=rank, LOCAL_RANK=rank, OMP_NUM_THREADS="1"))
            for rank in "01"
        ]
        finish(first_to_end(ranks))  # If it failed, the other would wait for it.
        return "".join(map(finish, ranks))


def finish(child, status=0):
    output = child.communicate(timeout=600)[0]
    assert child.returncode == status, output
    return output


def wait_until(condition, child, pause=0.01):
    deadline = time.monotonic() + 300
    while not condition():
        assert child.poll() is None, child.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(pause)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def layout_of(files):
    """Their names, apart from the random ones of packs."""
    return sorted(re.sub(r"\w+\.sqlite", "pack", name) for name in files)


def metrics(folder):
    path = folder / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def series(folder, key="train/loss"):
    return {line["step"]: line[key] for line in metrics(folder) if key in line}


def checkpoint(folder, name="last.ckpt"):
    return torch.load(folder / "checkpoints" / name, weights_only=True)


def as_if_older(folder, key):
    """Take a key out of a run's newest checkpoint, as a release before that key would have written it."""
    saved, (section, name) = checkpoint(folder), key.split(".")
    del saved["config"][section][name], saved["identity"][key], saved["schema"]
    for path in (folder / "checkpoints").iterdir():
        path.unlink()
    torch.save(saved, folder / "checkpoints" / "last.ckpt")


def assert_same_weights(first, second, tolerance=0.0):
    one, other = checkpoint(first), checkpoint(second)
    assert one["progress"] == other["progress"]
    for part in ("state_dict", "ema"):
        torch.testing.assert_close(one.get(part), other.get(part), rtol=0, atol=tolerance)
    moments = [saved["optimizer_states"][0]["state"] for saved in (one, other)]
    torch.testing.assert_close(*moments, rtol=0, atol=tolerance)


def assert_same_run(first, second):
    """Bit-identical weights and logs, speed aside."""
    assert_same_weights(first, second)
    logs = [
        [{k: v for k, v in line.items() if not k.startswith("perf/")} for line in metrics(run)]
        for run in (first, second)
    ]
    assert logs[0] == logs[1]


def run_model_card(folder, *more):
    """The card's code and then `more` lines, in its folder, in a process that cannot import this package."""
    usage = (folder / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    with forked(
        _run_without_package, str(folder), "\n".join([usage, *more]), HF_MODULES_CACHE=str(folder.parent)
    ) as child:
        finish(child)


def _run_without_package(folder, code):
    import diffusers.utils.dynamic_modules_utils as dynamic

    dynamic.HF_MODULES_CACHE = os.environ["HF_MODULES_CACHE"]
    sys.modules.update({name: None for name in sys.modules if name.startswith("lightning_diffusion")})
    os.chdir(folder)
    exec(code, {})


def configuration(*words):
    """What `train` would run with, as nested dictionaries."""
    with without_weights():
        return resolve(compose("train", to_overrides(words, OPEN_KEYS["train"]))).plain()
