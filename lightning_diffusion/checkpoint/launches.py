"""The record of where each launch of a run came from: its command, code, packages, hardware and time."""

import json
import os
import platform
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import lightning_diffusion
from lightning_diffusion.files.atomic import atomic_file, write_text

_MAX_BYTES = 2**22  # of a diff or a source file
_GIT_SECONDS = 20


def record_launch(folder: Path, words: Sequence[str], modules: Iterable[str], step: int, ranks: int) -> None:
    """Adds a numbered folder with `launch.json`, any uncommitted changes, and the sources of the user's `modules`."""
    numbers = (int(path.name) for path in folder.glob("*") if path.name.isdecimal())
    own = folder / f"{max(numbers, default=0) + 1:04d}"
    ours = Path(lightning_diffusion.__file__)
    code = {"lightning_diffusion": {"version": lightning_diffusion.__version__, **_installed_commit()}}
    code["lightning_diffusion"].update(_repository(ours, own / "lightning_diffusion.diff"))
    for name in dict.fromkeys(modules):
        if file := getattr(sys.modules.get(name), "__file__", None):
            code[name] = {"file": file, **_repository(Path(file), own / f"{name}.diff")}
            if "site-packages" not in Path(file).parts:  # It may be in no repository, or not yet added to one.
                _write(own / f"{name}.py", Path(file).read_bytes())
    launch = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": step,
        "command": ["lightning-diffusion", "train", *words],
        "directory": str(Path.cwd()),
        "code": code,
        "hardware": _hardware(ranks),
        "python": platform.python_version(),
        "packages": _packages(),
    }
    write_text(own / "launch.json", json.dumps(launch, indent=2) + "\n")


def _write(path: Path, content: bytes) -> None:
    with atomic_file(path, durable=False) as file:
        file.write(content[:_MAX_BYTES])


def _git(folder: Path, *words: str) -> bytes | None:
    if not (git := shutil.which("git")):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        command = [git, "--no-optional-locks", "-C", str(folder), *words]
        quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": _GIT_SECONDS}
        return subprocess.run(command, check=True, **quiet).stdout
    return None


def _repository(file: Path, diff_file: Path) -> dict[str, Any]:
    """Describes the repository of `file`, and writes its uncommitted changes. An ignored file is in none."""
    folder = file.parent
    commit = _git(folder, "rev-parse", "HEAD")
    if commit is None or _git(folder, "check-ignore", file.name) or "site-packages" in file.parts:
        return {}
    diff = _git(folder, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD")
    if diff:
        _write(diff_file, diff)
    untracked = os.fsdecode(_git(folder, "ls-files", "-z", "--others", "--exclude-standard", "*.py") or b"")
    changes = {"diff": diff_file.name if diff else None, "diff_is_cut": len(diff or b"") > _MAX_BYTES}
    return {"commit": commit.decode().strip(), **changes, "untracked": list(filter(None, untracked.split("\0")))[:100]}


def _installed_commit() -> dict[str, Any]:
    """Returns the commit that pip noted, if the package was installed from a repository's URL."""
    with suppress(metadata.PackageNotFoundError, KeyError, ValueError):
        noted = metadata.distribution("lightning-diffusion").read_text("direct_url.json")
        return {"commit": json.loads(noted or "{}")["vcs_info"]["commit_id"]}
    return {"commit": None}


@cache
def _packages() -> dict[str, str]:
    found = (package.metadata for package in reversed(list(metadata.distributions())))  # The first on the path wins.
    return dict(sorted({one["Name"]: one["Version"] for one in found if "Name" in one}.items()))


def _hardware(ranks: int) -> dict[str, Any]:
    processor = platform.processor()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        processor = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "host": socket.gethostname(),
        "system": platform.platform(),
        "processor": processor,
        "cores": os.cpu_count(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "cuda": torch.version.cuda,
        "processes": ranks,
    }
