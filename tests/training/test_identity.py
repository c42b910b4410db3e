"""A run knows its classes, its base and its own settings."""

import errno
import hashlib
import io
import shutil
import sys
from pathlib import Path

import pytest
import torch
from lightning import Callback
from safetensors.torch import load_file, save_file

from lightning_diffusion import MaskDiTModule, UserError, load_model
from lightning_diffusion.cache.packs import Packs
from lightning_diffusion.cache.tensor_store import encoded_cache
from lightning_diffusion.config import trust
from lightning_diffusion.models.families.flux2 import Flux2Klein
from lightning_diffusion.training.exporting import write_export
from lightning_diffusion.training.weights import stored_state
from tests.running import assert_same_run, checkpoint, command, refusal, series, train, train_text


class Huber(MaskDiTModule):
    def loss(self, batch):
        return {"loss": (super().loss(batch)["loss"] + 1).sqrt()}


HUBER = f"model._target_={__name__}.Huber"
SMALL = ["data.resolution=64", "data.num_workers=0", "trainer.max_steps=1"]


@pytest.mark.parametrize(("first", "second"), [([], [HUBER]), ([HUBER], [])])
def test_another_class_is_another_run(first, second, tmp_path):
    run = train(tmp_path, *first, "trainer.max_steps=1")
    assert "model._target_" in refusal(train, run, *second)
    assert list(series(train(run, *first, "trainer.max_steps=2"))) == [1, 2]


def test_a_subclass_has_no_pipeline_unless_it_is_exported_as_its_parent(tmp_path):
    run = train(tmp_path / "run", HUBER, "trainer.max_steps=1")
    words = ["export", f"checkpoint={run}", "format=diffusers", f"out={tmp_path / 'out'}"]
    assert "this is a Huber" in refusal(command, *words)
    command(*words, "model._target_=lightning_diffusion.MaskDiTModule")
    assert (tmp_path / "out" / "model_index.json").exists()


def test_what_the_user_leaves_out_comes_from_the_checkpoint(pictures, tmp_path, capsys):
    own = [f"data.root={pictures}", "optimizer=sgd", "optimizer.lr=0.05", "condition_dropout=0.5", "logger=csv"]
    own += ["callbacks.ema=null", "seed=3", "keep_checkpoints=null", "save_every=1"]
    run = train(tmp_path / "run", *own, "trainer.max_steps=3").rename(tmp_path / "moved")
    command("train", "recipe=maskdit", f"run_dir={run}", "trainer.max_steps=6", "trainer.accelerator=cpu")
    assert "Keeping the run's own" in capsys.readouterr().err
    assert_same_run(run, train(tmp_path / "whole", *own))
    assert len(list(run.glob("checkpoints/step-*"))) == 6
    assert not (tmp_path / "run").exists() and not (run / "tensorboard").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "key"),
    [
        ("condition_dropout=0.5", "model.label_dropout"),
        ("model.preset=DiT-S/2", "model.width"),
        ("experiment=maskdit_fashion_dit", "model.patch"),
        ("optimizer=muon", "optimizer._target_"),
    ],
)
def test_a_word_that_stands_for_other_keys_is_not_overruled_by_the_checkpoint(word, key, tmp_path):
    words = ["train", "recipe=maskdit", f"run_dir={tmp_path}", "data.root=null", "data.resolution=28", "eval_every=0"]
    command(*words, "model.depth=1", "data.batch_size=2", "trainer.max_steps=1")
    assert f"  {key}: " in refusal(command, *words, word)


def change_weights(file):
    weights = {name: tensor * 1.5 for name, tensor in load_file(file).items()}
    file.unlink()
    save_file(weights, file, {"format": "pt"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "name", "part"),
    [
        ("flow_finetune", "flux2", "transformer"),
        ("flow_finetune", "zimage", "text_encoder"),
        ("sd_finetune", "sd", "vae"),
    ],
)
def test_a_base_is_known_by_its_content(recipe, name, part, bases, captioned, tmp_path, capsys):
    base, run = shutil.copytree(bases(name), tmp_path / "base"), tmp_path / "run"
    train_text(recipe, run, captioned, f"model.pretrained={base}", *SMALL)
    entries = set(Packs(encoded_cache().folder).everything())

    base = base.rename(tmp_path / "moved")
    for path in base.rglob("*.*"):
        path.chmod(0o640)
    capsys.readouterr()
    train_text(recipe, run, captioned, f"model.pretrained={base}", *SMALL, "trainer.max_steps=2")
    assert "Encoded" not in capsys.readouterr().err
    assert set(Packs(encoded_cache().folder).everything()) == entries

    change_weights(next((base / part).glob("*.safetensors")))
    message = refusal(train_text, recipe, run, captioned, f"model.pretrained={base}", *SMALL, "trainer.max_steps=3")
    assert f"model.pretrained: the {part} of {base} has other weights" in message
    sample = ["sample", f"checkpoint={run}", f"out={tmp_path / 'out'}", "seeds=0"]
    assert "has changed since this model was trained" in refusal(command, *sample)
    command(*sample, f"model.pretrained={base}")


