import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import rescale_noise_cfg
from diffusers.training_utils import compute_snr

from lightning_diffusion.diffusion.ddpm import DDPM, DDPMSampling
from lightning_diffusion.diffusion.guidance import combine
from tests.conftest import hub_model
from tests.diffusion.draws import Given


def test_inputs_targets_and_weights_are_diffusers():
    scheduler, timesteps = DDIMScheduler(), torch.tensor([0, 10, 500, 999])
    clean, noise, draws = torch.randn(4, 2, 3, 3), torch.randn(4, 2, 3, 3), Given(0.0005, 0.0105, 0.5005, 0.9995)
    v, epsilon = (
        DDPM(scheduler.alphas_cumprod, kind, 5).noised(clean, noise, draws) for kind in ("v_prediction", "epsilon")
    )
    torch.testing.assert_close(v.input, scheduler.add_noise(clean, noise, timesteps))
    torch.testing.assert_close(v.target, scheduler.get_velocity(clean, noise, timesteps))
    assert epsilon.target is noise and epsilon.time.equal(timesteps)
    snr = compute_snr(scheduler, timesteps)
    torch.testing.assert_close(epsilon.weight, (5 / snr).clamp(max=1))
    torch.testing.assert_close(v.weight, snr.clamp(max=5) / (snr + 1))


def test_guidance_rescale_is_diffusers():
    wanted, free = torch.randn(3, 4, 5, 5), torch.randn(3, 4, 5, 5)
    torch.testing.assert_close(
        combine(wanted, free, 7.5, 0.7), rescale_noise_cfg(free + 7.5 * (wanted - free), wanted, 0.7)
    )


@pytest.mark.parametrize("spacing", ["trailing", "leading"])
@pytest.mark.parametrize("steps", [1, 7, 50])
def test_timesteps_are_diffusers(spacing, steps):
    scheduler = DDIMScheduler(timestep_spacing=spacing, steps_offset=1)
    scheduler.set_timesteps(steps)
    levels = DDPM(scheduler.alphas_cumprod, steps_offset=1).levels(DDPMSampling(steps=steps, spacing=spacing))
    assert [level.time for level in levels[:-1]] == scheduler.timesteps.tolist()


@pytest.mark.parametrize("steps", [1, 7, 30])
def test_an_oracle_keeps_its_noise_from_zero_snr_at_any_step_count(steps):
    scheduler = DDIMScheduler(rescale_betas_zero_snr=True)
    clean, noise = torch.randn(2, 4, 3, 3), torch.randn(2, 4, 3, 3)

    def oracle(x, timesteps, guide):
        torch.testing.assert_close(x, scheduler.add_noise(clean, noise, timesteps))
        return scheduler.get_velocity(clean, noise, timesteps)

    objective = DDPM(scheduler.alphas_cumprod, "v_prediction")
    torch.testing.assert_close(objective.sample(oracle, noise, DDPMSampling(steps=steps)), clean)


@pytest.mark.slow
def test_ddim_reproduces_diffusers_pipeline_on_a_real_model():
    name = hub_model(
        "google/ddpm-cifar10-32",
        "config.json",
        "scheduler_config.json",
        "diffusion_pytorch_model.safetensors",
        mirrored=False,
    )
    unet, scheduler = UNet2DModel.from_pretrained(name), DDIMScheduler.from_pretrained(name)
    theirs = DDIMPipeline(unet, scheduler)(
        2, torch.Generator().manual_seed(0), num_inference_steps=20, output_type="np"
    )
    noise = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        objective, options = DDPM(scheduler.alphas_cumprod, clip=True), DDPMSampling(steps=20, spacing="leading")
        ours = objective.sample(lambda x, t, guide: unet(x, t).sample, noise, options)
    assert theirs.images.std() > 0.1
    print("largest difference:", np.abs((ours / 2 + 0.5).permute(0, 2, 3, 1).numpy() - theirs.images).max())
    np.testing.assert_allclose((ours / 2 + 0.5).permute(0, 2, 3, 1), theirs.images, atol=1e-3)
