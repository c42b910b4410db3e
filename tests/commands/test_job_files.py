"""A job as a file, a run's own config.yaml as one, and the flags that Hydra's users know."""

import logging
import shutil
from pathlib import Path

import pytest
import yaml

from lightning_diffusion.commands.help import reference_page
from tests.running import QUICK, TINY, assert_same_run, checkpoint, command, planned, refusal, train, train_text

PROMPT = "a sign that says ${first name}, ???"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shown(capsys):
    def show(*words):
        capsys.readouterr()
        command("train", *words)
        return yaml.safe_load(capsys.readouterr().out)

    return show


def job(text, name="job.yaml", encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding)
    return name


def test_a_job_file_gives_the_run_that_its_words_give(tmp_path):
    job(
        "".join(word.replace("=", ": ") + "\r\n" for word in TINY) + "optimizer: {lr: 1e-3}\nseed: 1",
        "my job.YML",
        "utf-16",
    )
    command("train", "my job.YML", "run_dir=file", "seed=2")
    assert_same_run(Path("file"), train(Path("words"), "optimizer.lr=1e-3", "seed=2"))
    assert planned(tmp_path, "my job.YML", "card=h100")["command"] == "lightning-diffusion train 'my job.YML'"


def test_a_job_chooses_groups_and_its_prompts_stay_text(shown):
    job(
        "experiment: sd15_lora\noptimizer: muon\nlogger: [csv]\nrun_dir: runs/r${model.rank}-${data.val_max}\n"
        f"model:\n  rank: 3\ndata.default_caption: '{PROMPT}'\nsample: {{prompts: ['{PROMPT}', '???']}}\n"
        "trainer: {max_epochs: 2}\nschedule:\n  # shape: cosine"
    )
    config = shown("job.yaml", "--cfg", "model.rank=5")
    assert (config["recipe"], list(config["logger"]), config["run_dir"][-6:]) == ("sd_finetune", ["csv"], "r5-256")
    assert config["optimizer"]["_target_"].endswith("Muon") and config["trainer"]["max_steps"] == -1
    assert [config["data"]["default_caption"], "???"] == config["sample"]["prompts"] == [PROMPT, "???"]
    assert shown("job.yaml", "--cfg", "experiment=sdxl_lora", "optimizer=adamw")["model"]["half_precision_base"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("recipe: maskdit\nsed: 1", "Did you mean seed?"),
        ("recipe: maskdit\nmodel: {wdth: 1}", "Did you mean model.width?"),
        ("recipe: maskdit\nschedule: {warmup: 1}", "Unknown key schedule.warmup"),
        ("recipe: maskdit\nseed: -1", "seed=-1 is not valid"),
        ("recipe: maskdit\nseed: 1\nseed: 2", "duplicate key seed"),
        ("recipe: maskdit\nmodel: 1\nmodel.width: 2", "both a value and keys"),
        ("recipe: maskdit\nmonitor: ${a b}", "Cannot read monitor"),
        ("recipe: maskdti", "Did you mean maskdit?"),
        ("seed: 1", "Name a recipe"),
        ("", "must hold keys and values"),
        ("seed: [", "not valid YAML"),
    ],
)
def test_a_mistake_in_a_job_is_named(text, message):
    assert message in refusal(command, "train", job(text))


def test_a_run_resumes_by_its_folder_alone_after_it_has_moved():
    train(Path("before"), "trainer.max_steps=3", "optimizer=sgd", "callbacks.previews=null")
    shutil.move("before", "after")
    command("train", "run_dir=after", "trainer.max_steps=5")
    command("train", "after/config.yaml", "trainer.max_steps=6")
    assert_same_run(Path("after"), train(Path("whole"), "optimizer=sgd"))
    assert not Path("before").exists()
    assert "leave out recipe=osufusion" in refusal(command, "train", "after/config.yaml", "recipe=osufusion")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sd_finetune", "flow_finetune"])
def test_a_runs_config_repeats_it_elsewhere_and_further_words_reach_what_refers_to_them(recipe, captioned):
    first = train_text(recipe, Path("first"), captioned, f"sample.prompt={PROMPT}", "trainer.max_steps=2")
    events = sorted(first.glob("tensorboard/*"))
    command("train", "first/config.yaml", "run_dir=again")
    assert_same_run(first, Path("again"))
    assert checkpoint(Path("again"))["config"]["sample"]["prompt"] == PROMPT
    assert sorted(first.glob("tensorboard/*")) == events
    command("train", "first/config.yaml", "run_dir=dropped", "condition_dropout=1")
    assert checkpoint(Path("dropped"))["config"]["data"]["caption_dropout"] == 1


def test_someone_elses_run_folder_imports_nothing(trained):
    config = shutil.copytree(trained, Path("theirs")) / "config.yaml"
    config.write_text(config.read_text().replace("lightning_diffusion.MaskDiTModule", "their_code.Module"))
    assert "trust=[their_code]" in refusal(command, "train", "run_dir=theirs")


