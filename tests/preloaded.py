"""What every fork starts with. The libraries read the console's settings as they are imported."""

import gc
from contextlib import suppress
from importlib import import_module

from lightning_diffusion.commands.console import configure_console

configure_console()
for name in (
    *(f"lightning_diffusion.commands.{verb}" for verb in ("train", "plan", "sample", "evaluate")),
    *(
        f"lightning_diffusion.recipes.{recipe}"
        for recipe in ("maskdit", "text_to_image.latent_unet", "text_to_image.sd_finetune", "ultratex")
    ),
    *("lightning_diffusion.recipes.osufusion", "tests.running", "peft", "torch._dynamo", "torch.utils.tensorboard"),
    *("diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion", "diffusers.models.transformers"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("auto", "clip", "dinov2")),
):
    with suppress(ImportError):  # An extra may be absent.
        import_module(name)
gc.freeze()
