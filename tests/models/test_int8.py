"""Products in int8."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_diffusion.commands.cli import main
from lightning_diffusion.models import int8
from lightning_diffusion.models.adapters.lora import Adapter, adapted_layers
from lightning_diffusion.models.families.registry import FAMILIES
from lightning_diffusion.models.packed_linear import PackedLinear
from lightning_diffusion.training.acceleration import recompute_activations
from tests.conformance.recipes import each
from tests.models.test_frozen_base import gradients
from tests.running import assert_same_run, checkpoint, on_two_ranks, series


@pytest.fixture(autouse=True)
def every_layer_on_any_processor(monkeypatch):
    monkeypatch.setattr(int8, "LEAST_WIDTH", 0)
    monkeypatch.setattr(PackedLinear, "int8_products", True)


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._int_mm.default
        return func(*args, **(kwargs or {}))


def layers(inputs=512, outputs=96, kind="int8"):
    torch.manual_seed(0)
    plain, other = (nn.Linear(inputs, outputs).requires_grad_(False) for _ in range(2))
    other.load_state_dict(plain.state_dict())
    return plain, PackedLinear.convert(other, kind)


def error(found, wanted):
    return ((found.float() - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(("features", "size"), [(3072, 256), (320, 64), (1152, 64), (48, 16)])
def test_the_rotation_is_its_own_inverse_and_changes_no_product(features, size):
    rotation, x, weight = int8.hadamard(features), torch.randn(5, features), torch.randn(7, features)
    assert torch.equal(rotation @ rotation, torch.eye(size)) and (rotation.abs() == size**-0.5).all()
    assert error(int8.rotate(x, rotation) @ int8.rotate(weight, rotation).T, x @ weight.T) < 1e-5


@pytest.mark.parametrize("rows", [1, 17, 300])
def test_the_integer_product_is_exact(rows):
    left, right = (torch.randint(-127, 128, shape, dtype=torch.int8) for shape in ((rows, 3072), (40, 3072)))
    left[0], right[0] = 127, -127
    for other in (right.T, right.T.contiguous()):
        assert torch.equal(int8.integer_product(left, other).double(), left.double() @ other.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("products", [True, False])
def test_both_passes_are_within_about_a_percent(dtype, products):
    (plain, packed), x, incoming = layers(), 100 * torch.randn(2, 9, 512), 1e-2 * torch.randn(2, 9, 96)
    packed.int8_products, x[0, 0] = products, 0
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32), Products() as seen:
        y = packed(x.requires_grad_())
        y.backward(incoming.to(dtype))
    assert (y.dtype, seen.count) == (dtype, 2 * products)
    assert error(y, plain(x)) < 0.012 and error(x.grad, incoming @ plain.weight) < 0.012
    assert error(packed.weight, plain.weight) < 0.01


def test_working_in_pieces_changes_no_bit(monkeypatch):
    packed, x = layers(64, 2056)[1], torch.randn(1, 40, 64, requires_grad=True)
    results = []
    for at_once in (2**30, 1):
        monkeypatch.setattr(int8, "_CPU_VALUES_AT_ONCE", at_once)
        results.append((y := packed(x), *torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_rotation_tames_outliers():
    (plain, packed), x = layers(), torch.randn(1, 64, 512)
    x[..., [3, 200, 400]] *= 100
    values, scales = int8.quantize_rows(plain.weight)
    unrotated = int8.linear(x[0], values, scales[:, 0]) + plain.bias
    assert error(packed(x), plain(x)) < min(0.01, error(unrotated, plain(x)) / 3)


def test_a_token_does_not_depend_on_the_others_and_an_overflow_stays_visible():
    packed, x = layers()[1], torch.randn(3, 4, 512)
    x[2, 0, 0], x[2, 1, 0] = torch.inf, torch.nan
    y = packed(x)
    torch.testing.assert_close(y[:1], packed(x[:1]))
    assert y.isfinite().any(-1).flatten().tolist() == [True] * 8 + [False] * 2 + [True] * 2


def test_modulations_and_narrow_layers_are_unpacked(monkeypatch):
    monkeypatch.setattr(int8, "LEAST_WIDTH", 512)
    for shape, kind, axes, count in [
        ((512, 512), "int8", (1, 20), 1),
        ((512, 512), "int8", (20,), 0),
        ((512, 512), "int8_weights", (1, 20), 0),
        ((2048, 64), "int8", (1, 20), 0),
        ((1032, 1024), "int8", (1, 20), 0),
    ]:
        (plain, packed), x = layers(*shape, kind), torch.randn(*axes, shape[0])
        with Products() as seen:
            assert error(packed(x), plain(x)) < 0.012
        assert seen.count == count


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", "inductor"])
def test_it_compiles_whole_and_keeps_no_other_weight(backend):
    network, x, kept = nn.Sequential(layers(1024, 2048)[0]), torch.randn(1, 8, 1024, requires_grad=True), []
    Adapter(4, 4).add_to(network, ["0"])
    layer = PackedLinear.convert(network[0].base_layer, "int8")
    layer.int8_products = None  # The rule for the device is compiled too.
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        result = torch.compile(network, backend=backend, fullgraph=True)(x)
    own = {tensor.untyped_storage().data_ptr() for tensor in layer.buffers()}
    assert sum(t.nbytes for t in kept if t.untyped_storage().data_ptr() not in own) < layer.packed.nbytes / 4
    compiled, eager = (torch.autograd.grad(y.square().sum(), x)[0] for y in (result, network(x)))
    assert error(compiled, eager) < 2e-3


def test_checkpointing_leaves_out_a_blocks_last_product():
    block = nn.Sequential(layers(64, 64)[0], nn.GELU(), layers(64, 64)[0])
    Adapter(4, 4).add_to(block, ["0", "2"])
    for layer in adapted_layers(block).values():
        PackedLinear.convert(layer.base_layer, "int8")
    recompute_activations([block])
    with Products() as seen:
        block(torch.randn(1, 4, 64, requires_grad=True)).sum().backward()
    assert seen.count == 2 + 1 + 2


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_keep_their_direction_and_swapping_changes_no_bit(family):
    with Products() as seen:
        found = gradients(family, quantize="int8")
    assert seen.count and torch.cosine_similarity(found, gradients(family), 0) >= 0.999
    assert torch.equal(found, gradients(family, quantize="int8", swap_blocks=4))


@pytest.mark.slow
@each(["flow_finetune", "sd_finetune-sdxl_lora", "ultratex-flux2_lora"])
def test_a_run_tracks_the_plain_one_and_resumes_exactly(user, tmp_path):
    whole = user.train(tmp_path / "whole", "model.quantize=int8")
    user.train(tmp_path / "parts", "model.quantize=int8", "trainer.max_steps=2")
    assert_same_run(whole, user.train(tmp_path / "parts", "activation_checkpointing=0.5"))
    assert checkpoint(tmp_path / "parts")["config"]["activation_checkpointing"] == 0.5
    unpacked = user.train(tmp_path / "unpacked", "model.quantize=int8_weights", "trainer.max_steps=1")
    assert series(unpacked)[1] != series(whole)[1] == pytest.approx(series(user.finished)[1], rel=0.01)


@pytest.mark.slow
@each(["flow_finetune"])
def test_two_sharded_ranks_give_the_losses_of_one_process(user, tmp_path):
    keys = ["model.quantize=int8", "trainer.max_steps=2"]
    whole = user.train(tmp_path / "whole", *keys, "data.batch_size=2")
    words = user.words("train", tmp_path / "sharded", *keys, "data.batch_size=1", "trainer.strategy=fsdp")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.running.command", command_with_int8_products)
        on_two_ranks(*words, "trainer.devices=2")
    assert series(tmp_path / "sharded") == pytest.approx(series(whole), rel=1e-4)


def command_with_int8_products(*words):
    int8.LEAST_WIDTH, PackedLinear.int8_products = 0, True
    with Products() as seen:
        main(words=list(map(str, words)))
    assert seen.count
