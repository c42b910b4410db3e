"""A pipeline's language model, which is too large to stay loaded. Whatever it has encoded comes from the cache."""

import gc
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.cache.tensor_store import encoded_cache
from lightning_diffusion.files.images import to_image
from lightning_diffusion.models.encoders.text import Condition, PromptEncoder, count_tokens
from lightning_diffusion.models.families.flow_transformer import TEXT_LIMIT, FlowTransformer
from lightning_diffusion.models.frozen import without_autocast
from lightning_diffusion.models.weight_source import weight_source
from lightning_diffusion.runtime.ragged import LENGTHS, SLOTS, TEXT, padded

_TEMPLATE_TOKENS = 8  # about as many as a pipeline keeps around a caption


class FlowTextEncoder(PromptEncoder):
    def __init__(self, family: FlowTransformer, width: int) -> None:
        self.family, self.width = family, width
        self.cache = encoded_cache()
        self._pipeline: Any = None

    @property
    def is_loaded(self) -> bool:
        return self._pipeline is not None

    def unload(self) -> None:
        if self.is_loaded:
            self._pipeline = None
            gc.collect()  # A pipeline has reference cycles.

    def storage_key(self, text: str) -> str:
        return digest(self.family.text_identity, str(self.stored_dtype), text)

    def stored_values(self, text: str) -> int:
        if self.family.pads_text:
            return self.longest * self.width
        tokenizer, limit = self.token_limit()
        # Without a tokenizer, a token is taken to be four characters.
        tokens = count_tokens(tokenizer, text) if tokenizer else len(text) // 4
        return min(tokens + _TEMPLATE_TOKENS, limit or 2**16) * self.width

    def token_limit(self) -> tuple[Any, int | None]:
        return self.family.caption_limit()

    @property
    def longest(self) -> int:
        """The length of the longest embedding in tokens, for the `plan` verb."""
        if self.family.is_miniature:
            return 16
        return self.token_limit()[1] or TEXT_LIMIT

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the longest embedding."""
        return self.longest, self.width

    def encode(self, text: str, device: torch.device, references: Sequence[np.ndarray] = ()) -> Condition:
        """Returns the embedding of `text` as a batch of one. `references` are for a family that sees them."""
        with torch.no_grad(), without_autocast(device), torch.random.fork_rng(devices=[]):
            self._pipeline = self._pipeline or self.family.text_pipeline(device)
            if references:
                parts = self.family.encode_instruction(self._pipeline, text, list(map(to_image, references)), device)
            else:
                parts = {TEXT: self.family.encode_prompt(self._pipeline, text, device)}
        # On a GPU the encoder may give 16 bits, which storing 32 would only pad.
        if parts[TEXT].itemsize > self.stored_dtype.itemsize:
            parts[TEXT] = parts[TEXT].to(self.stored_dtype)
        return {name: tensor[None].cpu() for name, tensor in parts.items()}

    def embed_beside(self, texts: Sequence[str], references: Sequence[np.ndarray], device: torch.device) -> Condition:
        """Returns the embeddings of prompts for an edit of `references`, which are uint8 (3, height, width)."""
        if not (references and self.family.sees_references):
            return self.embed(texts, device)
        entries = [self._stored_beside(text, references, device) for text in texts]
        batch = padded([entry[TEXT] for entry in entries])
        return {**batch, TEXT: batch[TEXT].to(device), SLOTS: torch.stack([entry[SLOTS] for entry in entries])}

    def _stored_beside(self, text: str, references: Sequence[np.ndarray], device: torch.device) -> Condition:
        key = digest(self.storage_key(text), *((pixels.shape, digest(pixels)) for pixels in references))
        self.cache.ensure({key: text}, lambda text: {k: v[0] for k, v in self.encode(text, device, references).items()})
        return self.cache.read(key)

    def embed(self, texts: Sequence[str], device: torch.device) -> Condition:
        batch = padded([self.stored(text, device) for text in texts])
        return {TEXT: batch[TEXT].to(device), LENGTHS: batch[LENGTHS]}

    def store(self, text: str, device: torch.device) -> str:
        """Encodes `text` into the cache unless it is there, and returns its key."""
        key = self.storage_key(text)
        self.cache.ensure({key: text}, lambda text: {TEXT: self.encode(text, device)[TEXT][0]})
        return key

    def stored(self, text: str, device: torch.device) -> Tensor:
        """Returns the embedding of `text` on the host, shaped (tokens, width)."""
        return self.cache.read(self.store(text, device))[TEXT]

    def batch_shapes(self, count: int, denoiser_config: Any) -> Condition:
        longest = torch.empty(count, *self.shape, dtype=torch.bfloat16, device="meta")
        return {TEXT: longest, LENGTHS: torch.full((count,), self.longest)}


def flow_text_encoder(family: FlowTransformer, width: int) -> FlowTextEncoder:
    return weight_source().text_encoder(FlowTextEncoder(family, width))
