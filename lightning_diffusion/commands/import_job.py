"""`import` of another trainer's configuration, which becomes a job file."""

import logging
import textwrap
from pathlib import Path

from lightning_diffusion.config.compose import to_yaml
from lightning_diffusion.config.job import read_yaml
from lightning_diffusion.config.verbs import ImportConfig
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import write_text
from lightning_diffusion.files.text import decode_text, read_bytes
from lightning_diffusion.files.toml import parse_toml
from lightning_diffusion.other_trainers.ai_toolkit import convert_ai_toolkit
from lightning_diffusion.other_trainers.conversion import FLOW, SD, Conversion
from lightning_diffusion.other_trainers.kohya import convert_kohya

log = logging.getLogger(__name__)

_MAX_BYTES = 2**22
_FIRST_LINE = "# Converted by `lightning-diffusion import`.\n"


def is_configuration(path: Path) -> bool:
    return path.suffix.lower() in (".toml", ".yaml", ".yml", ".json") and not path.is_dir()


def import_job(request: ImportConfig) -> None:
    source, out, settings = request.source, request.out, request.model.given
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"A configuration becomes a job file, so out={out} must end in .yaml.")
    if request.recipe_name not in (None, SD, FLOW):
        raise UserError(f"Other trainers' configurations convert to recipe={SD} or recipe={FLOW}.")
    if source.suffix.lower() == ".toml":
        content = parse_toml(decode_text(read_bytes(source, _MAX_BYTES), source), source)
        conversion = convert_kohya(source, content, request.recipe_name, settings.get("pretrained"))
    else:
        conversion = convert_ai_toolkit(source, read_yaml(source), request.recipe_name, settings.get("pretrained"))
    conversion.job.update({f"model.{key}": value for key, value in settings.items()})

    files = {}
    if conversion.dataset_file:
        dataset = out.with_name(f"{out.stem}-dataset.toml")
        files[dataset], conversion.job["data.root"] = conversion.dataset_file, dataset.as_posix()
    report = _report(conversion)
    files[out] = to_yaml(conversion.job) + "\n" * bool(report) + "".join(f"# {line}\n" for line in report)
    for path in files:
        _refuse_overwrite(path, request.overwrite)
    for path, text in files.items():
        write_text(path, _FIRST_LINE + text)
    log.info("\n".join([*report, f"Wrote {' and '.join(map(str, files))}. Run: lightning-diffusion train {out}"]))


def _refuse_overwrite(path: Path, overwrite: bool) -> None:
    if path.exists() and not (overwrite and read_bytes(path, _MAX_BYTES).startswith(_FIRST_LINE.strip().encode())):
        raise UserError(f"{path} already exists. Choose another out=. overwrite=true replaces an earlier conversion.")


def _report(conversion: Conversion) -> list[str]:
    """Returns lines on what the job lacks. They have no values, since a configuration may hold access tokens."""
    lines = []
    if lost := conversion.not_carried:
        lines.append("These settings were not carried over:")
        lines += [f"  {' '.join(f'{key}: {remark}'.split()).removesuffix(':')}" for key, remark in lost.items()]
    if conversion.needless:
        lines += textwrap.wrap(f"These are not needed here: {', '.join(sorted(conversion.needless))}.", 116)
    return lines
