"""Reading, encoding, decoding and writing maps."""

import csv
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import slider
import torch

from benchmarks.beatmap_round_trip import read_maps, round_trip
from lightning_diffusion.diffusion.flow import FlowSampling
from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.osufusion.audio import FRAME_MS
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Beatmap, HitObject, Tempo
from lightning_diffusion.recipes.osufusion.beatmaps.curves import Curve
from lightning_diffusion.recipes.osufusion.beatmaps.decoding import decode
from lightning_diffusion.recipes.osufusion.beatmaps.encoding import COMBO, HIT, encode
from lightning_diffusion.recipes.osufusion.beatmaps.rating import context_of, rate
from lightning_diffusion.recipes.osufusion.beatmaps.reading import beatmap_text, read_beatmap
from lightning_diffusion.recipes.osufusion.beatmaps.tempo import PLACEHOLDER, estimate_bpm, snap, tempo_for
from lightning_diffusion.recipes.osufusion.beatmaps.writing import write_beatmap
from lightning_diffusion.recipes.osufusion.data.generated import generated_map
from lightning_diffusion.recipes.osufusion.objectives import objective_named
from lightning_diffusion.recipes.osufusion.pulses import as_pulses, as_toggles, with_likeliest_hits
from lightning_diffusion.recipes.osufusion.scores import onset_f1
from tests.recipes.osufusion.parts import assert_opens_elsewhere

TRICKS = ("v14-solace-of-oblivion.osu", "v14-mayday.osu")
MAP = """osu file format v14

[General]
AudioFilename: Song.mp3
[Difficulty]
OverallDifficulty:7
SliderMultiplier:2
[TimingPoints]
1000,-50,4,0,0,50,0,0
1000,500
2000,NaN,4,0,0,50,0,0
3000,-1,4,0,0,50,0,0
4000.5,250,3,0,0,50,1,0
[HitObjects]
0,0,0,6,0,L|100:0,1,200
0,0,1000,2,0,L|100:0,2,200
0,0,2000,2,0,L|100:0,1
0,0,3000,2,0,L|100:0,1,200
0,0,4000.5,2,0,L|100:0,1,200
10,20,5000,1,0
0,0,6000,12,0,7000
"""


def summary(beatmap):
    return replace(beatmap, objects=[replace(item, segments=()) for item in beatmap.objects])


def test_durations_follow_the_timing_points():
    beatmap = read_beatmap(MAP)
    assert [item.end - item.start for item in beatmap.objects] == [500, 500, 250, 50, 250, 0, 1000]
    assert beatmap.tempos == [Tempo(1000, 500), Tempo(4000.5, 250, 3)]
    assert (beatmap.settings.ar, beatmap.audio, beatmap.objects[-1].position) == (7, "Song.mp3", (256, 192))
    assert [item.new_combo for item in beatmap.objects] == [True, *[False] * 5, True]
    old = read_beatmap(MAP.replace("v14", "v4"))
    assert [(item.start, item.end) for item in old.objects] == [(i.start + 24, i.end + 24) for i in beatmap.objects]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n \n" + text.replace("\n", " \n\n// note\n").replace(",", ", ")).encode(),
        lambda text: (
            text.replace("[HitObjects]", "[HITOBJECTS]").replace("SliderMultiplier:", "slidermultiplier : ").encode()
        ),
        lambda text: (text + "[Events]\ncafé").encode("cp1252"),
    ],
)
def test_a_map_as_editors_save_it(save):
    text = beatmap_text(save(MAP), "a.osu")
    assert summary(read_beatmap(text)) == summary(read_beatmap(MAP))
    assert rate(text) == rate(MAP)


