"""Reading a glTF file's materials for the renderer, and listing the features that it leaves out."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from lightning_diffusion.recipes.ultratex.meshes.gltf import Document, Json
from lightning_diffusion.recipes.ultratex.meshes.mesh import Material
from lightning_diffusion.recipes.ultratex.meshes.textures import REPEAT, Texture, decoded

PBR, GLOSSY, TRANSFORM = "pbrMetallicRoughness", "KHR_materials_pbrSpecularGlossiness", "KHR_texture_transform"
LOST_FINISH = "roughness or metalness maps that are damaged or missing"

_LARGEST = 1e9
_CLEAR = 0.02  # Below this alpha of its texture, a blended material has a hole.


def maps_of(owner: Json) -> Iterator[tuple[Json, str]]:
    """Yields each texture reference in a material or its extensions, as the dict that holds it and its key there."""
    for key, value in list(owner.items()):
        if isinstance(value, dict) and key != "extras":
            yield from [(owner, key)] if key.endswith("Texture") else maps_of(value)


def image_of(document: Document, reference: Json) -> int | None:
    texture = document.json["textures"][reference["index"]]
    sources = (one.get("source") for one in (texture, *texture.get("extensions", {}).values()))
    return next((source for source in sources if source is not None), None)


def image_name(document: Document, number: int) -> str:
    image = document.json["images"][number]
    return image["uri"] if not image.get("uri", "data:").startswith("data:") else f"its image {number}"


class Materials:
    """A reader of a document's materials. Without `colours`, it decodes only the textures that affect transparency."""

    def __init__(self, document: Document, colours: bool) -> None:
        self.document, self.colours = document, colours
        self._pixels = cache(self._decode)

    def read(self, number: int | None) -> Material:
        if number is None:
            return Material()
        own = self.document.json["materials"][number]
        self.document.unrendered += _unrendered(own)
        for owner, key in maps_of(own):  # A broken reference must fail now, and not when the scene is written.
            image_of(self.document, owner[key])
        mode, glossy = own.get("alphaMode", "OPAQUE"), own.get("extensions", {}).get(GLOSSY)
        source, colour = (own.get(PBR, {}), "baseColor") if glossy is None else (glossy, "diffuse")
        texture = self._texture(source.get(f"{colour}Texture")) if self.colours or mode != "OPAQUE" else None
        factor = _numbers(source, f"{colour}Factor", (1.0, 1.0, 1.0, 1.0))
        cutoff = {"MASK": _number(own, "alphaCutoff", 0.5), "BLEND": _CLEAR * factor[3]}.get(mode)
        name = "metallicRoughnessTexture" if glossy is None else "specularGlossinessTexture"
        finish = self._texture(source.get(name), is_needed=False) if self.colours else None
        if glossy is not None:
            return Material(
                texture, factor, cutoff, finish, _number(glossy, "glossinessFactor", 1.0), 0.0, is_glossy=True
            )
        return Material(
            texture,
            factor,
            cutoff,
            finish,
            _number(source, "roughnessFactor", 1.0),
            _number(source, "metallicFactor", 1.0),
        )

    def _texture(self, reference: Json | None, is_needed: bool = True) -> Texture | None:
        if reference is None or (image := image_of(self.document, reference)) is None:
            return None
        if (pixels := self._pixels(image)) is None:
            if not is_needed:
                self.document.unrendered.append(LOST_FINISH)
            elif (name := image_name(self.document, image)) not in self.document.lost:
                self.document.lost.append(name)
            return None
        number = self.document.json["textures"][reference["index"]].get("sampler")
        sampler = {} if number is None else self.document.json["samplers"][number]
        change = reference.get("extensions", {}).get(TRANSFORM, {})
        (u, v), (wide, high) = _numbers(change, "offset", (0, 0)), _numbers(change, "scale", (1, 1))
        angle, uv_set = _number(change, "rotation", 0), _number(change, "texCoord", _number(reference, "texCoord", 0))
        return Texture(
            pixels,
            max(0, int(uv_set)),
            (sampler.get("wrapS", REPEAT), sampler.get("wrapT", REPEAT)),
            ((wide * math.cos(angle), high * math.sin(angle), u), (-wide * math.sin(angle), high * math.cos(angle), v)),
        )

    def _decode(self, number: int) -> np.ndarray | None:
        return None if (image := decoded(self.document.image(number))) is None else np.asarray(image)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def _number(owner: Json, key: str, default: float) -> float:
    if not _is_number(value := owner.get(key, default)):
        raise ValueError(f"a material's {key} is not a usable number")
    return value


def _numbers(owner: Json, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    values = tuple(owner.get(key, default))
    if len(values) != len(default) or not all(map(_is_number, values)):
        raise ValueError(f"a material's {key} is not {len(default)} usable numbers")
    return values


def _unrendered(material: Json) -> list[str]:
    found = {
        "normal maps": "normalTexture" in material,
        "emission": any(material.get("emissiveFactor", ())),
        "partial transparency": material.get("alphaMode") == "BLEND",
    }
    for name, settings in material.get("extensions", {}).items():
        if name == GLOSSY:
            found["specular colours"] = any(settings.get("specularFactor", (1,)))
        else:
            found[name] = name != "KHR_materials_unlit"
    return [name for name, is_there in found.items() if is_there]
