"""The Python examples in the README and the docs run as written, and their links resolve."""

import re
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.sims] * (p.stem == "manipulation")) for p in PAGES],
    ids=lambda page: page.name,
)
@pytest.mark.usefixtures("short_episodes")
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
        exec(example, {})
        assert bool(capsys.readouterr().out) == ("print(" in example)


@each_page
def test_links_resolve(page):
    for target, anchor in re.findall(
        r"\]\(([^):#]*)#?([^):]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / unquote(target) if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
