"""The manual's commands, as written and in order, with further words that make them small."""

import json
import re
import shlex
import shutil
import sys
from dataclasses import fields
from inspect import signature
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser

import lightning_diffusion
from lightning_diffusion import DiffusionData, DiffusionModule, UserError, load_model
from lightning_diffusion.commands.building import configured_callbacks
from lightning_diffusion.commands.resolve import check_keys as check_class_keys
from lightning_diffusion.config.arguments import to_overrides
from lightning_diffusion.config.build import checked, find_class, settings_of
from lightning_diffusion.config.compose import compose, flatten
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.config.sections import Section
from lightning_diffusion.config.verbs import OPEN_KEYS, TRAINING_VERBS
from lightning_diffusion.recipes.text_to_image.datamodule import CaptionedData
from lightning_diffusion.training.optimization import optimizer_factory
from lightning_diffusion.training.trainer import lightning_arguments
from lightning_diffusion.training.weights import stored_state
from tests.awkward import editing_pairs
from tests.running import (
    MINIATURE_ENCODERS,
    TINY,
    assert_same_run,
    command,
    finish,
    on_two_ranks,
    process,
    refusal,
    series,
)

ROOT = Path(__file__).resolve().parents[1]
PAGES = {page.stem: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
# These need a cluster or hours. tests/cluster runs their like.
ONLY_COMPOSED = ("clusters", "performance")

SHORT = "trainer.max_steps=2 data.batch_size=2 data.num_workers=0 trainer.precision=32 trainer.devices=1 eval_every=0"
PLANNED = "experiment=maskdit_fashion"
SMALLER = {
    "train maskdit": " ".join(TINY[1:7])
    + " model.classes=null model.channels=null model.resolution=null sample.steps=2",
    "train latent_unet": "model.widths=[32,32] model.depth=1 sample.steps=2",
    "train sd_finetune": "model.pretrained=miniature data.prior_count=2 sample.steps=2",
    "train flow_finetune": "model.pretrained=miniature data.resolution=32 sample.steps=2",
    "train ddpm_finetune": "model.pretrained=miniature sample.steps=2",
    "train ultratex": "model.pretrained=miniature data.resolution=32",
    "train osufusion": "data.frames=256 sample.steps=3",
    "prepare maskdit": "model.autoencoder=autoencoder data.resolution=16",
    "prepare latent_unet": "model.autoencoder=miniature model.text_encoder=miniature data.resolution=16",
    "prepare ultratex": "model.pretrained=miniature data.resolution=32",
    "import maskdit": "model.heads=2 model.decoder_heads=2",
    "import sd_finetune": "model.pretrained=miniature",
    "model.pretrained=black-forest-labs/FLUX.2-klein-4B": "model.pretrained=miniature",
    "import ultratex": "model.pretrained=miniature model.resolution=32",
    "experiment=osufusion_original": "model.width=8 model.depth=1 model.heads=2 model.head_width=4",
    "experiment=ultratex_qwen21": "sample.steps=2 sample.texture_size=64",
    "experiment=maskdit_fashion_fast": "data.root=fashion",
    "experiment=maskdit_fashion_few_step": "data.root=fashion model.few_step_features=resnet data.group_size=4",
    "run_dir=runs/continued": "trainer.max_steps=4",
    "callbacks.fid.every=1000": "callbacks.fid.features=dinov2 callbacks.fid.dinov2_model=dinov2 "
    "callbacks.fid.dinov2_size=28 callbacks.fid.seeds=0-3",
    "stars=[2,4,6]": "stars_tolerance=20",
    "model.width=128": "model.width=8",
    "sample None": "dinov2_model=dinov2",
    "evaluate": "features=dinov2 dinov2_model=dinov2 dinov2_size=28",
}


def commands_of(page):
    for block in re.findall(r"(?s)```bash\n(.*?)```", PAGES[page]):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.search(r"(?:^lightning-diffusion (\w+)|\b(train|sample)\.(?:py|sbatch))(.*)", line):
                yield [found[1] or found[2], *shlex.split(found[3], comments=True)]


def shrunk(words):
    verb, keys = words[0], dict(word.split("=", 1) for word in words if "=" in word)
    if verb == "compare":
        return words
    if verb == "plan":  # tests/simulated plans at full size.
        return [*words, *PLANNED.split()]
    if "--cfg" in words or "--config-dir" in words:
        return words + SHORT.split()
    named = [word for word in words if word.startswith(("recipe=", "experiment="))]
    recipe = compose(verb, named)["recipe"] if verb == "train" and named else keys.get("recipe")
    without_transformer = {
        "experiment=maskdit_fashion_fast",
        "experiment=maskdit_fashion_few_step",
        "run_dir=runs/convnet",
    }
    if without_transformer & set(words):
        recipe = None
    further = [SHORT * (verb == "train"), *(SMALLER.get(name, "") for name in [f"{verb} {recipe}", *words])]
    if (verb, recipe, keys.get("data.root")) == ("train", "latent_unet", "captioned"):
        further += MINIATURE_ENCODERS
    return [*words, *" ".join(further).split(), *["seeds=0-3"] * (verb == "evaluate" and "checkpoint" in keys)]


@pytest.fixture
def provide(request, tmp_path, monkeypatch):
    """Makes the files that the reader is assumed to have, when a command first names them."""
    monkeypatch.chdir(tmp_path)

    def copy(fixture, inside=""):
        source = lambda: request.getfixturevalue(fixture) / inside  # noqa: E731
        return lambda path: (shutil.copy if inside else shutil.copytree)(source(), path)

    def photos(path):
        copy("photos")(path)
        (path / "ant").rename(path / "teapot")

    def dog(path):
        shutil.copytree(request.getfixturevalue("captioned"), path, ignore=shutil.ignore_patterns("*.txt"))

    def arrays(path):
        path.mkdir()
        np.save(path / "latents.npy", np.random.default_rng(0).normal(size=(6, 4, 8, 8)).astype(np.float32))
        np.save(path / "embeddings.npy", np.random.default_rng(1).normal(size=(6, 3, 8)).astype(np.float32))
        np.save(path / "null_embedding.npy", np.zeros((3, 8), np.float32))

    def statistics(path):
        scoring = request.getfixturevalue("tiny_dinov2")
        command("evaluate", "checkpoint=maskdit.ckpt", "seeds=0-3", *scoring, f"save_statistics={path}")

    def project(path):
        copy("captioned")(path.parent / "img")
        general = "[general]\nshuffle_caption = true\nkeep_tokens = 1\n[[datasets]]\nresolution = 16\n"
        path.write_text(f"{general}[[datasets.subsets]]\nimage_dir = 'img'\nnum_repeats = 10")

    makers = {
        "project/dataset.toml": project,
        "earlier.safetensors": lambda path: command(
            "export", f"checkpoint={ROOT}/tests/formats/v1/sd_lora.safetensors", "format=kohya", f"out={path}"
        ),
        "prompts.txt": lambda path: path.write_text("sks dog, on a beach\nsks dog --n blurry\n"),
        **{name: copy(name) for name in ("captioned", "meshes")},
        **{name: copy("songs") for name in ("Songs", "Favourites")},
        **{make.__name__: make for make in (photos, dog, arrays)},
        "pairs/after": lambda path: editing_pairs(path.parent),
        "autoencoder": copy("tiny_autoencoder"),
        "dinov2": copy("tiny_teacher"),
        "resnet": copy("resnet"),
        "fashion": lambda path: path.symlink_to(request.getfixturevalue("fashion_mnist")),
        "samples": copy("photos"),
        "runs/photos": copy("trained"),
        "maskdit.ckpt": copy("trained", "checkpoints/last.ckpt"),
        "chair.glb": copy("meshes", "ring004.glb"),
        "photo.png": lambda path: shutil.copy(request.getfixturevalue("object_photo"), path),
        "song.mp3": lambda path: soundfile.write(path, *soundfile.read("Songs/set 3/song.wav")),
        "2000000.pt": lambda path: command("export", "checkpoint=runs/masked", "format=original", f"out={path}"),
        "VIRTUAL_imagenet256_labeled.npz": statistics,
    }

    def provide(words):
        for key, _, value in (word.partition("=") for word in words):
            if value in makers and key not in ("out", "run_dir") and not Path(value).exists():
                makers[value](Path(value))

    return provide


def run_page(page, provide):
    for words in map(shrunk, commands_of(page)):
        provide(words)
        command(*words)
        for key, _, value in (word.partition("=") for word in words):
            assert key not in ("out", "run_dir") or Path(value).exists()


def check_keys(words):
    """Against the classes that would take them. Composing alone accepts any `trainer.*` or sampling key."""
    verb, words = words[0], [word for word in words[1:] if "=" in word and not word.startswith("hydra")]
    if verb not in TRAINING_VERBS:
        words = [word.replace("recipe=", "recipe_name=") for word in words]
    elif not any(word.lstrip("+").startswith(("recipe=", "experiment=")) for word in words):
        words = ["recipe=flow_finetune", *words]  # A job file or a run has it.
    words = [word.replace("+experiment=", "experiment=") for word in words]
    overrides = [first_job(word) for word in to_overrides(words, OPEN_KEYS[verb], sweep=True)]
    config = compose(verb, overrides, allow_missing=True)
    if verb in TRAINING_VERBS:
        check_class_keys(config)
        parsed = TrainConfig.parse(config)
        lightning_arguments(parsed.trainer)
        optimizer_factory(parsed.optimizer)
        configured_callbacks(parsed)
        for key, base in (("data", DiffusionData), ("model", DiffusionModule)):
            cls = find_class(config[key]["_target_"], base, key)
            checked(cls, Section(settings_of(config[key], key)).given, f"{key}.")
        checked(cls.sampling_type, config["sample"], "sample.")
        return
    recipes = [getattr(lightning_diffusion, name) for name in lightning_diffusion.__all__ if name.endswith("Module")]
    known = {"recipe_name", *flatten(compose(verb, allow_missing=True))}
    for recipe in filter(lambda cls: hasattr(cls, "sampling_type"), recipes):
        known |= {field.name for field in fields(recipe.sampling_type) if verb in ("sample", "evaluate")}
        known |= {f"model.{name}" for name in signature(recipe).parameters}
    known |= {f"data.{name}" for name in signature(CaptionedData).parameters if verb == "prepare"}
    assert flatten(config).keys() <= known


def first_job(override):
    (parsed,) = OverridesParser.create().parse_overrides([override])
    if not parsed.is_sweep_override():
        return override
    return f"{parsed.get_key_element()}={1 if parsed.is_interval_sweep() else next(parsed.sweep_string_iterator())}"


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(commands_of(page)) and page != "extending"])
def test_the_commands_keys_exist(page):
    for words in commands_of(page):
        check_keys(words)


