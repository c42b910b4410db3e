"""The set that `sample` writes, from a stand-in model that returns a known map."""

import io
import zipfile
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import rosu_pp_py
import slider
import soundfile

from benchmarks.beatmap_round_trip import read_maps, round_trip, velocities_in
from lightning_diffusion import UserError
from lightning_diffusion.recipes.osufusion.audio import RATE, read_audio
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Beatmap, HitObject, Tempo
from lightning_diffusion.recipes.osufusion.beatmaps.decoding import decode
from lightning_diffusion.recipes.osufusion.beatmaps.encoding import encode
from lightning_diffusion.recipes.osufusion.beatmaps.polishing import polished
from lightning_diffusion.recipes.osufusion.beatmaps.rating import from_context
from lightning_diffusion.recipes.osufusion.beatmaps.reading import read_beatmap
from lightning_diffusion.recipes.osufusion.beatmaps.writing import write_beatmap
from lightning_diffusion.recipes.osufusion.mapset import write_mapset
from lightning_diffusion.recipes.osufusion.sampling import OsuFusionSampling
from lightning_diffusion.sampling.files import SampleRequest
from tests.recipes.osufusion.parts import assert_opens_elsewhere, prepare
from tests.running import command

CASES = Path(__file__).parent / "cases"
MAP = CASES / "set" / "map.osu"
OBJECTS = read_beatmap(MAP.read_text("utf-8")).objects


