"""The pretrained transformers, behind one interface."""

from typing import Literal

from lightning_diffusion.recipes.ultratex.backbones.base import Backbone
from lightning_diffusion.recipes.ultratex.backbones.flux2 import Flux2Backbone
from lightning_diffusion.recipes.ultratex.backbones.krea2 import Krea2Backbone
from lightning_diffusion.recipes.ultratex.backbones.qwen21 import Qwen21Backbone

BackboneName = Literal["qwen21", "krea2", "flux2"]

BACKBONES: dict[str, type[Backbone]] = {
    kind.family.key: kind for kind in (Qwen21Backbone, Krea2Backbone, Flux2Backbone)
}
