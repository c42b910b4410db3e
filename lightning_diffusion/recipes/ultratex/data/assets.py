"""Assets: folders that each hold the views of one object, in upstream's layout."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import open_rgba
from lightning_diffusion.recipes.ultratex.canvas import Views, frame_reference, frame_views

NORMALS = "bump_normal_world"
LIGHTINGS, POSES = 3, 4
VARIANTS = 4  # examples for each asset

_BACKGROUND_DISTANCE, _CLOSING = 40, 7
_MOST_ON_THE_EDGE = 0.15  # of a photo with a plain background, for an object that touches it


def view_names(kind: str, count: int = 6) -> list[str]:
    return [f"{kind}/{index:03d}.webp" for index in range(count)]


REFERENCE_NAMES = [name for lighting in range(LIGHTINGS) for name in view_names(f"render_ref_{lighting}", POSES)]
FRONT_NAMES = [f"render_{lighting}/000.webp" for lighting in range(LIGHTINGS)]


@dataclass(frozen=True)
class Asset:
    id: str
    folder: Path
    prompt: str = ""
    picture: Path | None = None  # a user's reference, in place of the rendered ones
    has_lit_front: bool = True
    ratio: float = 1.0  # the share of its views that the object covers
    sizes: tuple[int, ...] = ()  # the file sizes of its front views when it was checked

    def files(self, kind: str) -> list[Path]:
        return [self.folder / name for name in view_names(kind)]

    def references(self) -> list[Path]:
        """Returns the paths of the reference images. Evaluation uses the first."""
        names = REFERENCE_NAMES + FRONT_NAMES if self.has_lit_front else REFERENCE_NAMES
        return [self.picture] if self.picture else [self.folder / name for name in names]

    def reference_number(self, variant: int, draw: float) -> int:
        """Returns the index in `references()` for one of the asset's four examples, given a uniform `draw` in [0, 1).

        Variants 0 to 2 take their own lighting in a random pose. Variant 3 takes the front view in a random lighting.
        """
        if self.picture:
            return 0
        if variant == LIGHTINGS and self.has_lit_front:
            return len(REFERENCE_NAMES) + int(draw * LIGHTINGS)
        return variant % LIGHTINGS * POSES + int(draw * POSES)

    def views(self, kind: str, side: int) -> Views:
        views = frame_views([_open_view(path) for path in self.files(kind)], side)
        return with_object(views, f"The {kind} views of {self.folder} have")

    def reference(self, number: int, side: int, degrade: bool = False) -> Views:
        return read_reference(self.references()[number], side, degrade)


def _open_view(path: Path) -> Image.Image:
    image = open_rgba(path, decoding="values")
    if image.width != image.height:
        raise UserError(f"{path}: a view must be square, not {image.width}×{image.height}")
    return image


def with_object(views: Views, subject: str) -> Views:
    """Returns `views`, or refuses them if all are empty. Some may be empty, as a flat object's side view is."""
    if not (views.mask.any() and views.foreground.any()):
        raise UserError(f"{subject} an empty mask: no object shows at {views.pixels.shape[-1]} px.")
    return views


def read_reference(path: Path, side: int, degrade: bool = False, cut_out: bool | None = True) -> Views:
    """Reads a reference image of any shape, centred on a square.

    With `cut_out`, the top left pixel's colour is removed from an opaque image. None first checks that it is the
    background's.
    """
    image = open_rgba(path)
    if cut_out is not False and np.asarray(image.getchannel("A")).min() > 128:
        colours = np.asarray(image)[..., :3].astype(np.int16)
        differs = np.abs(colours - colours[0, 0]).sum(2) > _BACKGROUND_DISTANCE
        edge = np.concatenate([differs[0], differs[-1], differs[:, 0], differs[:, -1]])
        if cut_out is None and edge.mean() > _MOST_ON_THE_EDGE:
            raise UserError(
                f"The reference {path} has no plain background: {edge.mean():.0%} of its edge differs from its corner. "
                "The model would paint the background onto the mesh. Cut the object out, for example with rembg, "
                "and save it as a PNG with transparency. cut_out=false uses the whole picture as it is."
            )
        image.putalpha(Image.fromarray(ndimage.grey_closing(differs.astype(np.uint8) * 255, _CLOSING)))
    if max(image.size) > 2 * side and image.width != image.height:  # Padding a panorama first would take gigabytes.
        image.thumbnail((2 * side, 2 * side), Image.Resampling.BILINEAR)
    square = Image.new("RGBA", (max(image.size),) * 2)
    square.paste(image, ((square.width - image.width) // 2, (square.height - image.height) // 2))
    return with_object(frame_reference(square, side, degrade), f"The reference {path} has")


def foreground_ratio(asset: Asset, kind: str = "albedo") -> float:
    """Returns the fraction of the six views' pixels that the object covers, measured at 128 px as upstream does."""
    alphas = [
        _open_view(path).getchannel("A").resize((128, 128), Image.Resampling.BILINEAR) for path in asset.files(kind)
    ]
    return float((np.array(alphas) > 0).mean())
