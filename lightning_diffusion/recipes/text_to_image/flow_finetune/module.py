"""Builds the parts of a flow transformer for `TextToImageModule`, which has the loss."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from lightning_diffusion.config.build import Fraction, TimeShift, checked
from lightning_diffusion.config.sections import Section
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.adapters.dropout import RankDropout
from lightning_diffusion.models.adapters.lora import LoKrShapes, target_endings
from lightning_diffusion.models.comfy_files import has_part, tensors_of
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.encoders.latent_codec import TOKEN_SIDE, LatentCodec, TokenAutoencoder
from lightning_diffusion.models.encoders.text import Condition
from lightning_diffusion.models.families.flow_text import FlowTextEncoder, flow_text_encoder
from lightning_diffusion.models.families.flow_transformer import FlowTransformer, references_of
from lightning_diffusion.models.families.registry import FamilyName, open_family
from lightning_diffusion.models.frozen_base import FrozenBase, refuse_without_adapter
from lightning_diffusion.models.packing import Quantization
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE
from lightning_diffusion.recipes.text_to_image import fine_tuning
from lightning_diffusion.recipes.text_to_image.flow_finetune import editing, files
from lightning_diffusion.recipes.text_to_image.flow_finetune.objective import ShiftedFlow, TimeDistribution
from lightning_diffusion.recipes.text_to_image.flow_finetune.sampling import FlowTextSampling, PreparedEdit
from lightning_diffusion.recipes.text_to_image.flow_finetune.training_adapter import KEY, WITHOUT, TrainingAdapter
from lightning_diffusion.recipes.text_to_image.module import TextToImageModule
from lightning_diffusion.runtime.ragged import reference_name
from lightning_diffusion.training.exporting import Exporters
from lightning_diffusion.training.importing import ForeignWeights, ImportedModel

log = logging.getLogger(__name__)

_BUNDLED = "bundled"  # stands for model.pretrained, wherever that file moves


class _Defaults(fine_tuning.FineTuningDefaults):
    def for_full_size(self, model: Section) -> list[str]:
        if model.pretrained == MINIATURE or model.get("from_scratch") is not None:
            return []
        family = open_family(model.pretrained, model.get("family"), model.get("base_pipeline"))
        return ["lora", "flow", "krea2"] if family.key == "krea2" else ["lora", "flow"]

    def for_method(self, model: Section, data: Section) -> list[str]:
        if model.get("from_scratch") is None:
            return super().for_method(model, data)
        return ["new_transformer"] if model.pretrained == MINIATURE else ["new_transformer", "new_real_transformer"]

    def for_files(self, model: Section) -> dict[str, Any]:
        path, settings = Path(model.pretrained), dict[str, Any]()
        if not path.is_file():
            return settings
        if model.adapter != "none" and any(one.is_quantized for one in tensors_of(path, "denoiser").values()):
            settings["quantize"] = "int8"  # In bf16 it would take twice the memory that its user expects.
        if not model.get("base_pipeline"):
            if has_part(path, "text_encoder", "embed_tokens"):
                settings["text_encoder"] = _BUNDLED
            if has_part(path, "vae", "encoder."):
                settings["autoencoder"] = _BUNDLED
        return settings


class FlowFinetuneModule(TextToImageModule):
    """Fine-tunes FLUX.2 klein, Z-Image, Krea 2, Qwen-Image 2.1 or Anima under a rectified flow.

    Args:
        pretrained: A Hub id, a diffusers folder, the transformer as a `.safetensors` or `.gguf` file, or `miniature`.
        family: `flux2`, `zimage`, `krea2`, `qwen21` or `anima`. It chooses the miniature, and is otherwise detected.
        base_pipeline: A Hub id or folder with what a single file lacks; by default the published one.
        distilled: Whether the base samples in a few unguided steps; by default its pipeline or its name tells.
        text_encoder: A file, folder or Hub id that replaces the pipeline's; `bundled` is an all-in-one file's own.
        autoencoder: The same for the VAE.
        from_scratch: Trains a new transformer with these changes to the base's configuration, such as
            `{num_layers: 4}`. Only the base's text encoder and VAE are then pretrained.
        adapter: `lora`, `dora` or `lokr`; `none` trains every weight of the transformer.
        rank: The adapter's rank. Its weight update is (alpha/rank)·B·A.
        alpha: The adapter's alpha; by default its rank.
        lokr_factor: The largest side of a LoKr's first factor; 8 by default, and -1 makes the two factors alike.
        lokr_shapes: The factors' shapes by the layers' name endings, as a LoKr in `init_from` sets it.
        dropout: The probability with which each step leaves out each rank component of a LoRA.
        targets: The name endings of the layers to adapt; by default the main blocks' linear layers, except modulation.
        half_precision_base: Keeps the frozen base in bf16, and computes in 16 bits whatever `trainer.precision` says.
        quantize: Stores the frozen base as `int8`, which also multiplies in int8, `int8_weights`, `fp8` or `nf4`.
        swap_blocks: How many blocks of the frozen base stay in host memory between their uses.
        mu: The shift of the training times towards the noise; by default the family's, for each image's size.
        time_distribution: How the training times are drawn before their shift: `logit_normal` or `uniform`.
        time_deviation: The standard deviation of the logit, for `logit_normal`.
        time_range: The interval to which the shifted times are scaled, within 0 (clean) and 1 (pure noise).
        training_adapter: A frozen LoRA that acts only in training: a file, or `<Hub id>/<file>`. A distilled base
            needs one, or else `none`.
        preservation_weight: The weight of output preservation, which keeps the base's predictions without the trigger.
        offset_noise: The strength of offset noise; 0.1 is usual.
        prior_loss_weight: The weight of the class images' loss in prior preservation.
    """

    sampling_type, defaults = FlowTextSampling, _Defaults()
    architecture_keys = ("family", "adapter", "rank", "alpha", "lokr_factor", "lokr_shapes", "targets", "from_scratch")
    free_keys = ("distilled", "half_precision_base", "quantize", "swap_blocks")
    derived_keys: ClassVar = {"pretrained": ("distilled",)}
    single_file_keys, unexported_keys = ("base_pipeline",), ("training_adapter",)
    takes_export_options, memory_savings = True, fine_tuning.MEMORY_SAVINGS

    family: FlowTransformer
    text: FlowTextEncoder

    def __init__(
        self,
        pretrained: str = MINIATURE,
        *,
        family: FamilyName | None = None,
        base_pipeline: str | None = None,
        distilled: bool | None = None,
        text_encoder: str | None = None,
        autoencoder: str | None = None,
        resolution: PositiveInt | None = None,
        adapter: Literal["none", "lora", "dora", "lokr"] = "lora",
        rank: PositiveInt = 32,
        alpha: PositiveFloat | None = None,
        targets: Annotated[Sequence[str], Field(min_length=1)] | None = None,
        half_precision_base: bool = False,
        quantize: Quantization = "none",
        swap_blocks: NonNegativeInt = 0,
        mu: TimeShift | None = None,
        offset_noise: NonNegativeFloat = 0.0,
        prior_loss_weight: NonNegativeFloat = 1.0,
        lokr_factor: fine_tuning.LoKrFactor | None = None,
        lokr_shapes: LoKrShapes | None = None,
        dropout: fine_tuning.Dropout = 0.0,
        time_distribution: TimeDistribution = "logit_normal",
        time_deviation: PositiveFloat = 1.0,
        time_range: tuple[Fraction, Fraction] = (0.0, 1.0),
        training_adapter: str | None = None,
        preservation_weight: NonNegativeFloat = 0.0,
        from_scratch: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        refuse_without_adapter(self.hparams.adapter, quantize, swap_blocks)
        self.family, self.adapter = open_family(pretrained, family, base_pipeline), fine_tuning.adapter_of(self.hparams)
        text_encoder, autoencoder = (pretrained if name == _BUNDLED else name for name in (text_encoder, autoencoder))
        self.family.distilled, self.family.own_text_encoder = distilled, text_encoder
        self.family.from_scratch = from_scratch
        if from_scratch is not None and (self.adapter or training_adapter not in (None, WITHOUT)):
            raise UserError("model.from_scratch trains every weight, so it takes no adapter.")
        self.hparams.update(family=self.family.key, resolution=resolution or self.family.resolution)
        self.objective = ShiftedFlow(self.family, mu, time_distribution, time_deviation, time_range)
        self.hparams.update(time_range=list(time_range))
        has_training_adapter = training_adapter and training_adapter != WITHOUT
        self.training_adapter = TrainingAdapter(str(training_adapter), self.family) if has_training_adapter else None
        self.half_base = half_precision_base and self.adapter is not None
        self.factor, self.side_multiple = TOKEN_SIDE, self.family.side_multiple

        self.model, lazy = self.family.lazy_network(torch.bfloat16 if self.half_base else torch.float32)
        self.channels = self.family.token_width(self.model.config)
        self.text = flow_text_encoder(self.family, self.family.text_width(self.model.config))
        self.text.stored_dtype = self.text_dtype("32-true")
        self.codec = self._codec(autoencoder)
        self.model.train().requires_grad_(True)
        if self.adapter:
            usual = target_endings(self.model, self.family.usual_targets(self.model))
            self.hparams.update(targets=list(targets or usual))
            self.adapter.add_to(self.model, self.hparams.targets, "model.targets")
            self.rank_dropout = RankDropout(self, dropout) if dropout else None
            exact = self.family.unquantized_layers(self.model)
            base = FrozenBase(self.model, list(self.blocks()), quantize, swap_blocks, lazy, exact)
            self.frozen_base = base.load_unless_postponed()
        elif targets:
            raise UserError("model.targets places adapters, so it needs one, such as model.adapter=lora.")
        elif lazy:
            lazy.fill()

    def _codec(self, name: str | None) -> LatentCodec:
        family = self.family
        if name:
            vae = TokenAutoencoder(name, like=family.source)
        else:
            vae = TokenAutoencoder(family.source, "vae", family.source_key)
        if vae.token_width != self.channels:
            raise UserError(f"{vae.origin} makes tokens of {vae.token_width} values, not {self.channels}.")
        return vae.codec(family.samples_posterior)

    def text_dtype(self, precision: str) -> torch.dtype:
        # Never fp16, in which a language model's hidden states overflow.
        return torch.float32 if precision == "32-true" and not self.half_base else torch.bfloat16

    def pretrained_parts(self) -> dict[str, Callable[[], str]]:
        hashes = fine_tuning.pipeline_hashes(self)
        if self.training_adapter and self.run.data is not None:
            hashes[f"{KEY}/LoRA"] = self.training_adapter.checked_hash
        return hashes

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.training_adapter:
            self.training_adapter.attach(self.model, torch.bfloat16 if self.half_base else torch.float32)

    def on_fit_start(self) -> None:
        fine_tuning.warn_of_high_learning_rate(self)

    def condition(self, tensors: Mapping[str, Any]) -> Condition:
        condition = super().condition(tensors)
        for name in map(reference_name, count()):
            if f"{name}.pixels" in condition:
                condition[name] = self._reference_latents(condition.pop(f"{name}.pixels"))
            elif f"{name}.moments" in condition:
                condition[name] = self.codec.mode_of(condition.pop(f"{name}.moments"))
            else:
                break
        return condition

    def _reference_latents(self, pixels: Tensor) -> Tensor:
        return self.codec.mode_of(cast(Autoencoder, self.codec.autoencoder).encode(pixels.to(self.device)))

    # Sampling.

    def sampling(self, **options: Any) -> FlowTextSampling:
        options = {**self.family.sampling_defaults(), **self.run.config.sample, **options}
        if options.get("reference"):
            given = FlowTextSampling(**checked(FlowTextSampling, options))
            sized = given.sized_by_reference(self.family, self.hparams.resolution)
            options.update(width=sized.width, height=sized.height)
        return super().sampling(**options)

    def generate_under(self, seeds: Sequence[int], cond: Condition, sampling: Any) -> Tensor:
        with self.training_adapter.turned_off() if self.training_adapter else nullcontext():
            return super().generate_under(seeds, cond, sampling)

    def cond(self, seeds: Sequence[int], sampling: Any) -> Condition:
        return self._beside_references([sampling.prompt_for(seed) for seed in seeds], sampling)

    def uncond(self, sampling: Any) -> Condition:
        """Returns the negative prompt's embedding with the references, which guidance keeps in both branches."""
        return self._beside_references([sampling.negative_prompt or ""], sampling)

    def _beside_references(self, prompts: Sequence[str], sampling: FlowTextSampling) -> Condition:
        references = sampling.reference_pixels(self.family, self.hparams.resolution)
        condition = self.text.embed_beside(prompts, references, self.device)
        for number, pixels in enumerate(references):
            latents = self._reference_latents(torch.from_numpy(pixels)[None])
            condition[reference_name(number)] = latents.expand(len(prompts), -1, -1, -1)
        return condition

    def sample_batch_size(self, sampling: Any) -> int:
        return max(1, super().sample_batch_size(sampling) // (1 + len(sampling.reference_files)))

    def prepare_sampling(self, samplings: Sequence[FlowTextSampling], device: torch.device) -> None:
        super().prepare_sampling(samplings, device)
        if not self.family.is_miniature:
            is_distilled, reason = self.family.distillation
            state, other = ("distilled", "false") if is_distilled else ("not distilled", "true")
            log.info("The base is taken as %s, since %s. model.distilled=%s changes that.", state, reason, other)
        if self.run.data is None:
            for sampling in samplings:
                sampling.require_edit()
        elif self.run.data.edits:
            samplings = [*samplings, *(edit.sampling for edit in editing.preview_edits(self.run.data, samplings[0]))]
        self.encode_prompts(samplings, device)

    def encode_prompts(self, samplings: Iterable[FlowTextSampling], device: torch.device) -> None:
        """Caches the embeddings that `samplings` need, so that the text encoder can leave before the network comes."""
        for sampling in samplings:
            references = sampling.reference_pixels(self.family, self.hparams.resolution)
            for text in dict.fromkeys(sampling.texts):
                self.text.embed_beside([text], references, device)
        self.text.unload()

    def preview(self, count: int, batch_size: int) -> Mapping[str, Any]:
        if not self.run.data.edits:
            return super().preview(count, batch_size)
        sample = self.run.config.sample
        prompted = self.prompted_previews(count, batch_size) if sample.get("prompts") or sample.get("reference") else {}
        return {**prompted, **editing.previews(self, count)}

    def rehearse_preview(self, count: int, largest: Batch) -> None:
        super().rehearse_preview(count, largest)
        if references := references_of(self.condition(largest.tensors)):
            pixels = [
                np.zeros((3, one.shape[2] * self.factor, one.shape[3] * self.factor), np.uint8) for one in references
            ]
            self.decode(self.generate([0], PreparedEdit.of(replace(self.sampling(), steps=1), pixels)))

    def own_scores(self, reference: Path | None, sampling: Any, device: torch.device) -> Callable[..., Any] | None:
        """Returns the function of the seeds that scores an editing model, in the place of a Fréchet distance."""
        if not sampling.reference_sizing:
            return None
        edits = list(editing.scored_edits(self, reference, sampling))
        self.encode_prompts((edit.sampling for edit in edits), device)
        return partial(editing.score, self, edits)

    def check_sampling(self) -> None:
        self.family.sampling_times(1, 2)  # It reads the scheduler.

    def write_adapter(self, out: Path) -> None:
        files.write_for_comfyui(self, out)

    def exporters(self) -> Exporters:
        return files.exporters(self)

    @classmethod
    def read_foreign(cls, path: Path, settings: Mapping[str, Any]) -> ForeignWeights | None:
        return files.read_foreign_lora(path, settings) if fine_tuning.is_foreign_lora(path) else None

    @classmethod
    def import_original(cls, source: Path, settings: Mapping[str, Any]) -> ImportedModel:
        return fine_tuning.import_lora(cls, source, settings)
