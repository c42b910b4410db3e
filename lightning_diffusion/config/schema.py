"""The keys of `train` and `plan`, each with its type, its default and its meaning."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, StrictBool

from lightning_diffusion.config.build import Fraction
from lightning_diffusion.config.sections import Section, Settings

StrategyName = Literal["auto", "ddp", "fsdp"]
MonitorMode = Literal["auto", "min", "max"]

# Marks a key that describes a launch or the configuration files. A resumed run does not take it from its checkpoint.
PER_LAUNCH = "per launch"
# Marks a key that only exists where a recipe or a config group has it.
FROM_FILES = "from files"


class Schedule(Settings):
    """A multiplier on the learning rate. It depends on how far the run is, so it has no state to lose."""

    shape: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after the warm-up: `constant`, `linear` or `cosine`."""
    warmup_steps: NonNegativeInt = 0
    """The steps over which the learning rate rises linearly."""
    total_steps: PositiveInt | None = None
    """Where the decay ends; by default at `trainer.max_steps`, or if that is -1, at `trainer.max_time`."""
    final_factor: Fraction = 0.0
    """The fraction of the learning rate that is left at the end."""
    cycles: PositiveInt = 1
    """How many times the decay runs; with more than one, as in cosine with restarts, each starts at the full rate."""

    @property
    def lacks_length(self) -> bool:
        return self.shape != "constant" and not self.total_steps

    def factor(self, updates: int, max_steps: int, time_spent: float | None = None) -> float:
        """Returns the multiplier for the update that follows `updates` earlier ones. The first is never zero.

        With `time_spent`, a share of the run's time, the decay follows that instead.
        """
        if updates < self.warmup_steps:
            return (updates + 1) / self.warmup_steps
        if self.shape == "constant":
            return 1.0
        steps_spent = (updates - self.warmup_steps) / max(1, (self.total_steps or max_steps) - self.warmup_steps)
        progress = min(1, steps_spent if time_spent is None else time_spent)
        if progress < 1:
            progress = progress * self.cycles % 1
        left = 1 - progress if self.shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.final_factor + (1 - self.final_factor) * left


class FSDPSettings(Settings):
    hybrid: bool = True
    """With `trainer.strategy=fsdp`, shards within each node and replicates across nodes; false shards over all."""
    cpu_offload: bool = False
    """Keeps the shards in host memory between their uses."""


class TrainerSettings(Settings):
    """The arguments of Lightning's Trainer that we act on ourselves. Any others are passed on."""

    model_config = ConfigDict(extra="allow")

    accelerator: Annotated[str, PER_LAUNCH] = "auto"
    """`cpu`, `cuda` or `mps`; `auto` takes a GPU if there is one."""
    devices: Annotated[Any, PER_LAUNCH] = 1
    """The devices on each node: a count, a list of GPUs, or `auto`."""
    num_nodes: Annotated[Any, PER_LAUNCH] = "auto"
    """The number of nodes; `auto` is as many as SLURM or torchrun has started."""
    strategy: Annotated[StrategyName, PER_LAUNCH] = "auto"
    """`ddp` or `fsdp`; `auto` is DDP on several devices."""
    precision: int | str = "auto"
    """`32`, `bf16-mixed`, `bf16-true`, `16-mixed` or `fp8`; `auto` is the fastest safe one for the hardware."""
    max_steps: Annotated[int, Field(ge=-1)] = 1000
    """The run's length in optimizer steps; -1 leaves it to `trainer.max_epochs` or `trainer.max_time`."""
    max_epochs: Annotated[int, Field(ge=-1)] | None = None
    """The run's length in passes over the data. It replaces a `max_steps` that you have not given."""
    accumulate_grad_batches: PositiveInt = 1
    """The batches on each device in one optimizer step."""
    gradient_clip_val: NonNegativeFloat | None = None
    """The limit on the gradient's norm."""
    limit_val_batches: Annotated[NonNegativeInt | Fraction, FROM_FILES] = 1.0
    log_every_n_steps: Annotated[PositiveInt | None, FROM_FILES] = None
    fast_dev_run: Annotated[bool | NonNegativeInt, FROM_FILES, PER_LAUNCH] = False
    logger: Annotated[bool, FROM_FILES] = True
    enable_checkpointing: Annotated[bool, FROM_FILES] = True
    enable_progress_bar: Annotated[bool, FROM_FILES] = True


class Assumed(Settings):
    """What `plan` assumes for an experiment that lacks its data or its base."""

    root: str | None = None  # the data.root that stands for the published data
    data: dict[str, Any] | None = None  # its shapes
    base: dict[str, Any] | None = None  # model.* keys, in the place of model.pretrained


