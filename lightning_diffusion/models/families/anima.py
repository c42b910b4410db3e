"""Anima, which is Cosmos-Predict2's transformer under a small language model and a text conditioner."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.stored_tensors import StoredTensors
from lightning_diffusion.models.comfy_files import tensors_of
from lightning_diffusion.models.contents import weights_hash
from lightning_diffusion.models.encoders.text import tokenizer_identity
from lightning_diffusion.models.families.base import KEY
from lightning_diffusion.models.families.flow_transformer import FlowTransformer, runs_in_fp16, text_limit
from lightning_diffusion.models.lazy_weights import LazyWeights
from lightning_diffusion.models.pretrained import architecture_of, load_pretrained
from lightning_diffusion.models.writing import ModularParts

_CONDITIONER, _NATIVE_CONDITIONER = "text_conditioner", "llm_adapter."


class Anima(FlowTransformer):
    key, title = "anima", "Anima"
    transformer_class, pipeline_class = "CosmosTransformer3DModel", "AnimaModularPipeline"
    text_encoder_class = "Qwen3Model"
    published = "circlestone-labs/Anima-Base-v1.0-Diffusers"
    file_marks = (_NATIVE_CONDITIONER, "time_embed.t_embedder.")

    native_names: ClassVar = {
        **{"blocks": ["transformer_blocks"], "self_attn": ["attn1"], "cross_attn": ["attn2"]},
        **{f"{letter}_proj": [f"to_{letter}"] for letter in "qkv"},
        **{f"{letter}_norm": [f"norm_{letter}"] for letter in "qk"},
        **{"output_proj": ["to_out.0"], "mlp.layer1": ["ff.net.0.proj"], "mlp.layer2": ["ff.net.2"]},
        **{
            f"adaln_modulation_{branch}.{layer}": [f"norm{number}.linear_{layer}"]
            for number, branch in enumerate(("self_attn", "cross_attn", "mlp"), 1)
            for layer in (1, 2)
        },
        **{f"final_layer.adaln_modulation.{layer}": [f"norm_out.linear_{layer}"] for layer in (1, 2)},
        **{"final_layer.linear": ["proj_out"], "x_embedder.proj.1": ["patch_embed.proj"]},
        **{"t_embedder.1": ["time_embed.t_embedder"], "t_embedding_norm": ["time_embed.norm"]},
    }
    native_in_comfyui = True
    unquantized = (".norm",)  # the modulation
    pads_text, noise_fold, usual_sampling = True, 2, (50, 4.0)

    def lazy_network(self, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
        network, lazy = super().lazy_network(dtype)
        for embedder in (network.patch_embed, network.time_embed):
            embedder.register_forward_hook(_out_of_fp16)
        return network, lazy

    def lazy_weights(self, dtype: torch.dtype) -> LazyWeights:
        if self._bundled_conditioner:  # A wrong file is refused before any picture is encoded.
            self._conditioner_of_file(dtype).check()
        return super().lazy_weights(dtype)

    @staticmethod
    def token_width(config: Any) -> int:
        return 4 * config.in_channels

    def usual_targets(self, network: nn.Module) -> list[str]:
        return [name for name in super().usual_targets(network) if ".norm" not in name]

    def native_state(self, network: nn.Module) -> dict[str, Tensor]:
        """Returns the tensors as the authors' file has them, which is with the text conditioner."""
        conditioner = self.conditioner(next(network.parameters()).dtype).state_dict(prefix=_NATIVE_CONDITIONER)
        return {f"net.{name}": tensor for name, tensor in {**super().native_state(network), **conditioner}.items()}

    @staticmethod
    def velocity(network: Any, x: Tensor, time: Tensor, texts: Sequence[Tensor]) -> Tensor:
        """Predicts the velocity. The network patchifies latents itself, as a video of one frame."""
        if max(x.shape[2:]) > (longest := max(network.rope.max_size)):
            raise UserError(f"Anima has no positions for a side of more than {16 * longest:,} px.")
        latents = functional.pixel_shuffle(x, 2)
        unpadded = latents.new_zeros(1, 1, *latents.shape[2:])
        output = network(latents[:, :, None], time, torch.stack(list(texts)), padding_mask=unpadded, return_dict=False)
        return functional.pixel_unshuffle(output[0][:, :, 0], 2)

    @staticmethod
    def training_shift(tokens: int) -> float:
        return 0.0

    # Text. The conditioner attends from T5's token ids to the language model's states, and no T5 network is used.

    @cached_property
    def t5_tokenizer(self) -> Any:
        return self.read_tokenizer("t5_tokenizer", "AutoTokenizer")

    def caption_limit(self) -> tuple[Any, int | None]:
        return self.t5_tokenizer, text_limit(self.tokenizer)

    @cached_property
    def _bundled_conditioner(self) -> StoredTensors:
        tensors = tensors_of(self.file, "denoiser") if self.file else {}
        start = _NATIVE_CONDITIONER
        return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}

    def _conditioner_of_file(self, dtype: torch.dtype) -> LazyWeights:
        from diffusers import AnimaTextConditioner

        build = architecture_of(AnimaTextConditioner, self.source, self.source_key, _CONDITIONER)
        return LazyWeights(build, dtype, self._bundled_conditioner.copy, f"The llm_adapter of {KEY}={self.name}")

    def conditioner(self, dtype: torch.dtype) -> Any:
        """Returns a single file's own text conditioner, which fine-tuning may have changed, or else the pipeline's."""
        from diffusers import AnimaTextConditioner

        if not self._bundled_conditioner:
            return load_pretrained(AnimaTextConditioner, self.source, self.source_key, _CONDITIONER, dtype=dtype)
        lazy = self._conditioner_of_file(dtype)
        lazy.fill()
        return lazy.network

    def _conditioner_hash(self) -> str:
        if self._bundled_conditioner:
            return weights_hash(str(self.file), KEY)
        return self.hash_of(_CONDITIONER, self.source_key)

    def weight_hashes(self, parts: Collection[str]) -> dict[str, Callable[[], str]]:
        hashes = super().weight_hashes(parts)
        if self.is_miniature or self._bundled_conditioner:
            return hashes
        return {**hashes, f"{self.source_key}/{_CONDITIONER}": self._conditioner_hash}

    @cached_property
    def text_identity(self) -> str:
        tokenizers = map(tokenizer_identity, (self.tokenizer, self.t5_tokenizer))
        return digest(
            self.key, self.text_encoder_hash(), self._conditioner_hash(), *tokenizers, self.caption_limit()[1]
        )

    def encode_prompt(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        from diffusers.modular_pipelines.anima.encoders import AnimaTextEncoderStep

        parts = AnimaTextEncoderStep.encode_prompt(pipeline, prompt, None, False, text_limit(self.tokenizer), device)
        names = "qwen_prompt_embeds", "t5_input_ids", "t5_attention_mask", "qwen_attention_mask"
        return pipeline.text_conditioner.to(device)(*(parts[name] for name in names))[0]

    @staticmethod
    def text_width(config: Any) -> int:
        return config.text_embed_dim

    def pipeline(self, text_encoder: Any, transformer: Any = None, vae: Any = None, scheduler: Any = None) -> Any:
        text = {"tokenizer": self.tokenizer, "t5_tokenizer": self.t5_tokenizer, "text_encoder": text_encoder}
        others = {"transformer": transformer, "vae": vae, "scheduler": scheduler}
        return ModularParts(
            self.pipeline_class, **text, text_conditioner=self.conditioner(text_encoder.dtype), **others
        )


def _out_of_fp16(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
    """Starts the residual stream and its gates in float32, since the stream outgrows fp16."""
    if not runs_in_fp16(inputs[0]):
        return output
    return output.float() if isinstance(output, Tensor) else tuple(part.float() for part in output)
