import pytest

from lightning_diffusion.recipes.osufusion.data.generated import write_generated_set
from tests.recipes.osufusion.parts import prepare, train


@pytest.fixture(scope="session")
def songs(tmp_path_factory):
    """Four sets of 3 to 4.5 seconds, each with two difficulties. Tests must not change them."""
    folder = tmp_path_factory.mktemp("songs")
    for number in range(4):
        write_generated_set(number, folder / f"set {number}", 3 + number / 2)
        text = (folder / f"set {number}" / "map.osu").read_text()
        (folder / f"set {number}" / "easy.osu").write_text(text.rstrip().rpartition("\n")[0])
    return folder


@pytest.fixture(scope="session")
def maps(songs, tmp_path_factory):
    return prepare(songs, tmp_path_factory.mktemp("maps"))


@pytest.fixture(scope="session")
def mapper(maps, tmp_path_factory):
    return train(tmp_path_factory.mktemp("mapper"), maps, "eval_every=2")
