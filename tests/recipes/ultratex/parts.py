"""Small inputs for the UltraTex tests."""

import torch
import trimesh
from PIL import Image

from lightning_diffusion.recipes.ultratex import UltraTexModule
from lightning_diffusion.recipes.ultratex.backbones.base import Conditions
from lightning_diffusion.recipes.ultratex.canvas import Tokens
from lightning_diffusion.recipes.ultratex.meshes.reading import read_scene
from lightning_diffusion.training.weights import trainable_parameters
from tests.running import command

BACKBONES = ["qwen21", "krea2", "flux2"]
SMALL = ["recipe=ultratex", "data.batch_size=2", "trainer.accelerator=cpu", "trainer.max_steps=4", "log_every=1"]
SMALL += ["eval_every=0", "schedule.shape=constant", "schedule.warmup_steps=0", "callbacks.previews.count=2"]
PAINTING = ["sample.steps=2", "sample.texture_size=64", "model.keep_ratio=0.7"]


def words_for(folder, assets, *words):
    painting = PAINTING * ("stage=decoder" not in words)
    return ["train", *SMALL, *painting, f"run_dir={folder}", f"data.root={assets}", *words]


def train(folder, assets, *words):
    command(*words_for(folder, assets, *words))
    return folder


def to_glb(mesh, texture=None):
    """As trimesh writes it."""
    texture = texture or Image.fromarray(mesh.materials[0].texture.pixels)
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=texture, metallicFactor=0.0, roughnessFactor=0.7)
    visual = trimesh.visual.TextureVisuals(mesh.uv, material)
    textured = trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_normals=mesh.normals, visual=visual, process=False)
    return textured.export(file_type="glb", include_normals=True)


def read_mesh(path, colours=True):
    return read_scene(path, colours=colours).mesh


def module_of(backbone, **settings):
    return UltraTexModule(backbone, **{"adapter": "none", "keep_ratio": 1, **settings}).eval()


def with_random_adapters(module):
    generator = torch.Generator().manual_seed(1)
    for parameter in trainable_parameters(module).values():
        parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    return module


def example(module, grid=2, share=1.0, seed=0, length=10):
    """A target and its conditions, each with a random `share` of its tokens."""
    generator = torch.Generator().manual_seed(seed)

    def image(count):
        values, cells = torch.randn(count, 64, generator=generator), torch.rand(count, generator=generator).argsort()
        cells = cells[: round(share * count)].sort().values
        return Tokens(values[cells], cells)

    text = torch.randn(length, module.prompts.width, generator=generator)
    return image(6 * grid**2), Conditions(text, image(6 * grid**2), image(grid**2), grid)


def real_autoencoder(backbone):
    """The backbone's own class, narrow and random, with its real depth, latent channels and statistics."""
    import diffusers

    torch.manual_seed(0)
    if backbone == "krea2":
        return diffusers.AutoencoderKLQwenImage(base_dim=4).eval()
    if backbone == "qwen21":
        return diffusers.AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=4).eval()
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=(4, 8, 8, 8), norm_num_groups=2, layers_per_block=1).eval()
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    return vae
