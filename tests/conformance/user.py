import re
import shlex

import pytest

from tests.conformance.recipes import ALL, SHORT
from tests.running import command

_finished = {}


class User:
    """Types one recipe's commands, at a small size."""

    def __init__(self, request):
        self.name, _, variant = request.param.partition("-")
        self.recipe, self.variant, self._fixture = ALL[self.name], variant, request.getfixturevalue
        self._training = (
            f"{self.recipe.replacing.get(variant, self.recipe.train)} {self.recipe.variants.get(variant, '')}"
        )

    def words(self, verb, out, *further):
        """A whole command, whose result goes to `out`."""
        if verb == "train":
            text, start = f"{SHORT} {self._training}", [f"recipe={self.name}", f"run_dir={out}"]
        elif verb == "prepare":
            text, start = self.recipe.prepare, [f"recipe={self.name}", f"out={out}"]
        else:
            named = any(str(word).startswith("checkpoint=") for word in further)
            text, start = (
                getattr(self.recipe, verb, ""),
                [f"out={out}", *([] if named else [f"checkpoint={self.finished}"])],
            )
        filled = [re.sub(r"\{(\w+)\}", lambda name: str(self._fixture(name[1])), word) for word in shlex.split(text)]
        return [verb, *start, *filled, *further]

    def run(self, verb, out, *further):
        command(*self.words(verb, out, *further))
        return out

    def train(self, out, *further):
        return self.run("train", out, *further)

    @property
    def finished(self):
        return self.finished_with()

    def finished_with(self, *further):
        """A run that tests share, and must not change."""
        key = self.name, self._training.strip(), further
        if key not in _finished:
            _finished[key] = self.train(self._fixture("tmp_path_factory").mktemp(self.name), *further)
        return _finished[key]


@pytest.fixture
def user(request):
    return User(request)
