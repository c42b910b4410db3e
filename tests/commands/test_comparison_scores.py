"""A scored comparison, from the command that a finished run prints to its page in a browser."""

import json
import shlex

import numpy as np
import pytest
from PIL import Image

from tests.awkward import texture
from tests.browser import opened
from tests.recipes.flow_finetune.parts import train_flow
from tests.running import command, on_two_ranks, refusal, train_text

pytestmark = pytest.mark.slow

ODD = "odd <b>&one.png"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Red and blue pictures, of which one blue one is captioned as red."""
    folder = tmp_path_factory.mktemp("scored")
    (folder / "data").mkdir()
    for number, name in enumerate([*(f"{number}.png" for number in range(12)), ODD]):
        is_red = number % 2 and name != ODD
        colour = Image.new("RGB", (32, 32), "red" if is_red else "blue")
        Image.blend(colour, texture(number, (32, 32)), 0.3).save(folder / "data" / name)
        (folder / "data" / name).with_suffix(".txt").write_text("red" if is_red or name == ODD else "blue")
    words = "trainer.max_steps=120", "save_every=40", "data.trigger=sks", "data.batch_size=13", "condition_dropout=0"
    return train_flow(folder / "run", folder / "data", "flux2", *words, "log_every=40")


@pytest.fixture(scope="module")
def page(run, tiny_teacher):
    command("sample", f"checkpoint={run}/checkpoints/step-*", f"out={run}/compared", f"dinov2_model={tiny_teacher}")
    return run / "compared" / "index.html"


def scores_of(folder):
    return json.loads((folder / "comparison.json").read_text())


def test_a_wrongly_captioned_image_comes_first(page):
    images = scores_of(page.parent)["images"]
    assert len(images) == 13 and images[0]["name"].endswith(ODD) and images[0]["loss"] > 1.5 * images[1]["loss"]


def test_the_first_row_is_the_base_and_a_prompt_without_the_trigger_measures_drift(run, page, tmp_path):
    base, *rows = scores_of(page.parent)["rows"]
    assert (base["variety"], base["drift"]) == pytest.approx((1, 0), abs=1e-6)
    assert [row["step"] for row in rows] == [40, 80, 120] and all(row["drift"] > 0 for row in rows)
    shown = Image.open(page.parent / "base" / "prompt-03" / "000001.png")
    assert "sks" not in shown.info["prompt"]
    command(
        "sample", f"checkpoint={run}", "lora_scale=0", f"prompt={shown.info['prompt']}", "seeds=1", f"out={tmp_path}"
    )
    assert np.abs(np.asarray(shown, int) - np.asarray(Image.open(tmp_path / "000001.png"))).max() <= 1


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_in_a_browser(page, width):
    with opened(page, width) as tab:
        assert tab.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 4 * 6 + 13
        charts = [chart.bounding_box() for chart in tab.locator("svg").all()]
        assert len(charts) == 4 and all(box["width"] >= 240 and box["x"] + box["width"] <= width for box in charts)
        assert scores_of(page.parent)["reason"] in tab.locator(".advice").inner_text()
        assert tab.locator(".images li").first.inner_text().startswith(ODD)
        tab.locator("td img").last.click()
        assert tab.locator("td img").last.bounding_box()["x"] < width


def test_a_finished_run_prints_the_command_which_also_scores_a_full_fine_tune(photos, tiny_teacher, tmp_path, capsys):
    run = train_text("ddpm_finetune", tmp_path / "my run", photos, "save_every=2", "callbacks.ema=null")
    words = shlex.split(capsys.readouterr().err.rpartition("lightning-diffusion ")[2])
    command(*words, f"dinov2_model={tiny_teacher}")
    base, *rows = (alone := scores_of(run / "comparison"))["rows"]
    assert base["drift"] < 1e-6 < min(row["drift"] for row in rows)
    on_two_ranks(*words, f"dinov2_model={tiny_teacher}", "trainer.devices=2", "trainer.accelerator=cpu")
    assert scores_of(run / "comparison")["rows"] == [pytest.approx(row, abs=1e-2) for row in alone["rows"]]


def test_without_the_runs_images_the_comparison_is_drawn_and_says_why_it_has_no_scores(run, tmp_path, capsys):
    words = "sample", f"checkpoint={run}/loras/*", "prompt=sks", f"out={tmp_path}"
    assert "checkpoints/" in refusal(command, *words, "scores=true")
    command(*words)
    assert "has no scores" in capsys.readouterr().err and (tmp_path / "index.html").is_file()
