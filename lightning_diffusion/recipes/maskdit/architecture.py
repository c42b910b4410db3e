"""The numbers that fix a network's shape, and the named sizes."""

import re
from dataclasses import dataclass

from lightning_diffusion.errors import UserError, suggestion

SIZE_KEYS = ("width", "depth", "heads", "decoder_width", "decoder_depth", "decoder_heads")
SIZES = {
    "tiny": (128, 4, 4, 64, 2, 2),
    "S": (384, 12, 6, 512, 8, 16),
    "B": (768, 12, 12, 512, 8, 16),
    "L": (1024, 24, 16, 512, 8, 16),
    "XL": (1152, 28, 16, 512, 8, 16),
    "H": (1280, 32, 16, 512, 8, 16),
}

MODERN = ("rms_norm", "swiglu", "rope", "qk_norm")
# The options of the block, none of which Anima-Lab/MaskDiT has.
BLOCK_OPTIONS = (*MODERN, "mix_ffn")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    channels: int
    resolution: int
    classes: int
    patch: int
    width: int
    depth: int
    heads: int
    decoder_width: int
    decoder_depth: int
    decoder_heads: int
    use_decoder: bool = True
    mask_token: bool = True
    pad_cls_token: bool = False
    direct_cls_token: bool = False
    rms_norm: bool = False
    swiglu: bool = False
    rope: bool = False
    qk_norm: bool = False
    mix_ffn: bool = False
    learn_variance: bool = False
    diffusers_frequencies: bool = False  # whose time embedding ends at a frequency of exactly 1/10,000
    internal_block: int | None = None  # the encoder block that a second output layer follows

    def __post_init__(self) -> None:
        if self.resolution % self.patch:
            raise UserError(
                f"model.patch={self.patch} does not divide the input's side of {self.resolution}. "
                "Change model.patch or data.resolution."
            )
        parts = [("", self.width, self.heads), ("decoder_", self.decoder_width, self.decoder_heads)]
        for part, width, heads in parts[: 1 + self.use_decoder]:
            if width % 4 or width % heads:
                raise UserError(f"model.{part}width={width} must be a multiple of 4 and of model.{part}heads={heads}.")
            if self.rope and width % (4 * heads):
                raise UserError(f"With model.rope, model.{part}width={width} must be a multiple of 4 × {heads} heads.")
        if self.internal_block is not None and self.internal_block >= self.depth - (not self.use_decoder):
            raise UserError(f"A block must follow model.internal_block={self.internal_block}. Lower it.")
        if self.mix_ffn and self.pad_cls_token:
            raise UserError("model.mix_ffn convolves the grid of patches, where model.pad_cls_token has no place.")
        if self.direct_cls_token and not self.pad_cls_token:
            raise UserError("model.direct_cls_token=true needs model.pad_cls_token=true.")

    @property
    def grid(self) -> int:
        return self.resolution // self.patch

    @property
    def tokens(self) -> int:
        return self.grid**2


def preset_numbers(preset: str, resolution: int) -> dict[str, int]:
    """Returns the sizes of a preset such as `DiT-XL/2`, `XL/2` or `XL`.

    If the name has no patch size, the smallest that gives at most 8×8 tokens is chosen, or else the largest that fits.
    """
    match = re.fullmatch(r"(?:DiT-)?(\w+)(?:/([1-9]\d*))?", preset, re.IGNORECASE)
    sizes = {name.lower(): numbers for name, numbers in SIZES.items()}
    if not match or match[1].lower() not in sizes:
        names = ["tiny", *(f"DiT-{size}/{patch}" for size in list(SIZES)[1:] for patch in (2, 4, 8))]
        raise UserError(f"There is no model.preset named {preset!r}. {suggestion(preset, names)}")
    fitting = [patch for patch in (2, 4, 8, 16) if resolution % patch == 0] or [2]
    patch = int(match[2]) if match[2] else next((p for p in fitting if resolution <= 8 * p), fitting[-1])
    return {"patch": patch, **dict(zip(SIZE_KEYS, sizes[match[1].lower()], strict=True))}
