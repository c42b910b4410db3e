"""`--help`, and the manual's reference page, both of which are made from the schemas and the recipes' classes.

`python -m lightning_diffusion.commands.help` prints that page.
"""

import inspect
import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, NamedTuple, cast

from lightning_diffusion.config.compose import Composed, compose, flatten
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.schema import FROM_FILES
from lightning_diffusion.config.search_path import choices
from lightning_diffusion.config.sections import Settings, as_plain
from lightning_diffusion.config.signatures import defaults_of, descriptions_of
from lightning_diffusion.config.verbs import TRAINING_VERBS, VERBS


class Key(NamedTuple):
    name: str
    default: str
    meaning: str


def _spelled(value: Any) -> str:
    if isinstance(value, Path):
        return value.as_posix()
    return value if isinstance(value, str) and value else json.dumps(as_plain(value), separators=(",", ":"))


def schema_keys(schema: type[Settings], prefix: str = "") -> Iterator[Key]:
    """Yields the described keys, with those of a class before those of its parents."""
    own = vars(schema).get("__annotations__", {})
    for name, field in sorted(schema.model_fields.items(), key=lambda item: item[0] not in own):
        if isinstance(field.default, Settings):
            yield from schema_keys(type(field.default), f"{prefix}{name}.")
        elif field.description:
            default = "required" if field.is_required() else _spelled(field.default)
            shown = "" if FROM_FILES in field.metadata or default == "{}" else default
            yield Key(prefix + name.removesuffix("_name") + (".*" if default == "{}" else ""), shown, field.description)


def recipe_keys(composed: Composed, sections: Sequence[str]) -> Iterator[Key]:
    """Yields the keys of the classes in these `sections`, with the values that they have in `composed`."""
    from lightning_diffusion.commands.resolve import classes_of

    values, classes = flatten(composed), classes_of(dict(composed))
    for section, cls in classes.items():
        if section.partition(".")[0] in sections:
            meanings = descriptions_of(cls)
            for name, default in defaults_of(cls).items():
                yield Key(f"{section}.{name}", _spelled(values.get(f"{section}.{name}", default)), meanings[name])
    if "sample" in sections:
        options = cast(Any, classes["model"]).sampling_type
        meanings = descriptions_of(options)
        for field in fields(options):
            value = values.get(f"sample.{field.name}", None if field.default is MISSING else field.default)
            yield Key(f"sample.{field.name}", _spelled(value), meanings.get(field.name, ""))


def _as_text(keys: Iterator[Key]) -> str:
    lines = []
    for name, default, meaning in keys:
        lines.append(f"  {name}={default}" if default not in ("", "required") else f"  {name} {default}".rstrip())
        lines += textwrap.wrap(meaning.replace("`", ""), 110, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def _opening(verb: str) -> str:
    return re.sub(r"(?m)^(?=lightning-diffusion)", "  ", inspect.cleandoc(str(VERBS[verb].__doc__)))


def verb_help(verb: str, composed: Composed | None = None) -> str:
    """Returns a verb's `--help`. With a `composed` recipe, that lists the recipe's own keys too."""
    parts = [_opening(verb), f"Keys, with their defaults:\n\n{_as_text(schema_keys(VERBS[verb]))}"]
    if composed is not None:
        keys = recipe_keys(composed, ("model", "data", "callbacks", "sample"))
        parts.append(f"Keys of the recipe {composed.recipe}:\n\n{_as_text(keys)}")
    elif verb in TRAINING_VERBS:
        parts += [f"{group}: {', '.join(choices(group))}" for group in ("recipe", "experiment", "optimizer", "logger")]
    return "\n\n".join(parts)


def overview() -> str:
    lines = [f"  {verb:<10}{_opening(verb).splitlines()[0]}" for verb in VERBS]
    return "\n".join(["usage: lightning-diffusion <verb> key=value ...", "", *lines, "", "Each verb has a --help."])


def _as_table(title: str, keys: Iterator[Key]) -> str:
    rows = [f"| `{name}` | {f'`{default}`' if default else ''} | {meaning} |" for name, default, meaning in keys]
    return "\n".join([title, "", "| Key | Default | Meaning |", "|---|---|---|", *rows])


def reference_page() -> str:
    """Returns the text of docs/keys.md."""
    parts = [
        "# Keys\n\n`make docs` writes this page from the code, and `--help` shows the same text. A recipe's defaults "
        "here are those of\nits small model; a real one [gets others](configuration.md#defaults-that-follow-the-model)."
    ]
    parts += [_as_table(f"## {verb}", schema_keys(schema)) for verb, schema in VERBS.items()]
    recipes = {name: compose("train", [f"recipe={name}"]) for name in choices("recipe")}
    plain = Composed({**next(iter(recipes.values())), "callbacks": compose("train").callbacks}, Origin())
    parts.append(_as_table("## callbacks", recipe_keys(plain, ("callbacks",))))
    for name, composed in recipes.items():
        parts.append(_as_table(f"## {name}", recipe_keys(composed, ("model", "data", "sample"))))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(reference_page(), end="")
