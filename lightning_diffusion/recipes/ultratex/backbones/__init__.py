"""The pretrained transformers, behind one interface."""

from typing import Literal

from lightning_diffusion.recipes.ultratex.backbones.base import Backbone
from lightning_diffusion.recipes.ultratex.backbones.flux2 import Flux2Backbone
from lightning_diffusion.recipes.ultratex.backbones.krea2 import Krea2Backbone
from lightning_diffusion.recipes.ultratex.backbones.qwen21 import Qwen21Backbone

BackboneName = Literal["qwen21", "krea2", "flux2"]

BACKBONES: dict[str, type[Backbone]] = {"qwen21": Qwen21Backbone, "krea2": Krea2Backbone, "flux2": Flux2Backbone}
