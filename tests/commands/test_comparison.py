"""`sample` with several checkpoints, strengths or prompts."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from lightning_diffusion import FlowFinetuneModule
from tests.recipes.flow_finetune.parts import train_flow
from tests.running import checkpoint, command, files_of, on_two_ranks, refusal, series

NASTY = '<script>alert("${x}")</script> {{ 7*7 }} 猫'


@pytest.fixture(scope="module")
def run(captioned, tmp_path_factory):
    words = ["save_every=2", "eval_every=2", "callbacks.previews=null", "data.val_size=2", "optimizer.lr=4e-2"]
    return train_flow(tmp_path_factory.mktemp("run [a], b"), captioned, "flux2", *words)


def pixels(path):
    return np.asarray(Image.open(path), int)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data.strip())


@pytest.mark.slow
def test_every_combination_is_drawn_as_it_would_be_alone(run, tmp_path, monkeypatch):
    monkeypatch.chdir(run)
    (prompts := tmp_path / "my prompts, [1].txt").write_text(
        f"# note\r\n\r\n{NASTY}\r\nred --n blue --w 48 --d 10 --s 3\r\n", "utf-16"
    )
    words = ["sample", "checkpoint=checkpoints/*.ckpt", "lora_scale=0,0.5", f"prompts={prompts}", "seeds=1-2"]
    words.append("scores=false")
    command(*words, f"out={(out := tmp_path / 'out')}")
    assert len(list(out.rglob("0*.png"))) == 16

    alone = ["prompt=red", "negative_prompt=blue", "width=48", "steps=3", "seeds=12", "lora_scale=0.5"]
    command("sample", "checkpoint=checkpoints/step-00000004.ckpt", f"out={tmp_path / 'alone'}", *alone)
    last = pixels(out / "step-00000004/strength-0.5/prompt-02/000012.png")
    assert np.abs(last - pixels(tmp_path / "alone/000012.png")).max() <= 1
    assert np.abs(last - pixels(out / "step-00000002/strength-0.5/prompt-02/000012.png")).max() > 5
    base = FlowFinetuneModule(resolution=32)
    untouched = base.pictures([1], base.sampling(prompt=NASTY, steps=2))[0].permute(1, 2, 0).numpy()
    assert np.abs(pixels(out / "step-00000002/strength-0/prompt-01/000001.png") - untouched).max() <= 1

    page = Page(out / "index.html")
    sources = [attributes["src"] for tag, attributes in page.tags if "src" in attributes or tag in ("script", "link")]
    assert len(sources) == 16 and all(source.startswith("data:image/jpeg;base64,") for source in sources)
    shown = Image.open(io.BytesIO(base64.b64decode(sources[-1].partition(",")[2])))
    assert np.abs(np.asarray(shown.resize((48, 32), Image.Resampling.NEAREST)) - last).mean() < 8
    losses = [f"{loss:.4g}" for loss in series(run, "val/loss").values() for _ in range(2)]
    assert page.text.count(NASTY) == 2 and [text for text in page.text if text in losses] == losses
    corner = Image.open(out / "grid.png").crop(
        (-134 + (size := Image.open(out / "grid.png").size)[0], size[1] - 134, size[0] - 6, size[1] - 49)
    )
    assert np.abs(np.asarray(corner.resize((48, 32), Image.Resampling.NEAREST)) - last).mean() < 2

    before = files_of(out)
    command(*words, f"out={out}")
    assert files_of(out) == before
    (out / "index.html").write_text("mine")
    assert "not an earlier comparison" in refusal(command, *words, f"out={out}")


@pytest.mark.slow
def test_runs_of_other_shapes_and_recipes_without_text_are_compared(run, trained, captioned, tmp_path):
    other = train_flow(tmp_path / "other", captioned, "flux2", "model.rank=2", "trainer.max_steps=1")
    (tmp_path / "first").symlink_to(run)
    command("sample", f"checkpoint=[{tmp_path / 'first'}, {other}]", f"out={tmp_path / 'a'}")
    assert {path.name for path in (tmp_path / "a").iterdir()} == {
        "first-step-00000004",
        "other-step-00000001",
        "grid.png",
        "index.html",
    }
    assert set(checkpoint(run)["config"]["sample"]["prompts"][:4]) <= set(Page(tmp_path / "a/index.html").text)
    command("sample", f"checkpoint={trained}/checkpoints/step-*", f"out={tmp_path / 'b'}", "seeds=0-2")
    assert len(list((tmp_path / "b").rglob("0*.png"))) == 6
    assert "lora_scale needs" in refusal(
        command, "sample", f"checkpoint={trained}", f"out={tmp_path / 'c'}", "lora_scale=1"
    )


@pytest.mark.slow
def test_each_run_keeps_its_own_sampling_settings_and_the_page_says_so(run, captioned, tmp_path, capsys):
    other = train_flow(tmp_path / "other", captioned, "flux2", "sample.guidance=5", "trainer.max_steps=1")
    (tmp_path / "first").symlink_to(run)
    command("sample", f"checkpoint={tmp_path / 'first'},{other}", "prompt=red", f"out={tmp_path / 'both'}")
    assert "Each run has its own guidance, so" in capsys.readouterr().err
    assert "guidance=5.0" in Page(tmp_path / "both/index.html").text
    command("sample", f"checkpoint={other}", "prompt=red", "seeds=0", f"out={tmp_path / 'alone'}")
    found, wanted = pixels(tmp_path / "both/other-step-00000001/000000.png"), pixels(tmp_path / "alone/000000.png")
    assert np.abs(found - wanted).max() <= 1


def test_a_list_of_prompts_still_gives_one_to_each_seed_and_a_file_serves_previews(run, captioned, tmp_path):
    command("sample", f"checkpoint={run}", f"out={tmp_path / 'out'}", "prompts=[red,blue]", "seeds=0-2")
    assert [Image.open(tmp_path / f"out/00000{seed}.png").info["prompt"] for seed in range(3)] == ["red", "blue", "red"]
    (tmp_path / "a.txt").write_text("one, two\nsix")
    other = train_flow(
        tmp_path / "run", captioned, "flux2", f"sample.prompts={tmp_path / 'a.txt'}", "trainer.max_steps=1"
    )
    assert checkpoint(other)["config"]["sample"]["prompts"] == ["one, two", "six"]
    train_flow(other, captioned, "flux2", "sample.prompts=[red,blue]", "trainer.max_steps=2")
    assert checkpoint(other)["config"]["sample"]["prompts"] == ["red", "blue"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("red\nblue --w wide", "", "line 2: --w needs a whole number"),
        ("# nothing", "", "has 0 prompts"),
        ("red", "prompt=blue", "either prompt="),
        ("red", "lora_scale=a,b", "lora_scale=a,b is not valid"),
        ("red", "seeds=0-9999", "holds 4,096"),
        ("red", "decode=false", "leave out"),
        ("red", "checkpoint=nowhere/*.ckpt", "matches nothing"),
    ],
)
def test_mistakes(run, tmp_path, text, words, message):
    (tmp_path / "a.txt").write_text(text)
    assert message in refusal(
        command,
        "sample",
        f"checkpoint={run}",
        f"prompts={tmp_path / 'a.txt'}",
        f"out={tmp_path / 'out'}",
        *words.split(),
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_processes_share_the_seeds(run, tmp_path):
    words = ["sample", f"checkpoint={run}", "lora_scale=0.5,1", "prompt=red", "seeds=0-2", "batch_size=1"]
    on_two_ranks(*words, f"out={tmp_path / 'two'}", "trainer.devices=2", "trainer.accelerator=cpu")
    command(*words, f"out={tmp_path / 'one'}")
    assert np.abs(pixels(tmp_path / "two/grid.png") - pixels(tmp_path / "one/grid.png")).max() <= 1
