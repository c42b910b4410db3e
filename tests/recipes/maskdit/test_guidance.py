import numpy as np
import pytest
import torch

from lightning_diffusion import load_model
from lightning_diffusion.recipes.maskdit.layers import patchify
from lightning_diffusion.recipes.maskdit.routing import Route
from tests.recipes.maskdit.parts import scrambled
from tests.running import command, refusal, series, train

FLOW = {"objective": "flow", "use_decoder": False, "depth": 3}


def cut_short(module):
    """An ordinary network made of the blocks up to `internal_block` and the early output layer."""
    short = scrambled(**{**FLOW, "depth": module.shape.internal_block + 1}).model
    weights = module.model.state_dict()
    short.load_state_dict({name: weights[name.replace("final_layer", "early_layer")] for name in short.state_dict()})
    return short


def test_the_early_loss_is_that_of_the_shorter_network_on_the_patches_that_reach_it():
    module = scrambled(**FLOW, internal_weight=0.5, internal_block=1)
    clean, noise, labels, sigma = torch.randn(2, 4, 8, 8), torch.randn(2, 4, 8, 8), torch.arange(2), torch.ones(2)
    keep = torch.tensor([[0, 3, 5], [9, 2, 7]])
    terms = module.loss_terms(clean, labels, sigma, noise, keep)
    velocity = cut_short(module)((clean + noise) / 2, sigma / 2, labels, keep)
    wanted = patchify((velocity - (noise - clean)) ** 2, 2).mean(-1).gather(1, keep).mean(1)
    torch.testing.assert_close(terms["internal"], wanted)
    torch.testing.assert_close(terms["loss"], terms["dsm"] + 0.1 * terms["mae"] + 0.5 * wanted)

    # With the first block an identity, routing some patches through the second is the same as keeping only those.
    for parameter in module.model.blocks[0].adaLN_modulation.parameters():
        parameter.detach().zero_()
    routed = module.loss_terms(clean, labels, sigma, noise, None, Route(range(1, 2), keep))
    torch.testing.assert_close(routed["internal"], module.loss_terms(clean, labels, sigma, noise, keep)["internal"])


def test_one_guided_step_follows_the_formulas(tmp_path):
    module, weak = scrambled(**FLOW, internal_weight=0.5).eval(), scrambled(**{**FLOW, "depth": 1, "width": 8})
    weak.exporters()["safetensors"](tmp_path / "weak.safetensors")
    noise = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(7))

    def velocity(network, label=3):
        return network(noise, torch.ones(1), torch.tensor([label]))

    def internal(label):
        return 1.5 * velocity(module.model, label) - 0.5 * velocity(cut_short(module), label)

    def step(**options):
        sampling = module.sampling(steps=2, solver="euler", class_idx=3, guidance_interval=(0.9, 1), **options)
        return module.generate([7], sampling)

    def after(first):
        middle = noise - first / 2
        return middle - module.model(middle, torch.tensor([0.5]), torch.tensor([3])) / 2

    auto = {"autoguidance": 2, "weak_model": tmp_path / "weak.safetensors"}
    torch.testing.assert_close(step(internal_guidance=1.5), after(internal(3)))
    torch.testing.assert_close(step(**auto), after(2 * velocity(module.model) - velocity(weak.model)))
    everything = 3 * (2 * internal(3) - velocity(weak.model)) - 2 * internal(-1)
    torch.testing.assert_close(step(internal_guidance=1.5, guidance=3, **auto), after(everything))


@pytest.mark.slow
def test_a_run_guides_itself_by_its_early_output_and_an_early_checkpoint(tmp_path, trained):
    run = train(
        tmp_path / "run", "model.depth=2", "model.internal_weight=0.5", "save_every=2", "data.conditional=false"
    )
    assert len(series(run, "train/internal")) == 6 and load_model(run).hparams["internal_block"] == 0
    words, early = ["sample", f"checkpoint={run}", "seeds=0", "decode=false"], run / "checkpoints/step-00000002.ckpt"
    options = [[], ["internal_guidance=2"], ["autoguidance=2", f"weak_model={early}"]]
    for index, given in enumerate(options):
        command(*words, *given, f"out={tmp_path / str(index)}")
    assert len({np.load(tmp_path / str(index) / "000000.npy").tobytes() for index in range(3)}) == 3
    words.append(f"out={tmp_path / 'no'}")
    assert "needs a scale" in refusal(command, *words, f"weak_model={early}")
    assert "needs weak_model" in refusal(command, *words, "autoguidance=2")
    assert "model.classes=10" in refusal(command, *words, "autoguidance=2", f"weak_model={trained}")
    assert "internal_weight" in refusal(command, *words, f"checkpoint={trained}", "internal_guidance=2")
    assert "internal_weight" in refusal(command, "export", words[1], "format=original", f"out={tmp_path / 'a.pt'}")


@pytest.mark.parametrize("words", [["model.internal_block=0"], ["model.internal_weight=1", "model.internal_block=1"]])
def test_an_early_output_needs_a_weight_and_a_block(tmp_path, words):
    assert "internal_block" in refusal(train, tmp_path, *words)
