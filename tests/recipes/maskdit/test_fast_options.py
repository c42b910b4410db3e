"""The flow objective, the modern block and token routing."""

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.models.embeddings import apply_rotary_emb, get_1d_rotary_pos_embed
from scipy.signal import correlate2d
from torch import nn

from lightning_diffusion import MaskDiTModule, UserError
from lightning_diffusion.recipes.maskdit.architecture import MODERN
from lightning_diffusion.recipes.maskdit.block import DepthwiseConv, rotary_table
from lightning_diffusion.recipes.maskdit.routing import Route, route_span
from tests.recipes.maskdit.parts import EVERYTHING, latent_batch, scrambled
from tests.running import assert_same_run, command, refusal, series, train

ALL_MODERN = dict.fromkeys(MODERN, True)


def inputs():
    return torch.randn(3, 4, 8, 8), torch.rand(3), torch.arange(3)


def test_the_flow_loss_is_the_velocitys_squared_error():
    module, (clean, time, labels) = scrambled(objective="flow"), inputs()
    noise, t = torch.randn_like(clean), time.view(-1, 1, 1, 1)
    wanted = (module.model((1 - t) * clean + t * noise, time, labels) - (noise - clean)).square().mean((1, 2, 3))
    torch.testing.assert_close(module.loss_terms(clean, labels, time / (1 - time), noise, None)["loss"], wanted)


@pytest.mark.parametrize(("settings", "mean", "deviation"), [({}, 0, 1), ({"noise_mean": 1, "noise_std": 0.5}, 1, 0.5)])
def test_flow_times_are_logit_normal(settings, mean, deviation):
    module, times = scrambled(objective="flow", **settings), []
    module.model.register_forward_pre_hook(lambda _, given: times.append(given[1].logit()))
    module.loss(latent_batch(1000))
    assert (times[0].mean(), times[0].std()) == pytest.approx((mean, deviation), abs=0.08)


def test_flow_sampling_is_diffusers_euler_and_heun_costs_what_edms_does():
    module, (x, _, labels) = scrambled(objective="flow").eval().requires_grad_(False), inputs()
    ours = module.run_sampler(x, labels, None, module.sampling(steps=5, solver="euler", mu=np.log(3)))
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3)
    scheduler.set_timesteps(sigmas=[1, 0.8, 0.6, 0.4, 0.2])
    for time in scheduler.timesteps:
        x = scheduler.step(module.model(x, (time / 1000).expand(3), labels), time, x).prev_sample
    torch.testing.assert_close(ours, x)
    calls = []
    module.model.register_forward_pre_hook(lambda *_: calls.append(1))
    module.generate([0], module.sampling(steps=5))
    assert len(calls) == 9


