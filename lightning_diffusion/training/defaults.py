"""What a recipe knows about its own settings: which defaults suit a model, and which keys it would ignore."""

from collections.abc import Sequence
from typing import Any

from lightning_diffusion.config.sections import Section

# Each has a meaning only for an adapter.
ADAPTER_KEYS = ("rank", "alpha", "targets", "text_targets", "block_indices", "dropout")


class RecipeDefaults:
    """A module class's `defaults`. It names the files of conf/defaults without their extension."""

    def for_full_size(self, model: Section) -> list[str]:
        """Returns the files that override the recipe's settings for a full-size model. An experiment needs none."""
        return []

    def for_method(self, model: Section, data: Section) -> list[str]:
        """Returns the files that follow from the training method, which override an experiment's settings too."""
        return []

    def for_files(self, model: Section) -> dict[str, Any]:
        """Returns the `model.*` settings that follow from what the user's files of weights hold."""
        return {}

    def inherited_keys(self, model: Section) -> Sequence[str]:
        """Returns the arguments that give the weights their meaning, which a run takes from its `init_from`."""
        return ()

    def toy_advice(self, module: Any) -> str | None:
        """If the model is too small to learn real data, returns what to type for a real one."""
        return None

    def unused_keys(self, module: Any) -> dict[str, str]:
        """Returns the arguments that the other settings leave without effect, each with the reason."""
        if module.hparams.get("adapter") != "none":
            return {}
        return dict.fromkeys(ADAPTER_KEYS, "model.adapter=none trains every weight. Use model.adapter=lora.")
