"""`sample`: generates samples from a trained model, and writes them as files."""

import logging
from collections.abc import Sequence
from typing import Any

from lightning_diffusion.commands.comparison import compare
from lightning_diffusion.commands.inference import inference
from lightning_diffusion.commands.model_choice import announce_sampling, load_chosen, sampling_options
from lightning_diffusion.commands.protected_paths import refuse_inside_data
from lightning_diffusion.commands.sample_axes import Axes
from lightning_diffusion.config.compose import Composed
from lightning_diffusion.config.seeds import parse_seeds
from lightning_diffusion.config.verbs import SampleConfig
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.adapters.lora import set_strength
from lightning_diffusion.sampling.files import SampleRequest
from lightning_diffusion.sampling.images import ImageGenerator
from lightning_diffusion.sampling.npz_batches import names_a_batch
from lightning_diffusion.training.module import DiffusionModule

log = logging.getLogger(__name__)


def run(composed: Composed) -> None:
    config = SampleConfig.parse(composed)
    axes = Axes.of(config)
    seeds: Sequence[int] = [] if config.seeds is None else parse_seeds(config.seeds)
    if config.out.exists() and not (config.out.is_dir() or names_a_batch(config.out)):
        raise UserError(f"out={config.out} is a file. Give a folder.")
    with inference(config.trainer) as runtime:
        if axes.is_comparison or config.scores is True:
            compare(axes, config, seeds, runtime)
            return
        module = load_chosen(axes.checkpoints[0], config)
        refuse_inside_data(config.out, "out", module.run.config)
        if (config.subdirs or names_a_batch(config.out)) and not isinstance(module, ImageGenerator):
            raise UserError("subdirs and an .npz file as out= apply only to recipes that make pictures.")
        sampling = sampling_options(module, config.options, "sample")
        for strength in axes.strengths:
            set_strength(module, strength)
            module.run.choices["lora_scale"] = strength
        announce_sampling(module, sampling)
        module.prepare_sampling([sampling], runtime.device)
        runtime.place(module)
        seeds, batch_size = (
            seeds or _usual_seeds(module, sampling),
            config.batch_size or module.sample_batch_size(sampling),
        )
        module.write_samples(SampleRequest(config.out, seeds, batch_size, config.decode, config.subdirs), sampling)
    log.info("Wrote %s sample%s to %s", f"{len(seeds):,}", "s" if len(seeds) > 1 else "", config.out)


def _usual_seeds(module: DiffusionModule, sampling: Any) -> Sequence[int]:
    """Returns the recipe's usual seeds, or as many as it takes to draw each of a list of prompts."""
    usual = parse_seeds(module.sample_seeds)
    prompts = getattr(sampling, "prompts", ()) if getattr(sampling, "prompt", None) is None else ()
    return range(len(prompts)) if len(prompts) > len(usual) else usual
