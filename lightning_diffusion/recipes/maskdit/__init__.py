"""MaskDiT (Zheng, Nie, Vahdat and Anandkumar, 2024): a diffusion transformer trained on a subset of its patches."""

from lightning_diffusion.recipes.maskdit.convnet import ConvNet
from lightning_diffusion.recipes.maskdit.datamodule import MaskDiTData
from lightning_diffusion.recipes.maskdit.module import MaskDiTModule
from lightning_diffusion.recipes.maskdit.sampling import MaskDiTSampling

__all__ = ["ConvNet", "MaskDiTData", "MaskDiTModule", "MaskDiTSampling"]
