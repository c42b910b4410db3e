"""The command line: pick the verb, compose its configuration, run it, and report mistakes briefly."""

import re
import sys
from collections.abc import Sequence
from importlib import import_module

from lightning_diffusion import __version__
from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.config.arguments import to_overrides
from lightning_diffusion.config.compose import CONF, choices, compose, to_yaml
from lightning_diffusion.errors import UserError, first_line, suggestion

# Each verb's keys that its YAML file need not list, because a recipe or Lightning defines them.
VERBS = {
    "train": ("trainer.", "sample."),
    "sample": ("",),
    "prepare": ("data.", "model."),
    "evaluate": ("",),
    "export": ("model.",),
    "import": ("model.",),
}


def main(verb: str | None = None, words: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if words is None else words)
    try:
        if verb is None and words and not words[0].startswith("-"):
            verb = words.pop(0)
        _dispatch(verb, words)
    except KeyboardInterrupt:
        sys.exit(130)
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        remedy = (
            "Lower data.batch_size and raise trainer.accumulate_grad_batches, or set activation_checkpointing=true."
            if verb == "train"
            else f"Lower {'data.' if verb == 'prepare' else ''}batch_size."
        )
        sys.exit(f"error: Out of memory ({first_line(error)}).\n{remedy}")


def _dispatch(verb: str | None, words: list[str]) -> None:
    if verb is None:
        print(__version__ if "--version" in words else _overview())
        return
    if verb not in VERBS:
        raise UserError(f"There is no verb {verb!r}. {suggestion(verb, VERBS)}")
    if {"-h", "--help"} & set(words):
        print(_help(verb))
        return
    show = _take_flag(words, "--cfg")
    if show and "job" in words:  # Hydra's spelling is `--cfg job`.
        words.remove("job")
    _take_flag(words, "--resolve")
    if verb != "train":  # Elsewhere `recipe` is a plain value, which Hydra would take for the group of that name.
        words = [f"recipe_name={word[7:]}" if word.startswith("recipe=") else word for word in words]
    config = compose(verb, to_overrides(words, VERBS[verb]), allow_missing=show)
    if show:
        print(to_yaml(config), end="")
        return
    configure_console()
    # Imported late, because torch and Lightning take seconds to load.
    import_module(f"lightning_diffusion.commands.{'import_' if verb == 'import' else verb}").run(config)


def _take_flag(words: list[str], *spellings: str) -> bool:
    found = [word for word in words if word in spellings]
    for word in found:
        words.remove(word)
    return bool(found)


def _help(verb: str) -> str:
    """The verb's YAML file is its help: the opening comment, then the keys with theirs."""
    opening, _, keys = (CONF / f"{verb}.yaml").read_text(encoding="utf-8").partition("\n\n")
    keys = re.sub(r"(?m)^defaults:\n(  .*\n)+\n", "", keys).replace("recipe_name:", "recipe:     ")
    text = re.sub(r"(?m)^# ?", "", opening) + f"\n\nKeys, with their defaults (??? is required):\n\n{keys.rstrip()}"
    if verb == "train":
        text += "".join(f"\n\n{group}: {', '.join(choices(group))}" for group in ("recipe", "experiment"))
    return text


def _overview() -> str:
    lines = [f"  {verb:<10}{_help(verb).splitlines()[0]}" for verb in VERBS]
    return "\n".join(["usage: lightning-diffusion <verb> key=value ...", "", *lines, "", "Each verb has a --help."])
