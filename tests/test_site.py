"""The site lists every page and every public name. `mkdocs build --strict` checks the rest."""

import re
from pathlib import Path

import fedgtv

ROOT = Path(__file__).parents[1]


def test_every_page_is_in_the_navigation():
    listed = set(re.findall(r"(\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.MULTILINE))
    assert listed == {page.relative_to(ROOT / "docs").as_posix() for page in (ROOT / "docs").rglob("*.md")}


def test_every_public_name_is_in_the_api_reference():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "api").glob("*.md"))
    shown = {part for path in re.findall(r"^::: (\S+)", text, re.MULTILINE) for part in path.split(".")}
    assert {*fedgtv.__all__, *fedgtv.methods.__all__} - shown == set()
