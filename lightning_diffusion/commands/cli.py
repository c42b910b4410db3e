"""The command line: pick the verb, compose its configuration, run it, and report mistakes briefly."""

import os
import re
import sys
import time
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import hydra

from lightning_diffusion import __version__
from lightning_diffusion.commands.checkpoint_names import checkpoints_named
from lightning_diffusion.commands.console import configure_console, quieten_hub_libraries, write_utf8
from lightning_diffusion.commands.execute import LostRankError, execute, explained
from lightning_diffusion.commands.help import overview, verb_help
from lightning_diffusion.commands.job_files import find_job, is_job_file
from lightning_diffusion.config.arguments import as_text, to_overrides
from lightning_diffusion.config.compose import Composed, compose, to_yaml
from lightning_diffusion.config.job import Job
from lightning_diffusion.config.record import as_record
from lightning_diffusion.config.search_path import CONF, searching
from lightning_diffusion.config.verbs import OPEN_KEYS, TRAINING_VERBS, VERBS
from lightning_diffusion.distributed.interrupts import quitting_on_second_interrupt
from lightning_diffusion.distributed.launch import LaunchedJob, StalledError
from lightning_diffusion.distributed.placement import is_first_process
from lightning_diffusion.distributed.watchdog import STALLED
from lightning_diffusion.errors import UserError, suggestion


def main(verb: str | None = None, words: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if words is None else words)
    if verb is None and words and not words[0].startswith("-"):
        verb = words.pop(0)
    quieten_hub_libraries()  # Composing a configuration may already import them.
    write_utf8()
    job = LaunchedJob.find()
    try:
        if job is None:
            with quitting_on_second_interrupt():
                _dispatch(verb, words)
        elif (result := execute(str(verb), Composed.from_json(job.config))) is not None:
            job.report_result(result)
    except KeyboardInterrupt:
        sys.exit(130)
    except StalledError:
        sys.exit(STALLED)
    except UserError as error:
        if job is None:
            sys.exit(f"error: {error}")
        if isinstance(error, LostRankError):
            time.sleep(3)  # If the cause was on this node, the supervisor hears of it first.
        job.report_error(str(error))
        sys.exit(1)


def _flags() -> ArgumentParser:
    """Returns a parser of the flags, which have the meanings that they have in any Hydra application."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for spellings in (["-h", "--help"], ["--version"], ["-m", "--multirun"]):
        parser.add_argument(*spellings, action="store_true")
    for spellings in (["-cd", "--config-dir"], ["-cp", "--config-path"], ["-cn", "--config-name"], ["-p", "--package"]):
        parser.add_argument(*spellings)
    parser.add_argument("-c", "--cfg", nargs="?", const="job")
    parser.add_argument("-i", "--info", nargs="?", const="all")
    return parser


def _dispatch(verb: str | None, typed: list[str]) -> None:
    try:
        flags, words = _flags().parse_known_args(typed)
    except ArgumentError as error:
        raise UserError(f"{error}.") from error
    for flag, usual in (("cfg", "job"), ("info", "all")):  # Its value is optional, so it may have taken the next word.
        if (value := getattr(flags, flag)) and ("=" in value or is_job_file(value)):
            words.insert(sum(word in words for word in typed[: typed.index(value)]), value)
            setattr(flags, flag, usual)
    folders = {"--config-dir": flags.config_dir, "--config-path": flags.config_path}
    with ExitStack() as stack:
        for flag, folder in folders.items():
            if folder == "":
                raise UserError(f"{flag} needs a value.")
            if folder:
                stack.enter_context(searching(Path(folder).expanduser()))
        if verb is None:
            print(__version__ if flags.version else overview())
        elif verb not in VERBS:
            raise UserError(f"There is no verb {verb!r}. {suggestion(verb, VERBS)}")
        else:
            _run(verb, words, flags, typed, stack)


def _run(verb: str, words: list[str], flags: Namespace, typed: list[str], stack: ExitStack) -> None:
    job = None
    if verb == "train" and not (flags.help or flags.cfg or flags.info):
        _say_that_it_has_started()
    if verb in TRAINING_VERBS:
        job = find_job(words, Path(flags.config_path).expanduser() if flags.config_path else None, flags.config_name)
    elif flags.config_name not in (None, verb):
        raise UserError("Only train and plan take a job file.")
    elif flags.help:
        words = []
    if job and job.includes:
        stack.enter_context(searching(job.path.parent))
    asks_for_sweep = any(word.startswith(("hydra/launcher=", "hydra.mode=MULTIRUN")) for word in words)
    sweeping = flags.multirun or asks_for_sweep or (verb == "train" and job is not None and job.is_sweep)
    several = (
        None if verb != "evaluate" or flags.help or flags.cfg or flags.info else _several_checkpoints(words, sweeping)
    )
    overrides = _overrides(verb, words, job, sweeping and not flags.cfg)
    if several:  # They make a sweep, in which the commas of the other words keep their usual meaning.
        others = [word for word in overrides if not word.lstrip("+").startswith("checkpoint=")]
        overrides, sweeping = [*to_overrides([several], OPEN_KEYS[verb], sweep=True), *others], True
        folder = Path(next(word for word in words if word.startswith("checkpoint=")).partition("=")[2])
        if _runs_of_sweep(folder) and not any(word.startswith("out=") for word in words):
            overrides += to_overrides([f"out={folder / 'scores.json'}"], OPEN_KEYS[verb])  # `compare` looks there.
    if flags.help:
        composed = compose(verb, overrides, allow_missing=True) if overrides else None
        if composed and composed.recipe:
            configure_console()
        sys.stdout.write(f"{verb_help(verb, composed if composed and composed.recipe else None)}\n")
    elif flags.info or flags.cfg not in (None, "job"):
        _ask_hydra(verb, overrides, flags)
    elif flags.cfg:
        _print_config(verb, compose(verb, overrides, allow_missing=True), flags.package)
    elif sweeping:
        _sweep(verb, overrides)
    else:
        composed = compose(verb, overrides)
        execute(verb, Composed(composed, composed.origin, typed))


def _several_checkpoints(words: Sequence[str], sweeping: bool) -> str | None:
    """Returns the word for a sweep over the checkpoints, if a list, a pattern or a sweep's folder names several."""
    for key, _, value in (word.partition("=") for word in words):
        if key != "checkpoint":
            continue
        paths = _runs_of_sweep(Path(value))
        if not paths and (not sweeping or "*" in value):
            paths = checkpoints_named(value)
        if len(paths) > 1:
            return "checkpoint=" + ",".join("'{}'".format(path.as_posix().replace("'", "\\'")) for path in paths)
    return None


