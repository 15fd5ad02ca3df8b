"""The manual's links lead somewhere, and the README shows the report that the tutorial's test checks."""

import re
from itertools import pairwise

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def links(page):
    children = (child for token in tokens(page) for child in token.children or ())
    targets = (child.attrGet("href") or child.attrGet("src") for child in children)
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    titles = (title.content for opening, title in pairwise(tokens(page)) if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_leads_to_every_page():
    assert {ROOT / link.partition("#")[0] for link in links(PAGES[0])} >= set(PAGES[1:])


def test_the_readmes_report_is_the_tutorials():
    (report,) = (token.content for token in tokens(PAGES[0]) if token.content.startswith("MISMATCH"))
    assert report in (ROOT / "docs" / "tutorial.md").read_text()
