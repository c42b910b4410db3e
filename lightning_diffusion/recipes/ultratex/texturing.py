"""What `sample` writes: views, a contact sheet and a textured GLB for a mesh, or upstream's result files for assets."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, cast

import torch

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.atomic import atomic_file, refuse_inside
from lightning_diffusion.files.images import save_png, save_webp, to_image
from lightning_diffusion.recipes.ultratex.canvas import VIEW_NAMES, Views, frame_views, join
from lightning_diffusion.recipes.ultratex.data.assets import NORMALS, Asset, read_reference, with_object
from lightning_diffusion.recipes.ultratex.data.checking import AssetCheck
from lightning_diffusion.recipes.ultratex.data.examples import ViewSettings
from lightning_diffusion.recipes.ultratex.data.manifests import find_assets
from lightning_diffusion.recipes.ultratex.meshes.atlas import unwrapped, uv_problem
from lightning_diffusion.recipes.ultratex.meshes.baking import Baker, baked_alpha
from lightning_diffusion.recipes.ultratex.meshes.mesh import Mesh
from lightning_diffusion.recipes.ultratex.meshes.painting import PaintedScene, Target
from lightning_diffusion.recipes.ultratex.meshes.reading import read_scene
from lightning_diffusion.recipes.ultratex.meshes.rendering import VIEWS, Renderer
from lightning_diffusion.recipes.ultratex.meshes.textures import as_png
from lightning_diffusion.recipes.ultratex.sampling import UltraTexSampling
from lightning_diffusion.recipes.ultratex.sheets import asset_sheet, contact_sheet
from lightning_diffusion.runtime import ranks
from lightning_diffusion.sampling.files import SampleRequest, check_replaceable, finite, sample_notes, save_undecoded
from lightning_diffusion.training.run import Run

log = logging.getLogger(__name__)


class Painter(Protocol):
    side: int
    run: Run

    def check_sampling(self) -> None: ...

    def generate(self, normals: Views, reference: Views, seed: int, sampling: UltraTexSampling) -> torch.Tensor: ...

    def decode(self, canvas: torch.Tensor, normals: Views) -> torch.Tensor: ...


def without_idle_guidance(sampling: UltraTexSampling, prompts: Sequence[str]) -> UltraTexSampling:
    """Turns guidance off if every prompt equals the negative prompt, where it would double the cost for no effect."""
    used = set(prompts if sampling.prompt is None else [sampling.prompt])
    return replace(sampling, guidance=1.0) if used == {sampling.negative_prompt} else sampling


def write_samples(module: Painter, request: SampleRequest, sampling: UltraTexSampling, framing: ViewSettings) -> None:
    if sampling.mesh and sampling.reference and not sampling.assets:
        _texture(module, request, without_idle_guidance(sampling, [""]), framing, sampling.mesh, sampling.reference)
    elif sampling.assets and not sampling.mesh:
        _paint_assets(module, request, sampling, framing, sampling.assets)
    else:
        raise UserError("Give mesh=<mesh file> and reference=<picture>, or else assets=<folder or manifest>.")


def bakeable(mesh: Mesh, size: int, unwrap: bool | None, name: object) -> Mesh:
    """Returns the mesh with UVs for baking: the first of its UV sets that can hold a texture, or else a new one."""
    if unwrap:
        return unwrapped(mesh, size)
    problems = []
    for layout in (replace(mesh, uv=uv) for uv in mesh.uv_sets):
        if (problem := uv_problem(layout)) is None:
            return layout
        problems.append(problem)
    if unwrap is None:
        log.info("The UVs of %s %s, so it gets a new set.", name, problems[0])
        return unwrapped(mesh, size)
    if not mesh.uv.any():
        raise UserError(f"{name} has no UVs, so leave out unwrap=false.")
    log.warning("The UVs of %s %s, which will show in the texture.", name, problems[0])
    return replace(mesh, uv=mesh.uv_sets[0])


def _texture(
    module: Painter,
    request: SampleRequest,
    sampling: UltraTexSampling,
    framing: ViewSettings,
    path: Path,
    picture: Path,
) -> None:
    _check_destination(request, [path, picture])
    side, size = module.side, sampling.texture_size
    reference = read_reference(picture, side, framing.degrade, sampling.cut_out)
    scene = read_scene(path, colours=False)
    mesh, target = scene.mesh, cast(Target, framing.target)
    if scene.document.lost:
        log.warning("%s is read without %s, which cannot be had.", path, listing(scene.document.lost))
    if scene.unrendered:
        log.warning("The model is not shown these features of %s: %s.", path, ", ".join(scene.unrendered))
    module.check_sampling()
    renderer = Renderer(bakeable(mesh, size, sampling.unwrap, path) if request.decode else mesh)
    # Conditions come from the mesh as given, so that they do not depend on whether it was unwrapped.
    plain = Renderer(mesh)
    surfaces = [plain.look(pose, side) for pose in VIEWS]
    normals = with_object(frame_views([surface.normal_picture() for surface in surfaces], side), f"{path} has")
    positions = frame_views([surface.position_picture() for surface in surfaces], side)
    baker = Baker((renderer.look(pose, max(side, size // 2)) for pose in VIEWS), size) if request.decode else None
    alpha = baked_alpha(renderer.mesh, size) if baker and mesh.has_holes and target == "albedo" else None
    painted = PaintedScene(scene, renderer.mesh, target) if baker else None

    def write(seed: int) -> None:
        notes = {"seed": str(seed), **sample_notes(sampling, module.run.choices)}
        canvas = finite(module.generate(normals, reference, seed, sampling))
        if baker is None or painted is None:
            save_undecoded(canvas, request.path(seed, ".npy"))
            return
        result = module.decode(canvas, normals)
        sheet = contact_sheet(reference.pixels, normals.pixels, result, positions.pixels, None)
        save_png(sheet, request.path(seed, "_sheet.png"), notes)
        views = torch.cat([result, normals.pixels[:, 3:]], 1)
        for name, view in zip(VIEW_NAMES, views, strict=True):
            save_png(view, request.path(seed, f"_{name}.png"), notes)
        texture = baker.bake([to_image(view.numpy()) for view in views])
        if alpha:
            texture.putalpha(alpha)
        png = as_png(texture)
        for ending, content in (("_texture.png", png), (".glb", painted.to_glb(png))):
            with atomic_file(request.path(seed, ending), durable=False) as file:
                file.write(content)

    ranks.map_items(write, request.seeds, "Sampling")


def _paint_assets(
    module: Painter, request: SampleRequest, sampling: UltraTexSampling, framing: ViewSettings, root: Path
) -> None:
    refuse_inside(request.out, "out", root, "assets")
    if sampling.cut_out is False:
        raise UserError("cut_out=false applies only with mesh=.")
    if sampling.reference:
        read_reference(sampling.reference, module.side, cut_out=sampling.cut_out)
    every, held_out = find_assets(root, "assets")
    assets = [replace(asset, picture=sampling.reference or asset.references()[0]) for asset in held_out or every]
    assets = AssetCheck([NORMALS], module.side, decode=True, skip=False).assets(assets, root)
    sampling = without_idle_guidance(sampling, [asset.prompt for asset in assets])
    jobs = [(asset, seed) for asset in assets for seed in request.seeds]

    def paths(asset: Asset, seed: int) -> list[Path]:
        names = ("result_{}_{}.webp", "eval_{}_{}.webp") if request.decode else ("result_{}_{}.npy",)
        return [request.out / name.format(asset.id, seed) for name in names]

    check_replaceable(path for job in jobs for path in paths(*job))
    module.check_sampling()
    log.info("Painting %s %sassets.", f"{len(assets):,}", "held-out " if held_out else "")

    def write(job: tuple[Asset, int]) -> None:
        (asset, seed), files = job, paths(*job)
        normals: Views = asset.views(NORMALS, module.side)
        prompted = replace(sampling, prompt=asset.prompt) if sampling.prompt is None else sampling
        canvas = finite(module.generate(normals, asset.reference(0, module.side, framing.degrade), seed, prompted))
        if not request.decode:
            save_undecoded(canvas, files[0])
            return
        result = module.decode(canvas, normals)
        sheet = asset_sheet(asset, result, framing.target, framing.degrade)
        save_webp(
            join(result), files[0], {"seed": str(seed), **sample_notes(sampling, module.run.choices)}, lossless=True
        )
        save_webp(sheet, files[1], {"seed": str(seed), **sample_notes(sampling, module.run.choices)}, quality=92)

    ranks.map_items(write, jobs, "Sampling")


def _check_destination(request: SampleRequest, inputs: Sequence[Path]) -> None:
    """Refuses to overwrite an input, or any file that is not an earlier sample.

    A sample's contact sheet is written first, and its metadata identifies the GLB and the texture as samples too.
    """
    endings = (
        (".glb", "_texture.png", "_sheet.png", *(f"_{name}.png" for name in VIEW_NAMES))
        if request.decode
        else (".npy",)
    )
    paths = [request.path(seed, ending) for seed in request.seeds for ending in endings]
    for path in paths:
        if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
            raise UserError(f"{path} is an input. Choose another out=.")
    check_replaceable(
        paths,
        {
            request.path(seed, ending): request.path(seed, "_sheet.png")
            for seed in request.seeds
            for ending in endings[:2]
            if request.decode
        },
    )
