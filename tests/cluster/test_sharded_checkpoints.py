"""A sharded checkpoint holds what the single file does, and opens wherever that opens."""

import json
import os
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from lightning_diffusion import UserError, load_model
from tests.cluster.test_strategies import LAYOUTS, assert_matches, run
from tests.conformance.recipes import ALL, each
from tests.running import assert_same_run, checkpoint, command, files_of, on_two_ranks, series, train

pytestmark = pytest.mark.slow

SHARDED = "sharded_checkpoints=true"


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return run(tmp_path_factory.mktemp("single"))


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    """Runs that are stopped at step 3."""
    made = {}

    def half(layout, *words):
        if (layout, words) not in made:
            made[layout, words] = run(tmp_path_factory.mktemp(layout), *LAYOUTS[layout], "trainer.max_steps=3", *words)
        return made[layout, words]

    return half


def test_pytorchs_own_converter_finds_the_single_files_tensors(halves, tmp_path):
    folder, wanted = halves("fsdp", SHARDED) / "checkpoints" / "last.ckpt", checkpoint(halves("fsdp"))
    assert len(list(folder.glob("*.distcp"))) == 2
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    tensors = torch.load(tmp_path / "whole.pt")
    for part in ("state_dict", "ema"):
        assert all(torch.equal(tensors[f"{part}/{name}"], value) for name, value in wanted[part].items())
    for index, state in wanted["optimizer_states"][0]["state"].items():
        assert torch.equal(tensors[f"optimizer_states/0/state/{index}/exp_avg_sq"], state["exp_avg_sq"])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("fsdp", "single"),
        ("single", "fsdp"),
        ("fsdp", "fsdp"),
        ("fsdp", "ddp"),
        ("ddp", "fsdp"),
    ],
)
def test_it_resumes_under_any_layout(halves, single, tmp_path, first, second):
    folder = shutil.copytree(halves(first, SHARDED), tmp_path / "run")  # The copy has a folder for the link.
    assert_matches(run(folder, *LAYOUTS[second], "sharded_checkpoints=false"), single)


@each(ALL)
def test_every_verb_opens_it(user, tmp_path):
    sharded = user.train(tmp_path / "run", SHARDED)
    assert (sharded / "checkpoints" / "last.ckpt").is_dir()
    for name, source in (("one", user.finished), ("sharded", sharded)):
        command("export", f"checkpoint={source}", "format=safetensors", f"out={tmp_path / name}.safetensors")
        user.run("sample", tmp_path / name, f"checkpoint={source / 'checkpoints' / 'last.ckpt'}", "seeds=0")
        user.train(tmp_path / f"from-{name}", f"init_from={source}", "init_optimizer=true", "trainer.max_steps=1")
    assert_same_run(tmp_path / "from-one", tmp_path / "from-sharded")
    torch.testing.assert_close(
        *(load_file(tmp_path / f"{name}.safetensors") for name in ("one", "sharded")), atol=0, rtol=0
    )
    assert files_of(tmp_path / "one").keys() == files_of(tmp_path / "sharded").keys() != set()


@each(
    [
        "flow_finetune",
        "sd_finetune-sdxl_lora",
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ALL if name != "flow_finetune"),
    ]
)
def test_every_recipe_resumes_it_under_fsdp(user, tmp_path):
    two = ["trainer.devices=2", "data.batch_size=2", "trainer.strategy=fsdp", "callbacks.previews=null"]
    on_two_ranks(*user.words("train", tmp_path, *two, SHARDED, "trainer.max_steps=2"))
    on_two_ranks(*user.words("train", tmp_path, *two))
    assert series(tmp_path) == pytest.approx(series(user.finished), rel=1e-3)


def test_the_best_ones_post_hoc_ema_and_scores_come_from_it_too(tiny_dinov2, tmp_path):
    words = ["keep_best=2", "eval_every=1", "keep_checkpoints=1", "callbacks.posthoc_ema.every=2"]
    runs = [train(tmp_path / "one", *words), train(tmp_path / "sharded", *words, SHARDED, "trainer.max_steps=3")]
    train(runs[1], *words, SHARDED)
    assert sorted(os.listdir(runs[0] / "best")) == sorted(os.listdir(runs[1] / "best"))  # noqa: PTH208
    assert {path.name for path in (runs[1] / "checkpoints").iterdir()} == {"last.ckpt", "step-00000006.ckpt"}
    torch.testing.assert_close(*(load_model(one / "best").state_dict() for one in runs), atol=0, rtol=0)
    torch.testing.assert_close(*(load_model(one, ema_length=0.1).state_dict() for one in runs), atol=1e-3, rtol=0)
    for one in runs:
        command("evaluate", f"checkpoint={one}", "seeds=0-3", "max_reference=9", f"out={one}.json", *tiny_dinov2)
    assert len({json.loads(one.with_suffix(".json").read_text())["fd_dinov2"] for one in runs}) == 1


@pytest.mark.parametrize("name", ["meta.pt", ".metadata", "__0_0.distcp"])
def test_damage_to_any_part_resumes_the_one_before(single, tmp_path, name):
    part = run(tmp_path, SHARDED) / "checkpoints" / "last.ckpt" / name
    data = bytearray(part.read_bytes())
    data[300] ^= 1
    part.chmod(0o644)
    part.write_bytes(data)
    with pytest.raises(UserError, match="damaged"):
        load_model(tmp_path)
    assert_same_run(run(tmp_path, "sharded_checkpoints=false"), single)
    assert (tmp_path / "checkpoints" / "step-00000006.ckpt.damaged").is_dir()


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_its_index_cannot_run_code(halves, tmp_path):
    folder = shutil.copytree(halves("single", SHARDED) / "checkpoints" / "last.ckpt", tmp_path / "given.ckpt")
    for name in (".metadata", "meta.pt"):
        (folder / name).chmod(0o644)
    (folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
    torch.save({**torch.load(folder / "meta.pt"), "checksums": {}}, folder / "meta.pt")
    with pytest.raises(UserError, match="not safe to load"):
        load_model(folder)
    assert not (tmp_path / "made").exists()


def test_a_save_in_the_background_holds_its_own_step(tmp_path):
    words = ["save_every=1", "keep_checkpoints=null", "model.width=128"]
    runs = [train(tmp_path / flag, *words, f"save_in_background={flag}") for flag in ("true", "false")]
    for step in range(1, 7):
        saved = [checkpoint(one, f"step-{step:08d}.ckpt") for one in runs]
        parts = [(one["state_dict"], one["ema"], one["optimizer_states"][0]["state"]) for one in saved]
        torch.testing.assert_close(*parts, atol=0, rtol=0)
