"""MaskDiT as a Lightning module."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from lightning_diffusion.callbacks.ema import find_ema
from lightning_diffusion.config.build import Fraction, build
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.diffusion.edm import EDM
from lightning_diffusion.diffusion.flow import Flow
from lightning_diffusion.diffusion.guidance import per_example
from lightning_diffusion.diffusion.learnt_variance import LearntVarianceDDPM
from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.files.images import from_pixels, to_pixels
from lightning_diffusion.models.contents import weights_hash
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.encoders.latent_codec import LatentCodec
from lightning_diffusion.models.frozen import Frozen
from lightning_diffusion.recipes.maskdit import few_step, idle_options, original, public_dit
from lightning_diffusion.recipes.maskdit.alignment import Projector, Teacher, aligned_block, alignment_loss
from lightning_diffusion.recipes.maskdit.architecture import SIZE_KEYS, Architecture, preset_numbers
from lightning_diffusion.recipes.maskdit.conditioning import Conditioning
from lightning_diffusion.recipes.maskdit.convnet import ConvNet
from lightning_diffusion.recipes.maskdit.defaults import MaskDiTDefaults
from lightning_diffusion.recipes.maskdit.diffusers_export import write_pipeline
from lightning_diffusion.recipes.maskdit.loss import masked_loss
from lightning_diffusion.recipes.maskdit.masking import MaskSchedule, check_ratios, kept_tokens, scheduled_ratio
from lightning_diffusion.recipes.maskdit.network import MaskDiT, Observer
from lightning_diffusion.recipes.maskdit.objectives import objective_of
from lightning_diffusion.recipes.maskdit.own_network import offers, own_network
from lightning_diffusion.recipes.maskdit.routing import Route, route_span
from lightning_diffusion.recipes.maskdit.sampling import NULL_CLASS, MaskDiTSampling, guidable
from lightning_diffusion.training.exporting import Exporters, write_export
from lightning_diffusion.training.image_module import ImageModule
from lightning_diffusion.training.importing import ImportedModel
from lightning_diffusion.training.stepping import total_steps
from lightning_diffusion.training.stored_models import load_part
from lightning_diffusion.training.weights import evaluating, stored_state

MaskRatio = Annotated[float, Field(ge=0, lt=1)]

_REPA_TEACHER, _RESNET = "facebook/dinov2-base", "microsoft/resnet-18"
_SHAPE_KEYS = tuple(field.name for field in fields(Architecture) if field.name != "mask_token")


class MaskDiTModule(ImageModule):
    """Trains a class-conditional diffusion transformer on a random part of each image's patches (Zheng et al., 2024).

    Args:
        channels: The channels of the images or latents; detected from the data.
        resolution: The side of what the network sees, in pixels or latents; detected from the data.
        classes: The number of classes, or 0; detected from the data.
        network: Another network in the place of the transformer, as `{_target_: …}`.
        preset: `tiny`, or `DiT-S/2` to `DiT-H/8`. It fills the sizes that are left at null.
        patch: The side of a patch.
        width: The encoder's channels.
        depth: The encoder's blocks.
        heads: The encoder's attention heads.
        decoder_width: The decoder's channels.
        decoder_depth: The decoder's blocks.
        decoder_heads: The decoder's attention heads.
        use_decoder: Whether a light decoder restores the masked patches; without one it is a plain DiT.
        pad_cls_token: Adds a class token to the encoder's sequence.
        direct_cls_token: Passes that token on to the decoder.
        rms_norm: Uses RMSNorm instead of LayerNorm.
        swiglu: Uses a SwiGLU feed-forward layer.
        rope: Adds two-dimensional rotary position embeddings.
        qk_norm: Normalises queries and keys.
        mix_ffn: Adds a depthwise 3×3 convolution to the feed-forward layer.
        conditioning: A `Conditioning` of your own, as `{_target_: …}`, beside the time and the class.
        objective: `edm`, `flow` for flow matching, `ddpm`, or an `Objective` of your own as `{_target_: …}`.
        learn_variance: With `ddpm`, also predicts the variance of each step, as DiT does.
        time_distribution: With `flow`, how the training times are drawn: `logit_normal`, or `uniform` as in SiT.
        prediction: With `flow`, `clean` predicts the image instead of the `velocity`, which large patches need.
        noise_mean: The mean of ln σ in training; by default the objective's.
        noise_std: The standard deviation of ln σ in training; by default the objective's.
        mask_ratio: The fraction of patches dropped in training; 0.5 by default, or 0 for a network that cannot mask.
        mask_ratio_min: The lowest ratio of a mask schedule.
        mask_schedule: How the mask ratio changes during training.
        mask_steps: The length of the mask schedule; by default `trainer.max_steps`.
        mae_loss_coef: The weight of the reconstruction loss on the masked patches.
        route_ratio: The fraction of tokens that skip the middle blocks, as in TREAD.
        route_start: The first block that routed tokens skip.
        route_end: The last block that routed tokens skip.
        repa_weight: The weight of REPA's alignment loss; 0 turns it off.
        repa_teacher: The DINOv2 Hub id or folder whose features REPA aligns with.
        repa_block: The block whose output REPA aligns.
        repa_hidden: The width of REPA's projector.
        repa_width: The width of the teacher's features; detected from the teacher.
        internal_weight: The weight of an early output layer's loss; 0.5 makes `internal_guidance` possible.
        internal_block: The block that feeds the early output layer.
        few_steps: Post-trains the flow model of `init_from` to sample in this many steps; see docs/few-step.md.
        few_step_features: The ResNet, by Hub id or folder, in whose features that stage compares images.
        label_dropout: The fraction of examples trained without their class, for classifier-free guidance.
        label_init: The standard deviation of the class embeddings at the start.
        autoencoder: The Hub id or folder that decodes latents; by default the one that encoded the data.
    """

    sampling_type, defaults = MaskDiTSampling, MaskDiTDefaults()
    architecture_keys = (*_SHAPE_KEYS, "objective", "prediction", "network")
    training_only = ("projector.", "model.early_layer.", "model.early_head.")
    free_keys = ("preset", "autoencoder", "class_names")
    derived_keys: ClassVar = {"preset": ("patch", *SIZE_KEYS)}
    logged_terms, batch_names = ("dsm", "mae", "repa", "internal", "mask_ratio"), ("pixels", "labels")
    always_autocast = True
    fp8_excluded = ("adaLN",)  # With one row per example, fp8 is no faster and would blur the noise level.

    model: Any

    def __init__(
        self,
        channels: PositiveInt,
        resolution: PositiveInt,
        classes: NonNegativeInt,
        *,
        network: dict[str, Any] | None = None,
        preset: str = "tiny",
        patch: PositiveInt | None = None,
        width: PositiveInt | None = None,
        depth: PositiveInt | None = None,
        heads: PositiveInt | None = None,
        decoder_width: PositiveInt | None = None,
        decoder_depth: PositiveInt | None = None,
        decoder_heads: PositiveInt | None = None,
        use_decoder: bool = True,
        pad_cls_token: bool = False,
        direct_cls_token: bool = False,
        rms_norm: bool = False,
        swiglu: bool = False,
        rope: bool = False,
        qk_norm: bool = False,
        mix_ffn: bool = False,
        objective: Literal["edm", "flow", "ddpm"] | dict[str, Any] = "edm",
        prediction: Literal["velocity", "clean"] = "velocity",
        noise_mean: Annotated[float, Field(ge=-5, le=5)] | None = None,
        noise_std: Annotated[PositiveFloat, Field(le=3)] | None = None,
        mask_ratio: MaskRatio | None = None,
        mask_ratio_min: MaskRatio = 0.0,
        mask_schedule: MaskSchedule = "constant",
        mask_steps: PositiveInt | None = None,
        mae_loss_coef: NonNegativeFloat = 0.1,
        route_ratio: MaskRatio = 0.0,
        route_start: NonNegativeInt | None = None,
        route_end: NonNegativeInt | None = None,
        repa_weight: NonNegativeFloat = 0.0,
        repa_teacher: str = _REPA_TEACHER,
        repa_block: NonNegativeInt | None = None,
        repa_hidden: PositiveInt = 2048,
        repa_width: PositiveInt | None = None,
        internal_weight: NonNegativeFloat = 0.0,
        internal_block: NonNegativeInt | None = None,
        few_steps: Annotated[PositiveInt, Field(le=8)] | None = None,
        few_step_features: str = _RESNET,
        label_dropout: Fraction = 0.1,
        label_init: NonNegativeFloat = 0.02,
        class_names: list[str] | None = None,
        autoencoder: str | None = None,
        latent_scale: Sequence[float] = (0.18215,),
        latent_shift: Sequence[float] = (0.0,),
        conditioning: dict[str, Any] | None = None,
        learn_variance: bool = False,
        time_distribution: Literal["logit_normal", "uniform"] = "logit_normal",
        diffusers_frequencies: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        settings = self.hparams
        numbers = {key: settings[key] or value for key, value in preset_numbers(preset, resolution).items()}
        own = own_network(settings) if network else None
        if own is None:  # The numbers are stored, so that a checkpoint does not depend on what a preset means later.
            settings.update(numbers)
        elif resolution % numbers["patch"] and not patch:
            numbers["patch"] = 1
        if mask_ratio is None:
            can_mask = objective in ("edm", "flow") and not few_steps and (own is None or offers(own, "mask_ratio"))
            settings.mask_ratio = mask_ratio = 0.5 if can_mask else 0.0
        if few_steps:
            few_step.refuse_denoising_settings(settings)
            self.architecture_keys = tuple(key for key in self.architecture_keys if key != "internal_block")
        if internal_weight and internal_block is None and own is None:  # The paper's is the 8th of 28.
            settings.internal_block = max(0, round(numbers["depth"] * 2 / 7) - 1)
        elif internal_block is not None and not internal_weight:
            raise UserError("model.internal_block needs a model.internal_weight above 0, such as 0.5.")
        settings.update(latent_scale=list(latent_scale), latent_shift=list(latent_shift))
        sizes = {key: numbers.get(key, settings[key]) for key in _SHAPE_KEYS}
        self.shape = shape = Architecture(**sizes, mask_token=mae_loss_coef > 0)
        check_ratios(shape.tokens, {"mask_ratio": max(mask_ratio, mask_ratio_min), "route_ratio": route_ratio})
        self.span = route_span(shape.depth, route_start, route_end) if route_ratio else None
        self.objective: Any = objective_of(settings)
        if isinstance(objective, dict):  # It may start from a run under any other.
            self.architecture_keys = tuple(key for key in self.architecture_keys if key != "objective")
        if own is not None and (conditioning or learn_variance):
            raise UserError("model.conditioning and model.learn_variance are for the built-in transformer.")
        if conditioning and few_steps:
            raise UserError("model.few_steps compares whole classes, and cannot take model.conditioning.")
        self.model = MaskDiT(shape, label_init) if own is None else own
        sizes = {key: settings[key] for key in ("channels", "resolution", "classes", "width")}
        self.conditioning = build(conditioning, Conditioning, "model.conditioning", sizes) if conditioning else None
        self.teacher = Teacher(repa_teacher, repa_width) if repa_weight else None
        if self.teacher:
            settings.update(repa_width=self.teacher.width, repa_block=aligned_block(shape.depth, repa_block))
            self.projector = Projector(shape.width, repa_hidden, self.teacher.width)
        self.codec = LatentCodec(Autoencoder(autoencoder) if autoencoder else None, latent_scale, latent_shift)
        self.float_batch_name = "latents" if autoencoder or channels not in (1, 3) else "images"
        self.features = few_step.ResNetFeatures(few_step_features) if few_steps else None
        self.fixed_shapes = mask_schedule == "constant"
        self.needs_max_steps = not (self.fixed_shapes or mask_steps)
        self._weak_path: Path | None = None
        self._used = set[str]()  # the methods that a subclass's loss has called
        self._read = {"class_idx", "rng"}  # the sampling options that a subclass's sampler has read
        if self._has_own_sampler:
            self.announced_options = ("steps",)

    @property
    def _has_own_sampler(self) -> bool:
        return type(self).run_sampler is not MaskDiTModule.run_sampler

    def pretrained_parts(self) -> dict[str, Callable[[], str]]:
        if self.run.data is None:  # Sampling needs neither of them.
            return {}
        parts = {"model.repa_teacher/teacher": self.teacher, f"{few_step.FEATURES_KEY}/network": self.features}
        return {name: partial(weights_hash, part.name, name.partition("/")[0]) for name, part in parts.items() if part}

    def check_batch(self, tensors: Mapping[str, Tensor]) -> int:
        classes, labels = self.shape.classes, tensors.get("labels")
        if classes and labels is not None and (wrong := labels[(labels < NULL_CLASS) | (labels >= classes)].tolist()):
            raise UserError(
                f"A batch has the label {wrong[0]}, and the model has classes={classes}. "
                f"Labels run from 0 to {classes - 1}, and {NULL_CLASS} is no class."
            )
        if self.training and not self.progress.step:
            self._check_scale(tensors)
        return super().check_batch(tensors)

    def _check_scale(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuses floats that are plainly not in the scale that the model trains on."""
        images, latents = tensors.get("images"), tensors.get("latents")
        if images is not None and not -1.5 <= images.min() < 0:
            raise UserError(
                "Float images must run from −1 to 1. After torchvision's ToTensor, add Normalize(0.5, 0.5)."
            )
        if images is not None and images.max() > 1.5:
            raise UserError("Float images must run from −1 to 1. Give latents under the name `latents`.")
        if latents is not None and latents.std() > 3:
            raise UserError(
                "A batch's latents must be scaled to a deviation of about 1, as by the VAE's scaling_factor."
            )

    def blocks(self) -> Iterable[nn.Module]:
        return [*getattr(self.model, "blocks", [self.model]), *getattr(self.model, "decoder_blocks", [])]

    # Training.

    def mask_ratio(self, updates: int) -> float:
        settings = self.hparams
        if settings.mask_schedule == "constant":
            return settings.mask_ratio
        progress = min(1.0, updates / (settings.mask_steps or total_steps(self.trainer)))
        return scheduled_ratio(settings.mask_schedule, progress, settings.mask_ratio, settings.mask_ratio_min)

    def scheduled_values(self) -> dict[str, float]:
        return {"mask_ratio": self.mask_ratio(max(0, self.progress.updates - 1))}

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = super().training_step(batch, batch_idx)
        if not self.progress.step:
            idle_options.refuse_idle_training(self, self._used)
        return loss

    def clean_and_labels(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the clean images or latents in the model's scale, and the labels, with dropout while training."""
        self._used.add("clean_and_labels")
        if "moments" in batch:
            clean = self.codec.latents_of(batch.tensors, batch.random)
        elif "latents" in batch or "images" in batch:
            clean = batch["latents" if "latents" in batch else "images"].float()
        else:
            clean = from_pixels(batch["pixels"])
        has_labels = self.shape.classes or "labels" in batch
        labels = batch["labels"] if has_labels else torch.full_like(batch.keys, NULL_CLASS)
        if self.training:
            labels = labels.masked_fill(batch.random.uniform("label") < self.hparams.label_dropout, NULL_CLASS)
        return clean, labels

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Gives the module its EMA weights within the block, without gradients, for the targets of a loss."""
        if (ema := find_ema(self.trainer)) is None:
            raise UserError(f"{type(self).__name__}.loss uses the EMA, so callbacks.ema cannot be null.")
        torch.clear_autocast_cache()  # It would hold half-precision copies of the other weights.
        with torch.no_grad(), ema.applied():
            yield
        torch.clear_autocast_cache()

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        self._used.add("loss")
        shape, random = self.shape, batch.random
        size = (shape.channels, shape.resolution, shape.resolution)
        clean, labels = self.clean_and_labels(batch)
        if self.features:
            return {"loss": self._few_step_loss(batch, clean, self.features)}
        extra = (
            None if self.conditioning is None else self.conditioning(self.conditioning.of_batch(clean, batch.tensors))
        )
        if self.hparams.objective not in ("edm", "flow"):
            network = partial(self.model, labels=labels, **({} if extra is None else {"extra": extra}))
            return {"loss": self.objective.loss(network, clean, random)}
        keep, route, features = None, None, None
        if self.training:
            kept = kept_tokens(shape.tokens, self.mask_ratio(self.progress.updates))
            # A ratio within rounding of zero drops nothing, and there is no mean over no dropped patches.
            if kept < shape.tokens:
                keep = random.permutation("mask", shape.tokens)[:, :kept]
            if self.span:
                through = kept_tokens(kept, self.hparams.route_ratio)
                route = Route(self.span, random.permutation("route", kept)[:, :through])
            if self.teacher:
                features = self.teacher(batch["pixels"] if "pixels" in batch else self.decode(clean), shape.grid)
        sigma = self.objective.draw_sigma(random)
        return self.loss_terms(clean, labels, sigma, random.normal("noise", *size), keep, route, features, extra)

    def _few_step_loss(self, batch: Batch, real: Tensor, features: few_step.ResNetFeatures) -> Tensor:
        if real.ndim != 5:
            raise UserError("model.few_steps needs batches of shape (groups, group size, channels, height, width).")
        noise = batch.random.normal("noise", real.shape[1], self.shape.channels, *real.shape[3:])
        flow, steps = cast(Flow, self.objective), self.hparams.few_steps
        return few_step.few_step_loss(self.model, flow, steps, features, self.codec, real, batch["labels"], noise)

    def loss_terms(
        self,
        clean: Tensor,
        labels: Tensor,
        sigma: Tensor,
        noise: Tensor,
        keep: Tensor | None,
        route: Route | None = None,
        features: Tensor | None = None,
        extra: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Returns each example's loss and its terms. `features` are the REPA teacher's, for every patch."""
        settings, patch, extras = self.hparams, self.shape.patch, {}
        early, early_patches = self.training and settings.internal_weight, keep

        def observe(index: int, tokens: Tensor, patches: Tensor | None) -> None:
            nonlocal early_patches
            if features is not None and index == settings.repa_block:
                extras["repa"] = alignment_loss(self.projector(tokens), features, patches)
            if index == self.shape.internal_block:
                early_patches = patches

        noisy, weight = clean + per_example(sigma, clean) * noise, self.objective.loss_weight(sigma)
        watcher = observe if features is not None or (early and route is not None) else None
        if early:
            denoised, draft = self(noisy, sigma, labels, keep, route, watcher, early=True, extra=extra)
            extras["internal"] = masked_loss(draft, clean, noisy, weight, early_patches, patch, 0)["loss"]
        else:
            denoised = self(noisy, sigma, labels, keep, route, watcher, extra=extra)
        terms = masked_loss(denoised, clean, noisy, weight, keep, patch, settings.mae_loss_coef)
        if not extras:
            return terms
        total = sum((settings[f"{name}_weight"] * term for name, term in extras.items()), terms["loss"])
        return {"dsm": terms["loss"], **terms, **extras, "loss": total}

    def forward(
        self,
        x: Tensor,
        sigma: Tensor,
        labels: Tensor,
        keep: Tensor | None = None,
        route: Route | None = None,
        observe: Observer | None = None,
        early: bool = False,
        extra: Tensor | None = None,
    ) -> Tensor:
        """Evaluates the denoiser D(x, σ, labels), under EDM or a flow. Label −1 is the null class."""
        options = {"keep": keep, "route": route, "observe": observe, "early": early or None, "extra": extra}
        used = {name: option for name, option in options.items() if option is not None}
        return self.objective.denoise(lambda x, time: self.model(x, time, labels, **used), x, sigma)

    # Sampling.

    def sampling(self, **options: Any) -> MaskDiTSampling:
        if steps := self.hparams.few_steps:
            options = {**few_step.few_step_options(steps), **self.run.config.sample, **options}
        if "heun" not in self.objective.own_solvers:
            options = {"solver": (*self.objective.own_solvers, "euler")[0], **self.run.config.sample, **options}
        sampling: MaskDiTSampling = super().sampling(**options)
        sampling.check_guidance(self.shape.classes, has_early_output=bool(self.hparams.internal_weight))
        sampling.refuse_other_objectives_keys(self.hparams.objective)
        self.objective.check(sampling)
        if self.conditioning and sampling.weak_model:
            raise UserError("autoguidance cannot give model.conditioning to the weak model. Leave it out.")
        label = self._draw(0, sampling)[2]  # Refuses a class that the model does not have.
        if steps:
            few_step.refuse_other_sampling(sampling, steps)
            if label == NULL_CLASS and self.shape.classes:
                raise UserError("A model with model.few_steps was not trained without a class. Choose a class_idx.")
        return sampling

    def preview_sampling(self) -> MaskDiTSampling:
        cycle = self.shape.classes and self.run.config.sample.get("class_idx") is None
        return self.sampling(class_idx="all") if cycle else self.sampling()

    def _draw(self, seed: int, sampling: MaskDiTSampling) -> tuple[torch.Generator, Tensor, int]:
        """Returns a seed's generator, starting noise and class, drawn in upstream MaskDiT's order."""
        shape, device = self.shape, self.device if sampling.rng == "device" else torch.device("cpu")
        generator = torch.Generator(device).manual_seed(seed % 2**32)
        noise = torch.randn(shape.channels, shape.resolution, shape.resolution, generator=generator, device=device)
        if not shape.classes:
            return generator, noise, NULL_CLASS
        drawn = int(torch.randint(shape.classes, (), generator=generator, device=device))
        return generator, noise, drawn if sampling.class_idx is None else self._class(str(sampling.class_idx), seed)

    def _class(self, wanted: str, seed: int) -> int:
        classes, names = self.shape.classes, self.hparams.class_names or []
        if wanted in names:  # Before numbers, so that class_idx=1 is the folder `1` where there is one.
            return names.index(wanted)
        if wanted.removeprefix("-").isdecimal() and NULL_CLASS <= int(wanted) < classes:
            return int(wanted)
        if wanted == "all":
            return seed % classes
        by_name = f", or a name. {suggestion(wanted, names)}" if names else "."
        raise UserError(f"class_idx={wanted} is not a class. Give a number from 0 to {classes - 1}, `all`{by_name}")

    @torch.no_grad()
    def generate(self, seeds: Sequence[int], sampling: MaskDiTSampling) -> Tensor:
        generators, noise, labels = zip(*(self._draw(seed, sampling) for seed in seeds), strict=True)

        def fresh_noise() -> Tensor:
            draws = [torch.randn(noise[0].shape, generator=g, device=g.device, dtype=torch.float64) for g in generators]
            return torch.stack(draws)

        start = torch.stack(noise).to(self.device), torch.tensor(labels).to(self.device), fresh_noise
        extra = {}
        if self.conditioning:
            extra = {"extra": self.conditioning(self.conditioning.of_seeds(seeds).to(self.device))}
        if not self._has_own_sampler:
            return self.run_sampler(*start, sampling, **extra).float().to(self.device)
        samples = self.run_sampler(*start, idle_options.watched(sampling, self._read), **extra)
        idle_options.refuse_idle_sampling(self, sampling, self._read)
        return samples.float().to(self.device)

    def sampling_record(self, sampling: MaskDiTSampling) -> dict[str, Any]:
        """Returns, from one trial sample, the options that take effect and the network's evaluations (NFE)."""
        rows: list[int] = []
        with self.model.register_forward_hook(lambda network, inputs, output: rows.append(output.shape[-4])):
            self.generate([0], sampling)
        options = asdict(sampling).items()
        in_use = {name: value for name, value in options if name in self._read or not self._has_own_sampler}
        return {"sampling": in_use, "nfe": sum(rows)}

    def run_sampler(
        self,
        noise: Tensor,
        labels: Tensor,
        fresh_noise: Callable[[], Tensor],
        sampling: MaskDiTSampling,
        extra: Tensor | None = None,
    ) -> Tensor:
        """Turns each seed's starting noise and label into a sample. `fresh_noise` draws more from the same seeds."""
        sampling.refuse_other_objectives_keys(self.hparams.objective)
        network = guidable(self.model, self._weak_network(sampling), labels.to(self.device), sampling, extra)
        noise = noise.to(self.device)
        if isinstance(self.objective, EDM | LearntVarianceDDPM):
            return self.objective.sample(network, noise, sampling, fresh_noise)
        return self.objective.sample(network, noise, sampling)

    def _weak_network(self, sampling: MaskDiTSampling) -> nn.Module | None:
        if sampling.weak_scale == 1 or (path := sampling.weak_model) is None:
            return None
        if path != self._weak_path:
            self._weak, self._weak_path = Frozen(lambda: self._load_weak(path)), path
        return self._weak.on(self.device)

    def _load_weak(self, path: Path) -> nn.Module:
        weak = load_part(path, "weak_model", MaskDiTModule, "a MaskDiT model")
        for key in ("objective", "prediction", "channels", "resolution", "classes", "latent_scale", "latent_shift"):
            if weak.hparams[key] != self.hparams[key]:
                raise UserError(
                    f"weak_model={path} has model.{key}={weak.hparams[key]}, and this model has {self.hparams[key]}."
                )
        return weak.model

    def describe(self, seed: int, sampling: MaskDiTSampling) -> dict[str, str]:
        notes = super().describe(seed, sampling)
        return {**notes, "class_idx": str(self._draw(seed, sampling)[2])} if self.shape.classes else notes

    def check_sampling(self) -> None:
        self.picture_side()
        if self.run.data is not None:
            self._weak_network(self.sampling())
            if self._has_own_sampler and self.sampling().is_guided:
                with evaluating(self):  # Guidance that a subclass ignores is refused now, and not at the first preview.
                    self.generate([0], self.sampling())

    def picture_side(self) -> int:
        shape = self.shape
        if self.codec.autoencoder:
            self.codec.autoencoder.require_channels(shape.channels)
            return shape.resolution * self.codec.autoencoder.geometry[1]
        if shape.channels not in (1, 3):
            raise UserError(f"Samples of {shape.channels} channels need model.autoencoder=..., or decode=false.")
        return shape.resolution

    def decode(self, samples: Tensor) -> Tensor:
        if self.codec.autoencoder is None:
            return to_pixels(samples)
        return self.codec.decode(samples, rounded=False)

    # Other projects' files.

    @classmethod
    def import_original(cls, source: Path, settings: Mapping[str, Any]) -> ImportedModel:
        return public_dit.read(cls, source, settings) or original.read(cls, source, settings)

    def exporters(self) -> Exporters:
        weights = {name: t for name, t in stored_state(self).items() if not name.startswith("projector.")}
        without_teachers = {"repa_weight": 0.0, "repa_teacher": _REPA_TEACHER, "few_step_features": _RESNET}
        formats: dict[str, Callable[[Path], None]] = {
            "safetensors": lambda out: write_export(self, out, weights, **without_teachers)
        }
        if self.conditioning or self.hparams.objective not in ("edm", "flow"):  # Neither has code for those.
            return formats
        if not self.hparams.network:
            formats["original"] = lambda out: original.write(weights, self.hparams, out)
        if not self.hparams.network or type(self.model) is ConvNet:
            formats["diffusers"] = lambda out: write_pipeline(self, out)
        return formats
