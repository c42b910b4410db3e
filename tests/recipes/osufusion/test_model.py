"""The network, its objectives and its windows."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.plain_osufusion import PlainUNet
from lightning_diffusion import OsuFusionData, OsuFusionModule
from lightning_diffusion.config.build import build
from lightning_diffusion.data.stream import BatchPlan
from lightning_diffusion.recipes.osufusion.layers import Halve, TransformerBlock
from lightning_diffusion.recipes.osufusion.objectives import objective_named
from lightning_diffusion.recipes.osufusion.windows import blended
from tests.diffusion.draws import Given
from tests.running import configuration


def random_module(**settings):
    torch.manual_seed(0)
    module = OsuFusionModule(8, head_width=4, attention_from=0, **settings)
    module.model.output.weight.data.normal_()
    return module


@pytest.mark.parametrize(("width", "count"), [(512, 1_278_981_681), (128, 97_719_537)])
def test_apart_from_the_stems_the_parameters_are_the_original_s(width, count):
    settings = configuration("experiment=osufusion_original", f"model.width={width}")["model"]
    with torch.device("meta"):
        module = build(settings, OsuFusionModule, "model")
    their_stems = 6 * (3 * 3 + 7 * 1 + 15 * (width - 4)) + 96 * (3 * 48 + 7 * 24 + 15 * (width - 72)) + 2 * width
    assert sum(p.numel() for name, p in module.named_parameters() if "_stem" not in name) + their_stems == count


@pytest.mark.parametrize(("width", "frames"), [(4, 1), (7, 33), (24, 100)])
def test_any_width_and_length(width, frames):
    network = OsuFusionModule(width).model
    output = network(
        torch.randn(2, 6, frames), torch.randn(2, 96, frames), torch.ones(2), torch.ones(2, 5), torch.ones(2) > 0
    )
    assert torch.equal(output, torch.zeros(2, 6, frames))


def test_the_benchmark_baseline_is_the_same_network():
    ours, plain = random_module(audio_skips=False).model, PlainUNet(8, 1, 2, 4)
    plain.load_state_dict(ours.state_dict())
    given = torch.randn(2, 6, 64), torch.randn(2, 96, 64), 1000 * torch.rand(2), torch.randn(2, 5), torch.arange(2) > 0
    outputs = [network(*given) for network in (ours, plain)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    for output in outputs:
        output.square().mean().backward()
    gradients = ({name: p.grad for name, p in network.named_parameters()} for network in (ours, plain))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_attention_and_halving_against_their_plain_forms():
    torch.manual_seed(0)
    block, x = TransformerBlock(6, 3, 4), torch.randn(2, 6, 300)
    h = block.norm(x.mT)
    turns = torch.polar(torch.ones(300, 2), torch.arange(300)[:, None] * torch.tensor([1, 0.01]))

    def rotate(t):
        turned = torch.complex(t[..., :2], t[..., 2:]) * turns
        return torch.cat([turned.real, turned.imag], -1)

    key, value = block.to_kv(h).chunk(2, -1)
    heads = [(rotate(query) @ rotate(key).mT / 2).softmax(-1) @ value for query in block.to_q(h).chunk(3, -1)]
    h = h + block.to_out(torch.cat(heads, -1))
    torch.testing.assert_close(block(x), (h + block.feed_forward(h)).mT)
    halve = Halve(6, 5)
    torch.testing.assert_close(
        halve(x), functional.conv1d(functional.pad(x, (0, 1), "reflect"), halve.weight, halve.bias, 2)
    )


@pytest.mark.parametrize("mode", ["subsequence", "random_length", "full"])
def test_an_example_s_loss_does_not_depend_on_its_neighbours(maps, mode):
    module, examples = random_module(), OsuFusionData(maps, mode=mode, frames=200, val_size=0).splits[0]
    together = module.loss(examples.batch(BatchPlan([0, 7, 3], [5, 6, 7])))["loss"]
    alone = [module.loss(examples.batch(BatchPlan([index], [key])))["loss"] for index, key in ((0, 5), (7, 6), (3, 7))]
    torch.testing.assert_close(together, torch.cat(alone))


def test_the_context_is_dropped_for_half_of_the_examples_and_the_audio_never(maps):
    module, examples = random_module(), OsuFusionData(maps, frames=32, val_size=0).splits[0]
    batch = examples.batch(BatchPlan([0] * 200, list(range(200))))
    inputs = [batch[name].requires_grad_() for name in ("0/context", "0/audio")]
    context, audio = torch.autograd.grad(module.loss(batch)["loss"].sum(), inputs)
    assert 80 < context.any(1).sum() < 120 and audio.flatten(1).any(1).all()


def test_diffusion_equals_diffusers_ddim():
    from diffusers import DDIMScheduler

    scheduler, module = DDIMScheduler(), random_module(objective="diffusion")
    objective = module.objective
    clean, noise = torch.randn(2, 3, 6, 20, generator=torch.Generator().manual_seed(0))
    noisy, time, target, _ = objective.noised(clean, noise, Given(0.0001, 0.5, 0.9999))
    assert time.tolist() == [0, 500, 999] and target is noise
    torch.testing.assert_close(noisy, scheduler.add_noise(clean, noise, time), atol=1e-4, rtol=0)

    def predict(x, time, guide=None):
        return torch.tanh(x) * time.view(-1, 1, 1) / 1000

    scheduler.set_timesteps(35)
    x = noise
    for time in scheduler.timesteps:
        x = scheduler.step(predict(x, time), time, x).prev_sample
    torch.testing.assert_close(
        objective.sample(predict, noise, module._for_the_objective(module.sampling())), x, atol=1e-4, rtol=0
    )


def test_flow_is_conditioned_on_and_integrated_over_u():
    clean, noise, calls = torch.full((1, 1), 3.0), torch.ones(1, 1), []
    noisy, time, target, _ = objective_named("flow").noised(clean, noise, Given(2 / 3))
    u = 1 - 1 / (3**0.5 + 1)
    assert [noisy.item(), target.item(), time.item()] == pytest.approx([3 * u + 1 - u, 2, 1000 * u])

    def exact(x, time, guide):
        calls.append(u := time / 1000)
        return x * (0.25 * u - (1 - u)) / (0.25 * u**2 + (1 - u) ** 2)

    module = random_module()
    assert (
        module.objective.sample(exact, noise, module._for_the_objective(module.sampling())).item()
        == pytest.approx(0.5, abs=1e-3)
        and len(calls) == 30
    )


@pytest.mark.parametrize(("solver", "wanted"), [("midpoint", [0, 125, 250, 625]), ("euler", [0, 250])])
def test_mu_moves_the_flow_s_points_towards_the_noise(solver, wanted):
    module, times = random_module(), []
    module.model.register_forward_pre_hook(lambda _, inputs: times.append(inputs[2][0].item()))
    sampling = module.sampling(steps=3, mu=np.log(3), solver=solver, rhythm="sampled")
    module.generate(np.zeros((96, 8), "f4"), np.zeros(5, "f4"), 0, sampling)
    assert times == pytest.approx(wanted)


@pytest.mark.parametrize("frames", [1, 64, 65, 1000])
def test_windows_cover_the_song_in_passes_of_bounded_size(frames):
    x, audio, sizes = torch.randn(6, frames), torch.randn(96, frames), []
    result = blended(lambda a, b: sizes.append(a.shape[::2]) or a + b[:, :6], x, audio, 64, 3)
    torch.testing.assert_close(result, x + audio[:6])
    assert all(count <= 3 and length <= 64 for count, length in sizes)
    assert sum(count * length for count, length in sizes) <= 4 / 3 * frames + 64


def test_guidance_mixes_the_two_predictions_at_any_batch_size():
    module, features = (
        random_module(objective="diffusion"),
        np.random.default_rng(0).normal(size=(96, 150)).astype("f4"),
    )

    def signal(context, at_once=2, **options):
        return module.generate(
            features, np.full(5, context, "f4"), 0, module.sampling(steps=1, window=64, **options), at_once
        )

    np.testing.assert_array_equal(signal(0, guidance=0), signal(1, guidance=0))
    free, wanted, guided = (signal(1, guidance=weight) for weight in (0, 1, 3))
    unclipped = np.abs([free, wanted, guided]).max(0) < 1
    np.testing.assert_allclose(guided[unclipped], (free + 3 * (wanted - free))[unclipped], atol=1e-5)
    assert not np.allclose(free, wanted, atol=1e-5)
    np.testing.assert_allclose(signal(1, at_once=1, guidance=3), guided, atol=1e-5)
