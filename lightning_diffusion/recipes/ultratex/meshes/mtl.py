"""Translating an OBJ file's MTL libraries to glTF materials. Assimp would ignore map options and missing files."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_diffusion.files.text import decode_text, read_bytes
from lightning_diffusion.recipes.ultratex.meshes import limits
from lightning_diffusion.recipes.ultratex.meshes.gltf import Document, Json
from lightning_diffusion.recipes.ultratex.meshes.materials import LOST_FINISH, PBR, TRANSFORM
from lightning_diffusion.recipes.ultratex.meshes.mesh import PLAIN_ROUGHNESS, to_linear
from lightning_diffusion.recipes.ultratex.meshes.neighbours import find_neighbour
from lightning_diffusion.recipes.ultratex.meshes.textures import CLAMP, as_png, decoded

Statements = dict[str, str]

NO_MATERIAL = "DefaultMaterial"  # as Assimp calls it

_OPTION = re.compile(
    r"(?i)-(?:(s|o|t|mm)((?: [-+]?[\d.,]+(?:e[-+]?\d+)?){1,3})"
    r"|(blend[uv]|cc|clamp|imfchan|type|texres|bm|boost)( \S+)) "
)
_NUMBER = re.compile(r"(?i)[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_NORMALS = ("norm", "map_bump", "bump")
_READ_MAPS = {"map_kd", "map_ke", "map_pr", "map_pm", "map_ka"}  # Modern renderers ignore ambient colour (map_ka).


def use_libraries(document: Document, lines: Iterable[str]) -> None:
    """Gives each primitive its material from the libraries of these `mtllib` lines, or none if they lack it."""
    known: dict[str, tuple[Statements, Path]] = {}
    for line in lines:
        for name in [line] if find_neighbour(line, document.path.parent) else re.split(r"(?i)(?<=\.mtl)\s+", line):
            if path := find_neighbour(name, document.path.parent):
                known |= {key: (statements, path.parent) for key, statements in _definitions(path).items()}
            else:
                document.lost.append(name)
    names, document.json["materials"] = [" ".join(one.get("name", "").split()) for one in document.all("materials")], []
    numbers, images = dict[str, int](), dict[Path, int]()
    for primitive in document.primitives:
        if (name := names[primitive.pop("material")]) in known:
            if name not in numbers:
                numbers[name] = document.add("materials", _Translation(document, *known[name], images).material(name))
            primitive["material"] = numbers[name]
        elif known and name != NO_MATERIAL:
            document.unrendered.append("materials that no MTL file defines")


def _definitions(path: Path) -> dict[str, Statements]:
    limits.check_file(path)
    found: dict[str, Statements] = {}
    current: Statements = {}
    for line in decode_text(read_bytes(path, 2**26), path, "any").splitlines():
        key, rest = [*line.split(None, 1), "", ""][:2]
        if key.lower() == "newmtl":
            current = found[" ".join(rest.split())] = {}
        elif rest:
            current[key.lower()] = rest.strip().replace("\t", " ")
    return found


def _numbers(text: str) -> list[float]:
    words = text.partition("#")[0].replace(",", ".").split()
    if not words or not all(_NUMBER.fullmatch(word) and math.isfinite(float(word)) for word in words):
        raise ValueError(f"its MTL file has `{text}` in the place of numbers")
    return list(map(float, words))


class _Translation:
    def __init__(self, document: Document, statements: Statements, folder: Path, images: dict[Path, int]) -> None:
        self.document, self.statements, self.folder, self.images = document, statements, folder, images
        self._read = set(_READ_MAPS)

    def material(self, name: str) -> Json:
        """Returns the statements as a glTF material.

        Colours are taken as sRGB, a map replaces its colour, and shininess becomes roughness as in Blender.
        """
        own, colour = self.statements, self._map("map_kd")
        opacity = self._number("d", 1 - self._number("tr", 0))
        shiny = 1 - math.sqrt(min(max(_numbers(own["ns"])[0], 0), 1000) / 1000) if "ns" in own else PLAIN_ROUGHNESS
        surface: Json = {"baseColorFactor": [*self._colour("kd", 1, colour), opacity or 1]}
        surface |= {"roughnessFactor": self._number("pr", shiny), "metallicFactor": self._number("pm", 0)}
        surface |= {"baseColorTexture": colour} if colour else {}
        material = {"name": name, PBR: surface | self._finish(), "doubleSided": True}
        if colour and "map_d" in own and self._file("map_d") == self._file("map_kd"):
            material["alphaMode"] = "MASK"
            self._read.add("map_d")
        if 0 < opacity < 1:  # Some exporters write 0 for opaque.
            material["alphaMode"] = "BLEND"
        if (glow := self._map("map_ke")) or any(self._colour("ke", 0, None)):
            material |= {"emissiveFactor": self._colour("ke", 0, glow), **({"emissiveTexture": glow} if glow else {})}
        for key in _NORMALS:  # Under these names, a grey image is a height map.
            if (picture := self._picture(key)) and np.ptp(np.asarray(picture)[..., :3], axis=2).any():
                material["normalTexture"] = self._map(key)
                self._read.add(key)
        maps = (key for key in own if key.startswith("map_") or key in (*_NORMALS, "disp", "decal", "refl"))
        self.document.unrendered += [f"the MTL statement {key}" for key in maps if key not in self._read]
        return material

    def _number(self, key: str, default: float) -> float:
        return min(max(_numbers(self.statements[key].split()[-1])[0], 0), 1) if key in self.statements else default

    def _colour(self, key: str, default: float, texture: Json | None) -> list[float]:
        values = [1] if texture else _numbers(self.statements.get(key, str(default)))
        return to_linear(np.resize(values, 3).clip(0, 1)).clip(0, 1).tolist()

    def _parts(self, key: str) -> tuple[dict[str, str], str]:
        options, rest = {}, self.statements[key]
        while match := _OPTION.match(re.sub(" +", " ", rest)):
            options[(match[1] or match[3]).lower()] = (match[2] or match[4]).strip()
            rest = rest.split(None, len(match[0].split()))[-1]
        return options, rest

    def _file(self, key: str) -> Path | None:
        return find_neighbour(self._parts(key)[1], self.folder, self.document.path.parent)

    def _picture(self, key: str) -> Image.Image | None:
        path = self._file(key) if key in self.statements else None
        return decoded(path.read_bytes()) if path else None

    def _map(self, key: str, picture: Image.Image | None = None) -> Json | None:
        """Adds the texture of statement `key` and returns its glTF reference, or None. `picture` replaces its image."""
        if key not in self.statements:
            return None
        (options, name), path, document = self._parts(key), self._file(key), self.document
        if picture:
            image = document.add("images", {"bufferView": document.add_view(as_png(picture))})
        else:
            uri = path.relative_to(document.path.parent).as_posix() if path else name
            image = self.images.setdefault(Path(uri), len(document.all("images")))
            if image == len(document.all("images")):
                document.add("images", {"uri": uri})
        texture = {"source": image}
        if options.get("clamp", "").lower() == "on":
            texture["sampler"] = document.add("samplers", {"wrapS": CLAMP, "wrapT": CLAMP})
        reference: Json = {"index": document.add("textures", texture)}
        (wide, high), (u, v) = [*_numbers(options.get("s", "1")), 1][:2], [*_numbers(options.get("o", "0")), 0][:2]
        if (wide, high, u, v) != (1, 1, 0, 0):
            document.use_extension(TRANSFORM)
            reference["extensions"] = {TRANSFORM: {"scale": [wide, high], "offset": [u, 1 - high - v]}}
        return reference

    def _finish(self) -> Json:
        """Packs the roughness and metalness maps into one image, as glTF needs, and returns the fields that use it."""
        keys = {"map_pr": "roughnessFactor", "map_pm": "metallicFactor"}
        pictures = {key: picture for key in keys if (picture := self._picture(key))}
        self.document.unrendered += [LOST_FINISH for key in keys if key in self.statements and key not in pictures]
        if not pictures:
            return {}
        white = Image.new("L", max(picture.size for picture in pictures.values()), 255)
        bands = [pictures[key].convert("L").resize(white.size) if key in pictures else white for key in keys]
        packed = self._map(next(iter(pictures)), Image.merge("RGB", [white, *bands]))
        return {"metallicRoughnessTexture": packed, **{keys[key]: 1.0 for key in pictures}}
