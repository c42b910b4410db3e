"""Tokenizers and text encoders, which turn captions into the embeddings that a denoiser attends to."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.contents import weights_hash
from lightning_diffusion.models.frozen import Frozen, without_autocast
from lightning_diffusion.models.pretrained import load_pretrained, load_tokenizer, read_first

_KEY = "model.text_encoder"

# `hidden` (B, tokens, width), and for SDXL `pooled` (B, width).
Condition = dict[str, Tensor]


def tokenizer_identity(tokenizer: Any) -> str:
    """Returns a hash that is equal only for tokenizers that give equal tokens."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # It keeps the padding and truncation of its latest call.
        rules = {
            key: part for key, part in json.loads(backend.to_str()).items() if key not in ("padding", "truncation")
        }
    else:
        rules = dict(sorted(tokenizer.get_vocab().items()))
    sides = tokenizer.padding_side, tokenizer.truncation_side
    return digest(type(tokenizer).__name__, rules, tokenizer.special_tokens_map, sides)


def count_tokens(tokenizer: Any, text: str) -> int:
    return len(tokenizer(text, verbose=False).input_ids)


@dataclass(frozen=True)
class Tokenizers:
    """A text encoder's tokenizers without its network, which are small enough to send to data loader workers."""

    tokenizers: Sequence[Any]
    length: int
    chunks: int = 1  # of `length` each, with a start and an end token of its own

    @property
    def identity(self) -> str:
        return digest(*map(tokenizer_identity, self.tokenizers), self.length, self.chunks)

    @property
    def limit(self) -> int:
        """The most tokens that are read, counting the start and the end."""
        return self.chunks * (self.length - 2) + 2

    def __call__(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """Returns `tokens` and `token_mask`, shaped (B, tokenizers, chunks·length)."""
        results = [self._tokenized(tokenizer, texts) for tokenizer in self.tokenizers]
        names = {"tokens": "input_ids", "token_mask": "attention_mask"}
        return {
            ours: torch.stack([result[theirs].view(len(texts), -1) for result in results], dim=1)
            for ours, theirs in names.items()
        }

    def _tokenized(self, tokenizer: Any, texts: Sequence[str]) -> Any:
        options = {"padding": "max_length", "max_length": self.length, "return_tensors": "pt"}
        if self.chunks == 1:
            return tokenizer(list(texts), truncation=True, **options)
        body, bodies = self.length - 2, tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids
        pieces = (ids[chunk * body : (chunk + 1) * body] for ids in bodies for chunk in range(self.chunks))
        return tokenizer.pad(
            {"input_ids": [[tokenizer.bos_token_id, *ids, tokenizer.eos_token_id] for ids in pieces]}, **options
        )


class PromptEncoder(Frozen, ABC):
    trained = False
    stored_dtype = torch.float32  # of the cached embeddings

    @abstractmethod
    def embed(self, texts: Sequence[str], device: torch.device) -> Condition: ...

    @abstractmethod
    def storage_key(self, text: str) -> str:
        """Returns a cache key that is equal only for texts and encoders that give equal embeddings."""

    @abstractmethod
    def token_limit(self) -> tuple[Any, int | None]:
        """Returns a tokenizer, and the most tokens of a caption that the encoder reads."""

    @abstractmethod
    def stored_values(self, text: str) -> int:
        """Returns about how many values a caption's embedding has."""

    @abstractmethod
    def batch_shapes(self, count: int, denoiser_config: Any) -> Condition:
        """Returns tensors without values that have the shapes of the largest batch of stored embeddings."""

    def embed_prompts(self, prompts: Sequence[str], device: torch.device) -> Condition:
        """Embeds prompts that will be asked for again, so that a subclass may cache them."""
        return self.embed(prompts, device)

    def encode(self, text: str, device: torch.device) -> Condition:
        """Returns the embedding of `text` as a batch of one, in the cache's dtype."""
        return {name: tensor.to(self.stored_dtype) for name, tensor in self.embed([text], device).items()}

    def leave_device(self) -> None:
        """Frees the encoder's device memory for the denoiser."""
        self.unload()


class TextEncoder(PromptEncoder):
    """An encoder of tokens. Its `network` lists one or more models, which a recipe registers if it trains them."""

    kind: str  # Part of the keys of stored embeddings.

    @abstractmethod
    def load_tokenizers(self) -> Tokenizers: ...

    @abstractmethod
    def run(self, tokens: Tensor, mask: Tensor) -> Condition: ...

    @cached_property
    def tokenize(self) -> Tokenizers:
        return self.load_tokenizers()

    @property
    def embedding_identity(self) -> str:
        if self.stored_dtype == torch.float32:
            return digest(self.kind, self.identity)
        return digest(self.kind, self.identity, str(self.stored_dtype))

    @cached_property
    def _width(self) -> int:
        return sum(network.config.hidden_size for network in self.network)

    def stored_values(self, text: str) -> int:
        return self.tokenize.limit * self._width

    def batch_shapes(self, count: int, denoiser_config: Any) -> Condition:
        config = denoiser_config
        tensors = {"hidden": torch.empty(count, self.tokenize.limit, config.cross_attention_dim, device="meta")}
        if config.addition_embed_type == "text_time":
            pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
            tensors["pooled"] = torch.empty(count, pooled, device="meta")
        return tensors

    @cached_property
    def _prompts(self) -> dict[str, Condition]:
        return {}

    def embed_prompts(self, prompts: Sequence[str], device: torch.device) -> Condition:
        """Embeds prompts, and remembers the results while the encoder is frozen, so that previews load it only once."""
        if self.trained:  # In one pass: under FSDP, every rank must run as many passes.
            return self.embed(prompts, device)
        for prompt in prompts:
            if prompt not in self._prompts:
                self._prompts[prompt] = self.embed([prompt], device)
        rows = [self._prompts[prompt] for prompt in prompts]
        return {name: torch.cat([row[name].to(device) for row in rows]) for name in rows[0]}

    def storage_key(self, text: str) -> str:
        return digest(self.embedding_identity, *(tensor.numpy() for tensor in self.tokenize([text]).values()))

    def token_limit(self) -> tuple[Any, int | None]:
        return self.tokenize.tokenizers[0], self.tokenize.limit

    def unload(self) -> None:
        if not self.trained:
            super().unload()

    def leave_device(self) -> None:
        """Moves a frozen encoder to the CPU, so that, unlike after `unload`, the next prompt need not reload it."""
        if self.is_loaded and not self.trained:
            self.network.cpu()

    def __call__(self, batch: Mapping[str, Tensor]) -> Condition:
        tokens, mask = batch["tokens"], batch["token_mask"]
        if self.trained:
            return self.run(tokens, mask)
        self.on(tokens.device)
        # Not under autocast, so that cached and live embeddings agree.
        with torch.no_grad(), without_autocast(tokens.device):
            return {name: tensor.float() for name, tensor in self.run(tokens, mask).items()}

    def embed(self, texts: Sequence[str], device: torch.device) -> Condition:
        return self({name: tensor.to(device) for name, tensor in self.tokenize(texts).items()})


class AnyTextEncoder(TextEncoder):
    """An encoder that gives a CLIP, T5 or BERT-like model's last hidden states, from its own folder or a pipeline's."""

    kind = "AnyTextEncoder"

    def __init__(self, name: str, max_tokens: int) -> None:
        self.name, self.max_tokens = name, max_tokens

    @cached_property
    def _found(self) -> tuple[Any, str | None]:
        from transformers import AutoConfig

        return read_first(AutoConfig.from_pretrained, self.name, _KEY, [None, "text_encoder"])

    @property
    def config(self) -> Any:
        return getattr(self._found[0], "text_config", None) or self._found[0]

    @property
    def is_clip(self) -> bool:
        return self.config.model_type == "clip_text_model"

    def weights_hash(self) -> str:
        return weights_hash(self.name, _KEY, [self._found[1]])

    def load(self) -> nn.Module:
        from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING, CLIPTextModel

        if not self.is_clip and type(self.config) not in MODEL_FOR_TEXT_ENCODING_MAPPING:
            raise UserError(f"model.text_encoder={self.name} is a {self.config.model_type}, not CLIP, T5 or BERT-like.")
        cls = CLIPTextModel if self.is_clip else MODEL_FOR_TEXT_ENCODING_MAPPING[type(self.config)]
        return nn.ModuleList([load_pretrained(cls, self.name, _KEY, self._found[1])]).float()

    def load_tokenizers(self) -> Tokenizers:
        from transformers import AutoTokenizer

        tokenizer = load_tokenizer(AutoTokenizer, self.name, _KEY, self._found[1] and "tokenizer")
        return Tokenizers([tokenizer], min(self.max_tokens, tokenizer.model_max_length))

    def run(self, tokens: Tensor, mask: Tensor) -> Condition:
        if self.is_clip:  # Stable Diffusion's convention: CLIP is causal, and its padding is attended to.
            return {"hidden": self.network[0](tokens[:, 0]).last_hidden_state}
        hidden = self.network[0](tokens[:, 0], attention_mask=mask[:, 0]).last_hidden_state
        return {"hidden": hidden * mask[:, 0, :, None]}
