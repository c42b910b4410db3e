"""CIFAR-10 and CIFAR-100 as their authors publish them: the Python or the binary version, packed or unpacked."""

import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from lightning_diffusion.data.labelled.source import ArraySource, LabelledDataset
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.array_pickles import unpickle_arrays
from lightning_diffusion.files.images import centre_crop, to_array, to_image

_MAX_BYTES, _PIXELS = 2**28, 3 * 32 * 32
_TRAIN_10 = tuple(f"data_batch_{number}" for number in range(1, 6))
# For each version: the training files, the test file, the file of class names, and the bytes before a record's pixels.
_VERSIONS = (
    (_TRAIN_10, "test_batch", "batches.meta", 0),
    (tuple(f"{name}.bin" for name in _TRAIN_10), "test_batch.bin", "batches.meta.txt", 1),
    (("train",), "test", "meta", 0),
    (("train.bin",), "test.bin", "fine_label_names.txt", 2),
)
_NAMES = {name for train, test, classes, _ in _VERSIONS for name in (*train, test, classes)}
_FOLDERS = ("cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary")


def find_cifar(root: Path) -> Path | None:
    """Returns the archive or the folder of the batches, which torchvision downloads into `root`."""
    if root.is_file():
        return root if root.name.lower().startswith("cifar-10") and root.name.endswith((".tar.gz", ".tgz")) else None
    found = [
        folder
        for folder in (root, *(root / name for name in _FOLDERS))
        if any((folder / classes).is_file() and (folder / test).is_file() for _, test, classes, _ in _VERSIONS)
    ]
    if len({"100" in folder.name for folder in found}) > 1:
        raise UserError(f"{root} holds both CIFAR-10 and CIFAR-100. Name the folder of one, such as {found[0]}.")
    return found[0] if found else None


def open_cifar(path: Path, resolution: int | None) -> LabelledDataset:
    files = _files(path)
    version = next((one for one in _VERSIONS if one[2] in files), _VERSIONS[0])
    train, test, classes, lead = version
    if missing := [name for name in (*train, test, classes) if name not in files]:
        raise UserError(f"{path} lacks CIFAR's {missing[0]}. Download it again.")
    if lead:
        names = files[classes].decode(errors="replace").split()
    else:
        names = list(map(str, _field(unpickle_arrays(files[classes], f"{classes} in {path}"), "label_names", path)))

    def split(batches: tuple[str, ...], title: str) -> ArraySource:
        parts = [_batch(files[name], lead, f"{name} in {path}") for name in batches]
        pixels, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
        if not 0 <= labels.min() <= labels.max() < len(names):
            raise UserError(f"{path} is damaged: it has a label that is none of its {len(names)} classes.")
        if resolution not in (None, 32):
            pixels = np.stack([to_array(centre_crop(to_image(one), resolution or 32)) for one in pixels])
        return ArraySource(pixels, labels, f"{path} {title}")

    return LabelledDataset(f"CIFAR-{len(names)}", split(train, "training"), split((test,), "test"), names)


def _files(path: Path) -> dict[str, bytes]:
    try:
        if path.is_dir():
            found = (path / name for name in _NAMES)
            return {
                file.name: file.read_bytes() for file in found if file.is_file() and file.stat().st_size < _MAX_BYTES
            }
        files = {}
        with tarfile.open(path, "r|gz") as archive:
            for member in archive:
                if member.size > _MAX_BYTES:
                    raise UserError(f"{path} is not CIFAR: its {member.name} is too large.")
                name = PurePosixPath(member.name).name
                if name in _NAMES and member.isfile() and (file := archive.extractfile(member)):
                    files[name] = file.read()
        return files
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Download it again.") from error


def _field(content: Any, name: str, origin: object) -> Any:
    """Returns an entry of a pickled dictionary. CIFAR-100 puts `fine_` before the names of its 100 classes' entries."""
    value = content.get(f"fine_{name}", content.get(name)) if isinstance(content, Mapping) else None
    if not isinstance(value, list | np.ndarray):
        raise UserError(f"{origin} is not a file of CIFAR: it has no {name}.")
    return value


def _batch(data: bytes, lead: int, origin: str) -> tuple[np.ndarray, np.ndarray]:
    if lead:
        if not data or len(data) % (lead + _PIXELS):
            raise UserError(f"{origin} is cut short. Download it again.")
        records = np.frombuffer(data, np.uint8).reshape(-1, lead + _PIXELS)
        pixels, labels = records[:, lead:], records[:, lead - 1]
    else:
        content = unpickle_arrays(data, origin)
        pixels, labels = (np.asarray(_field(content, name, origin)) for name in ("data", "labels"))
    if pixels.dtype != np.uint8 or labels.dtype.kind not in "iu" or pixels.shape != (labels.size, _PIXELS):
        raise UserError(f"{origin} does not hold a label and 3×32×32 bytes for each image.")
    return pixels.reshape(-1, 3, 32, 32), labels
