"""Each family against its stock diffusers pipeline."""

import json
import math
import shutil

import pytest
import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import Flux2KleinPipeline

from lightning_diffusion import Batch, FlowFinetuneModule
from lightning_diffusion.data.stream import BatchPlan
from tests.recipes.flow_finetune.parts import NAMES, assert_same_picture, draw, folder_of, ours, stock

CAPTIONS = ["a photo of sks dog , red , blue", "seven"]
ROWS, COLUMNS = 4, 6  # of tokens
SHIFTS = {
    "flux2": 0.5 + 0.65 * (24 - 256) / 3840,
    "zimage": math.log(2),
    "krea2": 0.5 + 0.65 * (24 - 256) / 6144,
    "qwen21": 0.5 + 0.4 * (24 - 256) / 7936,
    "anima": 0.0,
}


@pytest.mark.slow
@pytest.mark.parametrize("guidance", [1.0, 3.0])
@pytest.mark.parametrize("family", NAMES)
def test_our_sampler_draws_the_pipelines_picture(family, guidance):
    module = FlowFinetuneModule(family=family).eval()
    assert_same_picture(ours(module, guidance=guidance), draw(stock(family), family, guidance=guidance))
    assert (ours(module) - ours(module, prompt="blue")).abs().max() > 2 / 255


@pytest.mark.slow
@pytest.mark.parametrize("family", NAMES)
def test_a_prompt_gives_the_same_latents_beside_a_longer_one(family):
    module = FlowFinetuneModule(family=family, resolution=32).eval()
    sampling = module.sampling(prompts=CAPTIONS, steps=2)
    torch.testing.assert_close(module.generate([0, 1], sampling)[1:], module.generate([1], sampling), atol=1e-4, rtol=0)


def stock_latents(pipeline, family, x, posterior_noise):
    """Normalised, in the layout in which the pipeline draws its noise."""
    vae = pipeline.vae
    if family == "flux2":
        return pipeline._encode_vae_image(x, None)
    if family == "zimage":
        return (vae.encode(x).latent_dist.mode() - vae.config.shift_factor) * vae.config.scaling_factor
    x = torch.cat([x, torch.ones_like(x[:, :1])], 1) if family == "qwen21" else x
    posterior = vae.encode(x[:, :, None]).latent_dist
    drawn = posterior.mean[:, :, 0]
    if family != "anima":
        drawn = drawn + posterior.std[:, :, 0] * posterior_noise(*drawn[0].shape)
    mean, deviation = (torch.tensor(vae.config[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std"))
    return (drawn - mean) / deviation


def stock_error(pipeline, family, caption, noised, time, target):
    """Of one example, through the transformer's own forward."""
    network, cpu = pipeline.transformer, torch.device("cpu")
    if family == "zimage":
        text = pipeline.encode_prompt(caption, cpu, False, max_sequence_length=16)[0]
        return (-network([noised[0, :, None]], 1 - time, text).sample[0][:, 0] - target[0]).square().mean()
    if family == "anima":
        calls, unpadded = [], torch.zeros(1, 1, 16 * ROWS, 16 * COLUMNS)
        with network.register_forward_pre_hook(lambda _, __, given: calls.append(given), with_kwargs=True):
            draw(pipeline, family, caption, steps=1, guidance=1.0)
        output = network(noised[:, :, None], time, calls[0]["encoder_hidden_states"], padding_mask=unpadded).sample
        return (output[:, :, 0] - target).square().mean()
    if family == "flux2":
        text, ids = pipeline.encode_prompt(caption, cpu, max_sequence_length=16)
        pack, rest = pipeline._pack_latents, {"txt_ids": ids, "img_ids": pipeline._prepare_latent_ids(noised)}
    else:
        pack = lambda x: pipeline._pack_latents(x, *x.shape)  # noqa: E731
    if family == "krea2":
        text, mask = pipeline.encode_prompt(caption, cpu, max_sequence_length=16)
        rest = {"position_ids": pipeline.prepare_position_ids(16, ROWS, COLUMNS, cpu), "encoder_attention_mask": mask}
    if family == "qwen21":
        text, _, slots = pipeline.encode_prompt(caption, device=cpu)
        slots = torch.cat([slots, slots.new_ones(1, ROWS * COLUMNS // 4)], 1)
        rest = {"img_shapes": [[(1, ROWS, COLUMNS)]], "img_mask": slots}
    output = network(hidden_states=pack(noised), encoder_hidden_states=text, timestep=time, **rest).sample
    return (output[:, -ROWS * COLUMNS :] - pack(target)).square().mean()


@pytest.mark.parametrize("family", NAMES)
@torch.no_grad()
def test_the_loss_is_that_of_the_stock_forward(family):
    pixels = torch.randint(256, (2, 3, ROWS, COLUMNS), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    pixels = pixels.repeat_interleave(16, 2).repeat_interleave(16, 3).roll((5, 3), (2, 3))
    batch = Batch({"pixels": pixels, "captions": CAPTIONS}, BatchPlan([0, 1], [3, 4]), torch.tensor([3, 4]))
    found, pipeline, random = FlowFinetuneModule(family=family).loss(batch)["loss"], stock(family), batch.random

    clean = stock_latents(pipeline, family, pixels / 127.5 - 1, lambda *shape: random.normal("posterior", *shape))
    noise = random.normal("noise", clean[0].numel() // (ROWS * COLUMNS), ROWS, COLUMNS)
    noise = noise if noise.shape == clean.shape else Flux2KleinPipeline._unpatchify_latents(noise)
    time = (random.normal("sigma") + SHIFTS[family]).sigmoid()
    noised = torch.lerp(clean, noise, time.view(-1, 1, 1, 1))
    examples = zip(CAPTIONS, noised.split(1), time.split(1), (noise - clean).split(1), strict=True)
    wanted = torch.stack([stock_error(pipeline, family, *example) for example in examples])
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize("family", NAMES)
def test_a_miniatures_autoencoder_gives_back_a_coarse_picture(family):
    coarse = torch.randint(20, 236, (1, 3, 2, 2), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    pixels, module = coarse.repeat_interleave(16, 2).repeat_interleave(16, 3), FlowFinetuneModule(family=family)
    tokens = module.codec.normalize(module.codec.autoencoder.encode(pixels).chunk(2, 1)[0])
    assert (module.decode(tokens).int() - pixels).abs().max() <= 1


@pytest.mark.parametrize(("family", "steps"), [("flux2", 4), ("krea2", 8)])
def test_a_distilled_twin_brings_its_own_steps_guidance_and_times(family, steps, tmp_path):
    twin = shutil.copytree(folder_of(family), tmp_path / "twin")
    index = json.loads((twin / "model_index.json").read_text())
    (twin / "model_index.json").write_text(json.dumps({**index, "is_distilled": True}))
    module = FlowFinetuneModule(str(twin)).eval()
    assert (module.sampling().steps, module.sampling().guidance) == (steps, 1)
    assert_same_picture(ours(module, guidance=1.0), draw(stock(family, twin), family, guidance=1.0))
