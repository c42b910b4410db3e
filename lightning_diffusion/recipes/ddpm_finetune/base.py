"""A pretrained pipeline of an unconditional UNet on pixels, such as `google/ddpm-cifar10-32`."""

import inspect
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_diffusion.cache.folders import shared_folder
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.models.contents import weights_hash
from lightning_diffusion.models.pretrained import load_pretrained, read_first, read_index
from lightning_diffusion.models.tiny.weights import filled

KEY, MINIATURE = "model.pretrained", "miniature"

_PIPELINES = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline")


class PixelPipeline:
    """The pipeline `name`. The oldest ones have their parts in one folder, and the others in a subfolder each."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.source = name
        if name == MINIATURE:
            self.source = str(shared_folder(cache_folder() / "miniature-1" / "ddpm", _write_miniature))

    @cached_property
    def _unet(self) -> tuple[dict[str, Any], str | None]:
        from diffusers import UNet2DModel

        if (kind := read_index(self.source, KEY).get("_class_name")) not in _PIPELINES:
            raise UserError(f"{KEY}={self.name} is a {kind}, and this recipe needs a DDPMPipeline or a DDIMPipeline.")
        config, subfolder = read_first(UNet2DModel.load_config, self.source, KEY, ["unet", None])
        is_conditional = config.get("num_class_embeds") or config.get("class_embed_type")
        if is_conditional or config["in_channels"] not in (1, 3) or config["out_channels"] != config["in_channels"]:
            raise UserError(f"{KEY}={self.name} is not an unconditional UNet for grey or colour images.")
        return config, subfolder

    @property
    def channels(self) -> int:
        return self._unet[0]["in_channels"]

    @property
    def side(self) -> int:
        if not isinstance(side := self._unet[0].get("sample_size"), int):
            raise UserError(f"{KEY}={self.name} does not draw squares. Give the side to train at as data.resolution.")
        return side

    @property
    def side_multiple(self) -> int:
        return 2 ** (len(self._unet[0]["block_out_channels"]) - 1)

    def network(self) -> Any:
        from diffusers import UNet2DModel

        return load_pretrained(UNet2DModel, self.source, KEY, self._unet[1])

    def weights_hash(self) -> str:
        return weights_hash(self.name, KEY, [self._unet[1]])

    @cached_property
    def scheduler(self) -> dict[str, Any]:
        """The settings of the pipeline's scheduler, as a `DDPMScheduler` takes them."""
        from diffusers import DDPMScheduler

        config = read_first(DDPMScheduler.load_config, self.source, KEY, ["scheduler", None])[0]
        return {key: config[key] for key in inspect.signature(DDPMScheduler).parameters if key in config}


def _write_miniature(folder: Path) -> None:
    """Writes the miniature. Checkpoints refer to its weights without holding them, so it must never change."""
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=8,
    )
    DDPMPipeline(filled(unet, "ddpm"), DDPMScheduler(prediction_type="v_prediction")).save_pretrained(folder)
