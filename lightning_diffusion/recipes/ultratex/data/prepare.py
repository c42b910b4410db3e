"""Preparing a training set in upstream's layout, from textured meshes or from the published bucket zips."""

import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from lightning_diffusion.cache.fault_lists import fault_list, report_problems
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.prepared import PreparedSet
from lightning_diffusion.errors import UserError, as_problem
from lightning_diffusion.files.atomic import WriteError, write_text
from lightning_diffusion.files.folders import files_under
from lightning_diffusion.files.text import decode_text, read_bytes, read_json
from lightning_diffusion.recipes.ultratex.data import manifests
from lightning_diffusion.recipes.ultratex.data.assets import NORMALS, Asset
from lightning_diffusion.recipes.ultratex.data.buckets import unpack_bucket
from lightning_diffusion.recipes.ultratex.data.checking import AssetCheck
from lightning_diffusion.recipes.ultratex.data.rendered import render_asset, shows_mesh
from lightning_diffusion.recipes.ultratex.meshes import require_mesh_libraries
from lightning_diffusion.recipes.ultratex.meshes.mesh import Mesh
from lightning_diffusion.recipes.ultratex.meshes.reading import MESH_SUFFIXES, read_scene
from lightning_diffusion.recipes.ultratex.prompts import Prompts
from lightning_diffusion.runtime.threads import map_in_threads

log = logging.getLogger(__name__)

# Beside other formats, these are often untextured copies for printing or rigging, so their errors only warn.
_SIDE_FILES = (".fbx", ".ply", ".stl")


def prepare_assets(
    source: Path,
    out: Path,
    device: torch.device,
    prompts: Prompts,
    *,
    side: int,
    val_size: float | None,
    skip: bool,
    threads: int | None,
) -> None:
    files = _sources(source)
    prepared = PreparedSet(out / manifests.VERSION, manifests.AssetsMarker)
    prompts.embed("", device)  # An unavailable text encoder should fail now, not after hours of rendering.

    unrendered, earlier = dict[str, list[str]](), dict[str, list[Path]]()
    for folder in sorted(out.glob(f"*-*_{side}")):
        earlier.setdefault(folder.name.rpartition("-")[0], []).append(folder)

    spare, has_others = list[str](), any(path.suffix.lower() not in _SIDE_FILES for path in files)

    def convert(path: Path) -> list[Asset] | str:
        try:
            if path.suffix.lower() == ".zip":
                return [manifests.asset_in(folder) for folder in unpack_bucket(path, out)]
            scene = read_scene(path, colours=True)
            for feature in scene.unrendered:
                unrendered.setdefault(feature, []).append(str(path))
            return [_from_mesh(path, scene.mesh, source, out, side, earlier)]
        except WriteError:
            raise
        except UserError as error:
            if path.suffix.lower() in _SIDE_FILES and has_others:
                spare.append(as_problem(error))
                return []
            return as_problem(error)

    with prepared:
        if not prepared.earlier:  # An earlier set stays complete, and usable, until its manifests change.
            prepared.mark(manifests.AssetsMarker(complete=False))
        results = list(map_in_threads(convert, files, "Preparing", threads))
        report_problems([result for result in results if isinstance(result, str)], len(files), "files", skip)
        if spare:
            log.warning("These are left out:\n  %s", fault_list(sorted(spare), 10, "\n  "))
        for feature, names in sorted(unrendered.items()):
            log.warning("The views leave out %s, in %s.", feature, fault_list(sorted(names)))
        found = {asset.id: asset for result in results if not isinstance(result, str) for asset in result}
        check = AssetCheck(("albedo", NORMALS), min(side, 128), decode=True, skip=skip)
        assets = check.assets([found[name] for name in sorted(found)], out)
        ratios = manifests.read_ratios(out / manifests.RATIOS) if (out / manifests.TRAIN).is_file() else None
        train, held_out = manifests.reserve(assets, val_size) if ratios is None else _merged(assets, out, ratios)
        if ratios is not None and val_size is not None:
            train, held_out = _resized(train, held_out, ratios, val_size)
        prepared.mark(manifests.AssetsMarker(complete=False))
        prompts.write(out / prompts.file_name, ["", *(asset.prompt for asset in train + held_out)], device)
        measured = {**(ratios or {}), **{asset.id: asset.ratio for asset in assets}}
        # The ratios also record which assets have been listed. So they are written last, and also first if there
        # is no manifest yet.
        if ratios is None:
            write_text(out / manifests.RATIOS, json.dumps(measured, indent=2) + "\n")
        _write_manifest(out / manifests.EVAL, held_out)
        _write_manifest(out / manifests.TRAIN, train)
        write_text(out / manifests.RATIOS, json.dumps(measured, indent=2) + "\n")
        prepared.mark(manifests.AssetsMarker(complete=True))
    log.info("Prepared %s training and %s held-out assets in %s", f"{len(train):,}", len(held_out), out)


