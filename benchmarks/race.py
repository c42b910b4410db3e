"""Timing training loops against one another.

Each runs in a process of its own, so that memory peaks do not mix. They take short turns, so that drift hits all alike.
"""

import json
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

import torch

from lightning_diffusion.planning.cards import listed_card
from lightning_diffusion.runtime.hardware import has_bf16


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    peak_mb: float = 0.0
    activations_mb: float = 0.0
    flops: float = 0.0


def script(module: str, **arguments: Any) -> list[str]:
    return [f"benchmarks.{module}", json.dumps(arguments, default=str)]


def ours(*words: str) -> list[str]:
    """The whole `train` command. It logs once in every turn."""
    endless = ["trainer.max_steps=1000000", "eval_every=0", "save_every=0", "trainer.enable_progress_bar=false"]
    return ["lightning_diffusion", "train", *endless, "+callbacks.turns={_target_:benchmarks.turns.Turns}", *words]


class _Contender:
    def __init__(self, words: Sequence[str], window: int, stack: ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        extra = [f"run_dir={folder / 'run'}", f"log_every={window}"] if "train" in words else []
        self.errors = folder / "errors"
        pipe = subprocess.PIPE
        with self.errors.open("w") as errors:
            command = [sys.executable, "-m", *words, *extra]
            self.process = stack.enter_context(subprocess.Popen(command, -1, None, pipe, pipe, errors, text=True))
        stack.callback(self.process.kill)
        self._answer()

    def ask(self, request: object) -> dict[str, float]:
        print(request, file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> dict[str, float]:
        for line in cast(IO[str], self.process.stdout):
            if line.startswith("{"):
                return json.loads(line)
        sys.exit(self.errors.read_text())


def race(commands: Mapping[str, Sequence[str]], rounds: int, window: int) -> dict[str, Result]:
    """`rounds` timings of `window` steps each, after one more as a warm-up."""
    results = {name: Result() for name in commands}
    with ExitStack() as stack:
        contenders = {name: _Contender(words, window, stack) for name, words in commands.items()}
        for round_ in range(rounds + 1):
            for name in list(contenders)[:: (-1) ** round_]:
                answer = contenders[name].ask(window)
                results[name].seconds += [answer["seconds"]] * (round_ > 0)
                results[name].peak_mb = answer["peak_mb"]
        for name, contender in contenders.items():
            vars(results[name]).update(contender.ask("probe"))
            contender.process.wait()
    return results


def hardware() -> str:
    gpu = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if gpu else f"{platform.machine()}, {torch.get_num_threads()} threads"
    device += "" if gpu else f", {'with' if has_bf16('cpu') else 'without'} bf16"
    return f"{device}, torch {torch.__version__}"


def known_peak_tflops() -> float | None:
    card = listed_card(torch.cuda.get_device_name()) if torch.cuda.is_available() else None
    return card.half_tflops if card else None


def table(results: Mapping[str, Result], peak_tflops: float | None) -> str:
    """Against the first. A speed is the median of each round's ratio, and its spread is their middle half."""
    base = next(iter(results.values()))
    rows = [["Loop", "Median step (ms)", "Range (ms)", "Speed", "Spread", "Peak (MB)", "Activations (MB)", "MFU"]]
    rows.append(["---"] * len(rows[0]))
    for name, result in results.items():
        times, step = result.seconds, statistics.median(result.seconds)
        low, speed, high = statistics.quantiles([a / b for a, b in zip(base.seconds, times, strict=True)], n=4)
        # Recomputation is not the model's work.
        flops = base.flops if "checkpointing" in name else result.flops
        rows.append(
            [
                *(name, f"{1000 * step:,.0f}", f"{1000 * min(times):,.0f}–{1000 * max(times):,.0f}", f"{speed:.3f}×"),
                "" if result is base else f"{low:.3f}–{high:.3f}×",
                *(f"{result.peak_mb:,.0f}", f"{result.activations_mb:,.0f}"),
                f"{flops / step / (peak_tflops * 1e12):.0%}" if peak_tflops else "",
            ]
        )
    return "\n".join(f"| {' | '.join(row if peak_tflops else row[:-1])} |" for row in rows)
