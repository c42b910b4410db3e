"""UltraTex's transformer as a Lightning module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from lightning_diffusion.config.build import TimeShift
from lightning_diffusion.config.sections import Section
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.diffusion.flow import Flow, shifted
from lightning_diffusion.diffusion.guidance import Guide
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.adapters.lora import Adapter
from lightning_diffusion.models.adapters.writing import ExportOptions, write_diffusers_lora
from lightning_diffusion.models.contents import weights_hash
from lightning_diffusion.models.families.flow_transformer import FlowTransformer
from lightning_diffusion.models.families.registry import FAMILIES
from lightning_diffusion.models.frozen import Frozen
from lightning_diffusion.models.frozen_base import FrozenBase, refuse_without_adapter
from lightning_diffusion.models.lazy_weights import LazyWeights
from lightning_diffusion.models.packing import Quantization
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE
from lightning_diffusion.recipes.ultratex import fused_lora, published, texturing
from lightning_diffusion.recipes.ultratex.attention import PrefixCache
from lightning_diffusion.recipes.ultratex.backbones import BACKBONES, BackboneName
from lightning_diffusion.recipes.ultratex.backbones.base import Backbone, Conditions
from lightning_diffusion.recipes.ultratex.canvas import TOKEN_SIDE, Tokens, Views, gather
from lightning_diffusion.recipes.ultratex.data.assets import NORMALS, Asset
from lightning_diffusion.recipes.ultratex.data.examples import ViewSettings, tokens_in
from lightning_diffusion.recipes.ultratex.decoder.module import UltraTexDecoderModule, is_decoder_file, tuned_decoder
from lightning_diffusion.recipes.ultratex.prompts import Prompts
from lightning_diffusion.recipes.ultratex.sampling import UltraTexSampling
from lightning_diffusion.recipes.ultratex.stage import Stage, StageDefaults
from lightning_diffusion.sampling.files import SampleRequest
from lightning_diffusion.training.exporting import Exporters
from lightning_diffusion.training.importing import ImportedModel
from lightning_diffusion.training.module import MemorySavings
from lightning_diffusion.training.stored_models import StoredModel

_TRAINING_TIMES = 1000


class _Defaults(StageDefaults):
    def for_full_size(self, model: Section) -> list[str]:
        return [] if model.pretrained == MINIATURE else ["ultratex", "ultratex_lora"]

    def for_method(self, model: Section, data: Section) -> list[str]:
        return ["whole_model"] if model.pretrained != MINIATURE and model.adapter == "none" else []


class UltraTexModule(Stage):
    """Trains a flow transformer to paint six views of a mesh, by flow matching on their foreground tokens.

    Args:
        backbone: The family of the transformer: `qwen21`, `krea2` or `flux2`.
        pretrained: A Hub id, a diffusers folder, or `miniature`.
        autoencoder: A Hub id or folder that replaces the pipeline's VAE.
        decoder: A run or export of the decoder stage, or upstream's decoder file.
        text_cache: Upstream's file of text embeddings, in the place of the pipeline's text encoder.
        adapter: `lora`; `none` trains every weight.
        rank: The LoRA's rank.
        alpha: The LoRA's alpha; by default its rank.
        block_indices: The blocks that get a LoRA; by default all. FLUX.2's single-stream blocks come last.
        attention: `full`, or for `qwen21` also `block_causal`; by default the backbone's own.
        keep_ratio: The fraction of 64-token key blocks that each query block attends to; 1 is dense attention.
        ref_timestep_zero: For Krea 2, modulates the normals and the reference image with timestep 0.
        mu: The timestep shift; by default the backbone's, for the resolution.
        published_sampling: For FLUX.2, samples with upstream's inference shift. `import` sets it.
        half_precision_base: Keeps the frozen base in bf16, and computes in bf16 whatever `trainer.precision` says.
        long_asset_tokens: An asset with more tokens runs in chunks, and keeps its blocks' inputs in host memory.
        quantize: Stores the frozen base as `int8`, which also multiplies in int8, `int8_weights`, `fp8` or `nf4`.
        swap_blocks: How many blocks of the frozen base stay in host memory between their uses.
    """

    sampling_type, defaults = UltraTexSampling, _Defaults()
    architecture_keys = ("backbone", "adapter", "rank", "alpha", "block_indices")
    free_keys = ("decoder", "half_precision_base", "long_asset_tokens", "quantize", "swap_blocks")
    always_autocast = True
    memory_savings = MemorySavings(free={"half_precision_base": True}, slow={"long_asset_tokens": 8192})
    fixed_shapes = False

    model: Backbone
    prompts: Prompts

    def __init__(
        self,
        backbone: BackboneName = "qwen21",
        *,
        pretrained: str = MINIATURE,
        autoencoder: str | None = None,
        decoder: str | None = None,
        text_cache: str | None = None,
        resolution: PositiveInt = 64,
        adapter: Literal["none", "lora"] = "lora",
        rank: PositiveInt = 64,
        alpha: PositiveFloat | None = None,
        block_indices: Annotated[Sequence[NonNegativeInt], Field(min_length=1)] | None = None,
        attention: Literal["full", "block_causal"] | None = None,
        keep_ratio: Annotated[float, Field(gt=0, le=1)] = 0.2,
        ref_timestep_zero: bool = False,
        mu: TimeShift | None = None,
        published_sampling: bool = False,
        half_precision_base: bool = False,
        long_asset_tokens: PositiveInt = 49_152,
        quantize: Quantization = "none",
        swap_blocks: NonNegativeInt = 0,
    ) -> None:
        super().__init__(backbone, pretrained, autoencoder, resolution)
        self.save_hyperparameters(logger=False)
        kind, indices = BACKBONES[backbone], block_indices and sorted(set(block_indices))
        pattern = attention or kind.attentions[0]
        self.hparams.update(block_indices=indices, attention=pattern)
        if pattern not in kind.attentions:
            raise UserError(f"model.attention={attention} needs model.backbone=qwen21.")
        if ref_timestep_zero and backbone == "flux2":
            raise UserError("model.ref_timestep_zero is for krea2. qwen21 always has it, and flux2 never.")
        if indices and adapter == "none":
            raise UserError("model.block_indices places adapters, so it needs model.adapter=lora.")
        refuse_without_adapter(self.hparams.adapter, quantize, swap_blocks)

        self.grid = resolution // TOKEN_SIDE
        self.mu = kind.time_shift(self.grid**2) if mu is None else mu
        self.sampling_mu = kind.published_sampling_mu(self.grid) if published_sampling and mu is None else self.mu
        self.half_base = half_precision_base and adapter != "none"
        self.objective = Flow(draw_time=partial(_training_time, self.mu))
        self.decoder = Frozen(partial(tuned_decoder, Path(decoder), self.codec, backbone)) if decoder else None
        network, lazy = self._transformer(family := FAMILIES[backbone](pretrained))
        self.model = kind(network, pattern, keep_ratio, ref_timestep_zero, long_asset_tokens).train()
        self.prompts = Prompts(backbone, pretrained, text_cache, family.text_width(network.config))
        if indices and indices[-1] >= (count := len(self.model.blocks())):
            raise UserError(f"model.block_indices names block {indices[-1]}, but the model's are 0 to {count - 1}.")
        if lora := Adapter.of(self.hparams):
            targets = [name for names in self.model.adapted_modules(indices).values() for name in names]
            lora.add_to(self.model, [f"transformer.{name}" for name in targets])
            self.frozen_base = FrozenBase(
                self.model, list(self.blocks()), quantize, swap_blocks, lazy, family.unquantized_layers(network)
            ).load_unless_postponed()

    def _transformer(self, family: FlowTransformer) -> tuple[Any, LazyWeights | None]:
        width = family.network_config()["in_channels"]
        if self.codec.token_width != width:
            raise UserError(
                f"{self.codec.key}={self.codec.name} makes tokens of {self.codec.token_width} values, "
                f"and the transformer takes {width}."
            )
        dtype = torch.bfloat16 if self.half_base else torch.float32
        return family.lazy_network(dtype) if self.hparams.quantize != "none" else (family.network(dtype), None)

    def pretrained_parts(self) -> dict[str, Callable[[], str]]:
        # The text encoder is left out, since prepared embeddings spare its download.
        family = FAMILIES[self.hparams.backbone](self.hparams.pretrained)
        parts = {**super().pretrained_parts(), **family.weight_hashes([])}
        if cache := self.hparams.text_cache:
            parts["model.text_cache/embeddings"] = partial(weights_hash, cache, "model.text_cache")
        return parts

    def blocks(self) -> Iterable[nn.Module]:
        return self.model.blocks().values()

    def velocity(self, target: Tokens, time: Tensor, given: Conditions, cache: PrefixCache | None = None) -> Tensor:
        with torch.autocast(time.device.type, torch.bfloat16) if self.half_base else nullcontext():
            return self.model(target, time, given, cache).float()

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        return {"loss": torch.cat([self.example_loss(batch, place) for place in range(len(batch.keys))])}

    def example_loss(self, batch: Batch, place: int) -> Tensor:
        roles = ("target", "normals", "reference")
        target, normals, reference = (tokens_in(batch, place, role, self.codec) for role in roles)
        given = Conditions(batch[f"{place}/text"], normals, reference, self.grid)
        return self.objective.loss(
            lambda x, time: self.velocity(Tokens(x[0], target.cells), time, given)[None],
            target.values[None],
            ExampleRandom(batch.keys[place : place + 1]),
        )

    # Sampling.

    def sampling(self, **options: Any) -> UltraTexSampling:
        self.objective.check(sampling := super().sampling(**options))
        return sampling

    @torch.no_grad()
    def generate(self, normals: Views, reference: Views, seed: int, sampling: UltraTexSampling) -> Tensor:
        """Samples the canvas of tokens, (width, 2g, 3g). The normals' mask says where the object is."""

        def kept(views: Views) -> Tokens:
            cells = views.cells if sampling.drop_background else torch.arange(views.mask.numel())
            placed = Views(views.pixels.to(self.device), views.mask.to(self.device))
            return self.codec.tokens(placed, cells.to(self.device), condition=True)

        shape, look = kept(normals), kept(reference)
        cached = sampling.cache_prefix and self.model.attention == "block_causal"
        ratio = self.model.keep_ratio if sampling.cached_attention == "sparse" else 1.0
        prompts = [sampling.prompt or ""]
        if sampling.guidance != 1:
            prompts.append(sampling.negative_prompt)
        branches = [
            (
                Conditions(self.prompts.embed(prompt, self.device), shape, look, self.grid),
                PrefixCache(ratio) if cached else None,
            )
            for prompt in prompts
        ]

        def network(x: Tensor, time: Tensor, guide: Guide | None) -> Tensor:
            found = [
                self.velocity(Tokens(x[0], shape.cells), time, *one)[None] for one in branches[: 2 if guide else 1]
            ]
            return guide(*found) if guide else found[0]

        random = ExampleRandom.for_seeds([seed], self.device)
        noise = gather(random.normal("noise", shape.values.shape[1], 2 * self.grid, 3 * self.grid)[0], shape.cells)
        options = replace(sampling, mu=self.sampling_mu if sampling.mu is None else sampling.mu)
        values = self.objective.sample(network, noise.values[None], options)[0]
        return self.codec.compose(Tokens(values, shape.cells), self.side)

    def decode(self, canvas: Tensor, normals: Views) -> Tensor:
        return self.codec.pixels(canvas, normals.foreground, self.decoder)

    def prepare_sampling(self, samplings: Sequence[UltraTexSampling], device: torch.device) -> None:
        for sampling in samplings:
            if sampling.prompt is not None or sampling.mesh:  # Otherwise each asset has its own.
                negative = [sampling.negative_prompt] if sampling.guidance != 1 else []
                self.prompts.places([sampling.prompt or "", *negative], device, for_sampling=True)

    def check_sampling(self) -> None:
        if self.decoder:
            self.decoder.on(self.device)
        if (sampling := self.sampling()).guidance != 1:
            self.prompts.places([sampling.negative_prompt], self.device, for_sampling=True)

    def views_of(self, asset: Asset, framing: ViewSettings, seed: int, sampling: UltraTexSampling) -> Tensor:
        degrade = sampling.degrades(framing.degrade)
        normals, reference = asset.views(NORMALS, self.side), asset.reference(0, self.side, degrade)
        sampling = sampling if sampling.prompt is not None else replace(sampling, prompt=asset.prompt)
        return self.decode(self.generate(normals, reference, seed, sampling), normals)

    def rehearse_preview(self, count: int, largest: Batch) -> None:
        def views(role: str, number: int) -> Views:
            mask = torch.arange(number * self.grid**2) < len(largest[f"0/{role}/cells"])
            pixels = torch.zeros((), dtype=torch.uint8).expand(number, 4, self.side, self.side)
            return Views(pixels, mask.view(number, self.grid, self.grid))

        normals, sampling = views("normals", 6), replace(self.sampling(), steps=2, solver="euler", prompt="")
        sampling = texturing.without_idle_guidance(sampling, [""])
        self.decode(self.generate(normals, views("reference", 1), 0, sampling), normals)

    def longest_whole_asset(self) -> int | None:
        return self.model.long_tokens - len(self.prompts.embed("", torch.device("cpu")))

    def sampling_for(self, assets: Sequence[Asset]) -> UltraTexSampling:
        return texturing.without_idle_guidance(self.sampling(), [asset.prompt for asset in assets])

    def write_samples(self, request: SampleRequest, sampling: UltraTexSampling) -> None:
        data = self.run.config.data
        degrade = sampling.degrades(data.get("degrade", False))
        texturing.write_samples(self, request, sampling, ViewSettings(self.side, data.get("target", "albedo"), degrade))

    def baselines(
        self,
        framing: ViewSettings,
        known: Sequence[Asset],
        assets: Sequence[Asset],
        seeds: Sequence[int],
        sampling: UltraTexSampling,
    ) -> dict[str, float]:
        """Returns two baseline PSNRs: with the next asset's reference image, and of the dataset's mean colour."""
        others = dict(zip(assets, [*assets[1:], assets[0]], strict=True))
        views = (asset.views(framing.target, self.side) for asset in known)
        sums, counts = zip(
            *(((v.pixels[:, :3] * v.foreground).sum((0, 2, 3)), v.foreground.sum()) for v in views), strict=True
        )
        mean = (torch.stack(sums).sum(0) / sum(counts)).round().byte()[None, :, None, None]

        def misled(asset: Asset, seed: int) -> Tensor:
            return self.views_of(replace(asset, picture=others[asset].references()[0]), framing, seed, sampling)

        return {
            **({"psnr_other_reference": self.mean_psnr(misled, assets, seeds, framing)} if len(assets) > 1 else {}),
            "psnr_mean_colour": self.mean_psnr(lambda *_: mean, assets, seeds[:1], framing),
        }

    # Other tools' files.

    def exporters(self) -> Exporters:
        if self.hparams.adapter == "none":
            return super().exporters()
        networks = {"transformer": self.model.transformer}
        notes = fused_lora.file_notes(self.hparams, self.run.config.data.get("target", "albedo"))
        diffusers = partial(
            write_diffusers_lora, networks, lambda part, layer: layer, options=ExportOptions(notes=notes)
        )
        return {
            **super().exporters(),
            "original": lambda out: fused_lora.write_original(self.model, self.hparams, notes, out),
            "diffusers_lora": diffusers,
        }

    @classmethod
    def import_original(cls, source: Path, settings: Mapping[str, Any]) -> ImportedModel:
        if is_decoder_file(source):
            return UltraTexDecoderModule.import_original(source, settings)
        return fused_lora.import_lora(cls, source, settings)

    @classmethod
    def read_published(cls, name: Path, settings: Mapping[str, Any]) -> StoredModel | None:
        return published.read_published(cls, name, settings)


def _training_time(mu: float, random: ExampleRandom) -> Tensor:
    return shifted((random.uniform("time") * _TRAINING_TIMES).floor() / (_TRAINING_TIMES - 1), mu)
