"""Rules for the package that its import contracts cannot state."""

import re
from pathlib import Path

import lightning_diffusion
from lightning_diffusion import DiffusionData, DiffusionModule
from lightning_diffusion.config.search_path import choices

PACKAGE = Path(lightning_diffusion.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def files_with(pattern):
    return [name for name, text in SOURCES.items() if re.search(pattern, text)]


def test_shared_code_names_no_recipe():
    named = files_with("(?i)" + "|".join(name.replace("_", "_?") for name in choices("recipe")))
    assert sorted(name for name in named if not name.startswith("recipes/")) == [
        "__init__.py",
        "cache/contents.py",
        "checkpoint/migrate.py",
        "config/schema.py",
        "config/verbs.py",
        "other_trainers/conversion.py",
    ]


def test_one_file_touches_lightnings_private_state():
    assert files_with(r"\btrainer\)?\._|\._trainer|fit_loop|from lightning\.\S* import _") == [
        "training/lightning_internals.py"
    ]


def test_the_classes_stay_shallow_and_the_base_small():
    public = [getattr(lightning_diffusion, name) for name in lightning_diffusion.__all__]
    for cls in (one for one in public if isinstance(one, type) and issubclass(one, DiffusionModule | DiffusionData)):
        assert sum(kind.__module__.startswith("lightning_diffusion.") for kind in cls.__mro__) <= 3, cls
    assert len(re.findall(r"(?m)^    def ", SOURCES["training/module.py"])) <= 25
