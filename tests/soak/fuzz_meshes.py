"""Fuzzing the glTF and MTL readers and the glTF writer: `python -m tests.soak.fuzz_meshes -max_total_time=180`.

It needs `pip install atheris`. Each input edits one of the tests' files. It prints each kind of failure that is no
`UserError`, with the edits that caused it.
"""

import json
import logging
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest.mock import patch

import atheris

with atheris.instrument_imports(include=["lightning_diffusion.recipes.ultratex.meshes"]):
    from lightning_diffusion.recipes.ultratex.meshes import conversion
    from tests.recipes.ultratex.damaged import ODD_VALUES, ODD_WORDS, places_in, use_mesh

from lightning_diffusion.errors import UserError

CASES = Path(shutil.copytree(Path(__file__).parents[1] / "recipes/ultratex/cases", Path(tempfile.mkdtemp(), "cases")))
TEXTS = {path: path.read_text() for suffix in ("gltf", "mtl") for path in sorted(CASES.rglob(f"*.{suffix}"))}
KEYS = ["baseColorFactor", "alphaCutoff", "alphaMode", "extensions", "texCoord", "sampler", "mode", "matrix", "scale"]
KEYS += ["roughnessFactor", "byteStride", "sparse", "targets", "weights", "normalTexture", "children", "images", "uri"]
seen, exports, run_assimp = set(), {}, conversion.run_assimp


def remembered(path, verb, source, target, *words):
    """Runs Assimp once for each OBJ file, since only their libraries change."""
    if path not in exports:
        run_assimp(path, verb, source, target, *words)
        exports[path] = target.read_bytes()
    target.write_bytes(exports[path])


def edited_json(text, draw):
    content, edits = json.loads(text), []
    for _ in range(draw.ConsumeIntInRange(1, 3)):
        owner, key, name = draw.PickValueInList(list(places_in(content)))
        if isinstance(owner, dict) and draw.ConsumeIntInRange(0, 3) == 0:
            key = draw.PickValueInList(KEYS)
        value = draw.PickValueInList([*ODD_VALUES, KeyError])
        edits.append((name, key, value))
        if value is not KeyError:
            owner[key] = json.loads(json.dumps(value))
        elif isinstance(owner, list) or key in owner:
            del owner[key]
    return json.dumps(content), edits


def one_input(data):
    draw = atheris.FuzzedDataProvider(data)
    path = mesh = draw.PickValueInList(list(TEXTS))
    if path.suffix == ".gltf":
        text, edits = edited_json(TEXTS[path], draw)
    else:
        words = [*ODD_WORDS, *(picture.name for picture in path.parent.glob("*.png"))]
        edits = " ".join(draw.PickValueInList(words) for _ in range(draw.ConsumeIntInRange(1, 8)))
        text, mesh = f"{TEXTS[path]}\n{edits}", next(CASES.glob(f"{path.relative_to(CASES).parts[0]}/*.obj"))
    path.write_text(text)
    try:
        use_mesh(mesh, draw.PickValueInList(["albedo", "roughness_metallic"]), draw.ConsumeBool())
    except UserError:
        pass
    except Exception as error:
        place = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename][
            -1
        ]
        if (kind := (type(error), place.filename, place.lineno)) not in seen:
            seen.add(kind)
            print(
                f"FAILED {Path(place.filename).name}:{place.lineno} {error!r:.80} {path.parent.name} {edits}",
                flush=True,
            )
    path.write_text(TEXTS[path])


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    with patch.object(conversion, "run_assimp", remembered):
        atheris.Setup(sys.argv, one_input)
        atheris.Fuzz()