def publish(folder, hub, revision):
    """Lays a folder out as the Hub's cache holds a revision of `someone/base`."""
    repository = hub / "models--someone--base"
    for path in (path for path in folder.rglob("*") if path.is_file()):
        blob = repository / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest()
        link = repository / "snapshots" / revision / path.relative_to(folder)
        for parent in (blob.parent, link.parent, repository / "refs"):
            parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copyfile(path, blob))
    (repository / "refs" / "main").write_text(revision)


def test_a_new_revision_on_the_hub_gets_new_embeddings_only_if_its_encoder_is_new(bases, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = shutil.copytree(bases("flux2"), tmp_path / "base")

    def text_key():
        family = Flux2Klein("someone/base")
        family.tokenizer = Flux2Klein(str(folder)).tokenizer
        return family.text_identity

    publish(folder, tmp_path / "hub", "a" * 40)
    first = text_key()
    publish(folder, tmp_path / "hub", "b" * 40)
    assert text_key() == first == Flux2Klein(str(folder)).text_identity
    change_weights(folder / "text_encoder" / "model.safetensors")
    publish(folder, tmp_path / "hub", "c" * 40)
    assert text_key() != first


class MoveTheBase(Callback):
    def __init__(self, base: Path):
        self.base = base

    def on_train_batch_end(self, *args):
        if self.base.exists():
            self.base.rename(self.base.with_name("away"))


def test_a_run_whose_base_moves_away_is_saved(bases, captioned, tmp_path):
    base, run = shutil.copytree(bases("sd"), tmp_path / "base"), tmp_path / "run"
    words = [f"model.pretrained={base}", *SMALL, "trainer.max_steps=4", "eval_every=2", "save_every=0"]
    mover = f"+callbacks.mover={{_target_:{__name__}.MoveTheBase,base:{base}}}"
    assert "Cannot load" in refusal(train_text, "sd_finetune", run, captioned, *words, mover)
    assert checkpoint(run)["global_step"] == 2


@pytest.mark.parametrize("failing_read", [1, 2, 5, 30])
def test_a_passing_read_error_does_not_condemn_a_checkpoint(failing_read, trained, tmp_path, monkeypatch):
    run, reads, plain = shutil.copytree(trained, tmp_path / "run"), [], Path.open

    class Flaky(io.BufferedReader):
        def read(self, *size):
            reads.append(self.name)
            if len(reads) == failing_read:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(*size)

    def open_flakily(path, mode="r", *args, **options):
        is_checkpoint = path.suffix == ".ckpt" and mode == "rb"
        return Flaky(io.FileIO(path)) if is_checkpoint else plain(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", open_flakily)
    assert "Input/output error" in refusal(train, run, "trainer.max_steps=13")
    assert not list(run.glob("checkpoints/*.damaged")) and checkpoint(run)["global_step"] == 12


@pytest.mark.parametrize("name", ["theirs.safetensors", "theirs.ckpt"])
def test_a_strangers_file_imports_nothing_until_the_user_names_it(name, trained, tmp_path, monkeypatch):
    (tmp_path / "stranger.py").write_text(
        "from lightning_diffusion import MaskDiTModule\nclass Theirs(MaskDiTModule): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trust, "_named", set())
    if name.endswith(".ckpt"):
        saved = checkpoint(trained)
        saved["config"]["model"]["_target_"] = "stranger.Theirs"
        torch.save(saved, tmp_path / name)
    else:
        module = load_model(trained)
        write_export(module, tmp_path / name, stored_state(module), _target_="stranger.Theirs")
    words = ["sample", f"checkpoint={tmp_path / name}", f"out={tmp_path / 'out'}", "seeds=0"]
    assert '"trust=[stranger]"' in refusal(command, *words)
    with pytest.raises(UserError, match="not part of lightning_diffusion"):
        load_model(tmp_path / name)
    assert "stranger" not in sys.modules
    command(*words, "trust=[stranger]")
    del sys.modules["stranger"]
    trust._named.clear()
    command(*words)  # The cache remembers it.
    del sys.modules["stranger"]