class TrainConfig(Settings):
    """Train a model, or resume the run in run_dir.

      lightning-diffusion train recipe=maskdit data.root=photos optimizer.lr=3e-4 run_dir=runs/photos
      lightning-diffusion train experiment=flux2_klein_lora data.root=captioned
      lightning-diffusion train job.yaml trainer.max_steps=3000
      lightning-diffusion train run_dir=runs/photos
      lightning-diffusion train -m recipe=maskdit optimizer.lr=1e-4,3e-4 trainer.devices=8

    With a recipe or an experiment, --help also lists its model.*, data.* and sample.* keys. trainer.* takes any
    argument of Lightning's Trainer. --cfg prints a command's whole configuration, and --config-dir <folder> adds
    recipes and experiments of your own.
    """

    model_config = ConfigDict(extra="allow")  # A user's own keys, to which others refer. Composing refuses the rest.

    recipe: Annotated[str | None, PER_LAUNCH] = None
    """The kind of model. Alone, it trains a small one on built-in data."""
    experiment: Annotated[str | None, FROM_FILES] = None
    """A recipe with the settings of one full-size model."""
    run_dir: Annotated[Path, PER_LAUNCH] = Path("runs/${recipe}")
    """The run's folder. A command with the folder of an earlier run resumes it."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the order of the data, and all noise."""
    init_from: Path | None = None
    """A checkpoint, run folder, export or LoRA file whose weights start a new run."""
    init_optimizer: bool = False
    """Also takes the optimizer state of `init_from`. The step and the schedule still start again."""
    condition_dropout: Annotated[Fraction | None, FROM_FILES] = None
    """The fraction of examples trained without their class or caption, for classifier-free guidance."""
    save_every: NonNegativeInt = 1000
    """The optimizer steps between checkpoints; 0 saves only at the end."""
    save_every_epochs: PositiveInt | None = None
    """In its place, the epochs between checkpoints."""
    keep_checkpoints: PositiveInt | None = 3
    """How many of the newest checkpoints are kept; null keeps all."""
    sharded_checkpoints: bool = False
    """Makes each checkpoint a folder, to which every rank writes its own part."""
    save_in_background: bool = True
    """Writes checkpoints from a copy in host memory, if there is room for one."""
    keep_best: bool | NonNegativeInt = 0
    """How many of the best checkpoints, by `monitor`, are kept in `<run_dir>/best`."""
    monitor: str | None = None
    """The metric for `keep_best` and sweepers; by default `val/loss`, or else `train/loss`."""
    monitor_mode: MonitorMode = "auto"
    """Whether the `min` or the `max` is best; `auto` is `max` for PSNR and F1."""
    log_every: NonNegativeInt = 50
    """The optimizer steps between lines of the log."""
    eval_every: NonNegativeInt = 1000
    """The optimizer steps between validations and previews; 0 turns them off."""
    eval_every_epochs: PositiveInt | None = None
    """In its place, the epochs between them."""
    allow_changes: Annotated[list[str], PER_LAUNCH] = []
    """The keys that may differ from those of the checkpoint that is resumed."""
    trust: list[str] = []
    """The Python modules of other projects that a checkpoint may import."""
    compile: bool | str = False
    """`true`, `auto` (on a GPU that can), `reduce-overhead` (CUDA graphs), or a backend of `torch.compile`."""
    activation_checkpointing: StrictBool | Fraction = False
    """Saves memory by running each block's forward pass a second time. A fraction does so for that share of them."""
    fp16_loss_scale: PositiveFloat = 65536
    """Where the dynamic loss scale of `16-mixed` starts."""
    tf32: bool = True
    """Allows TF32 on the GPUs that have it."""
    stall_timeout: Annotated[NonNegativeFloat | None, PER_LAUNCH] = 600
    """The seconds without progress after which the job ends; 0 turns this off."""
    requeue: Annotated[bool, PER_LAUNCH] = True
    """Under SLURM, requeues the job after it has saved on a signal, and after a stall."""
    schedule: Schedule = Schedule()
    trainer: TrainerSettings = TrainerSettings()
    fsdp: Annotated[FSDPSettings, PER_LAUNCH] = FSDPSettings()

    # The arguments of classes.
    model: Annotated[Section, FROM_FILES] = Section()
    data: Annotated[Section, FROM_FILES] = Section()
    optimizer: Annotated[Section, FROM_FILES] = Section()
    callbacks: Annotated[dict[str, Section | None], FROM_FILES] = {}
    logger: Annotated[dict[str, Section | None] | None, FROM_FILES] = None
    sample: Section = Section()  # the sampling options of previews, and the defaults of `sample`

    # What the files of recipes and experiments say about themselves.
    required: Annotated[list[str], PER_LAUNCH] = []  # keys that must be given
    published_batch_size: PositiveInt | None = None  # of the paper, if a run should match it
    assumed: Annotated[Assumed, PER_LAUNCH] = Assumed()
    path_keys: Annotated[list[str], PER_LAUNCH] = []  # keys whose values arrive as typed: paths,
    text_keys: Annotated[list[str], PER_LAUNCH] = []  # text or null,
    free_text_keys: Annotated[list[str], PER_LAUNCH] = []  # or any text
    prepared_marker: Annotated[str | None, PER_LAUNCH] = None  # the file by which a recipe's prepared sets are known
    read_from_file: Annotated[list[str], FROM_FILES] = []  # the model.* keys that a LoRA in `init_from` decided

    def intervals(self, steps_for: Callable[[int], int]) -> tuple[int, int]:
        """Returns the steps between checkpoints and between evaluations. `steps_for` gives those of some epochs."""
        saving = steps_for(self.save_every_epochs) if self.save_every_epochs else self.save_every
        return saving, steps_for(self.eval_every_epochs) if self.eval_every_epochs else self.eval_every

    def with_section(self, name: str, settings: Mapping[str, Any]) -> Self:
        """Returns a copy in which `settings` are laid over those of the section `name`."""
        return self.model_copy(update={name: Section({**getattr(self, name), **settings})})


class PlanConfig(Settings):
    """Say what a `train` command will need on a GPU, without running it.

      lightning-diffusion plan experiment=sdxl_lora card=rtx3060
      lightning-diffusion plan job.yaml trainer.devices=8 card=rtx4090 fit=true out=plan.json

    It also takes all of train's keys. Without data.root, an experiment is planned for its published data.
    """

    card: str | None = None
    """`h100`, `rtx4090`, `rtx5060ti` and others, a size such as `16gb`, or `cpu`; by default this machine's device."""
    fit: bool = False
    """Finds the fastest settings that fit and keep the global batch, and prints the command."""
    out: Path | None = None
    """A JSON file for the plan, which is printed either way."""
