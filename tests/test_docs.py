"""The manual against the code."""

import re
from pathlib import Path

import pytest

import seq2onnx

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_architecture_table_is_the_import_contract():
    page = (ROOT / "docs/architecture.md").read_text().partition("## The tree")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    documented = [row.replace("`", "").replace(" · ", " | ").replace(", ", " : ") for row in rows]
    contract = re.search(r"^layers = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    assert documented == re.findall(r'"(.*)"', contract)[::-1]
    modules = {path.stem for path in Path(seq2onnx.__file__).parent.iterdir() if path.name[0] != "_"}
    assert set(re.findall(r"\w+", " ".join(documented))) == modules - {"py"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name}" not in readme] == []
