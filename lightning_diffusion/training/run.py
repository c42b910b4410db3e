"""What a module knows of the run that it belongs to."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from lightning_diffusion.config.build import build, public_name
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.config.trust import require_trust
from lightning_diffusion.data.history import History, SplitRecord, SplitRule
from lightning_diffusion.errors import UserError
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.optimization import OptimizerFactory

D = TypeVar("D", bound=DiffusionData)


@dataclass(frozen=True)
class ExportRequest:
    dtype: torch.dtype | None = None  # None leaves the weights as they are
    metadata: bool = True
    captions: bool = False  # whether exports hold the preview prompts and the captions' tags


@dataclass
class Run:
    """A run's configuration and metadata. The defaults are those of a module that is used from plain Python."""

    # Stored in checkpoints: the configuration, and the part of it that a resumed run must share.
    config: TrainConfig = field(default_factory=TrainConfig)
    identity: dict[str, Any] = field(default_factory=dict)
    make_optimizer: OptimizerFactory = field(
        default_factory=lambda: partial(torch.optim.AdamW, lr=1e-4, weight_decay=0.0, fused=True)
    )
    data: Any = None  # the recipe's data module, for previews
    notes: dict[str, Any] = field(default_factory=dict)  # about the data, for the metadata of exports
    optimizer_states: list[dict[str, Any]] | None = None  # another run's, to start with
    contents: dict[str, str] = field(default_factory=dict)  # the hashes of the pretrained parts
    split: SplitRecord | SplitRule | None = None  # of a stored run
    origin: Origin = field(default_factory=Origin)
    choices: dict[str, Any] = field(default_factory=dict)  # a command's, such as `lora_scale`, for samples' notes
    export: ExportRequest = ExportRequest()

    def config_of(self, module: Any) -> TrainConfig:
        """Returns the configuration to store, which is enough to build `module` again."""
        if self.config.model:
            return self.config
        model = {"_target_": public_name(type(module)), **module.hparams}
        return self.config.with_section("model", model).with_section("sample", {})

    def reopen_data(self, kind: type[D], **settings: Any) -> D:
        """Rebuilds the run's data module. Refuses changed data, whose held-out examples may have been trained on."""
        if self.config.data.class_path is None:
            raise UserError("This checkpoint does not record its data. Give reference=<other data>.")
        try:
            require_trust(self.config.data, "The run's data")
            data = build({**self.config.data, **settings}, kind, "data")
            data.reset(History(data.root, split=self.split))
            fingerprint = data.fingerprint()
        except UserError as error:
            raise UserError(f"The run's data cannot be read, so give reference=<other data>. {error}") from error
        if fingerprint != self.identity.get("data.root"):
            raise UserError(f"{data.root} has changed since training, so give reference=<other data>.")
        return data
