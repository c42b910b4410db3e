"""Caches and files that go bad between two launches, or in the middle of one."""

import json
import os
import shutil
from pathlib import Path
from random import Random

import pytest
from lightning import Callback

from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.recipes.osufusion.data import examples as osu_examples
from tests.conformance.recipes import ALL, each
from tests.running import assert_same_run, assert_same_weights, checkpoint, files_of, on_two_ranks, refusal
from tests.soak.faults import damage

# For each recipe: its data, the files of one training example, and the keys that have it read in every step.
LIVE = {
    "maskdit": ("photos", "ant/[01].png", []),
    "latent_unet": ("captioned", "0[01].png", ["data.cache_latents=false"]),
    "sd_finetune": ("captioned", "0[01].png", ["data.cache_latents=false"]),
    "flow_finetune": ("captioned", "0[01].png", ["data.cache_latents=false"]),
    "ddpm_finetune": ("photos", "ant/[01].png", []),
    "ultratex": ("assets", "ring004*/albedo/*", ["data.cache_latents=false"]),
    "osufusion": ("maps", "set 3/*/spec.npz", []),
}


class Spoil(Callback):
    """Cuts files short after a step, or without a `pattern` deletes the folder. Step 0 is before the loader starts."""

    def __init__(self, folder, pattern, step):
        self.folder, self.pattern, self.step = Path(folder), pattern, step

    def on_fit_start(self, trainer, module):
        self._spoil(trainer, self.step == 0)

    def on_train_batch_end(self, trainer, *args):
        self._spoil(trainer, self.step == trainer.global_step)

    def _spoil(self, trainer, due):
        if due and trainer.is_global_zero:
            for path in self.folder.glob(self.pattern) if self.pattern else ():
                path.chmod(0o644)
                os.truncate(path, 40)
            if not self.pattern:
                shutil.rmtree(self.folder)
        trainer.strategy.barrier()


def spoiling(folder, pattern="", step=2):
    keys = {"_target_": f"{__name__}.Spoil", "folder": folder, "pattern": f"'{pattern}'", "step": step}
    return [f"+callbacks.spoil.{key}={value}" for key, value in keys.items()]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path / "cache"))
    return cache_folder()


@pytest.mark.slow
@each(ALL)
def test_a_damaged_or_deleted_cache_changes_nothing(user, tmp_path, request):
    whole = user.finished
    cache = request.getfixturevalue("cache")
    run = user.train(tmp_path / "run", "trainer.max_steps=1")
    files = [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size]
    assert files
    for number, path in enumerate(files):
        damage(path, Random(number))
    assert_same_weights(user.train(run, "data.num_workers=1", *spoiling(cache, step=0)), whole)


@pytest.mark.slow
@each(["latent_unet"])
def test_packs_that_are_cut_short_during_a_run_are_made_again(user, tmp_path, cache, capsys):
    words = ["eval_every=2", "data.num_workers=1"]
    whole = user.train(tmp_path / "whole", *words)
    assert_same_run(user.train(tmp_path / "run", *words, *spoiling(cache, "encoded-1/*", 0)), whole)
    assert "It is made again" in capsys.readouterr().err


@pytest.fixture
def live(user, tmp_path, request, monkeypatch):
    """The words of a run on data of its own, and those that spoil some of that."""
    monkeypatch.setattr("lightning_diffusion.data.labelled.image_files._KEPT_BYTES", 0)
    monkeypatch.setattr(osu_examples, "_features", osu_examples._features.__wrapped__)  # A real set outgrows it.
    fixture, pattern, words = LIVE[user.name]
    root = shutil.copytree(request.getfixturevalue(fixture), tmp_path / "data")
    assert list(root.glob(pattern))
    return [f"data.root={root}", "data.val_size=0", "trainer.max_steps=10", *words], spoiling(root, pattern), root


def restore(root, files):
    for name, content in files.items():
        (root / name).write_bytes(content)


@pytest.mark.slow
@each(ALL)
def test_a_file_that_goes_bad_saves_the_run_which_goes_on_once_it_is_mended(user, live, tmp_path):
    words, spoil, root = live
    files = files_of(root)
    message = refusal(user.train, tmp_path / "run", *words, *spoil)
    assert str(root) in message and "data.skip_unreadable=true" in message
    assert 2 <= checkpoint(tmp_path / "run")["global_step"] < 10
    restore(root, files)
    assert_same_run(user.train(tmp_path / "run", *words), user.train(tmp_path / "whole", *words))


@pytest.mark.slow
@each(ALL)
def test_others_stand_in_for_it_on_request_and_the_same_command_resumes(user, live, tmp_path):
    (words, spoil, root), skip = live, "data.skip_unreadable=true"
    files = files_of(root)
    whole = user.train(tmp_path / "whole", *words, *spoil, skip)
    restore(root, files)
    user.train(tmp_path / "run", *words, *spoil, skip, "trainer.max_steps=4")
    assert_same_run(user.train(tmp_path / "run", *words, skip), whole)
    logs = [
        [json.loads(line) for line in (run / "substitutions.jsonl").read_text().splitlines()]
        for run in (whole, tmp_path / "run")
    ]
    assert logs[0] and not {line["example"] for line in logs[0]} & {line["stand_in"] for line in logs[0]}
    assert [[{**line, "reason": ""} for line in log] for log in logs] == [
        [{**line, "reason": ""} for line in logs[0]]
    ] * 2


@pytest.mark.slow
@each(["latent_unet"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_substitute_as_one_does(user, live, tmp_path, strategy):
    (words, spoil, root), skip = live, "data.skip_unreadable=true"
    files = files_of(root)
    one = user.train(tmp_path / "one", *words, *spoil, skip)
    restore(root, files)
    two = ["trainer.devices=2", "data.batch_size=2", f"trainer.strategy={strategy}"]
    on_two_ranks(*user.words("train", tmp_path / "two", *words, *spoil, skip, *two))
    assert_same_weights(tmp_path / "two", one, 1e-3)
    assert len({len((run / "substitutions.jsonl").read_text()) for run in (one, tmp_path / "two")}) == 1


@pytest.mark.slow
@each(["latent_unet"])
@pytest.mark.parametrize(("name", "content"), [("00.txt", b""), ("00.txt", b"\xff\x00\x81"), ("00.png", None)])
def test_a_spoilt_caption_or_a_replaced_picture_keeps_its_place(user, live, tmp_path, name, content):
    words, root = [*live[0], "data.skip_unreadable=true"], live[2]
    run = user.train(tmp_path / "run", *words, "trainer.max_steps=1")
    (root / name).write_bytes((root / "01.png").read_bytes() if content is None else content)
    assert "00.png" in (user.train(run, *words) / "substitutions.jsonl").read_text()
