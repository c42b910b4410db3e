"""Writing the user's own scene back, with one kind of map replaced by a new texture."""

import logging
from copy import deepcopy
from typing import Literal

import numpy as np
from PIL import Image

from lightning_diffusion.errors import listing
from lightning_diffusion.recipes.ultratex.meshes.gltf import INDICES, Document, Json
from lightning_diffusion.recipes.ultratex.meshes.materials import GLOSSY, PBR, image_name, image_of, maps_of
from lightning_diffusion.recipes.ultratex.meshes.mesh import PLAIN_ROUGHNESS, Mesh
from lightning_diffusion.recipes.ultratex.meshes.posing import sets_of
from lightning_diffusion.recipes.ultratex.meshes.reading import Scene, refusing_damage
from lightning_diffusion.recipes.ultratex.meshes.textures import CLAMP, as_png, decoded

log = logging.getLogger(__name__)

Target = Literal["albedo", "roughness_metallic"]

_REPLACED = {"albedo": ("baseColorTexture", "diffuseTexture"), "roughness_metallic": ("metallicRoughnessTexture",)}
_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8": "image/jpeg"}


class PaintedScene:
    """A scene whose document is edited in place to use a new texture for `target`.

    `layout` is the scene's mesh, with one of its UV sets or a new one as `uv`.
    """

    def __init__(self, scene: Scene, layout: Mesh, target: Target) -> None:
        self.document = scene.document
        with refusing_damage(scene.document.path):  # It touches parts of the file that rendering did not.
            self._make_room(scene, layout, target)
            self.to_glb(b"")

    def _make_room(self, scene: Scene, layout: Mesh, target: Target) -> None:
        document = scene.document
        uv_set = next((number for number, uv in enumerate(layout.uv_sets) if uv is layout.uv), None)
        primitives = [part.primitive for part in scene.parts] if uv_set is not None else _own_primitives(scene)
        materials = _own_materials(document, primitives)
        for material in materials:
            _clear(material, target)
        _embed_images(document)
        if uv_set is None:
            is_free = not any(any(maps_of(one)) for one in document.all("materials"))
            uv_set = _add_uv_set(scene, primitives, layout, first=is_free)
        self._image = document.add("images", {"name": target, "mimeType": "image/png"})
        sampler = document.add("samplers", {"wrapS": CLAMP, "wrapT": CLAMP})
        reference = {"index": document.add("textures", {"source": self._image, "sampler": sampler}), "texCoord": uv_set}
        for material in materials:
            material[PBR][_REPLACED[target][0]] = reference
            if GLOSSY in material.get("extensions", {}):
                material["extensions"][GLOSSY]["diffuseTexture"] = reference
        for primitive in primitives:
            _fill_uv_sets(document, primitive, uv_set + 1)
            primitive["attributes"] = dict(sorted(primitive["attributes"].items()))  # Assimp needs sets in order.
            if target == "albedo":  # Vertex colours would tint the texture, so they become custom attributes.
                _rename(primitive, {f"COLOR_{n}": f"_COLOR_{n}" for n in range(len(sets_of(primitive, "COLOR")))})

    def to_glb(self, png: bytes) -> bytes:
        self.document.json["images"][self._image]["bufferView"] = self.document.add_view(png)
        try:
            return self.document.to_glb()
        finally:
            self.document.remove_last_view()


def _own_primitives(scene: Scene) -> list[Json]:
    """Returns each part's primitive, after copying instanced meshes, since each instance gets texels of its own."""
    owners: dict[int, Json] = {}
    meshes, pristine = scene.document.json["meshes"], deepcopy(scene.document.json["meshes"])
    for part in scene.parts:
        if owners.setdefault(part.node["mesh"], part.node) is not part.node:
            part.node["mesh"] = scene.document.add("meshes", deepcopy(pristine[part.node["mesh"]]))
    return [meshes[part.node["mesh"]]["primitives"][part.number] for part in scene.parts]


def _own_materials(document: Document, painted: list[Json]) -> list[Json]:
    """Returns the materials of the `painted` primitives, after giving the other primitives that use them copies.

    The painted materials keep their indices, which animations may refer to. The copies go to lines, and to meshes of
    other scenes.
    """
    ours = set(map(id, painted))
    if any("material" not in primitive for primitive in painted):
        plain = {PBR: {"metallicFactor": 0, "roughnessFactor": PLAIN_ROUGHNESS}, "doubleSided": True}
        number = document.add("materials", plain)
        for primitive in painted:
            primitive.setdefault("material", number)
    numbers, copies = sorted({primitive["material"] for primitive in painted}), dict[int, int]()
    for primitive in document.primitives:
        if id(primitive) not in ours and (number := primitive.get("material", -1)) in numbers:
            if number not in copies:
                copies[number] = document.add("materials", deepcopy(document.json["materials"][number]))
            primitive["material"] = copies[number]
    return [document.json["materials"][number] for number in numbers]


