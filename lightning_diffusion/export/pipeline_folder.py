"""Writing the files that a diffusers pipeline needs besides its components: index, custom code and model card."""

import ast
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from lightning_diffusion import __version__
from lightning_diffusion.export.privacy import remove_local_paths
from lightning_diffusion.files.atomic import atomic_folder

_PACKAGE = __name__.partition(".")[0]


@contextmanager
def pipeline_folder(out: Path) -> Iterator[Path]:
    """Yields an empty folder for a pipeline. After the block, it strips local paths and renames the folder to `out`."""
    with atomic_folder(out) as folder:
        yield folder
        remove_local_paths(folder)


def standalone_source(module: str) -> str:
    """Returns the source of a module and of the package modules that it imports, as one self-contained file."""
    bodies: dict[str, str] = {}

    def add(name: str) -> None:
        spec: Any = find_spec(name)
        text = Path(spec.origin).read_text(encoding="utf-8")
        ours = set[int]()
        for node in ast.parse(text).body:
            if isinstance(node, ast.ImportFrom) and str(node.module).startswith(_PACKAGE):
                ours.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
                if node.module not in bodies:
                    add(str(node.module))
        bodies[name] = "".join(line for n, line in enumerate(text.splitlines(keepends=True), 1) if n not in ours)

    add(module)
    return "\n\n".join(bodies.values())


def write_custom_pipeline(
    folder: Path, module: str, class_name: str, parts: Mapping[str, Any], settings: Mapping[str, Any]
) -> None:
    """Writes a pipeline that `DiffusionPipeline.from_pretrained(folder, trust_remote_code=True)` can load.

    Its class is `class_name`, from this package's `module`.
    """
    import diffusers

    index = {"_class_name": ["pipeline", class_name], "_diffusers_version": diffusers.__version__, **settings}
    for name, part in parts.items():
        if part is None:
            index[name] = [None, None]
            continue
        part.save_pretrained(folder / name)
        library = (home := type(part).__module__).partition(".")[0]
        if library == _PACKAGE:
            library = home.rpartition(".")[2]
            (folder / name / f"{library}.py").write_text(standalone_source(home), encoding="utf-8")
        index[name] = [library, type(part).__name__]
    (folder / "pipeline.py").write_text(standalone_source(module), encoding="utf-8")
    (folder / "model_index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def write_model_card(folder: Path, task: str, summary: str, usage: Sequence[str], facts: Mapping[str, Any]) -> None:
    """Writes the model card, which names no local path. `task` is a `pipeline_tag` of the Hugging Face Hub."""
    front = yaml.safe_dump({"library_name": "diffusers", "pipeline_tag": task, "tags": ["lightning-diffusion"]})
    rows = [
        f"| {name} | {f'{value:,}' if isinstance(value, int) else value} |" for name, value in facts.items() if value
    ]
    lines = [
        *(f"---\n{front}---", "", "# Model card", "", summary, ""),
        *("## Usage", "", "In this folder, or with its path or hub id in the place of `.`:", ""),
        *("```python", *usage, "```", ""),
        *("## Details", "", "| Property | Value |", "|---|---|", *rows),
        f"| Exported by | lightning_diffusion {__version__} |",
    ]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def pipeline_usage(arguments: str, custom: bool = True) -> list[str]:
    return [
        *("import torch", "from diffusers import DiffusionPipeline", ""),
        f'pipeline = DiffusionPipeline.from_pretrained("."{", trust_remote_code=True" if custom else ""})',
        f"output = pipeline({arguments}, generator=torch.Generator().manual_seed(0))",
        'output.images[0].save("sample.png")',
    ]
