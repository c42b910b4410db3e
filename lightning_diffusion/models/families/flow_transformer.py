"""What the rectified-flow transformers have in common.

Their latents are handled as a grid of tokens, (B, width, rows, columns), each of which covers 16×16 pixels.
"""

import inspect
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.models.contents import weight_files, weights_hash
from lightning_diffusion.models.encoders.text import Condition, tokenizer_identity
from lightning_diffusion.models.families.base import KEY, PretrainedFamily
from lightning_diffusion.models.families.text_encoder_file import (
    TEXT_ENCODER_KEY,
    read_text_encoder,
    text_encoder_weights,
)
from lightning_diffusion.models.families.transformer_file import transformer_tensors
from lightning_diffusion.models.lazy_weights import LazyWeights, folder_tensors
from lightning_diffusion.models.pretrained import architecture_of, load_pretrained, read_first, read_index
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE, flow_miniature
from lightning_diffusion.models.weight_source import weight_source
from lightning_diffusion.runtime.offloading import place_or_stream
from lightning_diffusion.runtime.ragged import LENGTHS, TEXT, padded, reference_name, unpadded

TEXT_LIMIT = 512

# What repacks add to a model's name, as in `z_image_turbo-Q8_0` and `krea2_turbo_int8_convrot`.
_NUMBER_FORMAT = re.compile(r"([-_.](bf16|f16|fp\d+|int8|q\d|[01kmsl]|e4m3fn|e5m2|scaled|mixed|convrot))+$")


