"""Quantised and swapped bases."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_, to_nf4

from lightning_diffusion import Batch, FlowFinetuneModule, UserError, load_model
from lightning_diffusion.data.stream import BatchPlan
from lightning_diffusion.models import lazy_weights as lazy_weights
from lightning_diffusion.models import packing
from lightning_diffusion.models.families.flow_transformer import FlowTransformer
from lightning_diffusion.models.families.registry import FAMILIES
from lightning_diffusion.models.packed_linear import PackedLinear
from lightning_diffusion.runtime import swapping
from lightning_diffusion.training.weights import trainable_parameters
from tests.conformance.recipes import each
from tests.running import assert_same_run, command, refusal, series

FROZEN = ["flow_finetune", "sd_finetune-sdxl_lora", "ultratex-flux2_lora", "osufusion-full_dora"]


def linear():
    torch.manual_seed(0)
    layer = nn.Linear(512, 96).requires_grad_(False)
    layer.weight[3] *= 50
    return layer


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_a_compiled_layer_keeps_no_unpacked_weight(kind):
    layer, x, kept = PackedLinear.convert(linear(), kind), torch.randn(8, 512, requires_grad=True), []
    compiled = torch.compile(layer, backend="aot_eager_decomp_partition", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        result = compiled(x)
    assert 0 < sum(tensor.nbytes for tensor in kept) < 1.5 * layer.packed.nbytes
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (result, layer(x))))


@pytest.mark.parametrize(("kind", "bits"), [("int8", 8), ("fp8", 8), ("nf4", 4.25)])
def test_the_weights_are_torchaos(kind, bits, monkeypatch):
    if kind == "nf4":
        # torchao's levels, each times its block's exact largest value
        blocks, levels = linear().weight.view(-1, 64, 1), to_nf4(linear().weight).nf4
        largest = blocks.abs().amax(1, keepdim=True)
        wanted = (levels[(blocks / largest - levels).abs().argmin(2)] * largest[:, 0]).view(96, 512)
    else:
        monkeypatch.setattr(packing, "_VALUES_AT_ONCE", 5000)
        config = Int8WeightOnlyConfig if kind == "int8" else Float8WeightOnlyConfig
        quantize_(theirs := nn.Sequential(linear()), config(set_inductor_config=False))
        wanted = theirs[0].weight.dequantize()
    layer = PackedLinear.convert(linear(), kind)
    torch.testing.assert_close(layer.weight, wanted, atol=0, rtol=2**-8 if kind == "nf4" else 0)
    assert 0 <= len(layer.packed) - 96 * 512 * bits / 8 <= 2048 and list(layer.state_dict()) == ["bias"]


@pytest.mark.parametrize("kind", ["int8", "fp8", "nf4"])
@pytest.mark.parametrize("shape", [(5, 7), (3, 6), (130, 64)])
def test_odd_shapes_and_rows_of_zeros(kind, shape):
    layer = nn.Linear(*shape[::-1]).requires_grad_(False)
    layer.weight[1] = 0
    plain = layer.weight.clone()
    assert (PackedLinear.convert(layer, kind).weight - plain).abs().max() < 0.16 * plain.abs().max()
    layer = nn.Linear(*shape[::-1]).requires_grad_(False)
    layer.weight.zero_()
    assert not PackedLinear.convert(layer, kind).weight.any()


def test_nothing_is_kept_for_the_backward_pass():
    layer, x, saved = PackedLinear.convert(linear(), "int8"), torch.randn(2, 3, 512, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda kept: kept):
        layer(x).sum().backward()
    assert saved == []
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand_as(x))


def gradients(family, count=8, **settings):
    torch.manual_seed(0)
    module = FlowFinetuneModule(family=family, rank=8, **settings)
    for name, weight in trainable_parameters(module).items():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.02)
    pixels = torch.randint(256, (count, 3, 8, 8), dtype=torch.uint8).repeat_interleave(8, 2).repeat_interleave(8, 3)
    batch = Batch(
        {"pixels": pixels, "captions": (["red", "sks dog"] * count)[:count]}, BatchPlan([], []), torch.arange(count)
    )
    module.loss(batch)["loss"].mean().backward()
    return torch.cat([weight.grad.flatten() for weight in trainable_parameters(module).values()]).double()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_over_a_quantised_base(family):
    plain = gradients(family)
    cosines = {
        k: torch.cosine_similarity(plain, gradients(family, quantize=k), 0).item() for k in ("int8", "fp8", "nf4")
    }
    print(family, cosines)
    assert 1 > cosines["int8"] >= 0.999 and cosines["int8"] > cosines["fp8"] > cosines["nf4"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "settings", [{"quantize": "int8"}, {"count": 1}, {"adapter": "dora", "half_precision_base": True}]
)
def test_swapping_changes_no_bit_of_a_gradient(family, settings):
    assert torch.equal(gradients(family, **settings), gradients(family, **settings, swap_blocks=4))


@pytest.mark.slow
@each(FROZEN)
def test_swapping_changes_no_bit_of_a_run_or_a_sample(user, tmp_path):
    assert_same_run(run := user.train(tmp_path / "run", "model.swap_blocks=3"), user.finished)
    words = ["seeds=0", "decode=false"]
    swapped, plain = (
        user.run("sample", tmp_path / n, f"checkpoint={r}", *words) for n, r in (("a", run), ("b", user.finished))
    )
    assert (swapped / "000000.npy").read_bytes() == (plain / "000000.npy").read_bytes()
    assert sum(getattr(layer, "fetch", None) is not None for layer in load_model(run).modules()) >= 3
    assert "is more than the model's" in refusal(user.train, tmp_path / "many", "model.swap_blocks=99")


@pytest.mark.slow
@each(FROZEN)
def test_a_quantised_run_tracks_the_plain_one_and_merges_into_the_whole_base(user, tmp_path):
    run = user.train(tmp_path / "run", "model.quantize=int8", "trainer.max_steps=2")
    found, wanted = series(run), series(user.finished)
    assert found[1] != wanted[1] and [found[1], found[2]] == pytest.approx([wanted[1], wanted[2]], rel=0.01)
    assert list(series(user.train(run))) == [1, 2, 3, 4]  # It may go on without.
    assert "for a frozen base" in refusal(
        user.train,
        tmp_path / "x",
        "model.quantize=nf4",
        "model.adapter=none",
        *["model.pretrained=null"] * (user.name == "osufusion"),
        *["model.block_indices=null"] * (user.name == "ultratex"),
    )
    assert "cannot go with" in refusal(user.train, tmp_path / "y", "model.quantize=fp8", "trainer.precision=fp8")
    if merged := {"osufusion": "merged", "ultratex": None}.get(user.name, "diffusers"):
        outs = [
            user.run("export", tmp_path / kind / "out", f"format={merged}", f"model.quantize={kind}")
            for kind in ("nf4", "none")
        ]
        files = [
            [p.read_bytes()[-9999:] for p in sorted([out, *out.rglob("*.safetensors")]) if p.is_file()] for out in outs
        ]
        assert files[0] == files[1] != []
        with pytest.raises(UserError, match="needs the whole base"):
            load_model(user.finished, quantize="int8").exporters()[merged](tmp_path / "late")


def test_any_order_of_requests_gives_the_right_bytes_and_a_known_one_arrives_early(monkeypatch):
    monkeypatch.setattr(swapping, "_PIECE_BYTES", 64)
    blocks = [torch.randint(256, (size,), dtype=torch.uint8) for size in (100, 300, 64, 200, 7)]
    swapper, draw = swapping.Swapper(blocks), random.Random(0)
    for block in draw.choices(range(5), k=300):
        assert torch.equal(swapper.fetch(block, 2, len(blocks[block])), blocks[block][2:])
    step, copy, copies, late = [0, 1, 2, 3, 4, 3, 2, 1, 0], swapper._copy, [], 0
    swapper._copy = lambda block, slot: (copies.append(block), copy(block, slot))
    for turn in range(4):
        copies.clear()
        for block in step:
            late += turn > 1 and block not in swapper._held
            swapper.fetch(block, 0, 1)
    assert late == 0 and copies == [2, 3, 4, 2, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["flow_finetune", "ultratex"])
def test_the_text_encoder_is_gone_before_the_transformer_is_read(
    recipe, captioned, assets, meshes, object_photo, tmp_path, monkeypatch, request
):
    gc.disable()  # Otherwise a collection might free it by luck.
    request.addfinalizer(gc.enable)
    encoders, alive_at_reading = [], []
    load, fill = FlowTransformer.text_encoder, lazy_weights.LazyWeights.fill

    def noted(self, dtype):
        assert not alive_at_reading
        encoders.append(weakref.ref(network := load(self, dtype)))
        return network

    monkeypatch.setattr(FlowTransformer, "text_encoder", noted)
    monkeypatch.setattr(
        lazy_weights.LazyWeights,
        "fill",
        lambda *a, **k: (alive_at_reading.append(any(e() for e in encoders)), fill(*a, **k)),
    )
    monkeypatch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path / "cache"))
    words = [f"data.root={assets if recipe == 'ultratex' else captioned}", "data.resolution=32", "model.adapter=lora"]
    words += [
        "model.quantize=int8",
        "trainer.max_steps=1",
        "data.batch_size=1",
        "sample.steps=1",
        "callbacks.previews.count=1",
    ]
    given = [f"mesh={meshes}/ring004.glb", f"reference={object_photo}", "texture_size=16"] * (recipe == "ultratex")
    for verb in (
        ["train", f"recipe={recipe}", f"run_dir={tmp_path / 'run'}", *words],
        ["sample", f"checkpoint={tmp_path / 'run'}", f"out={tmp_path / 'out'}", "prompt=a new one", "seeds=0", *given],
    ):
        encoders.clear()
        alive_at_reading.clear()
        command(*verb)
        prepared = recipe == "ultratex" and verb[0] == "train"  # Its assets come with their prompts encoded.
        assert len(encoders) == 1 - prepared and len(alive_at_reading) > 3 and not any(alive_at_reading)


@pytest.mark.parametrize(("family", "piece"), [("zimage", "adaLN_modulation"), ("krea2", "text_fusion")])
@pytest.mark.parametrize("swap_blocks", [0, 4])
def test_sensitive_layers_are_not_quantised(family, piece, swap_blocks):
    whole, packed = (
        FlowFinetuneModule(family=family, **keys).model
        for keys in ({}, {"quantize": "nf4", "swap_blocks": swap_blocks})
    )
    layers = {name: layer for name, layer in whole.named_modules() if type(layer) is nn.Linear and "lora" not in name}
    changed = [
        name for name, layer in layers.items() if not torch.equal(packed.get_submodule(name).weight, layer.weight)
    ]
    assert changed and any(piece in name for name in layers) and not any(piece in name for name in changed)