def test_hydras_flags(shown, capsys, monkeypatch, caplog):
    monkeypatch.setattr(logging.root, "handlers", [])  # Hydra prints through the root logger, and leaves it changed.
    caplog.set_level(logging.root.level)
    job("defaults:\n  - train\n  - common\n  - override /recipe: maskdit\n  - _self_\nseed: 7", "conf/mine.yaml")
    job("seed: 3\nlog_every: 9", "conf/common.yaml")
    for flags in (["--config-path", "conf", "--config-name", "mine", "-c", "job"], ["-cp=conf", "-cn=mine.yaml", "-c"]):
        config = shown(*flags)
        assert (config["recipe"], config["seed"], config["log_every"]) == ("maskdit", 7, 9)
    assert shown("--cfg", "+experiment=sd15_lora", "--package", "model")["adapter"] == "lora"
    assert shown("recipe=maskdit", "--cfg", "hydra")["hydra"]["runtime"]["choices"]["recipe"] == "maskdit"
    command("train", "recipe=maskdit", "--info", "defaults")
    assert "recipe/maskdit" in capsys.readouterr().out
    assert "does not exist" in refusal(command, "train", "--config-name", "absent")


def test_help_lists_a_recipes_keys_with_their_meanings(capsys):
    command("train", "experiment=krea2_lora", "--help")
    text = capsys.readouterr().out
    assert "  model.rank=32\n      The adapter's rank." in text and "  data.shuffle_tags=false\n" in text


def test_the_manuals_keys_are_the_codes():
    page = reference_page()
    assert (Path(__file__).parents[2] / "docs" / "keys.md").read_text() == page, "Run `make docs`."
    assert "|  |\n" not in page, "A key has no meaning."


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    return job(text.replace(old, new, 1), "edited.yaml")


def test_what_a_run_derived_is_derived_again_unless_it_was_edited(photos):
    train(
        Path("digits"),
        "trainer.max_steps=1",
        "+lr=1e-3",
        "optimizer.lr=${lr}",
        "+tag=t",
        "logger.tensorboard.name=tensorboard/${tag}",
    )
    command("train", "run_dir=digits", "trainer.max_steps=2")
    assert yaml.safe_load(Path("digits/config.yaml").read_text())["model"]["classes"] == 10
    events = sorted(Path("digits").glob("tensorboard/*/*"))
    edited = edit("digits/config.yaml", "condition_dropout: 0.1", "condition_dropout: 0.5")
    command("train", edited, "run_dir=photos", f"data.root={photos}", "lr=0.01")
    config = checkpoint(Path("photos"))["config"]
    assert (config["model"]["classes"], config["model"]["label_dropout"], config["optimizer"]["lr"]) == (
        3,
        0.5,
        0.01,
    )
    assert sorted(Path("digits").glob("tensorboard/*/*")) == events
    command("train", edit("digits/config.yaml", "label_dropout: 0.1", "label_dropout: 0.3"), "run_dir=edited")
    assert checkpoint(Path("edited"))["config"]["model"]["label_dropout"] == 0.3


def test_alpha_follows_a_new_rank_and_edited_prompts_stay(captioned):
    train_text("flow_finetune", Path("first"), captioned, "model.rank=2", "trainer.max_steps=1")
    command("train", edit("first/config.yaml", "- digit ", "- a dog "), "run_dir=second", "model.rank=4")
    config = checkpoint(Path("second"))["config"]
    assert config["model"]["alpha"] == 4 and "a dog" in str(config["sample"]["prompts"])


def test_steps_extend_a_run_that_was_given_in_epochs(photos):
    command(
        "train",
        *(word for word in TINY if "max_steps" not in word),
        f"data.root={photos}",
        "run_dir=run",
        "trainer.max_epochs=1",
    )
    command("train", "run_dir=run", "trainer.max_steps=5")
    assert checkpoint(Path("run"))["global_step"] == 5


def test_the_printed_configuration_is_a_job(shown, captioned):
    job(yaml.safe_dump(shown("recipe=sd_finetune", *QUICK, f"data.root={captioned}", "trainer.max_steps=1", "--cfg")))
    command("train", "job.yaml", "run_dir=run")
    assert list(Path("run").glob("tensorboard/*")) and not Path("runs").exists()


def test_a_text_cannot_name_a_value_that_is_not_known_yet(shown, bases):
    job("recipe: flow_finetune\nrun_dir: runs/${optimizer.lr}")
    assert "optimizer.lr=0.0001" in refusal(command, "train", "job.yaml", f"model.pretrained={bases('flux2')}")
    assert "is swept" in refusal(command, "train", "job.yaml", "-m", "optimizer.lr=1,2")
    assert shown(job("experiment: sd15_lora\nrun_dir: runs/${experiment}"), "--cfg")["run_dir"].endswith("sd15_lora")


def test_a_job_includes_the_files_beside_it(shown):
    job("seed: 3", "jobs/base.yaml")
    assert shown(job("defaults: [base]\nrecipe: maskdit", "jobs/one.yaml"), "--cfg")["seed"] == 3


@pytest.mark.slow
def test_a_job_can_be_a_sweep():
    job("run_dir: all\nhydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      seed: 1,2")
    command("train", "job.yaml", *TINY, "trainer.max_steps=1")
    assert [checkpoint(run)["config"]["seed"] for run in sorted(Path("all").glob("*seed*"))] == [1, 2]