@pytest.mark.parametrize(
    "line", ["train recipe=maskdit trainer.max_stpes=1", "train recipe=maskdit sample.step=1", "sample stpes=1"]
)
def test_a_mistyped_key_would_show(line):
    with pytest.raises((UserError, AssertionError)):
        check_keys(line.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(commands_of(page)) and page not in (*ONLY_COMPOSED, "extending")]
)
def test_the_commands_run(page, provide):
    run_page(page, provide)


@pytest.fixture
def sixth_recipe(provide, tmp_path, monkeypatch):
    blocks = re.findall(r"(?s)```(?:python|yaml)\n(.*?)```", PAGES["extending"])
    files = {re.search(r"(?m)^# (\S+)$", block)[1]: block for block in blocks}
    for example, lines in (("flatflow", 100), ("distilled", 40), ("meanflow", 40)):
        assert sum(text.count("\n") for name, text in files.items() if example in name) < lines
    assert not any("lightning_diffusion." in text for text in files.values())  # They use only public names.
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    provide(["data.root=photos"])
    yield ["train", "--config-dir", "my_conf", "recipe=flatflow", "data.root=photos", "log_every=1"]
    for name in files:
        sys.modules.pop(name.removesuffix(".py"), None)


@pytest.mark.slow
def test_a_sixth_recipe_runs_learns_and_resumes_exactly(sixth_recipe, provide):
    run_page("extending", provide)
    for folder, steps in (("parts", 20), ("parts", 60), ("whole", 60)):
        command(*sixth_recipe, f"run_dir={folder}", f"trainer.max_steps={steps}", "eval_every=20")
    assert_same_run(Path("parts"), Path("whole"))
    assert series(Path("whole"))[60] < 0.9 * series(Path("whole"))[1]


