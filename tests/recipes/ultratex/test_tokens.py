"""From pictures to tokens and back."""

from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from lightning_diffusion.models.encoders.autoencoder import Decoder
from lightning_diffusion.recipes.ultratex.canvas import (
    Views,
    frame_reference,
    frame_views,
    gather,
    join,
    scatter,
    split,
)
from lightning_diffusion.recipes.ultratex.codec import Codec
from lightning_diffusion.recipes.ultratex.data.assets import read_reference
from lightning_diffusion.recipes.ultratex.decoder.module import view_losses
from tests.recipes.ultratex.parts import BACKBONES, real_autoencoder


def test_the_canvas_and_its_tokens_invert_exactly():
    flat = torch.arange(6.0)[:, None, None, None].expand(6, 1, 2, 2)
    assert join(flat)[0, ::2, ::2].tolist() == [[0, 1, 3], [2, 4, 5]]
    views = torch.randn(6, 5, 3, 3)
    canvas, cells = join(views), torch.tensor([0, 4, 10, 53])
    assert torch.equal(split(canvas), views)
    tokens = gather(canvas, cells)
    assert torch.equal(tokens.values[1], views[1, :, 0, 1])  # Cells run along the whole canvas's rows.
    assert torch.equal(scatter(gather(canvas, torch.arange(54)), torch.zeros_like(canvas)), canvas)
    assert torch.equal(gather(scatter(tokens, torch.zeros_like(canvas)), cells).values, tokens.values)


def test_one_opaque_cell_keeps_four_rows_and_columns():
    image = Image.new("RGBA", (128, 128))
    image.paste((255, 0, 0, 255), (48, 48, 64, 64))
    wanted = torch.zeros(8, 8, dtype=torch.bool)
    wanted[2:6, 2:6] = True
    for views in (frame_views([image] * 6, 128), frame_reference(image, 128)):
        assert torch.equal(views.mask[0], wanted) and views.foreground[0].sum() == 256
        assert views.pixels[0, :, 0, 0].tolist() == [255, 255, 255, 0]
        assert views.pixels[0, :, 50, 50].tolist() == [255, 0, 0, 255]


def test_degrading_passes_through_512_pixels():
    pixels = np.full((1024, 1024, 4), 255, np.uint8)
    pixels[::2, :, :3] = 0
    sharp, degraded = (frame_reference(Image.fromarray(pixels), 1024, flag).pixels for flag in (False, True))
    assert sharp[0, 0, 100:102, 7].tolist() == [0, 255] and (degraded[0, :3, 8:-8].int() - 128).abs().max() <= 1


def test_an_opaque_reference_of_any_shape_is_cut_from_its_background(tmp_path):
    image = Image.new("RGB", (64, 32), (10, 200, 10))
    image.paste((20, 210, 20), (0, 20, 10, 32))  # within the tolerance
    image.paste((200, 0, 0), (20, 8, 44, 24))
    image.paste((10, 200, 10), (30, 14, 33, 17))  # a hole that closing fills
    image.save(tmp_path / "photo.png")
    wanted = torch.zeros(64, 64, dtype=torch.bool)
    wanted[24:40, 20:44] = True
    assert torch.equal(read_reference(tmp_path / "photo.png", 64).foreground[0, 0], wanted)


def random_views(side=32):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (6, 4, side, side), generator=generator, dtype=torch.uint8)
    pixels[:, 3, : side // 4] = 0
    return Views(pixels, torch.rand(6, side // 16, side // 16, generator=generator) > 0.4)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_real_autoencoder_classes_are_used_as_their_pipelines_use_them(backbone, tmp_path):
    vae = real_autoencoder(backbone)
    vae.save_pretrained(tmp_path)
    codec, views = Codec(backbone, "miniature", str(tmp_path)), random_views()
    x = views.pixels[:, :3] / 127.5 - 1
    with torch.no_grad():
        if backbone == "flux2":
            pipeline = SimpleNamespace(vae=vae, _patchify_latents=diffusers.Flux2KleinPipeline._patchify_latents)
            wanted = diffusers.Flux2KleinPipeline._encode_vae_image(pipeline, x, None)
        else:
            x = torch.cat([x, 2.0 * views.foreground - 1], 1) if backbone == "qwen21" else x
            x, pipeline = x[:, :, None], SimpleNamespace(vae=vae, latent_channels=vae.z_dim)
            wanted = diffusers.QwenImage21Pipeline._encode_vae_image(pipeline, x, None)[:, :, 0]
            if backbone == "krea2":
                packed = diffusers.Krea2Pipeline._pack_latents(SimpleNamespace(patch_size=2), wanted, 6, 16, 4, 4)
                wanted = packed.mT.unflatten(2, (2, 2))
        tokens = codec.tokens(views, torch.arange(24), condition=False)
        assert codec.token_width == (128 if backbone == "flux2" else 64)
        torch.testing.assert_close(tokens.values, join(wanted).flatten(1).T, atol=1e-4, rtol=1e-4)

        latents = codec.latents(codec.compose(tokens, 32))
        mode = vae.encode(x).latent_dist.mode()
        torch.testing.assert_close(latents, mode.view_as(latents), atol=1e-4, rtol=1e-4)
        decoded, stock = Decoder(vae)(latents).clamp(-1, 1), vae.decode(mode).sample.clamp(-1, 1)
        torch.testing.assert_close(decoded, stock.view_as(decoded), atol=1e-3, rtol=0)


def test_a_condition_s_alpha_is_its_token_mask_and_the_target_s_is_its_pixel_mask():
    codec, views = Codec("qwen21", "miniature", None), random_views()
    alphas = [
        codec.latents(codec.compose(codec.tokens(views, torch.arange(24), condition=flag), 32))[:, 3]
        for flag in (True, False)
    ]
    torch.testing.assert_close(alphas[0][:, ::4, ::4], 2.0 * views.mask - 1, atol=1e-3, rtol=0)
    pooled = torch.nn.functional.avg_pool2d(2.0 * views.foreground - 1, 4)[:, 0]
    torch.testing.assert_close(alphas[1], pooled, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("backbone", "colour"), [("qwen21", [1, 1, 1, -1]), ("krea2", [-1] * 4), ("flux2", [-1] * 4)])
def test_composition_leaves_the_background_intact(backbone, colour):
    codec, views = Codec(backbone, "miniature", None), random_views()
    tokens = codec.tokens(views, views.cells, condition=False)
    canvas = codec.compose(tokens, 32)
    assert torch.equal(gather(canvas, views.cells).values, tokens.values)
    background = codec.latents(canvas)[:, :, ::4, ::4].permute(0, 2, 3, 1)[~views.mask]
    torch.testing.assert_close(background, torch.tensor(colour).float().expand_as(background), atol=1e-3, rtol=0)
    assert (codec.pixels(canvas, views.foreground)[:, :, :8] == 255).all()


def test_the_decoder_s_loss_ignores_the_background_and_survives_an_empty_view():
    pixels = random_views().pixels
    pixels[5, 3] = 0
    foreground = pixels[:, 3:] > 0
    decoded = torch.where(foreground, pixels[:, :3] / 127.5 - 1 + 0.5, 99)
    assert view_losses(decoded, pixels, 1).tolist() == pytest.approx([0.25] * 5 + [0])
    with_alpha = torch.cat([decoded, torch.zeros(6, 1, 32, 32)], 1)
    assert view_losses(with_alpha, pixels, 3).tolist() == pytest.approx([3.25] * 5 + [3])
