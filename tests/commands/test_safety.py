"""Nothing is ignored, written over or read as syntax."""

import json
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lightning import Trainer
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from lightning_diffusion import MaskDiTModule, UserError, load_model
from lightning_diffusion.cache.locks import exclusive
from lightning_diffusion.commands import comparison, score_table
from tests.awkward import picture
from tests.forks import forked
from tests.limits import memory_cap
from tests.running import command, files_of, finish, refusal, train, train_text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer: {lr: 0.5}", "must begin with the line `# @package _global_`"),
        ("# @package _global_\nlearning_rate: 0.5", "Unknown key learning_rate"),
        ("# @package _global_\nseed: " + "[" * 5000 + "]" * 5000, "32 levels"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "100,000 values"),
    ],
    ids=["no package", "unknown key", "deep", "aliases"],
)
def test_a_users_file_is_honoured_or_refused(text, message, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    assert message in refusal(train, tmp_path / "run", "--config-dir", tmp_path, "experiment=mine")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train recipe=maskdit +ckpt_path=x", "Unknown key ckpt_path"),
        ("plan recipe=maskdit +lr=0.5", "Did you mean optimizer.lr?"),
        ("train -m recipe=maskdit seed=0,1 +lr=0.5", "Unknown key lr"),
        ("train recipe=ultratex +condition_dropout=0.5", "Unknown key condition_dropout"),
        ("export checkpoint=a out=b +half=true", "Unknown key half"),
        ("prepare recipe=maskdit source=a out=b +size=3", "Unknown key size"),
        ("train recipe=flow_finetune model.family=flux9", "Choose from: flux2, zimage, krea2, qwen21"),
        ("train recipe=maskdit data.resolution=100000", "less than or equal to 8192"),
        ("train recipe=maskdit seed=" + "[" * 5000 + "]" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:40],
)
def test_a_word_is_honoured_or_refused(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(command, *words.split())


def test_a_key_of_ones_own_may_feed_others(capsys):
    command("train", "recipe=maskdit", "+lr=0.5", "optimizer.lr=${lr}", "--cfg")
    assert "  lr: 0.5" in capsys.readouterr().out


def test_a_thin_picture_and_a_long_toml_key_are_refused_from_limits(tmp_path):
    (tmp_path / "thin").mkdir()
    Image.new("RGB", (1920, 1)).save(tmp_path / "thin" / "line.png")
    (tmp_path / "long.toml").write_text(".".join(["a"] * 100_000) + " = 1")
    with memory_cap(400):
        message = refusal(train, tmp_path / "run", f"data.root={tmp_path / 'thin'}", "data.resolution=1024")
        assert "line.png: it is so thin" in message
        assert "more than 32 parts" in refusal(train_text, "sd_finetune", tmp_path / "run", tmp_path / "long.toml")


def test_no_output_lands_among_a_runs_inputs(captioned, bases, tmp_path):
    images, prior = (shutil.copytree(captioned, tmp_path / name) for name in ("images", "prior"))
    base, file = shutil.copytree(bases("sd"), tmp_path / "base"), tmp_path / "set.toml"
    file.write_text("[[datasets]]\nresolution = 16\n[[datasets.subsets]]\nimage_dir = 'images'")
    words = [f"data.prior_root={prior}", f"model.pretrained={base}", "data.num_workers=0", "trainer.max_steps=1"]
    run = train_text("sd_finetune", tmp_path / "run", file, *words)
    other, before = picture(tmp_path / "holiday.png", 0), files_of(tmp_path)

    assert "inside data.prior_root" in refusal(train_text, "sd_finetune", prior / "run", file, *words)
    assert "image_dir" in refusal(command, "sample", f"checkpoint={run}", f"out={images}", "seeds=100")
    export = ["export", f"checkpoint={run}", "format=kohya", "overwrite=true"]
    assert "inside model.pretrained" in refusal(command, *export, f"out={next(base.glob('unet/*.safetensors'))}")
    assert "not a file of weights" in refusal(command, *export, f"out={other}")
    assert files_of(tmp_path) == before


def test_the_second_of_two_exports_to_one_place_is_refused(trained, tmp_path):
    with exclusive(tmp_path / "out", wait=False):
        message = refusal(command, "export", f"checkpoint={trained}", f"out={tmp_path / 'out'}")
    assert "Another command is writing" in message and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_commands_that_add_to_one_beatmap_set_keep_both_difficulties(mapper, songs, tmp_path):
    from lightning_diffusion.recipes.osufusion.mapset import write_mapset
    from lightning_diffusion.sampling.files import SampleRequest

    module, both_have_begun = load_model(mapper), threading.Barrier(2)
    sampling = module.sampling(audio=songs / "set 3" / "song.wav", bpm=120)

    def generate(features, context, seed):
        both_have_begun.wait()
        return np.full((6, features.shape[1]), -1, np.float32)

    with ThreadPoolExecutor(2) as commands:
        list(commands.map(lambda seed: write_mapset(generate, SampleRequest(tmp_path, [seed]), sampling, {}), [0, 1]))
    with zipfile.ZipFile(next(tmp_path.glob("*.osz"))) as archive:
        assert sum(name.endswith(".osu") for name in archive.namelist()) == 2


def train_on_after_first_call(module, name, run, monkeypatch):
    """The run saves newer checkpoints and prunes all older ones, as a live one would."""
    plain = getattr(module, name)

    def called(*args, **options):
        monkeypatch.setattr(module, name, plain)
        result = plain(*args, **options)
        with forked(
            train, run, "trainer.max_steps=13", "keep_checkpoints=1", "allow_changes=[keep_checkpoints]"
        ) as child:
            finish(child)
        return result

    monkeypatch.setattr(module, name, called)


def test_a_table_of_scores_keeps_to_the_checkpoint_that_it_began_with(trained, tiny_dinov2, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run")
    train_on_after_first_call(score_table, "execute", run, monkeypatch)
    command("evaluate", "-m", f"checkpoint={run}", "guidance=1,2", "seeds=0-3", *tiny_dinov2, f"out={tmp_path}/t.json")
    rows = json.loads((tmp_path / "t.json").read_text())
    assert [(row["step"], row["checkpoint"]) for row in rows] == [(12, str(run))] * 2
    assert not (run / "checkpoints" / "step-00000012.ckpt").exists() and not list(run.glob(".*.partial"))


def test_a_comparison_outlasts_pruning(trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run")
    train_on_after_first_call(comparison, "read_stored", run, monkeypatch)
    command("sample", f"checkpoint={run}/checkpoints/step-*", f"out={tmp_path / 'out'}")
    assert sorted(path.name for path in (tmp_path / "out").glob("step-*")) == ["step-00000006", "step-00000012"]


def test_text_stays_text(tiny_dinov2, tmp_path):
    caption, prompts = "a sign that says ${first name}", ["${oc.env:HOME}", "<script>*a*</script>, b"]
    for number in range(3):
        picture(tmp_path / "data" / f"{number}.png", number, caption)
    run = train_text("latent_unet", tmp_path / "run", tmp_path / "data", "trainer.max_steps=1")
    assert load_model(run).sampling().prompts == [caption]
    swept = f"prompt={prompts[0]},'{prompts[1]}'"
    command("evaluate", "-m", f"checkpoint={run}", swept, "seeds=0-3", *tiny_dinov2, f"out={tmp_path}/t.json")
    assert [row["sampling"]["prompt"] for row in json.loads((tmp_path / "t.json").read_text())] == prompts
    assert r"&lt;script&gt;\*a\*&lt;/script&gt;" in (tmp_path / "t.md").read_text()
    command("sample", f"checkpoint={run}", f"prompts=[{prompts[0]},b]", "seeds=0", f"out={tmp_path / 'out'}")
    assert Image.open(tmp_path / "out" / "000000.png").info["prompt"] == prompts[0]


def test_a_label_past_the_classes_is_refused():
    loader = DataLoader(TensorDataset(torch.zeros(4, 1, 8, 8, dtype=torch.uint8), torch.tensor([0, -1, 50, 9])), 4)
    trainer = Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False)
    with pytest.raises(UserError, match="has the label 50, and the model has classes=10"):
        trainer.fit(MaskDiTModule(1, 8, 10, depth=1), loader)


def test_a_score_is_refused_against_another_size_or_changed_data_and_says_what_it_compared(
    trained, pictures, tiny_dinov2, tiny_autoencoder, tmp_path
):
    def score(run, *words):
        command("evaluate", f"checkpoint={run}", "seeds=0-3", *tiny_dinov2, f"out={tmp_path / 'score.json'}", *words)
        return json.loads((tmp_path / "score.json").read_text())

    run = train(tmp_path / "run", f"data.root={pictures}", "trainer.max_steps=1")
    plain = score(run, f"save_statistics={tmp_path / '16.npz'}")
    assert "is of 16 px pictures, and these have 8 px" in refusal(score, trained, f"reference={tmp_path / '16.npz'}")

    encoding = [f"source={pictures}", f"model.autoencoder={tiny_autoencoder}", "data.resolution=16"]
    command("prepare", "recipe=maskdit", *encoding, f"out={tmp_path / 'latents'}")
    latent = score(train(tmp_path / "latent", f"data.root={tmp_path / 'latents'}", "trainer.max_steps=1"))
    assert (plain["reference_kind"], latent["reference_kind"]) == ("images", "reconstructions")
    assert "reconstructs" in latent["reference"] and latent["reference_hash"] != plain["reference_hash"]
    assert (plain["seeds"], plain["weights"], plain["resolution"]) == ("0-3", "ema", 16)

    picture(pictures / "ant" / "new.png", 99)
    assert "has changed since training" in refusal(score, run)
