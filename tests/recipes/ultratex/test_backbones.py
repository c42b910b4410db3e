"""Our passes through the transformers, against diffusers' own."""

import diffusers
import pytest
import torch
from torch.nn import functional

from benchmarks.turns import extra_memory_mb
from lightning_diffusion.recipes.ultratex.attention import AttentionPattern, PrefixCache
from lightning_diffusion.recipes.ultratex.backbones import BACKBONES as KINDS
from lightning_diffusion.recipes.ultratex.backbones.qwen21 import position_ids
from lightning_diffusion.recipes.ultratex.canvas import Tokens
from lightning_diffusion.training.acceleration import accelerate
from lightning_diffusion.training.weights import trainable_parameters
from tests.recipes.ultratex.parts import BACKBONES, example, module_of, with_random_adapters

TIME = torch.tensor([0.7])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def stock(backbone):
    return getattr(diffusers, KINDS[backbone].family.transformer_class).from_pretrained(
        KINDS[backbone].family("miniature").source, subfolder="transformer"
    )


def grid_of(frame, rows, columns, *rest):
    return [(frame, row, column, *rest) for row in range(rows) for column in range(columns)]


def stock_velocity(backbone, target, given, network=None):
    network, g, length = network or stock(backbone), given.grid, len(given.text)
    if backbone == "qwen21":
        # Its text has a slot for every four tokens of a condition.
        slots = torch.arange(length + 13 * g**2 // 4) >= length
        text = functional.pad(given.text, (0, 0, 0, 7 * g**2 // 4))
        images = torch.cat([given.normals.values, given.reference.values, target.values])
        shapes = [[(1, 2 * g, 3 * g), (1, g, g), (1, 2 * g, 3 * g)]]
        return network(images[None], text[None], TIME, shapes, slots[None]).sample[0, -6 * g**2 :]
    images = torch.cat([target.values, given.normals.values, given.reference.values])[None]
    if backbone == "krea2":
        ids = [(0, 0, 0)] * length + grid_of(0, 2 * g, 3 * g) + grid_of(1, 2 * g, 3 * g) + grid_of(2, g, g)
        return network(images, given.text.view(1, length, 12, -1), TIME, torch.tensor(ids)).sample[0, : 6 * g**2]
    ids = torch.tensor(grid_of(0, 2 * g, 3 * g, 0) + grid_of(10, 2 * g, 3 * g, 0) + grid_of(20, g, g, 0))
    text_ids = torch.tensor([(0, 0, 0, j) for j in range(length)])
    return network(images, given.text[None], TIME, ids, text_ids).sample[0, : 6 * g**2]


@pytest.mark.parametrize("backbone", BACKBONES)
def test_on_full_grids_we_equal_the_stock_forward(backbone):
    module = module_of(backbone)
    target, given = example(module, grid=4)
    wanted = stock_velocity(backbone, target, given)
    torch.testing.assert_close(module.velocity(target, TIME, given), wanted, atol=5e-6, rtol=0)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_dropping_tokens_equals_masking_them_as_keys(backbone, monkeypatch):
    module = module_of(backbone)
    (whole, all_given), (target, given) = example(module, 4), example(module, 4, share=0.5)
    dropped = module.velocity(target, TIME, given)

    images = [(target, 96), (given.normals, 96), (given.reference, 16)]
    images = images[1:] + images[:1] if backbone == "qwen21" else images
    kept = torch.cat([torch.ones(10, dtype=torch.bool), *(torch.isin(torch.arange(n), i.cells) for i, n in images)])
    owner = torch.cat([torch.arange(10), *(torch.full((n,), 10 + k) for k, (_, n) in enumerate(images))])
    mask = kept & ((owner[:, None] >= owner) | (backbone != "qwen21"))

    def masking(self, *parts):
        output = functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in parts), mask)
        return output.transpose(1, 2).flatten(2)

    monkeypatch.setattr(AttentionPattern, "__call__", masking)
    torch.testing.assert_close(dropped, module.velocity(whole, TIME, all_given)[target.cells], atol=5e-6, rtol=0)


def test_qwen_positions():
    ids = position_ids(*example(module_of("qwen21"), grid=2))
    assert ids[9].tolist() == [9, 9, 9] and ids[[10, 34, 38], 0].tolist() == [10, 16, 18]
    assert ids[38].tolist() == [18, -2, -3]
    odd = position_ids(*example(module_of("qwen21"), grid=3))
    assert (odd[10].tolist(), odd[64].tolist()) == ([10, -3, -5], [19, -1.5, -2])


def test_a_long_assets_cached_steps_equal_a_short_ones():
    results = []
    for module in (module_of("qwen21"), module_of("qwen21", long_asset_tokens=100)):
        (target, given), cache = example(module, grid=8, share=0.8), PrefixCache(0.3)
        results.append([module.velocity(target, time, given, cache) for time in (torch.ones(1), TIME)])
    assert cache.on_host
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("ratio", [1, 0.3])
def test_cached_steps_equal_uncached_ones(ratio):
    module = module_of("qwen21", keep_ratio=ratio)
    target, given = example(module, grid=8, share=0.8)
    other = Tokens(-target.values, target.cells)
    caches = [PrefixCache(ratio), PrefixCache(1.0)]
    module.velocity(target, torch.ones(1), given, caches[0])
    module.velocity(other, TIME, given, caches[1])
    torch.testing.assert_close(caches[0].layers, caches[1].layers, atol=0, rtol=0)  # The prefix ignores the target.

    torch.testing.assert_close(module.velocity(other, TIME, given, caches[0]), module.velocity(other, TIME, given))
    dense = module_of("qwen21").velocity(other, TIME, given)
    torch.testing.assert_close(module.velocity(other, TIME, given, caches[1]), dense)
    assert torch.allclose(module.velocity(other, TIME, given), dense, atol=1e-5) == (ratio == 1)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_long_asset_gives_the_same_gradients_from_less_memory(backbone, checkpointing):
    def step(**settings):
        module = module_of(backbone, adapter="lora", rank=4, keep_ratio=0.4, **settings)
        accelerate(with_random_adapters(module), activation_checkpointing=checkpointing)
        target, given = example(module, grid=8, share=0.8)
        with torch.enable_grad():
            velocity = module.velocity(target, TIME, given)
            peak = extra_memory_mb(velocity.square().mean().backward)
        return velocity.detach(), {name: weight.grad for name, weight in trainable_parameters(module).items()}, peak

    timed = {"ref_timestep_zero": True} if backbone == "krea2" else {}
    (*whole, large), (*pieces, small) = step(**timed), step(long_asset_tokens=100, **timed)
    torch.testing.assert_close(pieces, whole, atol=2e-6, rtol=1e-4)
    assert not checkpointing or small < large


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_block_is_sparse(backbone, monkeypatch):
    from lightning_diffusion.recipes.ultratex import sparse

    module, calls, gathered = module_of(backbone, keep_ratio=0.2), [], sparse.gathered_blocks
    monkeypatch.setattr(sparse, "gathered_blocks", lambda *parts: calls.append(parts[3].shape[2]) or gathered(*parts))
    target, given = example(module, grid=8)
    module.velocity(target, TIME, given)
    assert calls == [2, 2, 2]  # a fifth of 14 key blocks


def test_ref_timestep_zero_equals_per_token_modulation_and_changes_nothing_at_zero():
    plain, zeroed = module_of("krea2"), module_of("krea2", ref_timestep_zero=True)
    target, given = example(plain)
    torch.testing.assert_close(*(m.velocity(target, torch.zeros(1), given) for m in (plain, zeroed)))
    assert not torch.allclose(*(m.velocity(target, TIME, given) for m in (plain, zeroed)), atol=1e-4)

    network = stock("krea2")
    times = torch.cat([TIME.expand(10 + 24), torch.zeros(28)])
    by_token = network.time_mod_proj(functional.gelu(network.time_embed(times, times.dtype), approximate="tanh"))
    for block in network.transformer_blocks:
        block.register_forward_pre_hook(lambda _, args: (args[0], by_token.transpose(0, 1), *args[2:]))
    torch.testing.assert_close(zeroed.velocity(target, TIME, given), stock_velocity("krea2", target, given, network))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_positions_past_256_survive_bf16(backbone):
    module, seen = module_of(backbone), []
    target, given = example(module, grid=128, share=1e-3)
    next(iter(module.blocks())).register_forward_pre_hook(lambda _, arguments: seen.append(arguments[2]))
    module.velocity(target, TIME, given)
    with torch.autocast("cpu", torch.bfloat16):
        module.velocity(target, TIME, given)
    assert (target.cells % 384).max() > 256
    torch.testing.assert_close(seen[0], seen[-1], atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "training", "published"),
    [("krea2", (1.15, 1.15), None), ("qwen21", (0.6935, 1.3129), None), ("flux2", (1.15, 3.23), (0.5217, 0.7167))],
)
def test_the_shift_of_time(backbone, training, published):
    for flag, wanted in ((False, training), (True, published or training)):
        modules = [module_of(backbone, resolution=side, mu=None, published_sampling=flag) for side in (1024, 2048)]
        assert [module.mu for module in modules] == pytest.approx(training, abs=1e-4)
        assert [module.sampling_mu for module in modules] == pytest.approx(wanted, abs=1e-4)
