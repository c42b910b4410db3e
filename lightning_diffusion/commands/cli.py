"""The command line: pick the verb, compose its configuration, run it, and report mistakes briefly."""

import re
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from lightning_diffusion import __version__
from lightning_diffusion.cluster.launch import LaunchedJob
from lightning_diffusion.commands.execute import LostRankError, execute, explained
from lightning_diffusion.config.arguments import to_overrides
from lightning_diffusion.config.compose import TRAINING_VERBS, compose, to_yaml
from lightning_diffusion.config.search_path import CONF, choices, searching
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
}


def main(verb: str | None = None, words: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if words is None else words)
    if verb is None and words and not words[0].startswith("-"):
        verb = words.pop(0)
    job = LaunchedJob.find()
    try:
        if job is None:
            folder = _take_option(words, "--config-dir")
            with searching(Path(folder).expanduser()) if folder else nullcontext():
                _dispatch(verb, words, [f"--config-dir={folder}"] if folder else [])
        elif (result := execute(str(verb), job.config)) is not None:
            job.report_result(result)
    except KeyboardInterrupt:
        sys.exit(130)
    except UserError as error:
        if job is None:
            sys.exit(f"error: {error}")
        if isinstance(error, LostRankError):
            time.sleep(3)  # If the cause was on this node, the supervisor hears of it first.
        job.report_error(str(error))
        sys.exit(1)


def _dispatch(verb: str | None, words: list[str], searched: list[str]) -> None:
    if verb is None:
        print(__version__ if "--version" in words else _overview())
        return
    if verb not in VERBS:
        raise UserError(f"There is no verb {verb!r}. {suggestion(verb, VERBS)}")
    if {"-h", "--help"} & set(words):
        sys.stdout.write(f"{_help(verb)}\n")
        return
    show = _take_flag(words, "--cfg")
    if show and "job" in words:  # Hydra's spelling is `--cfg job`.
        words.remove("job")
    _take_flag(words, "--resolve")
    if (
        verb not in TRAINING_VERBS
    ):  # Elsewhere `recipe` is a plain value, which Hydra would take for the group of that name.
        words = [f"recipe_name={word[7:]}" if word.startswith("recipe=") else word for word in words]
    sweeping = _take_flag(words, "-m", "--multirun") or any(word.startswith("hydra/launcher=") for word in words)
    if sweeping and not show:
        if verb != "train":
            raise UserError(f"Only train takes -m. Run {verb} in a loop of your shell.")
        from lightning_diffusion.commands.sweep import sweep

        with explained(verb):
            sweep(to_overrides(words, VERBS[verb], sweep=True))
        return
    config = compose(verb, to_overrides(words, VERBS[verb]), allow_missing=show)
    if show:
        print(to_yaml(config), end="")
    else:
        execute(verb, {**config, "words": [*searched, *words]} if verb == "plan" else config)


def _take_flag(words: list[str], *spellings: str) -> bool:
    found = [word for word in words if word in spellings]
    for word in found:
        words.remove(word)
    return bool(found)


def _take_option(words: list[str], name: str) -> str | None:
    for place, word in enumerate(words):
        if word.partition("=")[0] == name:
            del words[place]
            value = word.partition("=")[2] if word != name or place == len(words) else words.pop(place)
            if not value:
                raise UserError(f"{name} needs a value.")
            return value
    return None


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