class FlowTransformer(PretrainedFamily):
    denoiser_name = "transformer"

    key: ClassVar[str]  # how configuration names the family
    title: ClassVar[str]  # how messages name it
    transformer_class: ClassVar[str]
    pipeline_class: ClassVar[str]
    text_encoder_class: ClassVar[str]
    tokenizer_part: ClassVar[tuple[str, str]] = ("tokenizer", "AutoTokenizer")  # its subfolder and class
    published: ClassVar[str]  # the hub id
    # Any one of these begins a tensor's name in a single file of this family, and of no other.
    file_marks: ClassVar[tuple[str, ...]]

    # The lists of blocks that adapters go into by default, and the others.
    main_blocks: ClassVar[tuple[str, ...]] = ("transformer_blocks",)
    other_blocks: ClassVar[tuple[str, ...]] = ()
    # Pieces of the authors' names, which single files and LoRAs use, with diffusers'. Several are fused in order.
    native_names: ClassVar[Mapping[str, Sequence[str]]] = {}
    native_in_comfyui: ClassVar[bool] = False  # whether ComfyUI knows a LoRA's layers only by the authors' names
    # The layers, by the authors' names, whose two halves of the output diffusers has in the other order.
    swapped_halves: ClassVar[tuple[str, ...]] = ()
    # Pieces of the names of layers that are small or sensitive, and so are never quantised.
    unquantized: ClassVar[tuple[str, ...]] = ()

    edits: ClassVar[bool] = False  # whether it takes reference images
    sees_references: ClassVar[bool] = False  # whether its text encoder is shown them too
    stretches_references: ClassVar[bool] = False  # or else its pipeline only shrinks and crops them
    sizing_reference: ClassVar[int] = 0  # the reference whose size its pipeline gives the result

    side_multiple: ClassVar[int] = 16
    samples_posterior: ClassVar[bool] = False  # or else takes its mode
    pads_text: ClassVar[bool] = False  # whether a caption's embedding includes its padding
    noise_fold: ClassVar[int] = 1  # the side of the squares that the pipeline folds its noise into after drawing it
    # The default steps and guidance scale, where 1 means no guidance.
    usual_sampling: ClassVar[tuple[int, float]]
    distilled_steps: ClassVar[int] = 8
    # The names of the published distilled repositories and files, in lower case. Weights do not show it.
    distilled_names: ClassVar[tuple[str, ...]] = ()

    # A published LoRA under which the distilled model can be trained, as a Hub id and a file name.
    published_training_adapter: ClassVar[str | None] = None

    from_scratch: Mapping[str, Any] | None = None  # changes to the transformer's configuration, for new weights
    distilled: bool | None = None  # if the user has said
    own_text_encoder: str | None = None  # a file, a folder or a Hub id that replaces the pipeline's

    def __init__(self, name: str, source: str | None = None, file: Path | None = None) -> None:
        """Records where to load from. If `file` holds the transformer's weights, `source` has the other parts."""
        source = source or (flow_miniature(self.key, self.transformer_class) if name == MINIATURE else name)
        super().__init__(name, source)
        self.file, self.source_key = file, "model.base_pipeline" if file else KEY

    @property
    def is_miniature(self) -> bool:
        return self.name == MINIATURE

    @property
    def resolution(self) -> int:
        """The default image side in pixels. A miniature's is that of 8×8 latents."""
        return 4 * self.side_multiple if self.is_miniature else 1024

    # The transformer.

    def network_config(self) -> dict[str, Any]:
        config, _ = read_first(self._class().load_config, self.source, self.source_key, ["transformer"])
        if config.get("_class_name") != self.transformer_class or config.get("guidance_embeds"):
            name = self.source if self.file else self.name
            raise UserError(f"{self.source_key}={name} is not like {self.published}, which {self.key} needs.")
        return config

    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        self.network_config()
        return load_pretrained(self._class(), self.source, self.source_key, "transformer", dtype=dtype)

    def lazy_network(self, dtype: torch.dtype = torch.float32) -> tuple[Any, LazyWeights | None]:
        if self.from_scratch is None:
            return super().lazy_network(dtype)
        config, known = self.network_config(), inspect.signature(self._class()).parameters
        for key in self.from_scratch.keys() - known.keys():
            raise UserError(f"Unknown key model.from_scratch.{key}. {suggestion(key, known)}")
        build = partial(self._class().from_config, {**config, "_use_default_values": [], **self.from_scratch})
        network = weight_source().network(build, lambda: build)
        for name, weight in network.named_parameters():
            # As in DiT, the first prediction is zero. Padding tokens come without any values.
            if name.endswith("pad_token") or re.fullmatch(r"(proj_out|\w*final_layer\.(2-1\.)?linear)\.\w+", name):
                nn.init.zeros_(weight)
        return network, None

    def lazy_weights(self, dtype: torch.dtype) -> LazyWeights:
        build, origin = partial(self._class().from_config, self.network_config()), f"{KEY}={self.name}"
        if self.file is None:
            lazy = LazyWeights(build, dtype, partial(folder_tensors, self.source, KEY, "transformer"), origin)
        else:
            lazy = LazyWeights(build, dtype, partial(transformer_tensors, self.file, self.transformer_class), origin)
            lazy.check()
        if self._text_encoder_file:  # A wrong file is refused before any picture is encoded.
            self._text_encoder_weights(self._text_encoder_file, dtype).check()
        return lazy

    def weight_hashes(self, parts: Collection[str]) -> dict[str, Callable[[], str]]:
        hashes: dict[str, Callable[[], str]] = {}
        if not self.is_miniature:
            own = partial(weights_hash, str(self.file), KEY) if self.file else partial(self.hash_of, "transformer")
            if self.from_scratch is None:
                hashes[f"{KEY}/transformer"] = own
            hashes |= {f"{self.source_key}/{part}": partial(self.hash_of, part, self.source_key) for part in parts}
        if self.own_text_encoder:
            hashes.pop(f"{self.source_key}/text_encoder", None)
            hashes[f"{TEXT_ENCODER_KEY}/text_encoder"] = self.text_encoder_hash
        return hashes

    def _class(self) -> Any:
        import diffusers

        return getattr(diffusers, self.transformer_class)

    @staticmethod
    def token_width(config: Any) -> int:
        return config.in_channels

    def blocks(self, network: nn.Module) -> list[nn.Module]:
        lists = (network.get_submodule(name) for name in (*self.other_blocks, *self.main_blocks))
        return [block for blocks in lists for block in blocks.children()]

    def usual_targets(self, network: nn.Module) -> list[str]:
        """Returns the default adapter targets: the linear layers of the main blocks, except for modulation."""
        inside = tuple(f"{name}." for name in self.main_blocks)
        layers = (name for name, layer in network.named_modules() if isinstance(layer, nn.Linear))
        return [name for name in layers if name.startswith(inside) and "modulation" not in name]

    def unquantized_layers(self, network: nn.Module) -> list[nn.Module]:
        return [layer for name, layer in network.named_modules() if any(piece in name for piece in self.unquantized)]

    def native_name(self, layer: str) -> tuple[str, int]:
        """Returns the authors' name of a layer or tensor, and its index among those that they fuse into one."""
        name, place = f".{layer}.", 0
        for native, parts in self.native_names.items():
            for index, part in enumerate(parts):
                if f".{part}." in name:
                    name, place = name.replace(f".{part}.", f".{native}."), place + index
        return name[1:-1], place

    def native_state(self, network: nn.Module) -> dict[str, Tensor]:
        """Returns the network's tensors as a single file has them."""
        parts: dict[str, dict[int, Tensor]] = {}
        for name, tensor in network.state_dict().items():
            native, place = self.native_name(name)
            if native.rpartition(".")[0] in self.swapped_halves:
                tensor = tensor.roll(len(tensor) // 2, 0)
            parts.setdefault(native, {})[place] = tensor
        return {
            name: torch.cat([own[n] for n in sorted(own)]) if len(own) > 1 else own[0] for name, own in parts.items()
        }

    @staticmethod
    @abstractmethod
    def velocity(network: Any, x: Tensor, time: Tensor, texts: Sequence[Tensor]) -> Tensor:
        """Predicts the velocity ε − x₀ for grids of tokens, with pure noise at time 1. Each text is (tokens, width)."""

    def denoise(self, network: Any, x: Tensor, time: Tensor, condition: Condition) -> Tensor:
        return self.velocity(network, x, time, [text.float() for text in unpadded(condition)]).float()

    def batch_conditions(self, conditions: Sequence[Condition], device: torch.device) -> Condition:
        others = (name for name in conditions[0] if name not in (TEXT, LENGTHS, "sizes"))
        texts = padded([text for condition in conditions for text in unpadded(condition)])
        return {**texts, **{name: torch.cat([condition[name] for condition in conditions]) for name in others}}

    @property
    def editing_refusal(self) -> str | None:
        """The reason why this model cannot take reference images, if it cannot."""
        if self.edits:
            return None
        return f"{self.title} cannot take reference images. FLUX.2 klein and Qwen-Image 2.1 can."

    def initial_noise(self, seed: int, channels: int, rows: int, columns: int) -> Tensor:
        fold = self.noise_fold
        drawn = super().initial_noise(seed, channels // fold**2, rows * fold, columns * fold)
        return functional.pixel_unshuffle(drawn, fold)

    # Text.

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer or processor, in the form that the diffusers pipeline takes."""
        return self.read_tokenizer(*self.tokenizer_part)

    def read_tokenizer(self, subfolder: str, name: str) -> Any:
        import transformers

        load = getattr(transformers, name).from_pretrained
        if name == "AutoTokenizer":  # It would look for a model's config.json here, and offline fail for lack of one.
            load = partial(load, config=transformers.PreTrainedConfig())
        return read_first(load, self.source, self.source_key, [subfolder])[0]

    def caption_limit(self) -> tuple[Any, int | None]:
        """Returns the tokenizer, and where the pipeline truncates a caption, to within its template's few tokens."""
        return self.tokenizer, text_limit(self.tokenizer)

    def text_encoder(self, dtype: Any) -> Any:
        if file := self._text_encoder_file:
            return read_text_encoder(self._text_encoder_weights(file, torch.bfloat16 if dtype == "auto" else dtype))
        name, key, subfolder = self.source, self.source_key, "text_encoder"
        if self.own_text_encoder:
            name, key = self.own_text_encoder, TEXT_ENCODER_KEY
            subfolder = read_first(weight_files, name, key, [None, subfolder])[1] or ""
        return load_pretrained(self._text_encoder_class(), name, key, subfolder, dtype=dtype)

    def _text_encoder_class(self) -> Any:
        import transformers

        return getattr(transformers, self.text_encoder_class)

    @property
    def _text_encoder_file(self) -> Path | None:
        name = self.own_text_encoder
        return Path(name) if name and Path(name).is_file() else None

    def _text_encoder_weights(self, file: Path, dtype: torch.dtype) -> LazyWeights:
        build = architecture_of(self._text_encoder_class(), self.source, self.source_key, "text_encoder")
        return text_encoder_weights(file, build, dtype)

    def text_encoder_hash(self) -> str:
        if self.own_text_encoder:
            return weights_hash(self.own_text_encoder, TEXT_ENCODER_KEY, [None, "text_encoder"])
        return self.hash_of("text_encoder", self.source_key)

    @cached_property
    def text_identity(self) -> str:
        """A hash of all that decides a caption's embedding, which does not depend on where the files are."""
        tokenizer, limit = self.caption_limit()
        rules = tokenizer_identity(tokenizer), tokenizer.chat_template, limit
        return digest(self.key, self.text_encoder_hash(), *rules)

    @abstractmethod
    def encode_prompt(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor: ...

    def encode_instruction(
        self, pipeline: Any, prompt: str, references: Sequence[Image.Image], device: torch.device
    ) -> Condition:
        """Returns the embedding of a prompt beside its references, if the family `sees_references`."""
        raise NotImplementedError

    def text_pipeline(self, device: torch.device) -> Any:
        """Returns the diffusers pipeline with nothing but its text encoder, for `encode_prompt`."""
        dtype = "auto" if device.type == "cuda" else torch.float32
        return self.pipeline(place_or_stream(self.text_encoder(dtype), device))

    @staticmethod
    @abstractmethod
    def text_width(config: Any) -> int: ...

    # Time.

    @staticmethod
    @abstractmethod
    def training_shift(tokens: int) -> float:
        """Returns the μ of the logit-normal training times for an image of `tokens` tokens, as in musubi-tuner."""

    def sampling_shift(self, tokens: int, steps: int) -> float:
        """Returns the time shift μ that the pipeline gives its scheduler."""
        config = self.scheduler.config
        share = (tokens - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        return config.base_shift + share * (config.max_shift - config.base_shift)

    def sampling_times(self, tokens: int, steps: int) -> list[float]:
        """Returns the pipeline's sampling times, from 1 down to 0."""
        evenly = [1 - step / steps for step in range(steps)]
        stated = self.index.get("sample_sigmas") or ()
        self.scheduler.set_timesteps(
            sigmas=stated if len(stated) == steps else evenly, mu=self.sampling_shift(tokens, steps)
        )
        # Stretching a single step to a terminal time is 0/0.
        return self.scheduler.sigmas.tolist() if steps > 1 else [1.0, 0.0]

    def sampling_defaults(self) -> dict[str, Any]:
        usual = (20, 2.0) if self.is_miniature else self.usual_sampling
        steps, guidance = (self.distilled_steps, 1.0) if self.is_distilled else usual
        return {"steps": len(self.index.get("sample_sigmas") or ()) or steps, "guidance": guidance}

    @property
    def distillation(self) -> tuple[bool, str]:
        """Whether the base is distilled to a few unguided steps, and how that is known."""
        if self.from_scratch is not None:
            return False, "it is trained from scratch"
        if self.distilled is not None:
            return self.distilled, "model.distilled says so"
        name = Path(self.name).stem if Path(self.name).is_file() else Path(self.name).name
        if _NUMBER_FORMAT.sub("", name.lower()) in self.distilled_names:
            return True, "it has the name of a published distilled model"
        if self.index.get("is_distilled") is not None:
            return bool(self.index["is_distilled"]), "its pipeline says so"
        return False, "nothing says otherwise"

    @property
    def is_distilled(self) -> bool:
        return self.distillation[0]

    # The pipeline.

    @cached_property
    def index(self) -> dict[str, Any]:
        return read_index(self.source, self.source_key)

    @cached_property
    def scheduler(self) -> Any:
        from diffusers import FlowMatchEulerDiscreteScheduler

        with torch.device("cpu"):  # Its values are read even when the network is only being measured.
            load = FlowMatchEulerDiscreteScheduler.from_pretrained
            return read_first(load, self.source, self.source_key, ["scheduler"])[0]

    def pipeline(self, text_encoder: Any, transformer: Any = None, vae: Any = None, scheduler: Any = None) -> Any:
        import diffusers

        cls = getattr(diffusers, self.pipeline_class)
        options = {}
        with suppress(UserError):  # Encoding text works without an index, which a partial download lacks.
            options = {key: self.index[key] for key in cls._get_signature_keys(cls)[1] if key in self.index}
        return cls(scheduler, vae, text_encoder, self.tokenizer, transformer, **options)


def linear_shift(tokens: int, top: float, top_tokens: int) -> float:
    return 0.5 + (top - 0.5) * (tokens - 256) / (top_tokens - 256)


def text_limit(tokenizer: Any) -> int:
    return min(TEXT_LIMIT, tokenizer.model_max_length)


def references_of(condition: Condition) -> list[Tensor]:
    """Returns the token grids of a condition's reference images, in order."""
    return [condition[name] for name in takewhile(condition.__contains__, map(reference_name, count()))]


def as_sequence(x: Tensor) -> Tensor:
    """Flattens a grid of tokens to (B, tokens, width), row by row."""
    return x.flatten(2).transpose(1, 2)


def as_grid(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.transpose(1, 2).reshape(like.shape)


def rows_and_columns(x: Tensor) -> Tensor:
    """Returns each token's row and column as (tokens, 2), in float32 since bf16 cannot count past 256."""
    cells = torch.arange(x.shape[2] * x.shape[3], device=x.device)
    return torch.stack([cells // x.shape[3], cells % x.shape[3]], 1).float()


def runs_in_fp16(x: Tensor) -> bool:
    kind = x.device.type
    return (torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype) == torch.float16
