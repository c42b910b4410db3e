"""DiT, SiT and REPA: their files, against diffusers' own network and pipeline. Also a representation autoencoder."""

import argparse
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderRAE, DDIMScheduler, DDPMScheduler, DiTPipeline, DiTTransformer2DModel
from PIL import Image
from torch.distributions import Normal, kl_divergence

from lightning_diffusion import ExampleRandom, MaskDiTModule, load_model
from lightning_diffusion.diffusion.learnt_variance import LearntVarianceDDPM, linear_alpha_bars
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.tiny.weights import averaging_autoencoder
from tests.running import TINY, checkpoint, command, refusal, series, train

X, LABELS = torch.randn(3, 4, 8, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([5, 999, 1000])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stock_dit(out_channels=8):
    """As diffusers converts DiT's checkpoints: every block has a copy of the embedders."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8, "norm_eps": 1e-6}
    network = DiTTransformer2DModel(out_channels=out_channels, **sizes).eval()
    first, second = (block.norm1.emb for block in network.transformer_blocks)
    second.load_state_dict(first.state_dict())
    return network


def authors_state(network):
    """The tensors of the published layout, with the published time frequencies in `network`."""
    first, state = network.transformer_blocks[0].norm1.emb, {"pos_embed": network.pos_embed.pos_embed}
    layers = {"x_embedder.proj": network.pos_embed.proj, "y_embedder": first.class_embedder}
    layers |= {
        "t_embedder.mlp.0": first.timestep_embedder.linear_1,
        "t_embedder.mlp.2": first.timestep_embedder.linear_2,
    }
    layers |= {"final_layer.adaLN_modulation.1": network.proj_out_1, "final_layer.linear": network.proj_out_2}
    for number, block in enumerate(network.transformer_blocks):
        block.norm1.emb.time_proj.downscale_freq_shift, attention = 0, block.attn1
        own = {"adaLN_modulation.1": block.norm1.linear, "attn.proj": attention.to_out[0]}
        own |= {"mlp.fc1": block.ff.net[0].proj, "mlp.fc2": block.ff.net[2]}
        layers |= {f"blocks.{number}.{name}": layer for name, layer in own.items()}
        for role in ("weight", "bias"):
            fused = [getattr(layer, role) for layer in (attention.to_q, attention.to_k, attention.to_v)]
            state[f"blocks.{number}.attn.qkv.{role}"] = torch.cat(fused).detach()
    return state | {key: t for name, layer in layers.items() for key, t in layer.state_dict(prefix=f"{name}.").items()}


def imported(source, *words):
    command("import", "recipe=maskdit", f"source={source}", "out=a.ckpt", "overwrite=true", *words)
    return load_model("a.ckpt")


@pytest.mark.parametrize("project", ["DiT", "SiT", "REPA"])
@torch.no_grad()
def test_each_projects_checkpoint_predicts_as_its_network_does(project):
    network, time = stock_dit(4 if project == "REPA" else 8), torch.tensor([0.1, 0.5, 0.9])
    state = authors_state(network) | ({"projectors.0.0.weight": torch.ones(4, 16)} if project == "REPA" else {})
    arguments = {"DiT": {"model": "DiT-S/2"}, "SiT": {"path_type": "Linear"}, "REPA": {"path_type": "linear"}}[project]
    halved = {name: tensor / 2 for name, tensor in state.items()} | {"pos_embed": state["pos_embed"]}
    torch.save({"model": halved, "ema": state, "args": argparse.Namespace(**arguments)}, "0400000.pt")
    module = imported("0400000.pt", "model.heads=2")
    time = 1000 * time if project == "DiT" else time
    wanted = -network(X, 1 - time, LABELS).sample[:, :4] if project == "SiT" else network(X, time, LABELS).sample
    torch.testing.assert_close(module.model(X, time, torch.tensor([5, 999, -1])), wanted, atol=1e-4, rtol=0)
    assert (module.hparams.objective, module.progress.step) == ("ddpm" if project == "DiT" else "flow", 400_000)


def write_pipeline():
    scheduler = DDIMScheduler(clip_sample=False)
    pipeline = DiTPipeline(stock_dit(), averaging_autoencoder(), scheduler)
    pipeline.save_pretrained("pipeline")
    return pipeline


@pytest.mark.parametrize("guidance", [1.0, 3.0])
def test_a_diffusers_folder_gives_the_pipelines_picture(guidance):
    pipeline, module = write_pipeline(), imported("pipeline")
    seeded = torch.Generator().manual_seed(4)
    wanted = pipeline([7], guidance, seeded, num_inference_steps=5, output_type="np").images[0]
    found = module.pictures([4], module.sampling(class_idx=7, guidance=guidance, steps=5, spacing="leading"))[0]
    assert wanted.std() > 0.02
    np.testing.assert_allclose(found.permute(1, 2, 0) / 255, wanted, atol=1.1 / 255)


@pytest.mark.slow
def test_an_imported_dit_trains_on(photos):
    write_pipeline()
    imported("pipeline")
    command(
        "prepare",
        "recipe=maskdit",
        f"source={photos}",
        "out=latents",
        "model.autoencoder=pipeline",
        "data.resolution=16",
    )
    small = "data.batch_size=4", "trainer.max_steps=2", "eval_every=2", "sample.steps=2", "callbacks.previews.count=2"
    command(
        "train", "recipe=maskdit", "init_from=a.ckpt", "data.root=latents", "run_dir=run", "optimizer.lr=1e-6", *small
    )
    before, after = (saved["state_dict"] for saved in (torch.load("a.ckpt"), checkpoint(Path("run"))))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)


def test_wrong_and_damaged_files_are_refused():
    state, words = authors_state(stock_dit()), ["import", "recipe=maskdit", "out=a.ckpt", "model.heads=2"]
    files = {
        "may be DiT's or SiT's": state,
        "path_type=VP": {"ema": state, "args": argparse.Namespace(path_type="VP")},
        "blocks.1.mlp.fc1.bias is missing": {
            "ema": {name: tensor for name, tensor in state.items() if name != "blocks.1.mlp.fc1.bias"},
            "args": argparse.Namespace(model="DiT"),
        },
    }
    for reason, content in files.items():
        torch.save(content, "a.pt")
        assert reason in refusal(command, *words, "source=a.pt")
    Path("a.pt").write_bytes(Path("a.pt").read_bytes()[:5000])
    assert "a.pt" in refusal(command, *words, "source=a.pt")
    Path("empty").mkdir()
    assert "empty" in refusal(command, *words, "source=empty")


def test_the_parameters_are_the_papers():
    with torch.device("meta"):
        module = MaskDiTModule(4, 32, 1000, preset="DiT-XL/2", use_decoder=False, objective="ddpm", learn_variance=True)
    # The authors count the fixed position table, and a row for the null class.
    assert sum(tensor.numel() for tensor in module.state_dict().values()) + 1152 == 675_129_632


def fake_network(x, time, guide=None):
    return torch.cat([0.3 * x.sin() + time.view(-1, 1, 1, 1) / 2000, x.cos()], 1)


def test_the_ancestral_sampler_takes_diffusers_steps():
    objective, scheduler = (
        LearntVarianceDDPM(linear_alpha_bars().float()),
        DDPMScheduler(variance_type="learned_range", clip_sample=False),
    )
    options = MaskDiTModule(4, 8, 0, objective="ddpm", learn_variance=True).sampling(solver="ancestral", steps=4)
    ours, theirs, wanted = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1), X
    found = objective.sample(fake_network, X, options, lambda: torch.randn(X.shape, generator=ours))
    scheduler.set_timesteps(timesteps=[999, 666, 333, 0])
    for time in scheduler.timesteps:
        wanted = scheduler.step(fake_network(wanted, time.expand(3)), time, wanted, theirs).prev_sample
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=0.02)


def test_the_hybrid_loss_is_the_squared_error_plus_the_divergence_in_bits():
    bars, random = linear_alpha_bars(), ExampleRandom.for_seeds(range(3), torch.device("cpu"))
    objective = LearntVarianceDDPM(bars.float())
    x, time, noise, _ = objective.noised(X, random.normal("noise", 4, 8, 8), random)
    now, earlier = (bars[steps].view(-1, 1, 1, 1) for steps in (time, time - 1))
    beta, (epsilon, choice) = 1 - now / earlier, fake_network(x, time).chunk(2, 1)
    variance, share = beta * (1 - earlier) / (1 - now), (choice + 1) / 2

    def posterior_mean(clean):
        return (earlier.sqrt() * beta * clean + (1 - beta).sqrt() * (1 - earlier) * x) / (1 - now)

    guess = (x - (1 - now).sqrt() * epsilon) / now.sqrt()
    model = Normal(posterior_mean(guess), (beta**share * variance ** (1 - share)).sqrt())
    wanted = (epsilon - noise).square() + kl_divergence(Normal(posterior_mean(X), variance.sqrt()), model) / math.log(2)
    torch.testing.assert_close(
        objective.loss(fake_network, X, random).double(), wanted.mean((1, 2, 3)), rtol=1e-4, atol=0
    )


def test_sits_times_are_uniform():
    objective = MaskDiTModule(4, 8, 0, objective="flow", time_distribution="uniform").objective
    sigma = objective.draw_sigma(ExampleRandom.for_seeds(range(20_000), torch.device("cpu")))
    torch.testing.assert_close((sigma / (1 + sigma)).sort().values, torch.linspace(0, 1, 20_000), atol=0.015, rtol=0)


@pytest.mark.slow
@torch.no_grad()
def test_a_representation_autoencoder_is_a_codec_with_its_time_shift(photos):
    sizes = {"encoder_hidden_size": 64, "encoder_num_hidden_layers": 1, "encoder_input_size": 56, "patch_size": 4}
    sizes |= {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}
    stock = AutoencoderRAE(**sizes, decoder_intermediate_size=16, latents_std=[[[2.0]]] * 64, noise_tau=0.8).eval()
    stock.save_pretrained("rae")
    pixels = torch.from_numpy(np.array(Image.open(photos / "ant/0.png").resize((16, 16)))).permute(2, 0, 1)[None]
    latents, ours = stock.encode(pixels / 255).latent, Autoencoder("rae")
    torch.testing.assert_close(ours.encode(pixels)[:, :64], latents, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        ours.decode(latents) / 255, stock.decode(latents).sample.clamp(0, 1), atol=1 / 254, rtol=0
    )

    preparing = "prepare", "recipe=maskdit", f"source={photos}", "model.autoencoder=rae"
    assert "data.resolution=16" in refusal(command, *preparing, "out=wrong", "data.resolution=32")
    command(*preparing, "out=latents", "data.resolution=16")
    words = ["data.root=latents", "model.objective=flow", "model.patch=1", "model.use_decoder=false", "eval_every=6"]
    assert "cannot predict" in refusal(command, "train", *TINY, *words, "run_dir=run")
    with torch.enable_grad():
        module = load_model(run := train(Path("run"), *words, "model.width=64"))
    assert module.objective.mean == module.sampling().mu == pytest.approx(math.log(math.sqrt(64 * 16 / 4096)), abs=1e-4)
    assert module.pictures([0]).shape == (1, 3, 16, 16) and math.isfinite(series(run)[6])