def members(out):
    with zipfile.ZipFile(next(out.glob("*.osz"))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def texts(out):
    return [content.decode() for name, content in members(out).items() if name.endswith(".osu")]


def write(out, seed=0, audio=CASES / "set" / "song.ogg", **options):
    """Each seed's objects are 8 ms later than the last one's."""

    def generate(features, context, seed):
        return encode([replace(o, start=o.start + 8 * seed, end=o.end + 8 * seed) for o in OBJECTS], features.shape[1])

    write_mapset(generate, SampleRequest(out, [seed]), OsuFusionSampling(audio=audio, **options), {})
    return [read_beatmap(text) for text in texts(out)]


def test_runs_share_the_timing_of_the_audio_whatever_the_models_lag(tmp_path):
    (first,), (second,) = write(tmp_path / "one"), write(tmp_path / "other", seed=3)
    assert first.tempos == second.tempos == [Tempo(pytest.approx(1300 - 26, abs=3), 600)]
    assert [item.start for item in first.objects] == [item.start for item in second.objects]
    assert [item.start for item in first.objects] == pytest.approx([item.start - 26 for item in OBJECTS], abs=3)


def test_a_later_run_takes_the_sets_timing_or_says_that_it_differs(tmp_path, caplog):
    write(tmp_path, bpm=200)
    assert {one.tempos[0].beat_length for one in write(tmp_path, seed=1)} == {300}
    assert "another timing" not in caplog.text
    write(tmp_path, seed=2, bpm=100)
    assert "another timing, so sample them again: Seed 0, Seed 1" in caplog.text


def test_a_given_map_lends_all_that_a_set_shares(tmp_path):
    write(tmp_path, timing=MAP)
    (text,) = texts(tmp_path)
    theirs = slider.Beatmap.parse(text)
    assert (theirs.title, theirs.title_unicode, theirs.artist) == ("Neko", "猫", "Tester")
    assert theirs.preview_time.total_seconds() == 3.7
    assert [(p.offset.total_seconds(), p.kiai_mode) for p in theirs.timing_points] == [(1.3, False), (22.9, True)]
    assert '[Events]\r\n0,0,"bg.png",0,0\r\n2,10800,22375\r\n' in text and velocities_in(read_beatmap(text)) == 1
    assert members(tmp_path)["bg.png"] == MAP.with_name("bg.png").read_bytes()


def test_unicode_goes_to_the_unicode_fields(tmp_path, caplog):
    (beatmap,) = write(tmp_path, title="猫", artist="Björk")
    assert (beatmap.song.title_unicode, beatmap.song.artist_unicode, beatmap.artist) == ("猫", "Björk", "Bjork")
    assert beatmap.title.isascii() and beatmap.title and "romanised" in caplog.text


def test_a_tempo_change_is_found_and_reported(tmp_path, caplog):
    (beatmap,) = write(tmp_path, audio=CASES / "tempo-change" / "song.ogg")
    assert beatmap.tempos == [Tempo(pytest.approx(974, abs=3), 500), Tempo(pytest.approx(12_974, abs=3), 400)]
    assert "the tempo changes" in caplog.text


def first_click(samples):
    return 1000 * np.argmax(np.abs(samples) > 0.3 * np.abs(samples).max()) / RATE


def by_ffmpeg(path):
    with av.open(path) as container:
        resampler = av.AudioResampler("flt", "mono", RATE)
        return np.hstack(
            [part.to_ndarray()[0] for frame in container.decode(audio=0) for part in resampler.resample(frame)]
        )


@pytest.mark.parametrize("name", ["cbr.mp3", "vbr.mp3"])
def test_an_mp3_without_a_xing_header_clicks_when_it_does_in_ffmpeg(name):
    path = CASES / "mp3" / name
    assert first_click(read_audio(path)) == pytest.approx(first_click(by_ffmpeg(path)), abs=0.5)


def test_tags_name_the_set(tmp_path):
    write(tmp_path, audio=CASES / "mp3" / "cbr.mp3")
    assert (tmp_path / "Tester - Clicks.osz").exists()


@pytest.mark.parametrize(
    ("ending", "codec", "rate"),
    [("flac", None, 0), ("flac", "flac", 96_000), ("opus", "libopus", 48_000), ("m4a", "aac", 44_100)],
)
def test_audio_that_the_game_cannot_play_is_converted_without_a_shift(tmp_path, ending, codec, rate):
    samples = read_audio(path := CASES / "flac" / "song.flac")
    if codec:
        with av.open(path := tmp_path / f"song.{ending}", "w") as container:
            container.metadata["title"] = "Café"
            stream, frame = (
                container.add_stream(codec, rate, layout="mono"),
                av.AudioFrame.from_ndarray(samples[None], "flt", "mono"),
            )
            frame.sample_rate, frame.pts = RATE, 0
            container.mux([*stream.encode(frame), *stream.encode()])
    write(tmp_path / "out", audio=path)
    maps, converted = write(tmp_path / "out", 1, path), members(tmp_path / "out")["song.ogg"]
    assert [one.audio for one in maps] == ["song.ogg"] * 2 and (not codec or maps[0].song.title_unicode == "Café")
    assert (info := soundfile.info(io.BytesIO(converted))).subtype == "VORBIS" and info.samplerate <= 48_000
    assert first_click(read_audio(converted)) == pytest.approx(first_click(samples), abs=1)


def test_an_olz_in_a_folder_is_prepared(tmp_path):
    assert len(list(prepare(CASES / "olz", tmp_path).rglob("*.map.npz"))) == 1


def test_one_command_makes_a_spread(mapper, songs, tmp_path):
    words = [f"checkpoint={mapper}", f"audio={songs / 'set 3' / 'song.wav'}", f"out={tmp_path}", "steps=2"]
    command("sample", *words, "stars=[2,4,6]", "stars_tolerance=20", "hp=3", "seeds=0")
    maps = [read_beatmap(text) for text in texts(tmp_path)]
    assert [one.version for one in maps] == ["Normal", "Insane", "Expert"]
    assert [one.settings for one in maps] == [(3.1, 4.9, 3.4, 3), (3.9, 8.3, 7.1, 3), (4, 9.5, 9, 3)]
    assert maps[0].tempos == maps[1].tempos == maps[2].tempos
    levels = OsuFusionSampling(stars=[4, 5]).levels
    assert [(one.name, from_context(one.context)[1]) for one in levels] == [
        (f"Insane {n}", pytest.approx(n)) for n in (4, 5)
    ]


@pytest.mark.parametrize("smoothness", [5, 20, 90])
def test_any_signal_gives_a_map_that_needs_no_repair(smoothness):
    random, tempos = np.random.default_rng(smoothness), [Tempo(130, 333.3), Tempo(9000, 410)]
    signal = random.normal(size=(6, 4000 // smoothness)).repeat(smoothness, 1)
    signal[1], signal[4:] = np.abs(signal[1]), 1.3 * np.sin(np.arange(signal.shape[1]) / [[17], [23]])
    text = write_beatmap(polished(Beatmap(decode(signal, tempos), tempos), snapped=True))
    assert_opens_elsewhere(text)
    beatmap = read_beatmap(text)
    assert beatmap.tempos == tempos and 1 <= velocities_in(beatmap) <= 6
    for item, following in zip(beatmap.objects, beatmap.objects[1:], strict=False):
        assert item.end < following.start and (item.kind != "spinner" or item.end - item.start >= 599)
        for time in np.linspace(item.start, item.end, item.slides + 1):
            start, beat, _ = tempos[bool(time > 8999)]
            assert min(abs(((time - start) / beat * n + 0.5) % 1 - 0.5) * beat / n for n in (12, 16)) < 1.01
        points = item.positions(np.linspace(item.start, item.end, 100))
        assert (points - 32 > (-65, -57)).all() and (points + 32 < (577, 425)).all()  # 32 is the radius.


@pytest.mark.slow
def test_real_maps_come_back_with_few_velocities(shared):
    maps = [
        one
        for name, one in read_maps(shared / "data" / "osu" / "maps").items()
        if "solace" not in name and "mayday" not in name
    ]
    trips = [round_trip(one, tempo="polished") for one in maps]
    assert sum(len(trip.errors) for trip in trips) >= 0.995 * 11_554
    for one, trip in zip(maps, trips, strict=True):
        assert velocities_in(read_beatmap(trip.text)) <= max(3, 2 * velocities_in(one))


def test_a_later_run_finds_the_set_that_a_map_has_named(tmp_path):
    write(tmp_path, timing=MAP)
    first, second = write(tmp_path, seed=1)
    assert len(list(tmp_path.glob("*.osz"))) == 1
    assert (first.title, first.song, first.tempos) == (second.title, second.song, second.tempos)


def test_a_missed_rating_is_corrected_or_refused(tmp_path):
    """The model jumps across the screen on every half beat, whatever it is asked for."""
    times, audio = np.arange(1300, 30_000, 150), CASES / "set" / "song.ogg"
    jumps = [
        HitObject("circle", t, t, (60 + 400 * (n % 2), 100 + 90 * (n % 3)), n % 8 == 0) for n, t in enumerate(times)
    ]

    def sample(out, stars):
        sampling = OsuFusionSampling(audio=audio, stars=stars)
        write_mapset(lambda features, *_: encode(jumps, features.shape[1]), SampleRequest(out, [0]), sampling, {})

    def ratings(out):
        return [rosu_pp_py.Difficulty().calculate(rosu_pp_py.Beatmap(content=text)).stars for text in texts(out)]

    sample(tmp_path / "as it is", None)
    sample(tmp_path / "spread", [1.5, 2.4, 4])
    assert ratings(tmp_path / "as it is")[0] > 7 and ratings(tmp_path / "spread") == pytest.approx([1.5, 2.4, 4], abs=1)
    easy = read_beatmap(texts(tmp_path / "spread")[0])
    assert np.mean([(item.start - easy.tempos[0].time + 1) % 300 <= 2 for item in easy.objects]) > 0.9
    with pytest.raises(UserError, match=r"Expert\+ has .* stars, not 18"):
        sample(tmp_path / "too hard", [4, 18])
    assert ratings(tmp_path / "too hard") == pytest.approx([4], abs=1)


def test_a_map_that_is_too_easy_gets_longer_jumps_and_not_the_edges(tmp_path):
    """The model makes small jumps to the right of the centre."""
    times = np.arange(1300, 30_000, 150)
    steps = [
        HitObject("circle", t, t, (370 + 40 * (n % 2), 230 + 15 * (n % 3)), n % 8 == 0) for n, t in enumerate(times)
    ]
    sampling = OsuFusionSampling(audio=CASES / "set" / "song.ogg", stars=4.5)
    write_mapset(lambda features, *_: encode(steps, features.shape[1]), SampleRequest(tmp_path, [0]), sampling, {})
    places = np.array([item.position for item in read_beatmap(texts(tmp_path)[0]).objects])
    assert np.median(np.linalg.norm(np.diff(places, axis=0), axis=1)) > 1.4 * np.hypot(40, 15)
    assert np.abs(places / (256, 192) - 1).max() < 0.9
