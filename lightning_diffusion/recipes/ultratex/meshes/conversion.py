"""Converting OBJ, FBX and STL files to glTF documents with Assimp, in a subprocess since damaged files crash it."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lightning_diffusion.errors import UserError, missing_extra
from lightning_diffusion.files.text import decode_text
from lightning_diffusion.recipes.ultratex.meshes.gltf import Document
from lightning_diffusion.recipes.ultratex.meshes.mending import mend_geometry, mend_materials, untint_vertex_colours
from lightning_diffusion.recipes.ultratex.meshes.mtl import NO_MATERIAL, use_libraries

_LIBRARIES = re.compile(r"(?im)^[ \t]*mtllib[ \t]+(.*\S)")
_VERTEX = re.compile(r"(?m)^v" + r"[ \t]+([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)(?!\S)" * 3)
_POLYPAINT = re.compile(r"(?m)^#MRGB[ \t]+([0-9a-fA-F]+)")
_ZBRUSH_END = re.compile(rb"(?<=[^\0]{2})\0+\s*\Z")  # In UTF-16, one of any two bytes of a line's end is 0.
_EMPTY_SOLID = re.compile(rb"(?m)^solid\b.*\n\s*endsolid.*")
_UNCONVERTED = {"Opacity", "Height", "Displacement", "Specular", "Shininess"}
_FAR, _SECONDS = 10_000, 1800


def converted(path: Path) -> Document:
    kind, libraries, origin, is_painted = path.suffix.lower(), [], np.zeros(3), False
    with TemporaryDirectory() as folder:
        source, target = path.absolute(), Path(folder, "scene.glb")
        if kind == ".obj":
            data, source = _ZBRUSH_END.sub(b"\n", path.read_bytes()), Path(folder, "scene.obj")
            text = decode_text(data, path, "any")
            if not re.search(r"(?m)^[ \t]*f\s", text):
                raise UserError(f"{path} is empty: it has no faces.")
            libraries, (text, origin) = _LIBRARIES.findall(text), _near_origin(_spelled_out(text))
            is_painted = bool(_POLYPAINT.search(text))
            source.write_bytes((_with_polypaint(text, path) if is_painted else text).encode())
        if kind == ".stl" and _EMPTY_SOLID.search(data := path.read_bytes()):  # Assimp cannot export one.
            (source := Path(folder, "scene.stl")).write_bytes(_EMPTY_SOLID.sub(b"", data))
        run_assimp(path, "export", source, target, "-fglb2", "-tri", "-lbw")
        document = Document(target.read_bytes(), path, binary=True)
    if kind == ".obj":
        use_libraries(document, libraries)
        if is_painted:
            untint_vertex_colours(document)
    else:
        mend_materials(document, has_own=kind == ".fbx")
    if kind == ".ply":
        untint_vertex_colours(document)
    if kind == ".fbx":
        maps = set(re.findall(r"\$tex\.file\): .*\| (\w+)\]", run_assimp(path, "info", source, "-r")))
        document.unrendered += [f"{name.lower()} maps" for name in sorted(maps & _UNCONVERTED)]
    if origin.any():
        document.json["nodes"][document.json["scenes"][0]["nodes"][0]]["translation"] = origin.tolist()
    mend_geometry(document, srgb_colours=kind != ".stl")
    return document


def _spelled_out(text: str) -> str:
    """Adds what Assimp needs to OBJ text: zeros before decimal points, both UV coordinates, and an initial material."""
    text = re.sub(r"(?m)^[ \t]+", "", _LIBRARIES.sub("", text))
    text = re.sub(r"(?m)^v.*[\s+-]\.\d.*", lambda line: re.sub(r"(?<!\d)\.", "0.", line[0]), text)
    return f"usemtl {NO_MATERIAL}\n" + re.sub(r"(?m)^(vt[ \t]+\S+)[ \t\r]*$", r"\1 0", text) + "\n"


def _with_polypaint(text: str, path: Path) -> str:
    """Moves ZBrush's colours to the vertices. Its `#MRGB` comments have a mask byte and three of colour for each."""
    digits, count = "".join(_POLYPAINT.findall(text)), len(_VERTEX.findall(text))
    if len(digits) != 8 * count:
        raise UserError(f"Cannot read {path}: it has {count:,} vertices, and #MRGB colours for {len(digits) // 8:,}.")
    colours = iter(np.frombuffer(bytes.fromhex(digits), np.uint8).reshape(-1, 4)[:, 1:] / 255)
    return _VERTEX.sub(lambda line: "{} {:.5f} {:.5f} {:.5f}".format(line[0], *next(colours)), text)


def _near_origin(text: str) -> tuple[str, np.ndarray]:
    """Moves an OBJ's vertices near the origin if they are far from it, and returns the new text and the offset.

    A scan in map coordinates would lose its detail in float32, so the offset goes into its node's translation instead.
    """
    origin = np.array(first.groups() if (first := _VERTEX.search(text)) else (0, 0, 0), float).round()
    if not np.abs(origin).max() > _FAR:
        return text, np.zeros(3)
    return _VERTEX.sub(
        lambda line: "v {:.9f} {:.9f} {:.9f}".format(*np.array(line.groups(), float) - origin), text
    ), origin


def run_assimp(path: Path, *words: str | Path) -> str:
    program, environment = shutil.which("assimp"), dict(os.environ)
    with suppress(metadata.PackageNotFoundError):
        prefix = Path(str(metadata.distribution("cmeel-assimp").locate_file("cmeel.prefix")))
        libraries = os.pathsep.join(str(prefix / name) for name in ("lib", "lib64"))
        program = str(prefix / "bin" / "assimp")
        environment |= {"LD_LIBRARY_PATH": libraries, "DYLD_LIBRARY_PATH": libraries}
    if program is None:
        raise UserError(f"{missing_extra(f'Reading {path}', 'ultratex')} On Windows, put Assimp's program on the PATH.")
    result = subprocess.run([program, *words], env=environment, capture_output=True, timeout=_SECONDS)
    output = result.stdout.decode(errors="replace")
    if result.returncode:
        said = re.findall(r"(?m)Failed to load file: *(\S.*?)\.?$", output)
        raise UserError(
            f"Cannot read {path}: {said[-1][:200] if said else 'it is damaged, or has a part without faces'}."
        )
    return output
