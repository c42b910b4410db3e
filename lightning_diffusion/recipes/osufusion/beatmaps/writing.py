"""Writing version 14 files, with the whole times and coordinates that other parsers insist on."""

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
    points = [(tempo.time, 0, f"{tempo.beat_length:.12g},{tempo.meter},0,0,50,1,0") for tempo in tempos]
    objects = []
    for item in beatmap.objects:
        start, bits = round(item.start), _TYPE_BITS[item.kind] + 4 * item.new_combo
        line = f"{round(item.position[0])},{round(item.position[1])},{start},{bits},0"
        if item.kind == "slider":
            velocity, length = _velocity_and_length(item, tempo := tempo_at(tempos, start))
            points.append((start, 1, f"{-100 / velocity:.12g},{tempo.meter},0,0,50,0,0"))
            ((kind, anchors),) = item.segments
            line += (
                f",{'|'.join([kind, *(f'{round(x)}:{round(y)}' for x, y in anchors[1:])])},{item.slides},{length:.4f}"
            )
        objects.append(f"{line},{round(item.end)}" if item.kind == "spinner" else line)

    artist, title, version, audio = (
        " ".join(t.split()) for t in (beatmap.artist, beatmap.title, beatmap.version, beatmap.audio)
    )
    settings = beatmap.settings
    sections = {
        "General": [f"AudioFilename: {audio}", "AudioLeadIn: 0", "Mode: 0"],
        "Metadata": [
            *(f"Title:{title}", f"TitleUnicode:{title}", f"Artist:{artist}", f"ArtistUnicode:{artist}"),
            *(f"Creator:{CREATOR}", f"Version:{version}", f"Tags:{CREATOR}"),
        ],
        "Difficulty": [
            *(f"HPDrainRate:{settings.hp:g}", f"CircleSize:{settings.cs:g}", f"OverallDifficulty:{settings.od:g}"),
            *(f"ApproachRate:{settings.ar:g}", "SliderMultiplier:1", "SliderTickRate:1"),
        ],
        "TimingPoints": [f"{time},{rest}" for time, _, rest in sorted(points)],
        "HitObjects": objects,
    }
    return "osu file format v14\n" + "".join(
        "\n".join(["", f"[{name}]", *lines, ""]) for name, lines in sections.items()
    )


def _velocity_and_length(slider: HitObject, tempo: Tempo) -> tuple[float, float]:
    """Where the game's range of velocities cannot give the slider its duration, its length gives way."""
    at_velocity_one = 100 * (slider.end - round(slider.start)) / (slider.slides * tempo.beat_length)
    velocity = min(max(slider.length / at_velocity_one, MIN_VELOCITY), MAX_VELOCITY)
    return velocity, velocity * at_velocity_one