def test_the_modern_block_against_library_parts():
    block = scrambled(**ALL_MODERN).model.blocks[0]
    x, condition, index = torch.randn(2, 16, 16), torch.randn(2, 16), torch.arange(16)
    axes = [get_1d_rotary_pos_embed(4, place, 100, use_real=True) for place in (index % 4, index // 4)]
    turns = [torch.cat(parts, 1) for parts in zip(*axes, strict=True)]
    norm, head_norm = (nn.RMSNorm(width, 1e-6, elementwise_affine=False) for width in (16, 8))
    shift_1, scale_1, gate_1, shift_2, scale_2, gate_2 = block.adaLN_modulation(condition)

    query, key, value = block.attn.qkv(norm(x) * (1 + scale_1) + shift_1).view(2, 16, 3, 2, 8).permute(2, 0, 3, 1, 4)
    query, key = apply_rotary_emb(head_norm(query) * block.attn.qk_gain, turns), apply_rotary_emb(head_norm(key), turns)
    h = x + gate_1 * block.attn.proj(((query @ key.mT / 8**0.5).softmax(-1) @ value).transpose(1, 2).flatten(2))
    gate, up = block.mlp.fc1(norm(h) * (1 + scale_2) + shift_2).chunk(2, -1)
    wanted = h + gate_2 * block.mlp.fc2(gate * gate.sigmoid() * up)
    torch.testing.assert_close(block(x, condition, rotary_table(4, 8)), wanted)


def test_the_modern_block_keeps_the_size_at_xl():
    with torch.device("meta"):
        plain, modern = (MaskDiTModule(4, 32, 1000, preset="XL/2", **settings) for settings in ({}, ALL_MODERN))
    counts = [sum(parameter.numel() for parameter in module.parameters()) for module in (plain, modern)]
    assert counts[1] == pytest.approx(counts[0], rel=0.001)


@pytest.mark.parametrize("key", MODERN)
def test_each_part_acts_alone_and_every_weight_learns(key):
    module, plain, batch = scrambled(**{key: True}), scrambled(), latent_batch()
    shared = {name: t for name, t in plain.state_dict().items() if t.shape == module.state_dict()[name].shape}
    module.load_state_dict(shared, strict=False)
    loss = module.loss(batch)["loss"]
    assert (loss != plain.loss(batch)["loss"]).all()
    loss.sum().backward()
    assert [name for name, parameter in module.named_parameters() if not parameter.grad.any()] == []


def test_the_default_spans_are_the_papers():
    assert [route_span(depth, None, None) for depth in (12, 28, 6)] == [range(2, 9), range(2, 25), range(1, 5)]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("cls", [False, True])
def test_routing_against_a_loop_over_examples(masked, cls):
    network = scrambled(depth=4, pad_cls_token=cls, **ALL_MODERN).model
    keep = torch.rand(3, 16).argsort(1)[:, :10] if masked else None
    route, seen = Route(range(1, 3), torch.rand(3, 10 if masked else 16).argsort(1)[:, :5]), []
    hooks = [network.blocks[index].register_forward_pre_hook(lambda _, given: seen.append(given)) for index in (1, 3)]
    hooks.append(network.blocks[0].register_forward_hook(lambda _, given, output: seen.append(output)))
    network(*inputs(), keep, route=route)
    for hook in hooks:
        hook.remove()
    before, (_, condition, *_), (after, *_, exact, _) = seen
    assert exact
    for example in range(3):
        rows = [0] * cls + [cls + place for place in route.kept[example].tolist()]
        patches = [0] * cls + [cls + patch for patch in (keep[example].tolist() if masked else range(16))]
        tokens, turns = before[None, example, rows], rotary_table(4, 8, cls)[[patches[row] for row in rows]]
        for block in network.blocks[1:3]:
            tokens = block(tokens, condition[None, example], turns)
        wanted = before[example].clone()
        wanted[rows] = tokens[0]
        torch.testing.assert_close(after[example], wanted)


def test_the_order_of_kept_and_routed_tokens_does_not_matter():
    network, given = scrambled(depth=3, rope=True).model, inputs()
    keep, kept = (torch.rand(3, 16).argsort(1) for _ in range(2))
    torch.testing.assert_close(network(*given, keep, route=Route(range(1, 2), kept)), network(*given))


def test_only_training_is_routed_and_the_next_block_is_in_fp32():
    module, seen = scrambled(depth=4, route_ratio=0.75, mask_ratio=0), []
    for block in module.model.blocks:
        block.mlp.register_forward_hook(lambda _, given, output: seen.append((output.shape[1], output.dtype)))
    with torch.autocast("cpu", torch.bfloat16):
        module.loss(latent_batch())
        module.eval().loss(latent_batch())
    half = torch.bfloat16
    assert seen == [(16, half), (4, half), (4, half), (16, torch.float32), *[(16, half)] * 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"route_ratio": 0.5}, "cannot bypass blocks 1 to 0 of 2"),
        ({"route_ratio": 0.5, "depth": 4, "route_end": 3}, "model.route_end, which a block must follow"),
        ({"route_ratio": 0.9, "depth": 4}, "route_ratio=0.9 keeps none of the 8"),
        ({"rope": True, "heads": 8}, "multiple of 4 × 8 heads"),
    ],
)
def test_impossible_settings(settings, message):
    with pytest.raises(UserError, match=message):
        scrambled(**settings)


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    return train(tmp_path_factory.mktemp("fast"), *EVERYTHING)


@pytest.mark.slow
def test_resume_is_exact(fast, tmp_path):
    train(tmp_path, *EVERYTHING, "trainer.max_steps=3")
    assert_same_run(train(tmp_path, *EVERYTHING), fast)


@pytest.mark.slow
def test_what_belongs_to_the_other_model_is_refused(fast, trained, tmp_path):
    out = f"out={tmp_path / 'x.pt'}"
    assert "churn applies only with model.objective=edm" in refusal(command, "sample", f"checkpoint={fast}", "churn=1")
    assert "mu applies only with model.objective=flow" in refusal(command, "sample", f"checkpoint={trained}", "mu=1")
    assert "model.objective=flow. Use" in refusal(command, "export", f"checkpoint={fast}", "format=original", out)
    assert "model.objective=edm" in refusal(train, tmp_path, f"init_from={trained}", "model.objective=flow")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "tolerance"),
    [
        pytest.param("compile=true activation_checkpointing=true", 1e-4, marks=pytest.mark.quality),
        ("trainer.precision=bf16-mixed", 0.02),
        ("trainer.precision=bf16-true", 0.02),
        ("trainer.precision=16-mixed fp16_loss_scale=256", 0.02),
        ("trainer.precision=fp8", 0.02),
    ],
)
def test_compilers_and_precisions_track_fp32(fast, tmp_path, words, tolerance):
    assert series(train(tmp_path, *EVERYTHING, *words.split())) == pytest.approx(series(fast), rel=tolerance)


def test_mix_ffn_convolves_the_grid_and_takes_missing_tokens_for_zeros():
    torch.manual_seed(0)
    layer, x = DepthwiseConv(3, 4), torch.randn(2, 16, 3)
    planes, kernels = x[0].T.reshape(3, 4, 4).numpy(), layer.kernel.detach().numpy()
    wanted = [plane + correlate2d(plane, kernel, "same") for plane, kernel in zip(planes, kernels, strict=True)]
    np.testing.assert_allclose(layer(x, None)[0].T.reshape(3, 4, 4).detach(), wanted, atol=1e-5)
    kept = torch.tensor([9, 2, 5, 6])
    gaps = torch.zeros_like(x).index_copy(1, kept, x[:, kept])
    torch.testing.assert_close(layer(x[:, kept], kept.expand(2, -1)), layer(gaps, None)[:, kept])