def _clear(material: Json, target: Target) -> None:
    surface, glossy = material.setdefault(PBR, {}), material.get("extensions", {}).get(GLOSSY, {})
    if target == "albedo":
        surface.pop("baseColorFactor", None)
        glossy.pop("diffuseFactor", None)
    else:
        surface |= {"roughnessFactor": 1, "metallicFactor": 1}
        surface |= {
            f"baseColor{end}": glossy[f"diffuse{end}"] for end in ("Factor", "Texture") if f"diffuse{end}" in glossy
        }
        material.get("extensions", {}).pop(GLOSSY, None)
    for owner, key in maps_of(material):
        if key in _REPLACED[target]:
            del owner[key]


def _embed_images(document: Document) -> None:
    """Moves every image into a buffer view.

    A missing or damaged image becomes a white pixel that no material uses, so that the others keep their indices.
    """
    references = [place for material in document.all("materials") for place in maps_of(material)]
    used = {image_of(document, owner[key]) for owner, key in references}
    # Other formats are legal only through an extension.
    plain, lost = {texture.get("source") for texture in document.all("textures")}, {}
    for number, image in enumerate(document.all("images")):
        data = document.image(number)
        kind = next((kind for start, kind in _SIGNATURES.items() if data and data.startswith(start)), None)
        if data and number not in plain:
            kind = kind or image.get("mimeType") or f"image/{image.get('uri', '').rpartition('.')[2].lower()}"
        elif not kind:
            if (picture := decoded(data)) is None:
                lost[number] = image_name(document, number)
            data, kind = as_png(picture or Image.new("RGB", (1, 1), "white")), "image/png"
        elif "bufferView" in image:
            image["mimeType"] = kind
            continue
        image.pop("uri", None)
        image |= {"bufferView": document.add_view(data or b""), "mimeType": kind}
    for owner, key in references:
        if image_of(document, owner[key]) in lost:
            del owner[key]
    if names := [name for number, name in lost.items() if number in used]:
        log.warning(
            "%s needs %s, which is damaged or not in its folder, and is left out.", document.path, listing(names)
        )


def _add_uv_set(scene: Scene, primitives: list[Json], layout: Mesh, first: bool) -> int:
    """Adds the layout's UVs to the primitives as a new set, and returns its index. Vertices are repeated along seams.

    With `first` it becomes set 0, since many tools read only that one.
    """
    document, start = scene.document, 0
    number = 0 if first else max(len(sets_of(primitive, "TEXCOORD")) for primitive in primitives)
    for part, primitive in zip(scene.parts, primitives, strict=True):
        uv = layout.uv[layout.faces[start : (start := start + len(part.faces))].ravel()] * (1, -1) + (0, 1)
        rows, corners = np.unique(np.column_stack([part.faces.ravel(), uv]), axis=0, return_inverse=True)
        for attributes in (primitive["attributes"], *primitive.get("targets", ())):
            for name, old in attributes.items():
                like, values = document.json["accessors"][old], document.stored(old)[rows[:, 0].astype(int)]
                attributes[name] = document.add_accessor(
                    values, normalized=like.get("normalized", False), bounded="min" in like
                )
        primitive["indices"] = document.add_accessor(corners.reshape(-1, 1).astype(np.uint32), INDICES)
        primitive.pop("mode", None)
        if first:
            _rename(
                primitive, {f"TEXCOORD_{n}": f"TEXCOORD_{n + 1}" for n in range(len(sets_of(primitive, "TEXCOORD")))}
            )
        primitive["attributes"][f"TEXCOORD_{number}"] = document.add_accessor(rows[:, 1:].astype(np.float32))
    return number


def _fill_uv_sets(document: Document, primitive: Json, count: int) -> None:
    """Adds all-zero UV sets for any of the first `count` that are missing, since glTF allows no gaps among them."""
    attributes = primitive["attributes"]
    for name in (f"TEXCOORD_{number}" for number in range(count)):
        if name not in attributes:
            vertices = document.json["accessors"][attributes["POSITION"]]["count"]
            attributes[name] = document.add_accessor(np.zeros((vertices, 2), np.float32))


def _rename(primitive: Json, names: dict[str, str]) -> None:
    for attributes in (primitive["attributes"], *primitive.get("targets", ())):
        attributes |= {names[name]: attributes.pop(name) for name in names if name in attributes}