def _merged(assets: Sequence[Asset], out: Path, listed_before: Collection[str]) -> tuple[list[Asset], list[Asset]]:
    """Merges `assets` into the existing manifests, keeping the user's edits, and returns (training, validation).

    An edited mesh replaces its earlier asset, and new assets join the training set.
    """

    def source_of(asset: Asset) -> tuple[str, str | None]:
        notes = read_json(path) if (path := asset.folder / "meta.json").is_file() else {}
        return str(notes.get("mesh", asset.id)), notes.get("origin")

    fresh = {source_of(asset)[0]: asset for asset in assets}
    earlier = [
        [asset for asset in manifests.read_manifest(out / name, out) if asset.folder.is_dir()]
        for name in (manifests.TRAIN, manifests.EVAL)
    ]
    ids = {asset.id for split in earlier for asset in split}

    def successor(old: Asset) -> Asset:
        name, origin = source_of(old)
        if (new := fresh.get(name)) is None or (new.id != old.id and new.id in ids):
            return old
        if new.id != old.id and origin not in (None, source_of(new)[1]):
            log.info("%s is also the name of a mesh from another folder, %s. Both are kept.", name, old.id)
            return old
        if new.id != old.id:
            log.info("%s has changed, so %s takes the place of %s.", name, new.id, old.id)
        del fresh[name]
        return replace(new, prompt=new.prompt or old.prompt, picture=old.picture)

    train, held_out = ([successor(old) for old in split] for split in earlier)
    return train + [asset for asset in fresh.values() if asset.id not in listed_before], held_out


def _resized(
    train: list[Asset], held_out: list[Asset], listed_before: Collection[str], size: float
) -> tuple[list[Asset], list[Asset]]:
    """Returns the split with as many validation assets as `size` asks for.

    Assets that may already have been trained on are the last to be moved to validation.
    """
    count = len(manifests.reserve(train + held_out, size)[1])
    ranked = held_out + sorted(train, key=lambda asset: (asset.id in listed_before, digest(asset.id)))
    chosen = {asset.id for asset in ranked[:count]}
    return [asset for asset in train + held_out if asset.id not in chosen], ranked[:count]


def _sources(source: Path) -> list[Path]:
    if not source.exists():
        raise UserError(f"source={source} does not exist.")
    files = list(files_under(source, (*MESH_SUFFIXES, ".zip"))) if source.is_dir() else [source]
    if not files:
        raise UserError(
            f"source={source} has no {', '.join(MESH_SUFFIXES)} or .zip files. Asset folders need no preparation."
        )
    if any(path.suffix.lower() != ".zip" for path in files):
        require_mesh_libraries()
    return files


def _from_mesh(path: Path, mesh: Mesh, source: Path, out: Path, side: int, earlier: Mapping[str, list[Path]]) -> Asset:
    """Returns the mesh's asset, and renders it unless its folder exists.

    The folder's name holds a hash of the mesh, so an edited mesh is rendered again and the others are not.
    """
    name = path.relative_to(source).as_posix() if source.is_dir() else path.name
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", path.stem)[:60].strip("-") or "mesh"
    folder = out / f"{stem}-{digest(name, mesh.fingerprint())[:8]}_{side}"
    if not folder.is_dir():
        folder = next((other for other in earlier.get(stem, ()) if shows_mesh(other, mesh, name)), folder)
    if not folder.is_dir():
        render_asset(mesh, name, folder, side, digest(str(path.resolve()))[:16])
    caption = next((other for ending in (".txt", ".TXT") if (other := path.with_suffix(ending)).is_file()), None)
    prompt = decode_text(read_bytes(caption, 2**20), caption) if caption else ""
    return replace(manifests.asset_in(folder), prompt=" ".join(prompt.split()))


def _write_manifest(path: Path, assets: Sequence[Asset]) -> None:
    entries = [
        {"prompt": a.prompt, "image_dir": a.folder.as_posix(), "id": a.id, "id_only": a.id.rpartition("_")[0] or a.id}
        | ({"ref_image_path": str(a.picture)} if a.picture else {})
        for a in assets
    ]
    write_text(path, json.dumps(entries, indent=2) + "\n")
