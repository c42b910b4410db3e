"""The captions of output preservation, as ostris's ai-toolkit has it.

Under a caption without its trigger, the adapted model is to predict what its base does. It needs no class images.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_diffusion.data.captioned.augmentation import SubsetTransform
from lightning_diffusion.data.captioned.captions import without_trigger
from lightning_diffusion.data.captioned.encoding import captions_of
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.text import PromptEncoder


def preserves(module: Any, class_word: str | None) -> bool:
    """Returns whether the module's loss has the term, and refuses settings under which it cannot."""
    if not module.hparams.get("preservation_weight"):
        if class_word:
            raise UserError("data.class_word is for output preservation, which needs model.preservation_weight=1.")
        return False
    if module.adapter is None or module.text.trained:
        raise UserError("Output preservation compares with the base, so it needs an adapter and a frozen text encoder.")
    return True


def preserved_captions(data: Any, text: PromptEncoder | None, device: torch.device) -> Callable[[str], str]:
    """Returns `Encoding.preserved`. With a `text` encoder it maps keys, and the new captions are encoded."""
    rewrite = partial(without_trigger, trigger=data.augmentation.trigger, class_word=data.class_word)
    if data.class_word and not data.augmentation.trigger:
        raise UserError("data.class_word takes the place of the trigger word. Name that as data.trigger.")
    if any(item.references for item in data.training_items):
        raise UserError("Output preservation is for subjects and styles. Leave it out when training an edit.")
    if text is None:
        return rewrite
    usual, plain = SubsetTransform(data.framing, data.augmentation), {data.encoding.empty_caption: ""}
    for item in data.training_items:
        captions = captions_of(item, usual, data.caption_variants)
        plain.update(zip(item.embeddings, map(rewrite, captions), strict=True))
    keys = {caption: text.storage_key(caption) for caption in set(plain.values())}
    wanted = {key: caption for caption, key in sorted(keys.items())}
    data.encoding.store.fill(wanted, str, partial(text.encode, device=device), "Encoding captions without the trigger")
    return {key: keys[caption] for key, caption in plain.items()}.__getitem__
