import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.plain_maskdit import PlainMaskDiT, plain_loss
from lightning_diffusion import MaskDiTModule, UserError
from lightning_diffusion.training.acceleration import accelerate
from tests.recipes.maskdit.parts import SIZE, latent_batch, scrambled
from tests.running import checkpoint, series, train


def test_xl2_has_the_published_parameter_count():
    with torch.device("meta"):
        module = MaskDiTModule(4, 32, 1000, preset="DiT-XL/2")
    assert sum(tensor.numel() for tensor in module.state_dict().values()) == 730_541_200


def test_initialisation():
    torch.manual_seed(0)
    weights = MaskDiTModule(4, 8, 100, width=256, depth=1, pad_cls_token=True).model.state_dict()
    zero = {name for name, tensor in weights.items() if not tensor.any()}
    assert zero == {n for n in weights if n.endswith("bias") or "adaLN" in n or n.endswith("_layer.linear.weight")}
    for name in ("t_embedder.mlp.2.weight", "y_embedder.embedding_table.weight", "cls_token_embedder.weight"):
        assert weights[name].std() == pytest.approx(0.02, rel=0.03)
    assert MaskDiTModule(4, 8, 100, label_init=1).model.y_embedder.embedding_table.weight.std().item() == pytest.approx(
        1, rel=0.03
    )
    assert weights["mask_token"].std() == pytest.approx(0.02, rel=0.3)
    assert weights["x_embedder.proj.weight"].abs().max() == pytest.approx((6 / (256 + 16)) ** 0.5, rel=0.01)
    assert weights["blocks.0.attn.qkv.weight"].abs().max() == pytest.approx((6 / (4 * 256)) ** 0.5, rel=0.01)


def test_the_benchmark_baseline_computes_the_same_loss():
    module, plain = scrambled(), PlainMaskDiT(8, 10, SIZE)
    plain.load_state_dict(module.model.state_dict())
    clean, noise, sigma = torch.randn(4, 4, 8, 8), torch.randn(4, 4, 8, 8), torch.rand(4) + 0.1
    labels, order = torch.arange(4), torch.rand(4, 16).argsort(1)
    torch.testing.assert_close(
        module.loss_terms(clean, labels, sigma, noise, order[:, :8])["loss"],
        plain_loss(plain, clean, torch.eye(10)[labels], sigma, noise, order),
    )


def test_training_drops_labels_and_patches_and_evaluation_does_not():
    module, calls = scrambled(), []
    module.model.register_forward_pre_hook(
        lambda _, inputs, named: calls.append((*inputs, named.get("keep"))), with_kwargs=True
    )
    batch = latent_batch(2000)
    module.loss(batch)
    module.eval().loss(batch)
    (_, time, labels, keep), (_, _, all_labels, no_mask) = calls
    assert (labels == -1).float().mean() == pytest.approx(0.1, abs=0.02)
    assert (4 * time).mean() == pytest.approx(-1.2, abs=0.08)
    assert (4 * time).std() == pytest.approx(1.2, abs=0.08)
    assert keep.shape == (2000, 8)
    assert (keep.flatten().bincount() / 2000 - 0.5).abs().max() < 0.05
    assert no_mask is None
    assert torch.equal(all_labels, batch["labels"])


def test_a_vanishing_mask_ratio_gives_the_unmasked_loss():
    batch = latent_batch()
    torch.testing.assert_close(scrambled(mask_ratio=1e-20).loss(batch), scrambled(mask_ratio=0).loss(batch))


def test_a_mask_that_keeps_nothing_is_refused():
    with pytest.raises(UserError, match=r"mask_ratio=0\.95 keeps none of the 16"):
        scrambled(mask_ratio=0.95)


@pytest.mark.parametrize(("guidance", "batch"), [(1.0, 3), (1.5, 6)])
def test_guidance_costs_a_second_half_only_when_it_is_on(guidance, batch):
    module, sizes = scrambled().eval(), []
    module.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    module.generate([0, 1, 2], module.sampling(steps=5, guidance=guidance))
    assert sizes == [batch] * 9


def test_activation_checkpointing_keeps_gradients_and_saves_less():
    batch, results = latent_batch(), []
    for on in (False, True):
        module, saved = accelerate(scrambled(), activation_checkpointing=on), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t.numel()) or t, lambda t: t):
            loss = module.loss(batch)["loss"].mean()
        loss.backward()
        results.append(({name: parameter.grad for name, parameter in module.named_parameters()}, sum(saved)))
    torch.testing.assert_close(results[0][0], results[1][0])
    assert results[1][1] < results[0][1] / 2


def test_a_step_between_logs_reads_no_value_from_the_device(tmp_path):
    """On a GPU, each of these operations would make the host wait."""

    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "masked_select")
            return function(*args, **(kwargs or {}))

    counts = []
    for steps in (4, 12):
        with Reads() as reads:
            train(tmp_path / str(steps), f"trainer.max_steps={steps}", "log_every=20", "trainer.gradient_clip_val=1")
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


def test_fine_tuning_starts_from_both_sets_of_weights_with_a_fresh_optimizer(trained, tmp_path):
    frozen = ["optimizer.lr=0", "callbacks.ema.decay=1", "callbacks.ema.warmup=false"]
    train(tmp_path, f"init_from={trained}", "model.mask_ratio=0", "trainer.max_steps=2", *frozen)
    before, after = checkpoint(trained), checkpoint(tmp_path)
    for part in ("state_dict", "ema"):
        torch.testing.assert_close(after[part], before[part], rtol=0, atol=0)
    assert after["optimizer_states"][0]["state"][0]["step"] == after["global_step"] == 2
    assert not series(tmp_path, "train/mae")


def test_the_mask_follows_its_schedule_to_zero(tmp_path):
    train(tmp_path, "model.mask_schedule=cosine4", "model.mask_steps=4")
    ratios = list(series(tmp_path, "train/mask_ratio").values())
    assert ratios == pytest.approx([0.5, 0.36428, 0.125, 0.010723, 0, 0], abs=1e-5)
    assert list(series(tmp_path, "train/mae")) == [1, 2, 3, 4]
