"""The output paths, metadata and overwrite checks that every recipe's `sample` shares."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import PositiveInt
from torch import Tensor

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.atomic import atomic_file, portable_name
from lightning_diffusion.files.images import EARLIER_SAMPLES, picture_notes
from lightning_diffusion.runtime import ranks
from lightning_diffusion.sampling.npz_batches import is_our_batch, names_a_batch

log = logging.getLogger(__name__)

# An .npy file has no metadata, but its header may be padded. This length, longer than NumPy's, marks it as a sample.
_NPY_HEADER = 374
_NPY_START = b"\x93NUMPY\x01\x00" + _NPY_HEADER.to_bytes(2, "little")


@dataclass(frozen=True)
class SampleRequest:
    out: Path
    seeds: Sequence[int]
    batch_size: PositiveInt = 1
    decode: bool = True
    subdirs: bool = False

    def path(self, seed: int, ending: str) -> Path:
        folder = self.out / f"{seed - seed % 1000:06d}" if self.subdirs else self.out
        return folder / f"{seed:06d}{ending}"


def sample_notes(sampling: Any, choices: Mapping[str, Any]) -> dict[str, str]:
    """Returns the sampling settings as file metadata. Paths are cut to their last part, since samples get shared."""
    options = {key: _without_folders(value) for key, value in vars(sampling).items()}
    used = {key: value for key, value in options.items() if key not in ("prompt", "prompts") and value is not None}
    return {"settings": json.dumps({**used, **choices}, default=str)}


def _without_folders(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    return value.name if isinstance(value, Path) else value


def finite(samples: Tensor) -> Tensor:
    if not samples.isfinite().all():
        raise UserError("The sampler diverged. Try more steps, less guidance or trainer.precision=32.")
    return samples


def save_undecoded(sample: Tensor, path: Path) -> None:
    header = str({"descr": "<f4", "fortran_order": False, "shape": tuple(sample.shape)}).ljust(_NPY_HEADER - 1)
    with atomic_file(path, durable=False) as file:
        file.write(_NPY_START + f"{header}\n".encode() + sample.float().numpy(force=True).astype("<f4").tobytes())


def check_replaceable(paths: Iterable[Path], pictures: Mapping[Path, Path] | None = None) -> None:
    """Refuses to overwrite any file that is not an earlier sample. Every rank must call this.

    `pictures` maps a file whose format cannot mark it as a sample to an image that is checked in its place.
    """
    present = sorted(path for path in paths if path.exists())
    for path in present:
        if not _is_sample((pictures or {}).get(path, path)):
            raise UserError(f"{path} exists and is not an earlier sample. Choose another out=.")
    if ranks.highest(len(present)):  # This is also a barrier: no rank writes until all have checked.
        log.info("Replacing earlier samples: %s.", listing([path.name for path in present], 3))


def keep_other_prompts(request: SampleRequest, prompt_of: Callable[[int], str | None]) -> None:
    """Moves the folder's samples into `earlier/<their prompt>`, if one would be replaced by another prompt's.

    Every rank must call this.
    """
    if ranks.rank() == 0:
        stored = ((seed, picture_notes(request.path(seed, ".png")).get("prompt")) for seed in request.seeds)
        replaced = next((prompt for seed, prompt in stored if prompt not in (None, prompt_of(seed))), None)
        if replaced is not None:
            name = portable_name(replaced, 60)
            folders = (request.out / EARLIER_SAMPLES / (f"{name} ({n})" if n > 1 else name) for n in count(1))
            folder = next(one for one in folders if not one.exists())
            paths = {*request.out.glob("*.png"), *request.out.glob("[0-9]" * 6 + "/*.png")}
            for path in filter(_is_sample, paths):
                (target := folder / path.relative_to(request.out)).parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
            log.info("The samples of the last prompt are now in %s.", folder)
    ranks.barrier()


def _is_sample(path: Path) -> bool:
    if path.suffix == ".npy" and path.is_file():
        with path.open("rb") as file:
            return file.read(len(_NPY_START)) == _NPY_START
    return is_our_batch(path) if names_a_batch(path) else "seed" in picture_notes(path)
