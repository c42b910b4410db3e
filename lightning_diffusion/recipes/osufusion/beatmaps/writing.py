"""Writing version 14 files, with the whole times and coordinates that other parsers insist on."""

from collections.abc import Iterator, Mapping, Sequence

from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import (
    MAX_VELOCITY,
    MIN_VELOCITY,
    Beatmap,
    HitObject,
    Tempo,
    tempo_at,
)

CREATOR = "OsuFusion"

_TYPE_BITS = {"circle": 1, "slider": 2, "spinner": 8}


def write_beatmap(beatmap: Beatmap) -> str:
    tempos = [tempo._replace(time=round(tempo.time)) for tempo in beatmap.tempos]
    if beatmap.objects and (early := tempos[0].time - round(beatmap.objects[0].start)) > 0:
        # The game ignores a velocity that comes before the first tempo, so that moves back by whole bars.
        bar = tempos[0].beat_length * tempos[0].meter
        tempos[0] = tempos[0]._replace(time=round(tempos[0].time - (early // bar + 1) * bar))
    objects, velocities = [], {}
    for item in beatmap.objects:
        start, bits = round(item.start), _TYPE_BITS[item.kind] + 4 * item.new_combo
        line = f"{round(item.position[0])},{round(item.position[1])},{start},{bits},0"
        if item.kind == "slider":
            velocities[start], length = _velocity_and_length(item, tempo_at(tempos, start), beatmap.multiplier)
            ((kind, anchors),) = item.segments
            line += (
                f",{'|'.join([kind, *(f'{round(x)}:{round(y)}' for x, y in anchors[1:])])},{item.slides},{length:.4f}"
            )
        objects.append(f"{line},{round(item.end)}" if item.kind == "spinner" else line)

    settings, song = beatmap.settings, beatmap.song
    metadata = {
        **{"Title": beatmap.title, "TitleUnicode": song.title_unicode or beatmap.title},
        **{"Artist": beatmap.artist, "ArtistUnicode": song.artist_unicode or beatmap.artist},
        **{"Creator": CREATOR, "Version": beatmap.version, "Source": song.source},
        "Tags": song.tags if CREATOR in song.tags.split() else f"{song.tags} {CREATOR}",
    }
    sections = {
        "General": [
            f"AudioFilename: {_one_line(beatmap.audio)}",
            "AudioLeadIn: 0",
            f"PreviewTime: {song.preview}",
            "Mode: 0",
        ],
        "Metadata": [f"{key}:{_one_line(value)}" for key, value in metadata.items()],
        "Difficulty": [
            *(f"HPDrainRate:{settings.hp:g}", f"CircleSize:{settings.cs:g}", f"OverallDifficulty:{settings.od:g}"),
            *(f"ApproachRate:{settings.ar:g}", f"SliderMultiplier:{beatmap.multiplier:g}", "SliderTickRate:1"),
        ],
        "Events": [
            *([f'0,0,"{song.background}",0,0'] if song.background else []),
            *(f"2,{a},{b}" for a, b in beatmap.breaks),
        ],
        "TimingPoints": list(_timing_points(tempos, velocities, dict(song.kiai))),
        "HitObjects": objects,
    }
    return "osu file format v14\n" + "".join(
        "\n".join(["", f"[{name}]", *lines, ""]) for name, lines in sections.items()
    )


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _timing_points(tempos: Sequence[Tempo], velocities: Mapping[int, float], kiai: Mapping[int, bool]) -> Iterator[str]:
    """Yields the lines of `[TimingPoints]`, with an inherited point only where the velocity or kiai changes."""
    by_time, velocity, is_kiai, meter = {round(tempo.time): tempo for tempo in tempos}, 1.0, False, tempos[0].meter
    for time in sorted({*by_time, *velocities, *kiai}):
        before, is_kiai = (velocity, is_kiai), kiai.get(time, is_kiai)
        if tempo := by_time.get(time):
            velocity, meter, before = 1.0, tempo.meter, (1.0, is_kiai)
            yield f"{time},{tempo.beat_length:.12g},{meter},0,0,50,1,{is_kiai:d}"
        velocity = velocities.get(time, velocity)
        if (velocity, is_kiai) != before and time >= tempos[0].time:
            yield f"{time},{-100 / velocity:.12g},{meter},0,0,50,0,{is_kiai:d}"


def _velocity_and_length(slider: HitObject, tempo: Tempo, multiplier: float) -> tuple[float, float]:
    """Returns the slider's velocity and length. The length changes if no allowed velocity gives the right duration."""
    if slider.velocity:
        return slider.velocity, slider.length
    at_velocity_one = 100 * multiplier * (slider.end - round(slider.start)) / (slider.slides * tempo.beat_length)
    velocity = min(max(slider.length / at_velocity_one, MIN_VELOCITY), MAX_VELOCITY)
    return velocity, velocity * at_velocity_one
