"""The folder that holds one run."""

import gzip
import json
import logging
import math
import os
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

from lightning_diffusion.checkpoint.folder import newest_checkpoint
from lightning_diffusion.checkpoint.migrate import SCHEMA, upgrade_job
from lightning_diffusion.checkpoint.posthoc_ema import FOLDER
from lightning_diffusion.config.compose import to_yaml
from lightning_diffusion.config.job import Job
from lightning_diffusion.config.record import Derived
from lightning_diffusion.data.history import Manifest
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.atomic import atomic_file, write_text
from lightning_diffusion.files.partial import remove_abandoned_files, remove_partial_files

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.best = path / "best"
        self.previews = path / "previews"
        self.adapters = path / "loras"
        self.averages = path / FOLDER
        self.metrics = MetricsFile(path / "metrics.jsonl")
        self.substitutions = MetricsFile(path / "substitutions.jsonl")
        self.launches = path / "launches"
        self.held_out = path / "held_out.txt"
        self.stall_report = path / "stall.txt"
        self.manifest = ManifestFile(path / "examples.jsonl.gz")
        self._id = path / ".run-id"

    def refuse_part_of_a_run(self) -> None:
        """Refuses a `run_dir` within another run's checkpoints, since the user probably meant to resume that run."""
        whole = self.path.absolute()
        for outer in map(RunFolder, whole.parents):
            if outer._id.exists() and any(map(whole.is_relative_to, (outer.checkpoints, outer.best))):
                raise UserError(
                    f"run_dir={self.path} is part of a run. Give run_dir={outer.path} to resume it, "
                    "or init_from= to start from its weights."
                )

    def resume_point(self) -> Path | None:
        return newest_checkpoint(self.checkpoints)

    def begin(self, config: dict[str, Any], resuming: bool) -> str:
        """Prepares the folder, which must be locked, and returns the run's id, which stays the same across resumes."""
        if not resuming:
            self._set_aside_earlier_attempt()
        if not resuming or not self._id.exists():
            write_text(self._id, uuid.uuid4().hex[:16])
        for folder in (self.checkpoints, self.previews):
            folder.mkdir(exist_ok=True)
        for folder in (self.checkpoints, self.previews, self.averages, self.best, self.adapters):
            remove_partial_files(folder)
        remove_abandoned_files(self.path)  # Other commands keep the checkpoints that they have pinned here.
        write_text(self.config, to_yaml({"schema": SCHEMA, **config}))
        return self._id.read_text()

    def derived(self) -> Derived:
        """Returns the record of derived values in `config.yaml`, or an empty one if that file is lost or damaged."""
        try:
            job = Job.read(self.config)
            if job.is_recorded:
                upgrade_job(job)
        except UserError:
            return {}
        return job.derived

    def list_held_out(self, names: Sequence[str]) -> None:
        if not names:
            self.held_out.unlink(missing_ok=True)
            return
        with atomic_file(self.held_out, durable=False) as file:
            file.write(os.fsencode("".join(f"{name}\n" for name in names)))
        log.info(
            "Held out for validation: %s. %s lists them.", listing([Path(n).name for n in names], 3), self.held_out
        )

    def set_aside_best(self, step: int) -> None:
        """Moves away the best checkpoints, whose scores cannot be compared with those on another validation set."""
        if self.best.is_dir() and not (target := self.path / f"best-until-{step}").exists():
            self.best.rename(target)
            log.info("The validation set has changed, so the best checkpoints so far are now in %s.", target)

    def _set_aside_earlier_attempt(self) -> None:
        outputs = [
            self.config,
            self.metrics.path,
            self.previews,
            self.adapters,
            self.averages,
            self.path / "tensorboard",
            self.held_out,
        ]
        found = [path for path in outputs if path.exists()]
        if found and not self._id.exists():
            raise UserError(f"{self.path} is not a run folder, and its {found[0].name} is in the way. Change run_dir.")
        if not (self.adapters.exists() or (self.metrics.path.exists() and self.metrics.path.stat().st_size)):
            return
        target = next(path for number in count(1) if not (path := self.path / f"attempt-{number}").exists())
        target.mkdir()
        for path in [*found, *filter(Path.exists, (self.best, self.launches, self.substitutions.path))]:
            path.rename(target / path.name)
        log.info("An earlier run in this folder left no checkpoint. What it did leave is now in %s.", target)


class ManifestFile:
    """The list of a run's examples, as two gzipped lines of JSON: the data's fingerprint, and the examples.

    A run needs it only to resume after some of its data files were lost.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def _lines(self, fingerprint: str, count: int) -> list[Any]:
        with suppress(OSError, EOFError, ValueError, zlib.error), gzip.open(self.path) as file:
            lines = list(map(json.loads, islice(file, count)))
            return lines if lines[:1] == [{"format_version": 1, "fingerprint": fingerprint}] else []
        return []

    def read(self, fingerprint: str) -> Manifest | None:
        return next(iter(self._lines(fingerprint, 3)[1:]), None)

    def update(self, fingerprint: str, manifest: Callable[[], Manifest]) -> None:
        if not self._lines(fingerprint, 1) and (parts := manifest()):
            text = f"{json.dumps({'format_version': 1, 'fingerprint': fingerprint})}\n{json.dumps(parts)}\n"
            with atomic_file(self.path) as file:
                file.write(gzip.compress(text.encode(), 1, mtime=0))


class MetricsFile:
    """A JSON Lines file with one object per logged step, in order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last: dict[str, Any] = {}
        self._last_offset = 0

    def rewind(self, step: int) -> None:
        """Drops what was logged after `step`, and any line that a killed process left incomplete."""
        self.path.touch()
        self.last, content = {}, self.path.read_bytes()
        end = len(content)
        while end:  # From the end, so that a long run resumes as quickly as a short one.
            start = content.rfind(b"\n", 0, end - 1) + 1
            if (record := _parse(content[start:end])) and record["step"] <= step:
                self.last, self._last_offset = record, start
                break
            end = start
        os.truncate(self.path, end)

    def write(self, record: Mapping[str, Any]) -> None:
        """Appends a line, or merges the values into the last line if that is for the same step."""
        record = {key: value if math.isfinite(value) else None for key, value in record.items()}  # JSON has no NaN.
        if self.last.get("step") == record["step"]:
            record = {**self.last, **record}
            os.truncate(self.path, self._last_offset)  # If a kill loses the line here, resuming rewrites it.
        with self.path.open("ab") as file:
            self.last, self._last_offset = dict(record), file.tell()
            file.write(f"{json.dumps(record)}\n".encode())

    def lines(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as file:
            yield from filter(None, map(_parse, file))

    def latest(self) -> dict[str, Any]:
        """Returns the last value logged under each key."""
        return {key: value for line in self.lines() for key, value in line.items()}

    def sync(self) -> None:
        """Flushes the file to disk, so that a crash cannot keep a checkpoint but lose the lines logged before it."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if line.endswith(b"\n") and isinstance(record, dict) and "step" in record else None
