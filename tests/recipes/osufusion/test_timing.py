import numpy as np
import pytest

from benchmarks.song_timing import errors, real_songs
from lightning_diffusion.recipes.osufusion.audio import RATE
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import tempo_at
from lightning_diffusion.recipes.osufusion.timing.estimation import LEAD_MS, estimate_timing


def clicks(times):
    samples, t = np.zeros(int((max(times) / 1000 + 1) * RATE), np.float32), np.arange(2000)
    for time in times:
        samples[round(time * RATE / 1000) :][:2000] += np.sin(t / 8) * np.exp(-t / 200)
    return samples


@pytest.mark.slow
def test_real_songs_get_one_tempo_and_the_right_beat_of_the_bar(shared):
    """Two of their mappers put the timing 43 and 53 ms before the sound, where most put it 26 ms before."""
    found = [
        (estimate_timing(samples), beatmap) for _, beatmap, samples in real_songs(shared / "data" / "osu" / "sets")
    ]
    assert [len(timing.tempos) for timing, _ in found] == [1] * 4
    for timing, beatmap in found:
        assert errors(timing.tempos[0], beatmap.tempos) == (pytest.approx(1, abs=1e-4), pytest.approx(7, abs=23))


def test_a_drifting_tempo_is_followed_and_reported():
    beats = 500 + np.cumsum(480 + 40 * np.sin(np.arange(120) / 6))
    timing = estimate_timing(clicks(beats))
    assert "drifts" in timing.doubts[0]
    for time in beats - LEAD_MS:
        start, beat, _ = tempo_at(timing.tempos, time + 25)
        assert abs((time - start + beat / 2) % beat - beat / 2) < 25
    assert all(430 < tempo.beat_length < 530 for tempo in timing.tempos)


def test_dotted_notes_are_no_tempo_change():
    beats = np.concatenate([np.arange(0, 48, 0.5), np.arange(48, 72, 0.75), np.arange(72, 120, 0.5)])
    assert [tempo.beat_length for tempo in estimate_timing(clicks(700 + 400 * beats)).tempos] == [400]


@pytest.mark.parametrize("count", [1, 3, 9, 200])
def test_sounds_without_a_beat_leave_a_doubt(count):
    assert estimate_timing(clicks(np.random.default_rng(count).uniform(0, 200 * count, count))).doubts


def drums(bpm, hats):
    """A kick, a snare, a kick and a snare in each bar, and this many hi-hats in a beat."""
    t, noise = np.arange(4000) / RATE, np.random.default_rng(0).normal(size=4001)
    kick, hat = np.sin(2 * np.pi * 60 * t) * np.exp(-t / 0.06), 0.05 * np.diff(noise) * np.exp(-t / 0.015)
    snare = (0.3 * noise[1:] + 0.4 * np.sin(2 * np.pi * 190 * t)) * np.exp(-t / 0.04)
    samples = np.zeros(int((65 * 60 / bpm + 1) * RATE), np.float32)
    for number in range(64 * hats):
        sound = hat + (0 if number % hats else (kick, snare)[number // hats % 2])
        samples[round((0.5 + number / hats * 60 / bpm) * RATE) :][:4000] += sound
    return samples


@pytest.mark.parametrize(("bpm", "hats"), [(70, 2), (75, 4), (90, 2), (90, 4), (110, 4), (128, 2), (180, 2)])
def test_hi_hats_do_not_double_a_slow_song(bpm, hats):
    assert [60_000 / tempo.beat_length for tempo in estimate_timing(drums(bpm, hats)).tempos] == [
        pytest.approx(bpm, abs=0.02)
    ]


def test_timing_points_come_before_the_sound_by_the_games_convention():
    (tempo,) = estimate_timing(drums(128, 2)).tempos
    assert (500 - tempo.time + 100) % tempo.beat_length - 100 == pytest.approx(26, abs=4)


def test_a_fill_in_another_tempo_is_no_change():
    beats = np.concatenate([np.arange(0, 60, 0.5), 60 + np.arange(0, 8, 0.23), np.arange(68, 130, 0.5)])
    assert [tempo.beat_length for tempo in estimate_timing(clicks(700 + 400 * beats)).tempos] == [400]


def test_a_very_fast_song_is_not_halved_without_a_word():
    assert "the tempo may be twice this" in estimate_timing(drums(250, 2)).doubts


@pytest.mark.parametrize("beat", [400, 500])
def test_a_metronome_keeps_its_tempo(beat):
    assert [tempo.beat_length for tempo in estimate_timing(clicks(700 + beat * np.arange(60))).tempos] == [beat]
