"""The command line: pick the verb, compose its configuration, run it, and report mistakes briefly."""

import re
import sys
import time
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from lightning_diffusion import __version__
from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.commands.execute import LostRankError, execute, explained
from lightning_diffusion.config.arguments import to_overrides
from lightning_diffusion.config.compose import TRAINING_VERBS, Config, compose, to_yaml
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.search_path import CONF, choices, searching
from lightning_diffusion.distributed.interrupts import quitting_on_second_interrupt
from lightning_diffusion.distributed.launch import LaunchedJob, StalledError
from lightning_diffusion.distributed.watchdog import STALLED
from lightning_diffusion.errors import UserError, suggestion

# Each verb's keys that its YAML file need not list, because a recipe or Lightning defines them.
VERBS = {
    "train": ("trainer.", "sample."),
    "plan": ("trainer.", "sample."),
    "sample": ("",),
    "prepare": ("data.", "model."),
    "evaluate": ("",),
    "export": ("model.", "recipe_name"),
    "import": ("model.",),
    "cache": (),
}


def main(verb: str | None = None, words: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if words is None else words)
    if verb is None and words and not words[0].startswith("-"):
        verb = words.pop(0)
    job = LaunchedJob.find()
    try:
        if job is None:
            with quitting_on_second_interrupt():
                _dispatch(verb, words)
        elif (result := execute(str(verb), job.config)) is not None:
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
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for spellings in (["-h", "--help"], ["--version"], ["--cfg"], ["-m", "--multirun"]):
        parser.add_argument(*spellings, action="store_true")
    parser.add_argument("--config-dir")
    return parser


def _dispatch(verb: str | None, typed: list[str]) -> None:
    try:
        flags, words = _flags().parse_known_args(typed)
    except ArgumentError as error:
        raise UserError(f"{error}.") from error
    if flags.config_dir == "":
        raise UserError("--config-dir needs a value.")
    with searching(Path(flags.config_dir).expanduser()) if flags.config_dir else nullcontext():
        if verb is None:
            print(__version__ if flags.version else _overview())
        elif verb not in VERBS:
            raise UserError(f"There is no verb {verb!r}. {suggestion(verb, VERBS)}")
        elif flags.help:
            sys.stdout.write(f"{_help(verb)}\n")
        else:
            words = [word for word in words if not (flags.cfg and word == "job")]  # Hydra has `--cfg job`.
            sweeping = flags.multirun or any(word.startswith("hydra/launcher=") for word in words)
            _run(verb, words, flags, sweeping)


def _run(verb: str, words: list[str], flags: Namespace, sweeping: bool) -> None:
    show, searched = flags.cfg, [f"--config-dir={flags.config_dir}"] * bool(flags.config_dir)
    if verb not in TRAINING_VERBS:  # There `recipe` is a plain value, which Hydra would take for the group.
        words = [f"recipe_name={word[7:]}" if word.startswith("recipe=") else word for word in words]
    if sweeping and not show:
        if verb == "train":
            from lightning_diffusion.commands.sweep import sweep
        elif verb == "evaluate" and not any(word.startswith("hydra") for word in words):
            from lightning_diffusion.commands.score_table import score_table as sweep
        else:
            raise UserError(f"Only train and evaluate take -m, and only train a launcher. Run {verb} in a loop.")

        with explained(verb):
            sweep(to_overrides(words, VERBS[verb], sweep=True))
        return
    config = compose(verb, to_overrides(words, VERBS[verb]), allow_missing=show)
    if show:
        print(to_yaml(_as_it_would_run(verb, config)), end="")
        return
    execute(verb, {**config, "words": [*searched, *words]} if verb == "plan" else config)


def _as_it_would_run(verb: str, config: Config) -> Config:
    """Returns the configuration of a new run, with the defaults that follow from the user's model and data."""
    if verb not in TRAINING_VERBS:
        return config
    origin = Origin(**config.pop("origin"))
    if config["recipe"] and (
        origin.gives_within("model") or origin.gives_within("data") or origin.gives_within("sample")
    ):
        configure_console()  # This loads torch, which the other cases are spared.
        from lightning_diffusion.commands.defaults import apply_defaults
        from lightning_diffusion.models.weightless import without_weights

        with without_weights():
            apply_defaults(config, origin)
    return config


def _help(verb: str) -> str:
    """The verb's YAML file is its help: the opening comment, then the keys with theirs."""
    opening, _, keys = (CONF / f"{verb}.yaml").read_text(encoding="utf-8").partition("\n\n")
    keys = re.sub(r"(?m)^defaults:\n(  .*\n)+\n", "", keys).replace("recipe_name:", "recipe:     ")
    text = re.sub(r"(?m)^# ?", "", opening) + f"\n\nKeys, with their defaults (??? is required):\n\n{keys.rstrip()}"
    if verb in TRAINING_VERBS:
        text += "".join(f"\n\n{group}: {', '.join(choices(group))}" for group in ("recipe", "experiment"))
    return text


def _overview() -> str:
    lines = [f"  {verb:<10}{_help(verb).splitlines()[0]}" for verb in VERBS]
    return "\n".join(["usage: lightning-diffusion <verb> key=value ...", "", *lines, "", "Each verb has a --help."])
