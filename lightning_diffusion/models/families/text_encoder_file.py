"""A Qwen language model as one file, under transformers' names, ComfyUI's or llama.cpp's."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lightning_diffusion.files.stored_tensors import StoredTensors
from lightning_diffusion.models.comfy_files import tensors_of
from lightning_diffusion.models.lazy_weights import LazyWeights

TEXT_ENCODER_KEY = "model.text_encoder"

_WRAPPERS = re.compile(r"^(\w+\.transformer\.)?(model\.)?(language_model\.)?")
_GGUF_NAMES = {
    **{"blk": "layers", "token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"},
    **{"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"},
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    **{f"attn_{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
# Encoding text needs neither the part that sees images nor the one that predicts the next token.
_VISION, _HEAD = ("visual.", "model.visual."), "lm_head.weight"


def text_encoder_weights(path: Path, build: Callable[[], Any], dtype: torch.dtype) -> LazyWeights:
    """Returns the network that `build` makes, with the file's weights yet to be read."""

    def find() -> StoredTensors:
        ours = {_bare(name): name for name, _ in lazy.network.named_parameters()}
        stored = {_bare(name): tensor for name, tensor in tensors_of(path, "text_encoder").items()}
        return {
            ours.get(name, name): tensor
            for name, tensor in stored.items()
            if name in ours or not (name == _HEAD or name.endswith("logit_scale"))
        }

    lazy = LazyWeights(build, dtype, find, f"{TEXT_ENCODER_KEY}={path}", optional=(*_VISION, _HEAD))
    return lazy


def read_text_encoder(lazy: LazyWeights) -> Any:
    lazy.fill()
    if hasattr(lazy.network, "lm_head") and _HEAD not in lazy.stored:
        lazy.network.lm_head.weight = lazy.network.get_input_embeddings().weight
    return lazy.network


def _bare(name: str) -> str:
    """Returns a tensor's name within the language model, whatever holds that."""
    name = _WRAPPERS.sub("", name)
    if name.partition(".")[0] in _GGUF_NAMES:
        return ".".join(_GGUF_NAMES.get(piece, piece) for piece in name.split("."))
    return name
