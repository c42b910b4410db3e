"""Checking each file once, however often and by however many ranks it is asked for."""

import os
import sys
from pathlib import Path

import pytest
from lightning import Callback

from lightning_diffusion import LatentUNetData
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.cached_map import cached_map
from lightning_diffusion.errors import UserError
from tests.awkward import picture
from tests.running import QUICK, TINY, on_two_ranks


def inspected(scope, numbers, stop=None):
    seen = []

    def inspect(number):
        if number == stop:
            raise KeyboardInterrupt
        seen.append(number)
        if number == 3:
            raise UserError("three is bad")
        return b"%d" % number**2

    findings = cached_map(digest(scope), numbers, digest, inspect, "Checking", threads=1)[1]
    assert findings == ["three is bad" if number == 3 else b"%d" % number**2 for number in numbers]
    return seen


def test_only_what_is_new_or_was_faulty_is_inspected_again(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        inspected(tmp_path, range(100), stop=60)
    assert inspected(tmp_path, range(100)) == [3, *range(60, 100)]
    assert inspected(tmp_path, range(-1, 101)) == [-1, 3, 100]


class NotingOpens(Callback):
    """From its making on, each rank lists the pictures that it opens."""

    def __init__(self, folder):
        def note(event, arguments):
            if event == "open" and str(arguments[0]).endswith(".png") and "/data/" in str(arguments[0]):
                with Path(folder, f"rank{os.environ['RANK']}").open("a") as file:
                    print(arguments[0], file=file)

        sys.addaudithook(note)


@pytest.mark.parametrize("recipe", [TINY, pytest.param(["recipe=latent_unet", *QUICK], marks=pytest.mark.slow)])
def test_two_ranks_each_read_half(recipe, tmp_path):
    paths = {str(picture(tmp_path / "data" / f"{number}.png", number, "a")) for number in range(40)}
    words = [f"data.root={tmp_path / 'data'}", f"run_dir={tmp_path / 'run'}", "trainer.devices=2", "data.resolution=16"]
    words += [f"+callbacks.opens._target_={__name__}.NotingOpens", f"+callbacks.opens.folder={tmp_path}"]
    on_two_ranks("train", *recipe, *words, "trainer.max_steps=1")
    opens = [(tmp_path / f"rank{rank}").read_text().splitlines() for rank in (0, 1)]
    assert len(opens[0]) == len(opens[1]) == (20 if recipe is TINY else 40)  # Captioned ones are then encoded.
    assert set(opens[0][:20]) | set(opens[1][:20]) == paths


def test_cached_captions_follow_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_diffusion.data.captioned.sidecars._CACHED_FROM", 1)
    picture(tmp_path / "a.png", 0, "first")
    for caption in ("first", "first", "other"):
        if caption == "other":
            (tmp_path / "a.txt").write_text(caption)
        assert LatentUNetData(tmp_path).training_items[0].captions == (caption,)
