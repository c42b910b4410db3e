"""The manual's commands, as written and in order, with further words that make them small."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from lightning_diffusion.config.arguments import to_overrides
from lightning_diffusion.config.compose import compose
from tests.running import TINY, assert_same_run, command, finish, on_two_ranks, process, series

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
    "train ultratex": "model.pretrained=miniature data.resolution=32",
    "train osufusion": "data.frames=256 sample.steps=3",
    "prepare maskdit": "model.autoencoder=autoencoder data.resolution=16",
    "prepare latent_unet": "model.autoencoder=miniature model.text_encoder=miniature data.resolution=16",
    "prepare ultratex": "model.pretrained=miniature data.resolution=32",
    "import maskdit": "model.heads=2 model.decoder_heads=2",
    "import ultratex": "model.pretrained=miniature model.resolution=32",
    "experiment=osufusion_original": "model.width=8 model.depth=1 model.heads=2 model.head_width=4",
    "experiment=ultratex_qwen21": "sample.steps=2 sample.texture_size=64",
    "experiment=maskdit_fashion_fast": "data.root=fashion",
    "run_dir=runs/continued": "trainer.max_steps=4",
    "callbacks.fid.every=1000": "callbacks.fid.features=dinov2 callbacks.fid.dinov2_model=dinov2 "
    "callbacks.fid.dinov2_size=28 callbacks.fid.seeds=0-3",
    "evaluate": "features=dinov2 dinov2_model=dinov2 dinov2_size=28",
}


def commands_of(page):
    for block in re.findall(r"(?s)```bash\n(.*?)```", PAGES[page]):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.search(r"(?:^lightning-diffusion (\w+)|\b(train|sample)\.(?:py|sbatch))(.*)", line):
                yield [found[1] or found[2], *shlex.split(found[3], comments=True)]


def shrunk(words):
    verb, keys = words[0], dict(word.split("=", 1) for word in words if "=" in word)
    if verb == "plan":  # tests/simulated plans at full size.
        return [*words, *PLANNED.split()]
    if "--cfg" in words or "--config-dir" in words:
        return words + SHORT.split()
    recipe = compose(verb, to_overrides(words[1:], ("trainer.",)))["recipe"] if verb == "train" else keys.get("recipe")
    further = [SHORT * (verb == "train"), *(SMALLER.get(name, "") for name in [f"{verb} {recipe}", *words])]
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

    makers = {
        **{name: copy(name) for name in ("captioned", "meshes")},
        **{name: copy("songs") for name in ("Songs", "Favourites")},
        **{make.__name__: make for make in (photos, dog, arrays)},
        "autoencoder": copy("tiny_autoencoder"),
        "dinov2": copy("tiny_teacher"),
        "fashion": lambda path: path.symlink_to(request.getfixturevalue("fashion_mnist")),
        "samples": copy("photos"),
        "runs/photos": copy("trained"),
        "maskdit.ckpt": copy("trained", "checkpoints/last.ckpt"),
        "chair.glb": copy("meshes", "ring004.glb"),
        "photo.png": copy("photos", "ant/0.png"),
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


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands_of(page))])
def test_the_commands_compose(page, capsys):
    for words in commands_of(page):
        if "--config-dir" not in words and "-m" not in words:
            command(*words, "--cfg")
            assert capsys.readouterr().out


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
    assert sum(text.count("\n") for text in files.values()) < 100
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    provide(["data.root=photos"])
    yield ["train", "--config-dir", "my_conf", "recipe=flatflow", "data.root=photos", "log_every=1"]
    sys.modules.pop("flatflow", None)


def test_a_sixth_recipe_runs_learns_and_resumes_exactly(sixth_recipe, provide):
    run_page("extending", provide)
    for folder, steps in (("parts", 20), ("parts", 60), ("whole", 60)):
        command(*sixth_recipe, f"run_dir={folder}", f"trainer.max_steps={steps}", "eval_every=20")
    assert_same_run(Path("parts"), Path("whole"))
    assert series(Path("whole"))[60] < 0.9 * series(Path("whole"))[1]


@pytest.mark.slow
def test_a_sixth_recipe_shards_and_sweeps(sixth_recipe):
    words = [*sixth_recipe, "trainer.max_steps=4", "eval_every=4", "trainer.accelerator=cpu"]
    on_two_ranks(*words, "run_dir=two", "trainer.devices=2", "trainer.strategy=fsdp", "data.batch_size=16")
    with process(*words, "-m", "run_dir=sweep", "seed=0,1") as child:
        finish(child)
    first, second = (series(path.parent) for path in sorted(Path("sweep").glob("*/metrics.jsonl")))
    assert series(Path("two")) == pytest.approx(first, rel=1e-4) != second
