"""Small inputs for the OsuFusion tests."""

from itertools import pairwise

from lightning_diffusion.recipes.osufusion.beatmaps.reading import read_beatmap
from tests.running import command

SMALL = ["recipe=osufusion", "model.width=8", "model.head_width=4", "model.attention_from=2", "data.frames=256"]
SMALL += ["data.batch_size=4", "trainer.accelerator=cpu", "trainer.max_steps=4", "log_every=1", "eval_every=0"]
SMALL += ["schedule.shape=constant", "schedule.warmup_steps=0", "sample.steps=3", "optimizer.eps=1e-5"]


def prepare(source, out):
    command("prepare", "recipe=osufusion", f"source={source}", f"out={out}")
    return out


def words_for(folder, maps, *words):
    return ["train", *SMALL, f"run_dir={folder}", f"data.root={maps}", *words]


def train(folder, maps, *words):
    command(*words_for(folder, maps, *words))
    return folder


def assert_opens_elsewhere(text):
    """Two other parsers find every object, and one agrees on when each ends."""
    import rosu_pp_py
    import slider

    ours, theirs = read_beatmap(text).objects, slider.Beatmap.parse(text).hit_objects(stacking=False)
    rosu = rosu_pp_py.Beatmap(content=text)
    kinds = [item.kind for item in ours]
    assert len(ours) == len(text.partition("[HitObjects]")[2].split())
    assert [rosu.n_circles, rosu.n_sliders, rosu.n_spinners] == list(map(kinds.count, ("circle", "slider", "spinner")))
    assert [type(item).__name__.lower() for item in theirs] == kinds
    for item, other in zip(ours, theirs, strict=True):
        assert abs(getattr(other, "end_time", other.time).total_seconds() * 1000 - item.end) < 1.5
    assert all(item.end <= following.start for item, following in pairwise(ours))
