"""A recipe with a frozen backbone, for runs that other processes must be able to import."""

from lightning_diffusion import MaskDiTModule
from lightning_diffusion.runtime.sharding import local


class FrozenEncoder(MaskDiTModule):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.model.blocks.requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        if self.trainer.world_size > 1:
            assert not [name for name in checkpoint["state_dict"] if name.startswith("model.blocks.")], "gathered"
            assert all(local(weight).numel() == weight.numel() // 2 for weight in self.model.blocks.parameters())
        super().on_save_checkpoint(checkpoint)
