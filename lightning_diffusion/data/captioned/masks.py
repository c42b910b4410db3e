"""Loss masks: white where an image counts towards the loss, and black where it does not."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from PIL import Image, ImageChops

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.data.captioned.records import Record
from lightning_diffusion.data.pictures import PictureFile
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import IMAGE_SUFFIXES, Decoding, open_rgba
from lightning_diffusion.files.folders import files_under

log = logging.getLogger(__name__)

_LABEL = "-masklabel"  # OneTrainer's suffix


# kohya's scripts read a mask's red channel, or an image's alpha. Elsewhere any full colour counts as white does.
Channel = Literal["brightest", "red", "alpha"]


@dataclass(frozen=True)
class MaskFile(PictureFile):
    channel: Channel = "brightest"

    @property
    def stamp(self) -> str:
        return digest(file_stamp([self.name]), self.channel)

    def open(self, decoding: Decoding) -> Image.Image:
        """Returns the weights as a grey image, in which whatever was transparent is black."""
        image = open_rgba(self.name, decoding="values")
        if self.channel == "alpha":
            return image.getchannel("A")
        red, green, blue, _ = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).split()
        return red if self.channel == "red" else ImageChops.lighter(red, ImageChops.lighter(green, blue))


@dataclass(frozen=True)
class AlphaMaskedFile(PictureFile):
    """An image whose alpha channel weights the loss, and so must not also fade its colours."""

    @property
    def stamp(self) -> str:
        return digest(file_stamp([self.name]), "without alpha")

    def open(self, decoding: Decoding) -> Image.Image:
        return open_rgba(self.name, decoding=decoding).convert("RGB")


def with_masks(records: Sequence[Record], root: Path, folder: Path | None, channel: Channel) -> list[Record]:
    """Returns the records with their masks attached, leaving out any that lie in the mask `folder`.

    A mask is `<name>-masklabel` beside its image or, if `folder` is given, `<name>-masklabel` or `<name>` in there.
    """
    if not all(isinstance(record.picture, PictureFile) for record in records):
        raise UserError("Masks need pictures that are files in a folder.")
    if folder and not folder.is_dir():
        raise UserError(f"data.mask_root={folder} is not a folder.")
    source, endings = folder or root, (_LABEL, "") if folder else (_LABEL,)
    masks = {_key(path, source): path for path in files_under(source, IMAGE_SUFFIXES)}
    own = {_key(Path(record.picture.name), root) + ending for record in records for ending in endings}
    # A mask whose name differs only in letter case matches too, unless it exactly matches another image.
    loose = {name.casefold(): path for name, path in masks.items() if name not in own}

    def masked(record: Record) -> Record:
        path = Path(record.picture.name)
        # A mask folder may repeat the images' subfolders, or have none.
        names = (name + ending for name in (_key(path, root), path.stem)[: len(endings)] for ending in endings)
        found = next(filter(None, (masks.get(name) or loose.get(name.casefold()) for name in names)), None)
        return replace(record, mask=MaskFile(str(found), channel)) if found else record

    inside = [Path(r.picture.name).resolve().is_relative_to(folder.resolve()) if folder else False for r in records]
    return [masked(record) for record, is_a_mask in zip(records, inside, strict=True) if not is_a_mask]


def _key(path: Path, folder: Path) -> str:
    return path.relative_to(folder).with_suffix("").as_posix()


def report_masks(records: Sequence[Record], where: object) -> None:
    """Refuses a dataset in which no image has a mask, and warns if only some lack one."""
    bare = [record.picture.name for record in records if record.mask is None]
    if len(bare) == len(records):
        raise UserError(f"No picture of {where} has a mask. For a.jpg, give a{_LABEL}.png, or a.png in data.mask_root.")
    if bare:
        log.warning("%s pictures have no mask, so all of each counts: %s.", f"{len(bare):,}", fault_list(bare))