def test_a_damaged_map_is_refused_or_handled_whole():
    chance, refused = random.Random(0), 0
    for _ in range(300):
        parts = MAP.replace(",", " , ").replace("\n", " \n ").split(" ")
        for place in chance.sample(range(len(parts)), 2):
            parts[place] = chance.choice(
                ["", "-1", "0", "1e308", "nan", "inf", "x", "P|1:1|2:2", "C|0:0", "B|", "\n", "9"]
            )
        try:
            objects = read_beatmap(" ".join(parts)).objects
        except UserError:
            refused += 1
        else:
            assert np.isfinite(encode(objects, 1000)).all()
    assert 50 < refused < 280


def curve_of(text, length=0):
    return read_beatmap(f"osu file format v128\n[HitObjects]\n0,0,0,2,0,{text},1,{length}").objects[0].curve


@pytest.mark.parametrize(
    ("text", "length", "middle", "end"),
    [
        ("L|30:40|30:90", 100, (30, 40), (30, 90)),
        ("P|50:50|100:0", 50 * math.pi, (50, 50), (100, 0)),
        ("P|50:-50|100:0", 50 * math.pi, (50, -50), (100, 0)),
        ("P|100:0|50:-50", 75 * math.pi, (50 + 50 / 2**0.5, 50 / 2**0.5), (50, -50)),
        ("P|10:0|100:0", 100, (50, 0), (100, 0)),
        ("B|1:0|100:0", 100, (50, 0), (100, 0)),  # By its parameter, the middle would be at 25.
        ("B|50:100|100:0", 147.894, (50, 50), (100, 0)),
        ("B|60:0|60:0|60:60", 120, (60, 0), (60, 60)),
        ("B1|60:0|60:60", 120, (60, 0), (60, 60)),
        ("C|50:0|100:0", 100, (50, 0), (100, 0)),
        (
            f"L|P|{50 * math.pi}:0|{50 * math.pi + 50}:50|{50 * math.pi + 100}:0",
            100 * math.pi,
            (157.08, 0),
            (257.08, 0),
        ),
    ],
)
def test_curves_against_closed_forms(text, length, middle, end):
    curve = curve_of(text)
    assert curve.length == pytest.approx(length, abs=0.7)
    np.testing.assert_allclose(curve.at(np.array([0.5, 1])), [middle, end], atol=0.7)


def test_catmull_passes_through_its_anchors_and_paths_are_cut_or_extended():
    points = curve_of("C|100:0|100:100|200:100").points
    np.testing.assert_allclose(points[[50, 75, 100]], [(100, 0), (100, 50), (100, 100)], atol=1e-9)
    np.testing.assert_allclose(points[25], (50, -6.25))
    assert [curve_of("L|30:40", length).at(np.ones(1)).tolist() for length in (25, 100)] == [[[15, 20]], [[60, 80]]]


@pytest.fixture(scope="module")
def real_maps(shared):
    return read_maps(shared / "data" / "osu" / "maps")


@pytest.mark.slow
def test_real_maps_have_the_objects_that_their_table_lists(shared, real_maps):
    with (shared / "data" / "osu" / "maps.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["mode"] == "0"]
    assert len(rows) == len(real_maps) == 25
    for row in rows:
        kinds, delay = [item.kind for item in real_maps[row["file"]].objects], 24 * (int(row["version"]) < 5)
        assert [kinds.count(kind) for kind in ("circle", "slider", "spinner")] == [
            int(row[k]) for k in ("circles", "sliders", "spinners")
        ]
        assert real_maps[row["file"]].objects[0].start == pytest.approx(float(row["first_ms"]) + delay)


def test_sliders_end_when_and_where_another_parser_says(shared, real_maps):
    name = "v14-reinflaw.osu"
    theirs = slider.Beatmap.from_path(shared / "data" / "osu" / "maps" / name).hit_objects(stacking=False)
    pairs = [(a, b) for a, b in zip(real_maps[name].objects, theirs, strict=True) if a.kind == "slider"]
    assert max(abs(a.end - b.end_time.total_seconds() * 1000) for a, b in pairs) < 1.01
    assert np.percentile([np.linalg.norm(a.curve.at(np.ones(1)) - b.curve(1)) for a, b in pairs], 90) < 2


@pytest.mark.parametrize("name", ["sendan-normal", "sendan-extra"])
def test_signals_and_context_agree_with_the_original_s(shared, name):
    folder = shared / "reference" / "osufusion"
    text, theirs = beatmap_text((folder / f"{name}.osu").read_bytes(), name), np.load(folder / f"{name}.map.npz")
    ours, wanted = encode(read_beatmap(text).objects, 5120), theirs["x"]
    np.testing.assert_array_equal(ours[[0, 3]], wanted[[0, 3]])
    for channel in (1, 2):
        ends = np.flatnonzero(np.diff(wanted[channel]) < 0)
        assert np.isin(np.flatnonzero(ours[channel] != wanted[channel]), [*ends, *(ends + 1)]).all()
    distance = np.linalg.norm((ours - wanted)[4:].T * (256, 192), axis=1)
    assert np.median(distance) < 0.5 and np.percentile(distance, 95) < 8
    np.testing.assert_allclose(context_of(*rate(text)), theirs["c"], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 1, -1])