@pytest.mark.slow
def test_a_network_of_ones_own_learns_and_resumes_exactly(sixth_recipe):
    words = ["train", "recipe=maskdit", "model.network={_target_:convnet.ConvNet,width:16}", "eval_every=20"]
    for folder, steps in (("parts", 20), ("parts", 60), ("whole", 60)):
        command(*words, f"run_dir={folder}", f"trainer.max_steps={steps}", "log_every=10", "sample.steps=2")
    assert_same_run(Path("parts"), Path("whole"))
    assert series(Path("whole"), "val/loss")[60] < 0.9 * series(Path("whole"), "val/loss")[20]


@pytest.mark.slow
def test_a_distilled_student_moves_towards_its_guided_teacher(sixth_recipe):
    words = ["train", *TINY, "model.mask_ratio=0", "model.mae_loss_coef=0", "model.label_init=1", "callbacks.ema=null"]
    words += ["trainer.max_steps=120", "data.batch_size=32", "log_every=0"]
    command(*words, "run_dir=teacher", "optimizer.lr=1e-2")
    distilling = ["model._target_=distilled.Distilled", "+model.teacher=teacher", "+model.teacher_guidance=3"]
    command(*words, *distilling, "run_dir=student", "init_from=teacher")
    teacher, student = load_model("teacher"), load_model("student")
    assert stored_state(student).keys() == stored_state(teacher).keys()

    def samples(module, guidance):
        return module.generate(range(20), module.sampling(class_idx="all", steps=8, guidance=guidance))

    guided = samples(teacher, 3)
    assert torch.dist(samples(student, 1), guided) < 0.6 * torch.dist(samples(teacher, 1), guided)


