"""Every recipe works for a user who may not write to their data, their home or their earlier runs."""

import os
import shutil
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

from lightning_diffusion.files.cache_location import VARIABLE
from lightning_diffusion.recipes.ultratex import sparse
from tests.conformance.recipes import ALL, each
from tests.conftest import unavailable
from tests.running import assert_same_run, assert_same_weights, files_of, finish, process, refusal, train, train_text


@pytest.fixture(autouse=True)
def bound_by_permissions(tmp_path_factory):
    (probe := tmp_path_factory.mktemp("probe")).chmod(0o555)
    if os.access(probe, os.W_OK):
        unavailable("permissions do not bind this user; the Makefile's targets drop root's privileges")


@contextmanager
def read_only(*folders):
    modes = {path: path.stat().st_mode for folder in folders for path in [folder, *folder.rglob("*")]}
    try:
        for path, mode in modes.items():
            path.chmod(mode & ~0o222)
        yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


def own_copy(user, verb, key, folder):
    (word,) = (word for word in user.words(verb, folder) if word.startswith(f"{key}="))
    return shutil.copytree(word.partition("=")[2], folder)


@pytest.mark.slow
@each(ALL)
def test_read_only_data_runs_and_home(user, tmp_path, monkeypatch):
    data, wanted = own_copy(user, "train", "data.root", tmp_path / "data"), user.finished
    sources = [own_copy(user, "prepare", "source", tmp_path / "source")] if user.recipe.prepare else []
    for name in ("home", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home" / ".cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", "")  # so that the product leaves it alone
    with read_only(data, tmp_path / "home", *sources):
        for source in sources:
            user.run("prepare", tmp_path / "prepared", f"source={source}")
        run = user.train(tmp_path / "run", f"data.root={data}")
        with read_only(run):
            for verb, *words in (["sample", "seeds=0"], ["evaluate"], ["export"]):
                assert user.run(verb, tmp_path / verb, f"checkpoint={run}", *words).exists()
    assert_same_weights(run, wanted)
    assert stat.S_IMODE((tmp_path / "tmp" / f"lightning_diffusion-{os.getuid()}").stat().st_mode) == 0o700


@pytest.mark.slow
def test_librosa_works_where_its_compiled_code_cannot_be_kept(songs, tmp_path):
    """numba keeps it beside the library or at home, and raises if it can do neither."""
    import librosa

    site, home = tmp_path / "site", tmp_path / "home"
    shutil.copytree(Path(librosa.__file__).parent, site / "librosa", ignore=shutil.ignore_patterns("__pycache__"))
    home.mkdir()
    others = {name: value for name, value in os.environ.items() if name not in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR")}
    words = ["prepare", "recipe=osufusion", f"source={songs / 'set 0'}", f"out={tmp_path / 'maps'}"]
    with read_only(site, home), process(*words, env={**others, "HOME": str(home), "PYTHONPATH": str(site)}) as child:
        finish(child)
    assert list((tmp_path / "maps").rglob("spec.npz"))


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "granted"), [(0o2770, 0o070), (0o1777, 0o077), (0o755, 0)])
def test_whoever_may_write_to_the_cache_may_use_all_of_it(captioned, tmp_path, monkeypatch, mode, granted):
    (cache := tmp_path / "cache").mkdir()
    cache.chmod(mode)
    monkeypatch.setenv(VARIABLE, str(cache))
    umask = os.umask(0o077)
    try:
        train_text("sd_finetune", tmp_path / "run", captioned, "trainer.max_steps=1")
    finally:
        os.umask(umask)
    entries = [path for path in cache.rglob("*") if path.suffix != ".lock"]
    assert {path.relative_to(cache).parts[0] for path in entries} == {"miniature-1", "encoded-1", "checks-3"}
    for path in entries:
        assert path.stat().st_mode & 0o077 == granted & (0o777 if path.is_dir() else 0o666), path
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "run").rglob("*"))


def test_a_read_only_cache_serves_what_it_has_and_says_how_to_move(captioned, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(cache := tmp_path / "cache"))
    first = train_text("sd_finetune", tmp_path / "first", captioned)
    with read_only(cache):
        assert_same_run(train_text("sd_finetune", tmp_path / "second", captioned), first)
        for word in ("data.flip=true", "model.pretrained=miniature-xl"):
            assert f"{VARIABLE} moves the cache" in refusal(train_text, "sd_finetune", tmp_path / "x", captioned, word)


@pytest.mark.parametrize("cache", ["", "read-only"])
def test_triton_gets_a_folder_that_it_can_write_to(tmp_path, monkeypatch, cache):
    (home := tmp_path / "home").mkdir()
    environment = {"XDG_CACHE_HOME": str(home), VARIABLE: cache and str(home / cache)}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with read_only(home):
        sparse._compiled_flex.__wrapped__()
        os.makedirs(environment["TRITON_HOME"])  # noqa: PTH103
    assert environment["TRITON_HOME"].startswith(str(tmp_path / "lightning_diffusion-"))


def test_a_file_system_without_hard_links_or_permissions(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(1, "Operation not permitted")

    whole = train(tmp_path / "whole", "save_every=2")
    for name in ("link", "symlink", "chmod"):  # as on exFAT
        monkeypatch.setattr(os, name, refuse)
    words = ["save_every=2", "callbacks.posthoc_ema.every=2"]
    parts = train(train(tmp_path / "parts", *words, "trainer.max_steps=4"), *words)
    assert_same_run(parts, whole)
    saved = files_of(parts / "checkpoints")
    assert saved["last.ckpt"] == saved["step-00000006.ckpt"]


@each(["sd_finetune"])
def test_colleagues_can_read_an_exported_folder(user, tmp_path):
    out = user.run("export", tmp_path / "out", "format=diffusers")
    assert len({path.stat().st_mode for path in out.rglob("*") if path.is_file()}) == 1
