"""What a recipe knows about its own settings: which defaults suit a model, and which keys it would ignore."""

from typing import Any

from lightning_diffusion.config.sections import Section

ADAPTER_KEYS = ("rank", "alpha", "targets", "text_targets", "block_indices")  # Each has a meaning only for an adapter.


class RecipeDefaults:
    """A module class names one as its `defaults`. The lists are of files in conf/defaults, without their endings."""

    def for_full_size(self, model: Section) -> list[str]:
        """Returns those that replace the recipe's settings if the model is no miniature. An experiment needs none."""
        return []

    def for_method(self, model: Section, data: Section) -> list[str]:
        """Returns those that follow from how the model is trained, which also replace an experiment's settings."""
        return []

    def toy_advice(self, module: Any) -> str | None:
        """If the model is too small to learn real data, returns what to type for a real one."""
        return None

    def unused_keys(self, module: Any) -> dict[str, str]:
        """Returns the arguments that have no effect beside the others, each with the reason."""
        if module.hparams.get("adapter") != "none":
            return {}
        return dict.fromkeys(ADAPTER_KEYS, "model.adapter=none trains every weight. Use model.adapter=lora.")
