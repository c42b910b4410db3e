"""On the miniature, a seed gives the latents that diffusers' pipeline gives with the scheduler of the same name."""

import pytest
import torch
from diffusers import DiffusionPipeline, DPMSolverMultistepScheduler, EulerDiscreteScheduler

from lightning_diffusion import SDFinetuneModule

SCHEDULERS = {"euler": EulerDiscreteScheduler, "dpmpp_2m": DPMSolverMultistepScheduler}


def both(module, solver, interval=(0, 1)):
    pipeline = DiffusionPipeline.from_pretrained(module.family.source)
    settings = {**pipeline.scheduler.config, **module.hparams["scheduler"], "timestep_spacing": "trailing"}
    pipeline.scheduler = SCHEDULERS[solver].from_config({**settings, "_use_default_values": []})
    alpha_bars, stock = pipeline.scheduler.alphas_cumprod, pipeline.unet.forward

    def unguided_outside_the_interval(x, time, **conditions):
        (output,), sigma = stock(x, time, **conditions), (1 / alpha_bars[int(time)] - 1).sqrt()
        return [output if interval[0] <= sigma / (1 + sigma) <= interval[1] else output[[1, 1]]]

    pipeline.unet.forward = unguided_outside_the_interval
    generator = torch.Generator().manual_seed(3)
    theirs = pipeline(
        "the digit two", num_inference_steps=10, guidance_scale=4, generator=generator, output_type="latent"
    )
    sampling = module.sampling(prompt="the digit two", steps=10, guidance=4, solver=solver, guidance_interval=interval)
    return module.eval().generate([3], sampling), theirs.images


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["euler", "dpmpp_2m"])
@pytest.mark.parametrize("settings", [{}, {"pretrained": "miniature-xl"}, {"zero_terminal_snr": True}], ids=str)
def test_a_solver(solver, settings):
    torch.testing.assert_close(*both(SDFinetuneModule(**settings), solver), rtol=1e-3, atol=2e-3)


def test_a_guidance_interval():
    ours, theirs = both(module := SDFinetuneModule(), "dpmpp_2m", (0.4, 0.8))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert (ours - both(module, "dpmpp_2m")[0]).abs().max() > 1e-2
