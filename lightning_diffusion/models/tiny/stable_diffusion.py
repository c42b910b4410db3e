"""Miniature Stable Diffusion pipelines of the real classes, for runs without a download."""

from pathlib import Path
from typing import Any

from lightning_diffusion.cache.folders import shared_folder
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.models.tiny.weights import averaging_autoencoder, filled
from lightning_diffusion.models.writing import save_on_any_rank

# In a single file, diffusers tells SDXL's two text encoders apart by their widths.
_TOKENS, _WIDTH, _SECOND_WIDTH = 16, 32, 48
_WORDS = "zero one two three four five six seven eight nine the digit handwritten"


def miniature_folder(xl: bool) -> Path:
    folder = cache_folder() / "miniature-1" / ("sdxl" if xl else "sd")
    return shared_folder(folder, lambda partial: save_on_any_rank(_pipeline(xl), partial))


def _pipeline(xl: bool) -> Any:
    import diffusers
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

    tokenizer = miniature_tokenizer(_TOKENS)

    def text(width: int) -> Any:
        return CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=width,
            projection_dim=width,
            intermediate_size=2 * width,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=_TOKENS,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )

    sizes = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=_WIDTH + _SECOND_WIDTH if xl else _WIDTH,
        use_linear_projection=xl,
        **({**sizes, "projection_class_embeddings_input_dim": _SECOND_WIDTH + 6 * 8} if xl else {}),
    )
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="epsilon" if xl else "v_prediction",
        clip_sample=False,
        timestep_spacing="trailing",
        steps_offset=1,
    )
    parts = {
        "vae": averaging_autoencoder(sample_size=16, scaling_factor=0.8),
        "unet": filled(unet, "unet"),
        "scheduler": scheduler,
        "tokenizer": tokenizer,
    }
    parts["text_encoder"] = filled(CLIPTextModel(text(_WIDTH)), "text")
    if xl:
        second = filled(CLIPTextModelWithProjection(text(_SECOND_WIDTH)), "text 2")
        return diffusers.StableDiffusionXLPipeline(**parts, text_encoder_2=second, tokenizer_2=tokenizer)
    return diffusers.StableDiffusionPipeline(
        **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


def miniature_tokenizer(length: int) -> Any:
    """Returns a CLIP tokenizer whose vocabulary is every byte and the words of the built-in captions."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    merges = []
    for word in _WORDS.split():
        pieces = [*word[:-1], f"{word[-1]}</w>"]
        # From the word's end, where the marker keeps one word's merges from applying inside another.
        merges += [(pieces[index - 1], "".join(pieces[index:])) for index in range(len(pieces) - 1, 0, -1)]
    merges = list(dict.fromkeys(merges))
    symbols = sorted(ByteLevel.alphabet())
    tokens = [*symbols, *(f"{s}</w>" for s in symbols), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({token: index for index, token in enumerate(tokens)}, merges, model_max_length=length)
