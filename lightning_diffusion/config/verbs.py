"""The keys of the verbs other than `train` and `plan`. Each class's docstring opens its verb's `--help`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveInt

from lightning_diffusion.config.build import Side
from lightning_diffusion.config.schema import FROM_FILES, PlanConfig, StrategyName, TrainConfig
from lightning_diffusion.config.sections import Section, Settings
from lightning_diffusion.config.seeds import Seeds

Weights = Literal["ema", "model"]

# Marks a key that the model's own sampling options check.
SAMPLING = "sampling"


class InferenceSettings(Settings):
    accelerator: str = "auto"
    """`cpu`, `cuda` or `mps`; `auto` takes a GPU if there is one."""
    devices: Any = 1
    """How many devices share the work."""
    precision: int | str = "auto"
    """`auto` is 16 bits on a GPU, and else 32."""
    # Accepted so that one set of flags serves every verb. Each rank holds the whole model.
    num_nodes: Annotated[Any, FROM_FILES] = "auto"
    strategy: Annotated[StrategyName, FROM_FILES] = "auto"


class ModelChoice(Settings):
    """The keys with which `sample`, `evaluate` and `export` load a trained model."""

    weights: Weights = "ema"
    """`ema` for the EMA of the weights, if the run has one, or `model`."""
    ema_length: float | None = None
    """Rebuilds an EMA over 0.01 to 0.28 of a run that had `callbacks.posthoc_ema.every`."""
    trust: list[str] = []
    """The Python modules of other projects that the checkpoint may import."""
    model: Section = Section()
    """Replaces stored settings, as in `model.pretrained=` for another base, or `model.autoencoder=`."""
    recipe_name: str | None = None  # if it is given, it must be the checkpoint's


class SamplingKeys(ModelChoice):
    model_config = ConfigDict(extra="allow")

    steps: Annotated[Any, SAMPLING] = None
    """The sampler's steps. Like the other sampling options, it defaults to the run's `sample.*` keys."""
    guidance: Annotated[Any, SAMPLING] = None
    """The scale of classifier-free guidance; 1 is none."""
    batch_size: PositiveInt | None = None
    """The images, or OsuFusion's windows, that each device samples at once; by default up to 64."""
    trainer: InferenceSettings = InferenceSettings()

    @property
    def options(self) -> dict[str, Any]:
        """The sampling options that were given."""
        fields = type(self).model_fields
        return {k: v for k, v in self if v is not None and (k not in fields or SAMPLING in fields[k].metadata)}


class SampleConfig(SamplingKeys):
    """Generate samples from a trained model.

      lightning-diffusion sample checkpoint=runs/maskdit out=samples seeds=0-63 class_idx=3
      lightning-diffusion sample checkpoint=runs/sd_finetune "prompt=the digit seven" seeds=0-15
      lightning-diffusion sample "checkpoint=runs/lora/checkpoints/step-*" lora_scale=0.7,1 prompts=prompts.txt
      lightning-diffusion sample checkpoint=runs/ultratex mesh=chair.glb reference=photo.png
      lightning-diffusion sample checkpoint=runs/osufusion audio=song.mp3 stars=5 seeds=0-2

    Each recipe has further sampling options. `train recipe=<name> --help` lists them, as sample.*.
    """

    checkpoint: Any
    """A run folder, a `.ckpt` file or an exported `.safetensors`; several, or a `*` pattern, make a comparison."""
    out: Path = Path("samples")
    """A folder, or for images an `.npz` file, which is a sample batch for ADM's evaluator."""
    seeds: Any = None
    """`7`, `0-63` or `1,5,10-12`, for one sample each; by default 0-3 for a prompt, 0-63 for classes, or else 0."""
    lora_scale: Any = None
    """The adapter's strength; several, as in `0.5,1`, make a comparison."""
    scores: Literal["auto"] | bool = "auto"
    """Scores a comparison's rows and recommends one; `auto` does so for several checkpoints of a fine-tuning run."""
    dinov2_model: str = "facebook/dinov2-small"
    """The Hub id or folder of the DINOv2 in whose features a comparison is scored."""
    decode: bool = True
    """With false, writes `.npy` arrays in the scale that the model trains on."""
    subdirs: bool = False
    """Makes a folder for every 1,000 seeds."""
    solver: Annotated[Any, SAMPLING] = None
    """`euler` or `dpmpp_2m`, and depending on the objective `heun`, `midpoint` or `ddim`."""
    guidance_rescale: Annotated[Any, SAMPLING] = None
    """How far the guided prediction is scaled back to the conditional one's deviation, from 0 to 1."""
    guidance_interval: Annotated[Any, SAMPLING] = None
    """The noise levels at which guidance applies: `[low,high]`, from 0 (clean) to 1 (pure noise)."""
    prompt: Annotated[Any, SAMPLING] = None
    """The text to draw; by default the seeds cycle through the run's preview prompts."""
    prompts: Annotated[Any, SAMPLING] = None
    """A text file, each line of which is drawn at every seed; or a list, with one for each seed in turn."""
    negative_prompt: Annotated[Any, SAMPLING] = None
    """The text that guidance steers away from."""
    class_idx: Annotated[Any, SAMPLING] = None
    """For MaskDiT, a number, a class name or `all`; by default each seed draws one."""
    mesh: Annotated[Any, SAMPLING] = None
    """For UltraTex, the mesh to paint."""
    reference: Annotated[Any, SAMPLING] = None
    """The image to edit, or several as in `[a.png,b.png]`; for UltraTex, an image of how the mesh should look."""
    audio: Annotated[Any, SAMPLING] = None
    """For OsuFusion, the song."""


