"""Gathers the wheels that the GPU report needs on a node without a network, at the versions installed here."""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

WANTED = ("lightning-diffusion[fp8,osufusion,ultratex]", "pytest", "pytest-xdist")
# What an image for PyTorch and Lightning usually has. These bring their own dependencies.
USUAL_IMAGE = (
    *("torch", "torchvision", "lightning", "transformers", "accelerate", "peft", "tensorboard"),
    *("scikit-learn", "numba", "pillow", "psutil", "requests", "pytest", "pytest-xdist"),
)
_GLIBC_MINORS = range(5, 36)


def needed(requirements: Iterable[str], present: Mapping[str, str]) -> set[str]:
    """The requirements and all that they depend on, apart from what the `present` versions satisfy."""
    waiting, seen = [Requirement(text) for text in requirements], set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        satisfied = name in present and requirement.specifier.contains(present[name], prereleases=True)
        for extra in () if satisfied else {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                further = map(Requirement, requires(name) or [])
                waiting += [r for r in further if r.marker is None or r.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def missing(listing: str | None) -> list[str]:
    """`listing` is the node's `pip list` or `pip freeze`."""
    if listing is None:
        present = {name: version(name) for name in needed(USUAL_IMAGE, {})}
    else:
        rows = re.findall(r"(?m)^(\w[\w.-]*)(?:==| +)(\d\S*)", listing)
        present = {canonicalize_name(name): found for name, found in rows}
    present.pop("lightning-diffusion", None)
    return [f"{name}=={version(name)}" for name in sorted(needed(WANTED, present) - {"lightning-diffusion"})]


def gather(pins: Collection[str], out: Path, python: str, machine: str) -> None:
    platforms = [f"manylinux_2_{minor}_{machine}" for minor in _GLIBC_MINORS]
    platforms += [f"manylinux{year}_{machine}" for year in (1, 2010, 2014)]
    target = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={name}" for name in platforms)]
    pip = [sys.executable, "-m", "pip", "--quiet"]
    # antlr4 is published only as source, and is pure Python.
    built, fetched = [p for p in pins if p.startswith("antlr4")], [p for p in pins if not p.startswith("antlr4")]
    if built:
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", out, *built], check=True)
    if fetched:
        subprocess.run([*pip, "download", "--no-deps", "--dest", out, *target, *fetched], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--have", type=Path, help="the node's `pip list`; by default, a usual PyTorch image is assumed")
    parser.add_argument("--python", default="3.12", help="the node's version")
    parser.add_argument("--machine", default="x86_64", help="the node's `uname -m`")
    options, out = parser.parse_args(), Path(".wheels")
    try:
        pins = missing(options.have and options.have.read_text())
    except PackageNotFoundError as error:
        sys.exit(f"error: {error}. Run `make install` first.")
    shutil.rmtree(out, ignore_errors=True)  # pip refuses two versions of one package.
    out.mkdir()
    gather(pins, out, options.python, options.machine)
    size = sum(path.stat().st_size for path in out.iterdir()) / 1e6
    print(f"{len(pins)} wheels, {size:.0f} MB, are in {out}. Copy the checkout to the node, and run `make gpu-report`.")


if __name__ == "__main__":
    main()
