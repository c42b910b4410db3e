"""The base for recipes that fine-tune a pretrained text-to-image pipeline, whole or through adapters."""

import json
import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from torch import nn

from lightning_diffusion.config.build import checked
from lightning_diffusion.errors import UserError
from lightning_diffusion.export.weights_file import is_foreign_safetensors
from lightning_diffusion.models.adapters.lora import Adapter, merge_adapters
from lightning_diffusion.models.adapters.reading import ReadLora, lora_path
from lightning_diffusion.models.adapters.writing import ExportOptions
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.frozen_base import postponing_bases
from lightning_diffusion.models.pretrained import MINIATURES
from lightning_diffusion.recipes.text_to_image.module import TextToImageModule
from lightning_diffusion.training.module import ForeignWeights, ImportedModel

log = logging.getLogger(__name__)

Exporters = dict[str, Callable[[Path], None]]


class FineTuningModule(TextToImageModule):
    """`hparams` must also hold `pretrained` and the adapter's keys."""

    denoiser_name: ClassVar[str]  # in a pipeline
    text_parts: ClassVar[tuple[str, ...]] = ("text_encoder",)  # that a pipeline may have
    free_savings: ClassVar = {"half_precision_base": True}
    fits_by_bf16_weights = True
    single_file_keys = ("base_pipeline", "single_file_config")

    adapter: Adapter | None

    @classmethod
    @abstractmethod
    def read_lora_file(cls, path: Path, settings: Mapping[str, Any]) -> tuple[ReadLora, dict[str, Any]]:
        """For the base that `settings` name. Also gives the settings that choose the file's layers."""

    @classmethod
    def stated_settings(cls, notes: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, Any]:
        """What a LoRA's metadata says of how it was trained."""
        return {}

    @abstractmethod
    def formats(self, finish: ExportOptions) -> Exporters:
        """Those that other programs read."""

    @abstractmethod
    def base_notes(self) -> dict[str, str]:
        """The metadata that says what kind of model the base is."""

    def trained_networks(self) -> dict[str, nn.Module]:
        """By their names in a pipeline."""
        return {self.denoiser_name if name == "model" else name: network for name, network in self.named_children()}

    @classmethod
    def method_defaults(cls, config: Mapping[str, Any]) -> list[str]:
        model = config["model"]
        return ["whole_model"] if model["pretrained"] not in MINIATURES and model["adapter"] == "none" else []

    def toy_advice(self) -> str | None:
        return "Add model.pretrained=<hub id, folder or file>." if self.hparams["pretrained"] in MINIATURES else None

    def pretrained_parts(self) -> dict[str, Callable[[], str]]:
        parts = list(self.text_parts)
        if not self.hparams["autoencoder"]:
            return self.family.weight_hashes([*parts, "vae"])
        return {
            **self.family.weight_hashes(parts),
            "model.autoencoder/vae": cast(Autoencoder, self.autoencoder).weights_hash,
        }

    def on_fit_start(self) -> None:
        super().on_fit_start()
        rate = max(group.get("lr") or 0 for group in self.trainer.optimizers[0].param_groups)
        # Optimizers that find their own step size take a rate of about 1.
        if self.hparams["pretrained"] not in MINIATURES and 1e-3 < rate < 0.5:
            log.warning("optimizer.lr=%g can ruin a pretrained model. Usual rates are 1e-4 for LoRA, else 1e-5.", rate)

    # Other programs' files.

    @classmethod
    def read_foreign(cls, path: Path, settings: Mapping[str, Any]) -> ForeignWeights | None:
        if not is_foreign_safetensors(path := lora_path(path)):
            return None
        lora, layers = cls.read_lora_file(path, settings)
        adapter, weights = lora.adapter, {}
        for part, own in lora.weights.items():
            weights.update({f"{'model' if part == cls.denoiser_name else part}.{name}": t for name, t in own.items()})
        sizes = {"adapter": "dora" if adapter.dora else "lora", "rank": adapter.rank, "alpha": adapter.alpha}
        return ForeignWeights(path, {**sizes, **layers}, weights, cls.stated_settings(lora.notes, settings))

    @classmethod
    def import_original(cls, source: Path, settings: Mapping[str, Any]) -> ImportedModel:
        if not is_foreign_safetensors(lora_path(source)):
            raise UserError(f"source={source} is not a LoRA as a .safetensors file, in kohya's layout or diffusers'.")
        if "pretrained" not in settings:
            raise UserError(f"A LoRA needs its base. Add model.pretrained=<the model that {source.name} is for>.")
        foreign = cls.read_foreign(source, settings)
        assert foreign is not None
        with postponing_bases():
            module = cls(**checked(cls, foreign.completed(settings, settings.keys()), "model."))
        foreign.load_into(module)
        return ImportedModel(module, None, 0, {}, list(foreign.untyped(settings.keys())))

    def exporters(self, dtype: torch.dtype | None = None, metadata: bool = True) -> Exporters:
        """`dtype` is that of the written weights; None leaves them as they are."""
        finish = ExportOptions(dtype, self.file_notes() if metadata else {})
        formats = self.formats(finish)
        listed = " or ".join(f"format={name}" for name in formats)

        def write_own(out: Path) -> None:
            if not metadata:
                raise UserError(f"format=safetensors needs its metadata. With metadata=false, choose {listed}.")
            self.write_export(out, finish.cast(self.stored_state()))
            log.info("Only this program reads format=safetensors. Others read %s.", listed)

        return {"safetensors": write_own, **formats}

    def file_notes(self) -> dict[str, str]:
        """Under the names of kohya's scripts and of Stability AI's model specification. No local file is named."""
        name, side, learnt = self.hparams["pretrained"], self.hparams["resolution"], self.run.notes
        is_local = Path(name).is_absolute() or Path(name).exists()
        notes = {
            **({} if is_local else {"ss_sd_model_name": name}),
            "ss_resolution": f"({side}, {side})",
            "modelspec.resolution": f"{side}x{side}",
            "ss_steps": str(self.progress.step),
            **self.base_notes(),
        }
        if "examples" in learnt:
            notes["ss_num_train_images"] = str(learnt["examples"])
        if "tags" in learnt and self.run.export_captions:
            notes["ss_tag_frequency"] = json.dumps({"dataset": learnt["tags"]})
        return notes

    def merge(self, dtype: torch.dtype | None = None) -> None:
        """Merges in place, which spares a copy of the base and leaves this module fit only for sampling.

        A base that is held in bf16 is first widened, unless the result is to be in bf16 too.
        """
        self.check_pretrained_parts()
        for weight in self.parameters() if dtype in (torch.float16, torch.float32) else ():
            weight.data = weight.data.float()
        if self.frozen_base:
            self.frozen_base.load_whole()
        for network in self.trained_networks().values():
            merge_adapters(network)
