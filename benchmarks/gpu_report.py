"""Checks a GPU within a time limit and without a network: the tests, `plan` against measured peaks, and step times."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.race import hardware
from lightning_diffusion.files.atomic import write_text

# In two queues. The second's largest fits on an 80 GB card beside any of the first's, and the tests.
PEAKS = (("ultratex_qwen21", "maskdit_imagenet256"), ("sdxl_lora", "latent_unet_original", "sd15_lora"))
STEPS = ("maskdit", "sdxl_lora", "ultratex")
_UNTIMED_SHARE = 0.45


class Report:
    """Written again after each result, so that a job which is ended early still leaves one."""

    def __init__(self, path: Path, environment: dict[str, str]) -> None:
        self.path, self.environment, self.failed = path, environment, False
        self.sections: dict[str, list[str]] = {"Tests": [], "Peak memory": [], "Training steps": []}

    def run(self, section: str, words: Sequence[str], deadline: float) -> None:
        start = time.monotonic()
        status, output, errors = _finished(words, deadline - start, self.environment)
        if section == "Tests":
            output = _quoted(output, 40)
        if status != 0:
            self.failed, ending = True, "ran out of time" if status is None else f"failed with status {status}"
            output = f"**`{' '.join(words)}` {ending}.**\n\n{output}\n\n{_quoted(errors, 15)}"
        self.sections[section].append(f"{output.strip()}\n\n({time.monotonic() - start:.0f} s)")
        print(self.sections[section][-1], end="\n\n", flush=True)
        parts = [f"## {title}\n\n" + "\n\n".join(results) for title, results in self.sections.items() if results]
        write_text(self.path, "\n\n".join(["# GPU report", hardware(), *parts]) + "\n")


def _quoted(text: str, lines: int) -> str:
    return "```\n" + "\n".join(text.strip().splitlines()[-lines:]) + "\n```" if text.strip() else ""


def _finished(words: Sequence[str], seconds: float, environment: dict[str, str]) -> tuple[int | None, str, str]:
    """The status, or None if the time ran out, and what was printed. None of its processes outlives the call."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command, status = [sys.executable, "-m", *words], None
        with subprocess.Popen(command, stdout=output, stderr=errors, env=environment, start_new_session=True) as child:
            try:
                with suppress(subprocess.TimeoutExpired):
                    status = child.wait(max(0, seconds))
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        output.seek(0)
        errors.seek(0)
        return status, output.read(), errors.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=8.5)
    parser.add_argument("--only", nargs="+", choices=("tests", "peaks", "steps"), default=("tests", "peaks", "steps"))
    options = parser.parse_args()
    start, seconds = time.monotonic(), 60 * options.minutes
    if not torch.cuda.is_available():
        sys.exit("error: This machine has no CUDA device.")
    untimed = start + seconds * (_UNTIMED_SHARE if "steps" in options.only else 1)
    with tempfile.TemporaryDirectory() as cache:
        report = Report(options.out, {**os.environ, "HF_HUB_OFFLINE": "1", "LIGHTNING_DIFFUSION_CACHE": cache})

        def measure_peaks(experiments: Sequence[str]) -> None:
            for experiment in experiments:
                report.run("Peak memory", ["benchmarks.gpu_jobs", "peak", experiment], untimed)

        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(measure_peaks, queue) for queue in PEAKS if "peaks" in options.only]
            if "tests" in options.only:
                tests = ["pytest", "tests/gpu", "-q", "-n", "auto", "--maxprocesses", "8", "--tb=short", "-rfE"]
                report.run("Tests", tests, untimed)
            for job in jobs:
                job.result()
        if "steps" in options.only:
            int8 = [
                "benchmarks.lora_step",
                "--only",
                "klein",
                "--rounds",
                "2",
                "--contenders",
                "ours, int8, checkpointed",
            ]
            report.run("Training steps", int8, start + seconds)
        for name in STEPS if "steps" in options.only else ():
            report.run("Training steps", ["benchmarks.gpu_jobs", "steps", name], start + seconds)
    print(f"Wrote {options.out} after {time.monotonic() - start:.0f} s.")
    sys.exit(report.failed)


if __name__ == "__main__":
    main()
