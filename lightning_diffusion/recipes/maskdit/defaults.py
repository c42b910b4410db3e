"""Which defaults suit a MaskDiT model, and which of its keys are inherited or would be ignored."""

from collections.abc import Sequence
from typing import Any

from lightning_diffusion.config.sections import Section
from lightning_diffusion.recipes.maskdit.architecture import BLOCK_OPTIONS, SIZE_KEYS, SIZES, preset_numbers
from lightning_diffusion.recipes.maskdit.own_network import transformer_keys
from lightning_diffusion.training.defaults import RecipeDefaults

_REAL_WIDTH = SIZES["S"][0]  # A narrower transformer is a toy.
_TOKEN_KEYS = ("patch", "use_decoder", "pad_cls_token", "direct_cls_token", "mae_loss_coef")


class MaskDiTDefaults(RecipeDefaults):
    def for_full_size(self, model: Section) -> list[str]:
        width = model.get("width") or preset_numbers(str(model.get("preset", "tiny")), 32)["width"]
        return ["from_scratch"] if isinstance(width, int) and width >= _REAL_WIDTH and not model.get("network") else []

    def inherited_keys(self, model: Section) -> Sequence[str]:
        if not model.get("few_steps"):
            return ()
        return ("network", "objective", "prediction", "preset", *SIZE_KEYS, *BLOCK_OPTIONS, *_TOKEN_KEYS)

    def toy_advice(self, module: Any) -> str | None:
        if module.hparams.network or module.hparams.few_steps or module.shape.width >= _REAL_WIDTH:
            return None
        return (
            "For a real one, encode the images with `lightning-diffusion prepare recipe=maskdit`, and train on its "
            "latents with model.preset=DiT-B/2."
        )

    def unused_keys(self, module: Any) -> dict[str, str]:
        keys = transformer_keys(module.model) if module.hparams.network else []
        unused = dict.fromkeys(keys, "it cannot shape model.network. Give that its arguments beside its _target_.")
        if module.hparams.few_steps:
            denoising = ("noise_mean", "noise_std", "label_dropout")
            return {**unused, **dict.fromkeys(denoising, "model.few_steps trains on whole samples of each class.")}
        return {**unused, "few_step_features": "it is only for model.few_steps."}