def test_real_maps_come_back(real_maps, shift):
    trips = {name: round_trip(beatmap, shift) for name, beatmap in real_maps.items()}
    errors = np.concatenate([trip.errors for name, trip in trips.items() if name not in TRICKS])
    assert len(errors) >= 0.995 * 11_554 and abs(errors[:, 0].mean()) < 1
    assert np.nanpercentile(errors[:, 1:3], 95) < 3 and np.nanmean(errors[:, 3]) > 0.995
    for trip in trips.values():
        assert_opens_elsewhere(trip.text)


def test_tempo_offset_and_triplets():
    beats = np.sort(np.concatenate([np.arange(200), np.arange(0, 200, 2) + 0.5, [10 + 1 / 3, 10 + 2 / 3, 21.25]]))
    truth = 137 + beats * 60_000 / 173.5
    heard = truth + np.random.default_rng(0).uniform(-4, 4, len(truth))
    assert estimate_bpm(heard) == pytest.approx(173.5, abs=0.01)
    tempo = tempo_for(173.5, heard)
    np.testing.assert_allclose([snap(time, [tempo]) for time in heard], truth, atol=1.5)
    assert estimate_bpm(np.zeros(0)) is None
    assert [snap(time, [Tempo(0, 600), Tempo(1030, 400)]) for time in (596, 1025, 1235)] == [600, 1030, 1230]


def test_noise_and_stray_toggles_invent_nothing():
    beatmap = generated_map(0, 10)
    clean = encode(beatmap.objects, 1300)
    noisy = clean + np.random.default_rng(0).normal(size=clean.shape) * np.array([0.25] * 4 + [0.01] * 2)[:, None]
    noisy[HIT, [5, 1200, 1201]] *= -1
    noisy[COMBO, 1250:] *= -1
    noisy[HIT, 1220:] = clean[HIT, 1220:] * np.linspace(4, -12, 80).clip(-1, 1)
    noisy[1:4] = np.pad(noisy[1:4], ((0, 0), (2, 0)), "edge")[:, :-2]
    found = decode(noisy, beatmap.tempos)
    assert [(item.kind, item.new_combo) for item in found] == [(item.kind, item.new_combo) for item in beatmap.objects]
    np.testing.assert_allclose(
        [(i.start, i.end) for i in found], [(i.start, i.end) for i in beatmap.objects], atol=1e-6
    )


def slide(start, end, *anchors, slides=1):
    segments = [("L", np.array(anchors, float))]
    return HitObject("slider", start, end, anchors[0], False, segments, Curve(segments).length, slides)


def test_a_shaking_cursor_gives_a_smooth_slider():
    signal = encode([slide(100, 900, (100, 100), (400, 250))], 200)
    signal[4:] += np.random.default_rng(0).normal(size=(2, 200)) * 0.02
    (found,) = decode(signal)
    assert len(found.segments[0][1]) <= 8 and found.length == pytest.approx(np.hypot(300, 150), rel=0.1)


