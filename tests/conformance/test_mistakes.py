"""In every verb of every recipe, a mistake ends with a short message and loses nothing."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch

from tests.conformance.recipes import ALL, each, each_with
from tests.limits import disk_with_room_for, memory_cap
from tests.running import (
    assert_same_run,
    checkpoint,
    command,
    files_of,
    finish,
    layout_of,
    on_two_ranks,
    process,
    refusal,
    series,
)

LOADING = ("sample", "evaluate", "export")


def each_verb(*verbs):
    cases = [(name, verb) for name, recipe in ALL.items() for verb in verbs if verb != "prepare" or recipe.prepare]
    return pytest.mark.parametrize(("user", "verb"), cases, indirect=["user"])


def refused(user, verb, out, *words):
    message = refusal(command, *user.words(verb, out, *words))
    assert len(message) < 900
    assert not (files_of(out) if out.is_dir() else out.exists())
    return message


@pytest.mark.slow
@each_verb("train", "prepare", *LOADING)
def test_a_mistyped_recipe_or_key(user, verb, tmp_path):
    assert f"Did you mean {user.name}?" in refused(user, verb, tmp_path / "out", f"recipe={user.name[:-1]}")
    key = {"train": "data.batch_size", "prepare": "data.num_workers"}.get(verb, "weights")
    message = refused(user, verb, tmp_path / "out", f"{key[:-2]}{key[-1]}=1")
    assert "Did you mean" in message and message.endswith(f"{key.rpartition('.')[2]}?")


@pytest.mark.slow
@each_verb("train", "prepare", *LOADING)
def test_a_missing_or_empty_folder(user, verb, tmp_path):
    (tmp_path / "empty").mkdir()
    keys = {"train": ["data.root", "init_from"], "prepare": ["source"], "evaluate": ["checkpoint", "reference"]}
    for key in keys.get(verb, ["checkpoint"]):
        for folder in (tmp_path / "missing", tmp_path / "empty"):
            assert str(folder) in refused(user, verb, tmp_path / "out", f"{key}={folder}")


@pytest.mark.slow
@each_verb("train", "prepare", "sample", "evaluate")
def test_zero_and_negative_sizes(user, verb, tmp_path):
    sizes = {
        "train": ["data.batch_size", "trainer.accumulate_grad_batches", *user.recipe.sizes],
        "prepare": ["data.resolution"] * ("data.resolution" in user.recipe.sizes),
    }
    words = [f"{key}={size}" for key in sizes.get(verb, ["batch_size", "steps"]) for size in (0, -4)]
    for word in [*words, *["data.num_workers=-1"] * (verb in sizes)]:
        assert word in refused(user, verb, tmp_path / "out", word)


@pytest.mark.slow
@each_with("indivisible")
def test_a_resolution_that_does_not_divide(user, tmp_path):
    message = refused(user, "train", tmp_path / "out", user.recipe.indivisible)
    assert user.recipe.indivisible[-2:] in message and ("multiple of" in message or "does not divide" in message)


@pytest.mark.slow
@each(ALL)
def test_fewer_examples_than_a_batch_are_repeated_with_a_warning(user, tmp_path, capsys):
    assert list(series(user.train(tmp_path, "data.batch_size=16", "trainer.max_steps=1"))) == [1]
    assert "so it repeats them" in capsys.readouterr().err


@pytest.mark.slow
@each(ALL)
def test_fewer_examples_than_ranks_are_repeated_with_a_warning(user, tmp_path):
    words = [user.recipe.lone, "trainer.max_steps=2"]
    output = on_two_ranks(*user.words("train", tmp_path / "two", *words, "trainer.devices=2"))
    assert output.count("so it repeats them") == 1
    one = user.train(tmp_path / "one", *words, "data.batch_size=8")
    assert series(tmp_path / "two") == pytest.approx(series(one), rel=1e-4)


@pytest.mark.slow
@each_verb("train", *LOADING)
def test_a_truncated_or_foreign_checkpoint(user, verb, tmp_path):
    whole = (user.finished / "checkpoints" / "last.ckpt").read_bytes()
    (tmp_path / "cut.ckpt").write_bytes(whole[: len(whole) // 2])
    torch.save({"state_dict": {"weight": torch.ones(1)}}, tmp_path / "foreign.ckpt")
    for name, cause in (("cut.ckpt", "cut short"), ("foreign.ckpt", "not a lightning_diffusion checkpoint")):
        word = f"{'init_from' if verb == 'train' else 'checkpoint'}={tmp_path / name}"
        message = refused(user, verb, tmp_path / "out", word)
        assert name in message and cause in message


@each(ALL)
def test_import_refuses_what_is_not_the_originals(user, tmp_path):
    whole = (user.finished / "checkpoints" / "last.ckpt").read_bytes()
    (tmp_path / "cut.pt").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "ours.pt").write_bytes(whole)
    (tmp_path / "empty").mkdir()
    words = ["import", f"recipe={user.name}", f"out={tmp_path / 'out.ckpt'}"]
    for name in ("cut.pt", "ours.pt", "empty", "missing"):
        message = refusal(command, *words, f"source={tmp_path / name}")
        assert name in message or "no original checkpoint format" in message
    assert f"Did you mean {user.name}?" in refusal(command, *words, "source=x", f"recipe={user.name[:-1]}")
    assert not (tmp_path / "out.ckpt").exists()


@pytest.mark.slow
@each(ALL)
def test_another_recipes_checkpoint(user, trained, mapper, tmp_path):
    other, name = (mapper, "osufusion") if user.name == "maskdit" else (trained, "maskdit")
    assert f"belongs to the recipe {name}" in refused(user, "train", tmp_path / "out", f"init_from={other}")
    for verb in LOADING:
        message = refused(user, verb, tmp_path / "out", f"checkpoint={other}", f"recipe={user.name}")
        assert f"belongs to the recipe {name}" in message
    copy = shutil.copytree(other, tmp_path / "copy")
    assert f"belongs to the recipe {name}" in refusal(user.train, copy)
    assert files_of(copy) == files_of(other)


@pytest.mark.slow
@each_with("prepare")
def test_data_prepared_for_another_recipe(user, tmp_path):
    prepared = user.run("prepare", tmp_path / "prepared")
    for other in ALL.keys() - {user.name}:
        message = refusal(command, "train", f"recipe={other}", f"data.root={prepared}", f"run_dir={tmp_path / 'run'}")
        assert f"prepared for recipe={user.name}" in message


@each(ALL)
def test_evaluating_after_the_data_has_moved(user, tmp_path):
    saved = checkpoint(user.finished)
    saved["config"]["data"]["root"] = str(tmp_path / "gone")
    torch.save(saved, tmp_path / "moved.ckpt")
    message = refused(user, "evaluate", tmp_path / "out", f"checkpoint={tmp_path / 'moved.ckpt'}")
    assert "give reference=" in message and "gone" in message


@pytest.mark.slow
@each_verb("train", "prepare", *LOADING)
def test_an_unwritable_place(user, verb, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert str(tmp_path / "file") in refused(user, verb, tmp_path / "file" / "out")
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.slow
@each(ALL)
def test_a_full_disk_in_training_loses_only_the_steps_since_the_last_save(user, tmp_path, capsys):
    user.train(tmp_path, "trainer.max_steps=2")
    before = files_of(tmp_path / "checkpoints")
    with disk_with_room_for(len(before["last.ckpt"]) // 2):
        assert f"Cannot write {tmp_path}" in refusal(user.train, tmp_path)
    assert files_of(tmp_path / "checkpoints") == before
    assert_same_run(user.train(tmp_path), user.finished)


@pytest.mark.slow
@each_verb("prepare", *LOADING)
def test_a_full_disk_leaves_no_part_of_a_file_and_the_command_then_finishes(user, verb, tmp_path, capsys):
    further = ["seeds=0"] * (verb == "sample")
    wanted = files_of(user.run(verb, tmp_path / "whole" / "out", *further).parent)
    words = user.words(verb, tmp_path / "cut" / "out", *further)
    with disk_with_room_for(max(map(len, wanted.values())) // 2):
        message = refusal(command, *words)
    assert str(tmp_path / "cut") in message and "free space" in message
    assert not list(tmp_path.rglob("*.partial"))
    command(*words)
    assert layout_of(files_of(tmp_path / "cut")) == layout_of(wanted)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("user", "verb"), [(name, verb) for name, recipe in ALL.items() for verb in recipe.too_large], indirect=["user"]
)
def test_out_of_memory_names_the_keys_that_save_it(user, verb, tmp_path):
    words = user.words(verb, tmp_path / "out", *user.recipe.too_large[verb].split())
    with memory_cap():
        message = refusal(command, *words)
    assert "Out of memory" in message and "batch_size" in message
    assert ("lightning-diffusion plan" in message) == (verb == "train")


@pytest.mark.slow
@pytest.mark.waiting
@each_with("from_the_hub")
def test_no_network(user, tmp_path):
    verb, key = user.recipe.from_the_hub.split()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HOME": str(tmp_path / "hub")}
        words = user.words(verb, tmp_path / "out", f"{key}=some/model")
        with process(*words, env={**os.environ, **hub, "no_proxy": "127.0.0.1"}) as child:
            output = finish(child, 1)
    assert "Cannot load some/model" in output and f"Set {key}" in output and "Traceback" not in output
    assert not files_of(tmp_path / "out")


@pytest.mark.slow
@each_verb("sample", "evaluate")
def test_no_network_after_training_names_a_key_that_helps(user, verb, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    saved, start = checkpoint(user.finished), f"checkpoint={tmp_path / 'hub.ckpt'}"
    parts = {key: saved["config"]["model"].get(key) for key in ("pretrained", "autoencoder", "text_encoder")}
    parts = {key: name for key, name in parts.items() if name}
    for settings in (saved["config"]["model"], saved["hyper_parameters"]):
        settings.update(dict.fromkeys(parts, "some/model"))
    torch.save(saved, tmp_path / "hub.ckpt")
    remedies = {key: f"model.{key}={name}" for key, name in parts.items()}
    for key in parts:
        others = [word for other, word in remedies.items() if other != key]
        assert f"Set model.{key}" in refused(user, verb, tmp_path / "out", start, *others)
    assert user.run(verb, tmp_path / "out", start, *remedies.values()).exists()


WITHOUT = """
import json, sys
import torchmetrics  # It goes by what pip has recorded, and would look for the hidden librosa.
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
from lightning_diffusion.commands.cli import main
for words in json.loads(sys.argv[2]):
    try:
        main(words=words)
        print("=> done")
    except SystemExit as stop:
        print("=>", stop.code)
"""


@pytest.mark.slow
@each(ALL)
def test_without_any_extra_a_recipe_works_or_names_its_own(user, tmp_path):
    modules = [
        *(name for recipe in ALL.values() for name in recipe.extra),
        "datasets",
        "torchao",
        "wandb",
        "bitsandbytes",
    ]
    verbs = ["sample", "prepare" if user.recipe.prepare else "train"]
    commands = json.dumps([user.words(verb, tmp_path / verb, *["seeds=0"] * (verb == "sample")) for verb in verbs])
    output = subprocess.check_output([sys.executable, "-c", WITHOUT, " ".join(modules), commands], text=True)
    endings = [line for line in output.splitlines() if line.startswith("=>")]
    wanted = f'[{user.name}]"' if user.recipe.extra else "done"
    assert [ending.endswith(wanted) for ending in endings] == [True, True], output
