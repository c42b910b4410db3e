"""Unpacking the published dataset's bucket zips, which hold asset folders or a zip for each asset."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.archives import Archive, open_archive
from lightning_diffusion.files.atomic import atomic_folder

_VIEW = re.compile(r"(albedo|bump_normal_world|position|roughness_metallic|render(_ref)?_[012])/00[0-5]\.webp")

Members = Mapping[str, PurePosixPath]  # an archive's members, by their paths within an asset folder


def unpack_bucket(path: Path, out: Path) -> list[Path]:
    """Unpacks a bucket zip into `out` and returns its asset folders. Existing folders are left as they are."""
    folders = []
    with open_archive(path) as bucket:
        folders += [_write(bucket, members, out, name or path.stem) for name, members in _assets(bucket)]
        for member in (member for member in bucket.members if member.suffix.lower() == ".zip"):
            folder = out / _safe(member.stem, bucket)
            if not folder.is_dir():
                with open_archive(io.BytesIO(bucket.read(member)), f"{path}/{member}") as inner:
                    found = list(_assets(inner))
                    if len(found) > 1:
                        raise UserError(f"{inner.name} holds {len(found)} assets, not one.")
                    _write(inner, found[0][1] if found else {}, out, member.stem)
            folders.append(folder)
    if not folders:
        raise UserError(f"{path} holds no asset folders. If it has meshes, unpack it first.")
    return folders


def _assets(archive: Archive) -> Iterator[tuple[str, Members]]:
    found: dict[PurePosixPath, dict[str, PurePosixPath]] = defaultdict(dict)
    for member in archive.members:
        if _VIEW.fullmatch(name := "/".join(member.parts[-2:]).lower()):
            found[member.parent.parent][name] = member
    return ((folder.name, members) for folder, members in found.items())


def _safe(name: str, archive: Archive) -> str:
    if not re.fullmatch(r"\w[\w .+-]{0,199}", name):
        raise UserError(f"{archive.name} has an asset named {name!r}, which cannot be a folder's name.")
    return name


def _write(archive: Archive, members: Members, out: Path, name: str) -> Path:
    path = out / _safe(name, archive)
    if not path.is_dir():
        with atomic_folder(path) as folder:
            for view, member in members.items():
                (folder / view).parent.mkdir(exist_ok=True)
                (folder / view).write_bytes(archive.read(member))
    return path
