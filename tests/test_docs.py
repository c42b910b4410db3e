import re
from pathlib import Path

import pytest

import lightning_diffusion

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")([^)"#:]+)[)"#]', page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_python_example_runs_and_the_public_names_are_listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / "development.md").read_text()
    exec(re.search(r"(?s)```python\n(.*?)```", text)[1], {})
    for name in lightning_diffusion.__all__:
        assert f"`{getattr(lightning_diffusion, name).__name__}" in text
