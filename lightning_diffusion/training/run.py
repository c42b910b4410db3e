"""What a module knows of the run that it belongs to."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from lightning_diffusion.config.build import build, checked
from lightning_diffusion.config.compose import Config
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.trust import require_trust
from lightning_diffusion.data.history import History, SplitRecord, SplitRule
from lightning_diffusion.errors import UserError
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.optimization import OptimizerFactory, Schedule, optimizer_factory

D = TypeVar("D", bound=DiffusionData)


@dataclass
class Run:
    """The defaults are those of a module that is used from plain Python."""

    # Stored in checkpoints: the configuration, and the part of it that a resumed run must share.
    config: Config = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)
    make_optimizer: OptimizerFactory = field(
        default_factory=lambda: partial(torch.optim.AdamW, lr=1e-4, weight_decay=0.0, fused=True)
    )
    schedule: Schedule = field(default_factory=Schedule)
    data: Any = None  # the recipe's data module, for previews
    notes: dict[str, Any] = field(default_factory=dict)  # about the data, for the metadata of exports
    optimizer_states: list[dict[str, Any]] | None = None  # another run's, to start with
    contents: dict[str, str] = field(default_factory=dict)  # the hashes of the pretrained parts
    split: SplitRecord | SplitRule | None = None  # of a stored run
    origin: Origin = field(default_factory=Origin)
    choices: dict[str, Any] = field(default_factory=dict)  # a command's, such as `lora_scale`, for samples' notes
    export_captions: bool = False  # whether exports hold the preview prompts and the captions' tags

    @classmethod
    def of(cls, config: Config, data: DiffusionData | None = None) -> "Run":
        schedule = Schedule(**checked(Schedule, config["schedule"], "schedule."))
        return cls(config, make_optimizer=optimizer_factory(config["optimizer"]), schedule=schedule, data=data)

    @property
    def sampling(self) -> dict[str, Any]:
        """The defaults of the sampling options."""
        return self.config.get("sample") or {}

    def reopen_data(self, kind: type[D], **settings: Any) -> D:
        """The data that was trained on. If that has changed, what it now holds out may have been seen."""
        if "_target_" not in self.config.get("data", {}):
            raise UserError("This checkpoint does not record its data. Give reference=<other data>.")
        try:
            require_trust(self.config["data"], "The run's data")
            data = build({**self.config["data"], **settings}, kind, "data")
            data.reset(History(data.root, split=self.split))
            fingerprint = data.fingerprint()
        except UserError as error:
            raise UserError(f"The run's data cannot be read, so give reference=<other data>. {error}") from error
        if fingerprint != self.identity.get("data.root"):
            raise UserError(f"{data.root} has changed since training, so give reference=<other data>.")
        return data
