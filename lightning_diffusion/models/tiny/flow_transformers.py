"""Miniatures of the real transformer and text encoder classes, with a plain autoencoder.

Checkpoints refer to their weights without holding them, so these must never change.
"""

from functools import partial
from pathlib import Path
from typing import Any

from lightning_diffusion.cache.folders import shared_folder
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.models.tiny.weights import averaging_autoencoder, filled
from lightning_diffusion.models.writing import save_on_any_rank

MINIATURE = "miniature"

TEXT_WIDTH = 16
_SHARED = {"in_channels": 64, "attention_head_dim": 32, "num_attention_heads": 4}
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "qwen21": {"num_layers": 3, "context_in_dim": TEXT_WIDTH, "mlp_ratio": 2, "axes_dims_rope": (8, 12, 12)},
    "krea2": {
        **{"num_layers": 3, "num_key_value_heads": 2, "intermediate_size": 256, "axes_dims_rope": (8, 12, 12)},
        **{"text_hidden_dim": TEXT_WIDTH, "text_num_attention_heads": 1, "text_num_key_value_heads": 1},
        **{"text_intermediate_size": 32, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1},
    },
    "flux2": {
        **{"num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 3 * TEXT_WIDTH, "mlp_ratio": 2.0},
        **{"axes_dims_rope": (8, 10, 10, 4), "guidance_embeds": False},
    },
}
WORDS = "<unk> <pad> system user assistant red orange yellow green blue purple brown black white grey wood metal"
_MARKERS = ["<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\n' }}"
    "{{ message.content if message.content is string else message.content[0].text }}<|im_end|>{{ '\n' }}{% endfor %}"
)


def flow_miniature(family: str, transformer_class: str) -> str:
    """Returns the folder of a family's miniature parts, which is made on first use."""
    return str(shared_folder(cache_folder() / "miniature-1" / family, partial(_write, family, transformer_class)))


def _write(family: str, transformer_class: str, folder: Path) -> None:
    import diffusers

    transformer = getattr(diffusers, transformer_class)(**_SHARED, **_TRANSFORMERS[family])
    parts = {
        "transformer": filled(transformer, family),
        "vae": averaging_autoencoder(
            4 if family == "qwen21" else 3, 2, smooth=True, scaling_factor=1.5, mid_block_add_attention=False
        ),
        **text_parts(family, WORDS),
    }
    for name, part in parts.items():
        save_on_any_rank(part, folder / name)


def text_parts(family: str, known: str) -> dict[str, Any]:
    import transformers
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    vocabulary = {word: index for index, word in enumerate([*known.split(), "\n", *_MARKERS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|[^\w ]"), "removed", invert=True)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", pad_token="<pad>", model_max_length=16, chat_template=_CHAT
    )
    tokenizer.add_special_tokens({"additional_special_tokens": _MARKERS})
    text = {
        **{
            "vocab_size": len(vocabulary),
            "hidden_size": TEXT_WIDTH,
            "intermediate_size": TEXT_WIDTH,
            "head_dim": TEXT_WIDTH,
        },
        **{"num_hidden_layers": 2 if family == "qwen21" else 36, "num_attention_heads": 1, "num_key_value_heads": 1},
    }
    if family == "flux2":
        network = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text))
        return {"tokenizer": tokenizer, "text_encoder": filled(network, "text")}
    config = transformers.Qwen3VLConfig(
        text_config={
            **text,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
        },
        vision_config={
            **{"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": TEXT_WIDTH},
            **{"num_position_embeddings": 4, "deepstack_visual_indexes": []},
        },
    )
    if family == "krea2":
        return {"tokenizer": tokenizer, "text_encoder": filled(transformers.Qwen3VLModel(config), "text")}
    tokenizer.model_max_length = 512
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen3VLVideoProcessor(), chat_template=_CHAT
    )
    return {
        "processor": processor,
        "text_encoder": filled(transformers.Qwen3VLForConditionalGeneration(config), "text"),
    }
