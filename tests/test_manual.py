"""The manual's links lead somewhere, and its examples load."""

import re
from pathlib import Path

import pytest

from dvfsd.config.document import read_document
from dvfsd.config.profiles import ProfileFile
from dvfsd.config.schema import Config

CHECKOUT = Path(__file__).parents[1]
FRONT_PAGE = CHECKOUT / "docs" / "README.md"
MANUAL = sorted(FRONT_PAGE.parent.rglob("*.md"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize(
    "page", [*sorted(CHECKOUT.glob("*.md")), *MANUAL], ids=lambda page: str(page.relative_to(CHECKOUT))
)
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_front_page_links_to_every_page():
    linked = {file for file, _ in links(FRONT_PAGE)}
    assert {page.resolve() for page in MANUAL if page != FRONT_PAGE} - linked == set()


def test_every_example_of_a_configuration_or_profile_loads(tmp_path):
    texts = (page.read_text(encoding="utf-8") for page in MANUAL)
    examples = [each for text in texts for each in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)]
    assert examples
    for example in examples:
        (tmp_path / "example").write_text(example)
        defaults = ProfileFile() if example.startswith("format:") else Config()
        assert read_document(tmp_path / "example", defaults) != defaults