@pytest.mark.slow
def test_a_sixth_recipe_shards_and_sweeps(sixth_recipe):
    words = [*sixth_recipe, "trainer.max_steps=4", "eval_every=4", "trainer.accelerator=cpu"]
    on_two_ranks(*words, "run_dir=two", "trainer.devices=2", "trainer.strategy=fsdp", "data.batch_size=16")
    with process(*words, "-m", "run_dir=sweep", "seed=0,1") as child:
        finish(child)
    first, second = (series(path.parent) for path in sorted(Path("sweep").glob("*/metrics.jsonl")))
    assert series(Path("two")) == pytest.approx(first, rel=1e-4) != second


FLOW = ["train", *TINY, "model.width=32", "model.objective=flow", "model.mask_ratio=0", "callbacks.ema=null"]
MEANFLOW = ["model._target_=meanflow.MeanFlow", "init_from=flow", "run_dir=mean", "sample.steps=1"]


@pytest.mark.slow
def test_meanflow_from_a_flow_run_makes_its_one_step_samples_better(sixth_recipe, capsys):
    words = [*FLOW, "model.label_init=1", "data.batch_size=64", "log_every=0", "trainer.max_steps=300"]
    command(*words, "run_dir=flow", "optimizer.lr=1e-2")
    command(*words, *MEANFLOW, "optimizer.lr=3e-3", "activation_checkpointing=true", "model.equal_share=0.5")
    assert "These parts are new, and keep their initial weights: gap." in capsys.readouterr().err
    flow, mean = load_model("flow"), load_model("mean")
    wanted = flow.generate(range(100), flow.sampling(steps=16))
    one_step = (flow.sampling(steps=1, solver="euler"), mean.sampling(steps=1))
    errors = [
        torch.dist(module.generate(range(100), own), wanted) for module, own in zip((flow, mean), one_step, strict=True)
    ]
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.slow
def test_meanflow_on_latents_is_the_same_with_checkpointing_and_under_fsdp(sixth_recipe, tiny_autoencoder):
    command(
        "prepare",
        "recipe=maskdit",
        "source=photos",
        "out=latents",
        f"model.autoencoder={tiny_autoencoder}",
        "data.resolution=16",
    )
    words = [*FLOW, "data.root=latents", "optimizer.eps=1e-4", "eval_every=6"]
    command(*words, "run_dir=flow")
    command(*words, *MEANFLOW)
    sharded = ["trainer.devices=2", "trainer.strategy=fsdp", "data.batch_size=4", "activation_checkpointing=true"]
    on_two_ranks(*words, *MEANFLOW, *sharded, "run_dir=two")
    assert series(Path("two"), "train/error") == pytest.approx(series(Path("mean"), "train/error"), rel=1e-3)


@pytest.mark.slow
def test_options_that_meanflow_leaves_idle_are_refused(sixth_recipe):
    words = [*FLOW, "model._target_=meanflow.MeanFlow", "run_dir=mean", "eval_every=6"]
    assert "model.mask_ratio=0" in refusal(command, *words, "model.mask_ratio=0.5")
    assert "guidance=2" in refusal(command, *words, "sample.guidance=2")
    command(*words)
    for option in ("guidance=2.0", "solver=euler", "mu=1.0"):
        assert f"leaves {option} without effect" in refusal(command, "sample", "checkpoint=mean", option)


@pytest.mark.slow
def test_parts_by_configuration_do_what_they_say(sixth_recipe, tiny_dinov2):
    parts = ["model.objective={_target_:parts.Spherical}", "model.conditioning={_target_:parts.Brightness}"]
    learning = ["trainer.max_steps=200", "data.batch_size=32", "optimizer.lr=1e-2", "log_every=0", "callbacks.ema=null"]
    command("train", *TINY, *parts, *learning, "model.width=32", "run_dir=run", "sample.steps=8")
    assert "mask_ratio" in refusal(command, "train", *TINY, *parts, "model.mask_ratio=0.5", "run_dir=masked")

    def mean_pixel(wanted, *words):
        conditioning = f"model.conditioning={{_target_:parts.Brightness,wanted:{wanted}}}"
        scoring = ["metrics={pixel:{_target_:parts.MeanPixel}}", *tiny_dinov2, "max_reference=8", "out=score.json"]
        command("evaluate", "checkpoint=run", conditioning, "seeds=0-15", *scoring, *words)
        return json.loads(Path("score.json").read_text())["pixel"] / 127.5 - 1

    assert mean_pixel(-0.25) - mean_pixel(-0.5) > 0.1
    assert mean_pixel(-0.5, "solver={_target_:parts.Clipped,limit:0}") == pytest.approx(0, abs=0.01)