class Scoring(Settings):
    features: Literal["auto", "inception", "dinov2"] = "auto"
    """`inception` (FID, sFID and others) or `dinov2`; `auto` is Inception if its weights can be had."""
    inception_weights: Path | None = None
    """A local copy of `weights-inception-2015-12-05-6726825d.pth`."""
    dinov2_model: str = "facebook/dinov2-large"
    """The Hub id or folder of DINOv2; by default the ViT-L/14 that papers use."""
    dinov2_size: PositiveInt = 224
    """The side to which images are resized for DINOv2."""
    max_reference: Annotated[int, Field(ge=2)] | None = 50_000
    """Takes a fixed random subset of a larger reference; null takes all of it."""
    metrics: dict[str, dict[str, Any]] | None = None
    """Further scores by name, each a torchmetrics `Metric` as `{_target_: …}`."""


class ReferenceSettings(Settings):
    resolution: Side | None = None
    """Crops `images` and `reference`; by default to the images' common size, or else 256."""
    skip_unreadable: bool = False
    """Lists unreadable images and goes on without them."""


class EvaluateConfig(SamplingKeys, Scoring):
    """Score a model's samples, or a folder of images, against real ones.

      lightning-diffusion evaluate checkpoint=runs/maskdit out=score.json
      lightning-diffusion evaluate images=samples reference=VIRTUAL_imagenet256_labeled.npz
      lightning-diffusion evaluate -m checkpoint=runs/maskdit guidance=1,1.5,2 out=guidance.json
      lightning-diffusion evaluate -m checkpoint=runs/ablation

    With checkpoint=, the sampling options of `sample` apply too. Recipes that make no images have scores of their own,
    on their held-out data or on reference=.
    """

    model_config = ConfigDict(extra="allow")

    checkpoint: Any = None
    """A run folder, a `.ckpt` file or an exported `.safetensors`; several, a `*` pattern or a sweep make a table."""
    images: Path | None = None
    """In its place, a folder of images or an `.npz` sample batch."""
    reference: Path | None = None
    """A dataset, or an `.npz` file of statistics or images; by default the checkpoint's training data."""
    out: Path | None = None
    """A JSON file for the result, which is printed either way. `-m` adds a table and a plot beside it."""
    seeds: Seeds | None = None
    """By default 0-499 for images, and otherwise 0. Published figures use 50,000."""
    save_statistics: Path | None = None
    """Writes the reference's statistics to this `.npz` file."""
    data: ReferenceSettings = ReferenceSettings()


class CompareConfig(Settings):
    """Turn runs into a table, curves and a page, with the mean and spread over seeds.

      lightning-diffusion compare runs/ablation out=report
      lightning-diffusion compare runs/baseline "runs/mine-*" scores.json "scores=[val/loss,eval/fid]"

    It also reads runs that are still training.
    """

    runs: str | list[str]
    """Run folders, sweep folders, `*` patterns and results of `evaluate`. They may be given without this key."""
    out: Path = Path("report")
    """The folder for `index.html`, the table as Markdown, CSV and LaTeX, and the curves as PNG and PDF."""
    scores: list[str] | None = None
    """The scores to show; by default every one."""