def _runs_of_sweep(folder: Path) -> list[Path]:
    """Returns the runs in a sweep's folder that have saved a checkpoint."""
    from lightning_diffusion.reports.runs import is_run

    inner = sorted(folder.iterdir()) if os.path.isdir(folder) and not is_run(folder) else []  # noqa: PTH112
    return [run for run in inner if is_run(run) and any(run.glob("checkpoints/*.ckpt"))]


def _say_that_it_has_started() -> None:
    if "torch" not in sys.modules and is_first_process():
        print(f"lightning_diffusion {__version__} is loading PyTorch.", file=sys.stderr, flush=True)


def _overrides(verb: str, words: list[str], job: Job | None, sweep: bool) -> list[str]:
    if verb == "compare":  # A sweep's folders have `=` in their names, so only its own keys count as keys.
        keys = [word for word in words if re.match(r"(out|scores)=", word) or _is_mistyped_key(word)]
        runs = [as_text(word.removeprefix("runs=")) for word in words if word not in keys]
        return [*to_overrides(keys), *([f"runs=[{','.join(runs)}]"] if runs else [])]
    if verb not in TRAINING_VERBS:
        # Here `recipe` is a plain value, which Hydra would take for the config group.
        words = [f"recipe_name={word[7:]}" if word.startswith("recipe=") else word for word in words]
        return to_overrides(words, OPEN_KEYS[verb], sweep=sweep)
    # Hydra's tutorials add an experiment with `+`, which it refuses where the group is listed already.
    words = [word.lstrip("+") if word.lstrip("+").startswith(("experiment=", "recipe=")) else word for word in words]
    overrides = to_overrides([word for word in words if not is_job_file(word)], OPEN_KEYS[verb], sweep=sweep)
    return job.overrides(overrides) if job else overrides


def _is_mistyped_key(word: str) -> bool:
    return bool(re.match(r"(?!runs=)[\w.]+=[^*]*$", word)) and not os.path.lexists(word)


def _sweep(verb: str, overrides: list[str]) -> None:
    if verb == "train":
        from lightning_diffusion.commands.sweep import sweep
    elif verb == "evaluate" and not any(word.lstrip("+").startswith("hydra") for word in overrides):
        from lightning_diffusion.commands.score_table import score_table as sweep
    else:
        raise UserError(f"Only train and evaluate take -m, and only train a launcher. Run {verb} in a loop.")
    with explained(verb):
        sweep(overrides)


def _print_config(verb: str, composed: Composed, package: str | None) -> None:
    """Prints what a new run would use, with the defaults that follow from the user's model and data."""
    values = dict(composed)
    if verb in TRAINING_VERBS and composed.recipe:
        configure_console()
        from lightning_diffusion.checkpoint.migrate import SCHEMA
        from lightning_diffusion.commands.resolve import resolve
        from lightning_diffusion.planning.weightless import without_weights

        with without_weights():
            config = resolve(composed)
        values = {"schema": SCHEMA, **as_record(config, config, composed.origin)}
    if package and package not in values:
        raise UserError(f"The configuration has no package {package!r}. {suggestion(package, values)}")
    print(to_yaml(values[package] if package else values), end="")


def _ask_hydra(verb: str, overrides: list[str], flags: Namespace) -> None:
    """Leaves `--info` and `--cfg hydra` to Hydra, which reads them from the command line."""
    compose(verb, overrides, allow_missing=True)  # Reports mistakes more clearly than Hydra would.
    asked = ["--info", flags.info] if flags.info else ["--cfg", flags.cfg]
    if flags.package:
        asked += ["--package", flags.package]
    arguments, sys.argv = sys.argv, [sys.argv[0], *overrides, *asked]
    try:
        hydra.main(str(CONF), verb, version_base="1.3")(lambda config: None)()
    finally:
        sys.argv = arguments