def test_awkward_sliders_keep_their_timing():
    objects = [
        slide(100, 9000, (50, 50), (50, 50)),  # motionless, and far below the slowest velocity
        slide(9002, 9100, (0, 0), (500, 0), (0, 380)),  # too fast, and right after the last
        slide(9300, 9900, (0, 0), (90, 0), slides=3),
    ]
    text = write_beatmap(Beatmap(decode(encode(objects, 1300)), [Tempo(5000, 300)]))
    assert_opens_elsewhere(text)
    again = read_beatmap(text).objects
    assert [item.slides for item in again] == [1, 1, 3]
    np.testing.assert_allclose(
        [(i.start, i.end) for i in again], [(i.start, i.end) for i in objects], atol=1.5 * FRAME_MS
    )


@pytest.mark.parametrize("smoothness", [1, 5, 40])
def test_any_signal_decodes_to_a_map_that_opens(smoothness):
    generator = np.random.default_rng(smoothness)
    for frames, tempos in ((1, ()), (3, ()), (900, ()), (900, [Tempo(-30.5, 333.3), Tempo(3000, 70)])):
        signal = 1.5 * generator.normal(size=(6, frames)).repeat(smoothness, 1)[:, :frames]
        signal[HIT] = np.roll(signal[HIT], 1)
        assert_opens_elsewhere(write_beatmap(Beatmap(decode(signal, tempos), tempos or [PLACEHOLDER], title="a\n[b]")))


def test_onset_f1_matches_one_to_one_within_the_mapped_span():
    truth = np.array([100.0, 200, 300, 400])
    assert onset_f1(np.array([0.0, 90, 110, 226, 320, 900]), truth) == 2 * 2 / (4 + 4)
    assert onset_f1(np.zeros(0), truth) == 0


def test_a_blip_is_no_spinner_and_a_hold_into_the_next_object_ends_on_the_grid():
    objects = [HitObject("spinner", 400, 500), slide(800, 1200, (0, 0), (90, 0)), HitObject("circle", 1200, 1200)]
    found = decode(encode(objects, 200), [Tempo(0, 400)])
    assert [(item.kind, item.end) for item in found] == [("circle", 400), ("slider", 1100), ("circle", 1200)]


@pytest.mark.parametrize("seed", range(5))
def test_pulses_give_back_every_toggle(seed):
    changes = np.zeros((6, 600))
    changes[:, np.random.default_rng(seed).integers(6, 40, 14).cumsum()] = 1
    signal = torch.tensor(2 * (changes.cumsum(1) % 2) - 1)
    pulses = as_pulses(signal[None])[0]
    assert (pulses[0] == 1).sum() == 14 and torch.equal(as_pulses(-signal[None])[0, 0], pulses[0])
    np.testing.assert_array_equal(as_toggles(pulses.numpy()), signal)


def test_the_likeliest_hits_are_as_many_as_expected_and_the_rest_is_inpainted_around_them():
    places, chances = [20, 50, 80, 110], torch.tensor([0.9, 0.3, 0.6, 0.2])
    bumps = chances @ (-0.5 * ((torch.arange(130) - torch.tensor(places)[:, None]) / 2) ** 2).exp()
    noise = torch.randn(1, 6, 130, generator=torch.Generator().manual_seed(0))

    def network(x, time, guide):  # It expects those pulses, and copies the hits that it is shown into the next channel.
        data, clean = time / 1000, torch.zeros_like(x)
        clean[:, 0], clean[:, 1] = 2 * bumps - 1, (x[:, 0] - (1 - data) * noise[:, 0]) / data.clamp(min=1e-6)
        return (clean - x) / (1 - data)

    signal = with_likeliest_hits(objective_named("flow"), network, noise, FlowSampling(steps=4))[0]
    assert (signal[0] == 1).nonzero().flatten().tolist() == [20, 80]
    torch.testing.assert_close(signal[1], signal[0], atol=1e-4, rtol=0)
