"""Repairing Assimp's exports, so that they are valid glTF and look like their source."""

import numpy as np

from lightning_diffusion.recipes.ultratex.meshes.gltf import Document, Json
from lightning_diffusion.recipes.ultratex.meshes.materials import GLOSSY, PBR
from lightning_diffusion.recipes.ultratex.meshes.mesh import face_normals, to_linear, unit
from lightning_diffusion.recipes.ultratex.meshes.posing import faces_of, sets_of


def mend_materials(document: Document, has_own: bool) -> None:
    """Repairs Assimp's materials, which it invents where the file has none, and whose maps it wrongly tints.

    A map should replace its material's colour, but Assimp multiplies the two.
    """
    for name in (GLOSSY, "KHR_materials_specular"):  # These are Assimp's guesses at a Phong material's highlights.
        document.drop_extension(name)
    for material in document.all("materials"):
        surface = material.setdefault(PBR, {})
        for owner in (material, surface):
            owner |= {key: np.clip(value, 0, 1).tolist() for key, value in owner.items() if key.endswith("Factor")}
        if "baseColorTexture" in surface:
            surface["baseColorFactor"] = [1, 1, 1, surface.get("baseColorFactor", [1] * 4)[3]]
    for primitive in document.primitives:
        material = document.json["materials"][primitive["material"]]
        if "baseColorTexture" not in material[PBR] and (not has_own or material.get("name") == "DefaultMaterial"):
            del primitive["material"]


def untint_vertex_colours(document: Document) -> None:
    """Lets vertex colours replace their material's colour, unless it has a map, which then replaces them."""
    for primitive in document.primitives:
        surface = document.json["materials"][primitive["material"]][PBR] if "material" in primitive else {}
        if "baseColorTexture" in surface:
            primitive["attributes"].pop("COLOR_0", None)
        elif "baseColorFactor" in surface:
            surface["baseColorFactor"][:3] = 1, 1, 1


def mend_geometry(document: Document, srgb_colours: bool) -> None:
    for primitive in document.primitives:
        for name, rows in _mended_attributes(document, primitive, srgb_colours).items():
            primitive["attributes"][name] = document.add_accessor(rows.astype(np.float32))
    for skin in document.all("skins"):
        matrices = document.stored(skin["inverseBindMatrices"])
        matrices[:, 3::4] = 0, 0, 0, 1
        skin["inverseBindMatrices"] = document.add_accessor(matrices, target=None)


def _mended_attributes(document: Document, primitive: Json, srgb_colours: bool) -> dict[str, np.ndarray]:
    attributes, mended = primitive["attributes"], {}
    for number, accessor in enumerate(sets_of(primitive, "TEXCOORD")):
        if (uv := document.values(accessor)).shape[1] > 2:
            mended[f"TEXCOORD_{number}"] = uv[:, :2]
    if "COLOR_0" in attributes and srgb_colours:
        colours = document.values(attributes["COLOR_0"])[:, :3]
        mended["COLOR_0"] = to_linear(colours / (255 if colours.max() > 2 else 1)).clip(0, 1)
    if "WEIGHTS_0" in attributes:
        weights = document.values(attributes["WEIGHTS_0"])
        weights[weights.sum(1) == 0, 0] = 1
        mended["WEIGHTS_0"] = weights / weights.sum(1, keepdims=True)
    if "NORMAL" in attributes and (blank := ~(normals := document.values(attributes["NORMAL"])).any(1)).any():
        faces, sums = faces_of(document, primitive), np.zeros_like(normals)
        np.add.at(sums, faces, face_normals(document.values(attributes["POSITION"]), faces)[:, None])
        sums[~sums.any(1)] = 0, 1, 0
        mended["NORMAL"] = np.where(np.reshape(blank, (-1, 1)), unit(sums), normals)
    return mended