class ExportConfig(ModelChoice):
    """Write a model's weights for other tools.

      lightning-diffusion export checkpoint=runs/maskdit format=safetensors out=maskdit.safetensors

    Besides safetensors, the formats are:
      maskdit        diffusers, original
      latent_unet    diffusers
      sd_finetune    comfyui, diffusers, diffusers_lora, kohya, single_file
      flow_finetune  comfyui, diffusers, diffusers_lora, single_file
      ddpm_finetune  diffusers
      ultratex       diffusers_lora, original
      osufusion      merged, peft
    """

    checkpoint: Any
    """A run folder, a `.ckpt` file or an exported `.safetensors`; several, or a `*` pattern, export each."""
    out: Path
    """The file or folder to write. With several checkpoints, each one's name is added to it."""
    format: str | None = None
    """By default `comfyui` for a text-to-image adapter, and otherwise `safetensors`, which only this program reads."""
    dtype: Literal["fp16", "bf16", "fp32"] | None = None
    """For the fine-tuning recipes, `fp16`, `bf16` or `fp32`; by default as the weights are."""
    metadata: bool = True
    """For the fine-tuning recipes, false leaves out the base's Hub id, the resolution and the step."""
    captions: bool = False
    """Adds the preview prompts and the captions' tags to the metadata."""
    overwrite: bool = False
    """Replaces an earlier export."""


class ImportConfig(Settings):
    """Convert an original project's checkpoint, or another trainer's LoRA or configuration.

    lightning-diffusion import source=kohya.toml out=job.yaml
    lightning-diffusion import recipe=maskdit source=2000000.pt out=maskdit.ckpt
    lightning-diffusion import recipe=ddpm_finetune source=google/ddpm-cifar10-32 out=cifar10.ckpt
    lightning-diffusion import recipe=ultratex source=checkpoint-5000/dit_lora.safetensors out=lora.ckpt
    lightning-diffusion import recipe=sd_finetune source=a.safetensors model.pretrained=base.safetensors out=a.ckpt
    """

    recipe_name: str | None = None
    """The recipe that the weights are for."""
    source: Path
    """The other program's weights, a training TOML of kohya's scripts or musubi-tuner, or an ai-toolkit YAML."""
    out: Path
    """A `.ckpt` file, a run folder that `train` can resume, or for a configuration a `.yaml` job file."""
    overwrite: bool = False
    """Replaces an earlier `.ckpt` file or converted job file."""
    model: Section = Section()
    """What the weights cannot tell, such as `model.heads` and `model.decoder_heads`, or a LoRA's `model.pretrained`."""


class PrepareConfig(Settings):
    """Turn raw files into a training set. Run it again to finish an interrupted one.

    lightning-diffusion prepare recipe=maskdit source=photos out=latents data.resolution=256
    lightning-diffusion prepare recipe=latent_unet source=captioned out=encoded data.resolution=256
    lightning-diffusion prepare recipe=ultratex source=meshes out=assets data.resolution=512
    lightning-diffusion prepare recipe=osufusion source=Songs out=maps
    """

    recipe_name: str | None = None
    """The recipe that will train on the set."""
    source: Path
    """The raw files."""
    out: Path
    """The folder of the set."""
    model: Section = Section()
    """The encoders: `model.autoencoder` and `model.text_encoder`, or UltraTex's `model.backbone` and `pretrained`."""
    data: Section = Section()
    """`data.resolution`, `data.num_workers`, `data.flip`, `data.skip_unreadable` and others, by recipe."""
    trainer: InferenceSettings = InferenceSettings()


class CacheConfig(Settings):
    """List what the cache holds, or prune it.

      lightning-diffusion cache
      lightning-diffusion cache prune=true max_gb=50

    Whatever is deleted is made again when a run needs it. LIGHTNING_DIFFUSION_CACHE moves the cache.
    """

    prune: bool = False
    """Deletes entries: with neither of the keys below, those that have not been used for 30 days."""
    unused_days: NonNegativeFloat | None = None
    """Deletes what has not been used for so many days; 0 deletes everything."""
    max_gb: NonNegativeFloat | None = None
    """Deletes the least recently used entries until at most so much is left."""


VERBS: dict[str, type[Settings]] = {
    "train": TrainConfig,
    "plan": PlanConfig,
    "sample": SampleConfig,
    "prepare": PrepareConfig,
    "evaluate": EvaluateConfig,
    "compare": CompareConfig,
    "export": ExportConfig,
    "import": ImportConfig,
    "cache": CacheConfig,
}
TRAINING_VERBS = ("train", "plan")

_CALLBACKS = tuple(f"callbacks.{name}." for name in ("ema", "posthoc_ema", "validation", "previews", "fid"))
_OF_CLASSES = ("model.", "data.", "trainer.", "sample.", *_CALLBACKS)
# The beginnings of the keys that a verb's schema does not list, because a recipe's classes or Lightning define them.
OPEN_KEYS = {
    **dict.fromkeys(TRAINING_VERBS, _OF_CLASSES),
    **dict.fromkeys(("sample", "evaluate"), ("",)),
    **dict.fromkeys(("export", "import"), ("model.",)),
    "prepare": ("data.", "model."),
    **dict.fromkeys(("compare", "cache"), ()),
}
