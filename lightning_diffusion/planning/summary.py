"""Converting an estimate to the values of `plan`'s JSON file, and those values to text."""

from collections.abc import Mapping
from typing import Any

from lightning_diffusion.planning.cards import GIB, Card
from lightning_diffusion.planning.disk import DiskNeeds
from lightning_diffusion.planning.estimate import Estimate, RunLayout


def as_values(
    result: Estimate, layout: RunLayout, card: Card, precision: str, steps: int | None, disk: DiskNeeds
) -> dict[str, Any]:
    def gib(size: float) -> float:
        return float(f"{size / GIB:.5g}")

    shortage = disk.shortage()
    return {
        "card": card.name,
        "devices": layout.world_size,
        "precision": precision,
        "global_batch_size": layout.batch_size * layout.accumulation * layout.world_size,
        "parts_gib": {name: gib(size) for name, size in result.parts.items()},
        "peak_memory_gib": gib(result.peak),
        "usable_memory_gib": gib(result.room),
        "sampling_memory_gib": None if result.sampling is None else gib(result.sampling),
        "fits": result.fits and not shortage,
        "disk_shortage": shortage,
        "host_memory_gib": gib(result.host),
        "checkpoint_gib": gib(result.checkpoint),
        "all_checkpoints_gib": gib(disk.checkpoints),
        "cache_gib": None if disk.cache is None else gib(disk.cache),
        "flops_per_step": result.flops[1],
        "least_flops_per_step": result.flops[0],
        "steps": steps,
        "least_step_seconds": result.least_step_seconds,
        "least_run_seconds": None if steps is None else steps * result.least_step_seconds,
    }


def as_text(values: Mapping[str, Any], searched: bool) -> str:
    def row(name: str, size: float, note: str = "") -> str:
        return f"  {name:<13}{size:8.2f} GiB  {note}".rstrip()

    notes = {"activations": "during a step", "previews": "between steps"}
    least, most = (_digits(values[key] / 1e12) for key in ("least_flops_per_step", "flops_per_step"))
    time = f"at least {_duration(values['least_step_seconds'])} a step"
    if values["steps"] is not None:
        time += f", and {_duration(values['least_run_seconds'])} for {values['steps']:,} steps"
    cache = f"{_digits(values['cache_gib'] or 0)} GiB of encoded examples"
    lines = [
        f"On {values['devices']} × {values['card']} in {values['precision']}, with "
        f"a global batch of {values['global_batch_size']:,}, each device holds:",
        *(row(name.replace("ema", "EMA"), size, notes.get(name, "")) for name, size in values["parts_gib"].items()),
        row("peak", values["peak_memory_gib"], f"of {values['usable_memory_gib']:.1f} usable"),
        *_sampling_line(values["sampling_memory_gib"], values["usable_memory_gib"]),
        f"Host memory: {values['host_memory_gib']:.1f} GiB on each node",
        f"Checkpoints: {values['checkpoint_gib']:.3g} GiB each, and {values['all_checkpoints_gib']:.3g} GiB in all",
        f"Cache:       {'unknown without the data' if values['cache_gib'] is None else cache}",
        f"Arithmetic:  {most if least == most else f'{least} to {most}'} TFLOP a step",
        f"Time:        {time}, at the card's peak rate",
    ]
    if values["disk_shortage"]:
        lines.append(f"It does not fit. {values['disk_shortage']}")
        lines += [f"For the card, it needs {' '.join(values['overrides'])}."] if values["overrides"] else []
    elif values["overrides"]:
        lines += [f"It fits with {' '.join(values['overrides'])}:", f"  {values['command']}"]
    elif values["fits"]:
        lines.append("It fits.")
    elif values["peak_memory_gib"] <= values["usable_memory_gib"]:
        lines.append("It fits the card, but this machine has too little host memory.")
    elif searched:
        lines.append("No setting that fit=true tries makes it fit. Use more devices or a smaller resolution.")
    else:
        lines.append("It does not fit. Add fit=true to look for settings that do.")
    return "\n".join(lines)


def _sampling_line(needed: float | None, usable: float) -> list[str]:
    if needed is None:
        return []
    verdict = "fits" if needed <= usable else "does not fit"
    return [f"Sampling:    {needed:.1f} GiB on one device without training, which {verdict}"]


def _digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 1000 else f"{number:.3g}"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60), ("s", 0.5)):
        if seconds >= 2 * size:
            return f"{seconds / max(size, 1):,.1f} {unit}"
    return f"{1000 * seconds:.3g} ms"
