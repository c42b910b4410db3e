"""`sample`: files from a trained model."""

import logging
from dataclasses import replace

from lightning_diffusion.commands.comparison import compare
from lightning_diffusion.commands.inference import inference
from lightning_diffusion.commands.model_choice import ModelChoice, announce_sampling, sampling_options
from lightning_diffusion.commands.protected_paths import refuse_inside_data
from lightning_diffusion.commands.sample_axes import Axes
from lightning_diffusion.config.build import take
from lightning_diffusion.config.compose import Config
from lightning_diffusion.config.seeds import parse_seeds
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.adapters.lora import set_strength
from lightning_diffusion.sampling.files import SampleRequest
from lightning_diffusion.sampling.npz_batches import names_a_batch
from lightning_diffusion.training.image_module import ImageModule

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    config["seeds"] = [] if config["seeds"] is None else parse_seeds(config["seeds"])
    automatic = config["batch_size"] is None
    if automatic:
        del config["batch_size"]
    axes = Axes.take_from(config)
    config["checkpoint"] = axes.checkpoints[0]
    request, choice = take(SampleRequest, config), take(ModelChoice, config)
    if request.out.exists() and not (request.out.is_dir() or names_a_batch(request.out)):
        raise UserError(f"out={request.out} is a file. Give a folder.")
    with inference(config.pop("trainer")) as runtime:
        if axes.is_comparison:
            compare(axes, choice, request, config, runtime, automatic)
            return
        module = choice.load()
        refuse_inside_data(request.out, "out", module.config)
        if (request.subdirs or names_a_batch(request.out)) and not isinstance(module, ImageModule):
            raise UserError("subdirs and an .npz file as out= apply only to recipes that make pictures.")
        sampling = sampling_options(module, config, "sample")
        for strength in axes.strengths:
            set_strength(module, strength)
            module.run.choices["lora_scale"] = strength
        announce_sampling(module, sampling)
        module.prepare_sampling([sampling], runtime.device)
        runtime.place(module)
        request = replace(request, seeds=request.seeds or parse_seeds(module.sample_seeds))
        if automatic:
            request = replace(request, batch_size=module.sample_batch_size(sampling))
        module.write_samples(request, sampling)
    log.info("Wrote %s sample%s to %s", f"{len(request.seeds):,}", "s" * (len(request.seeds) > 1), request.out)
