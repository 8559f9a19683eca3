"""The manual's generated reference pages and its links."""

import re
import runpy
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT_DIRECTORY = Path(__file__).parents[1]
PAGES = sorted([*ROOT_DIRECTORY.glob("*.md"), *ROOT_DIRECTORY.glob("docs/*.md")])
MARKDOWN_PARSER = MarkdownIt().enable("table")


def list_anchors(page: Path) -> list[str]:
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = MARKDOWN_PARSER.parse(page.read_text())
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ("".join(child.content for child in heading.children) for heading in headings)
    slug_counts = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return [f"{slug}-{index}" if index else slug for slug, count in slug_counts.items() for index in range(count)]


def find_broken_links(page: Path) -> list[str]:
    """Return the relative link and image URLs in `page` whose file or anchor does not exist."""
    inline_tokens = (child for token in MARKDOWN_PARSER.parse(page.read_text()) for child in token.children or ())
    urls = filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline_tokens))
    broken_links = []
    for url in map(urlsplit, urls):
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and unquote(url.fragment) not in list_anchors(target)):
            broken_links.append(url.geturl())
    return broken_links


def test_reference_pages_match_code():
    expected_pages = runpy.run_path(str(ROOT_DIRECTORY / "scripts/reference"))["render_pages"]()
    assert {path: path.read_text() for path in expected_pages} == expected_pages, "run scripts/reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT_DIRECTORY)))
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("# The `[hub]` table\n\n## Limits\n\n## Limits\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Title\n\n"
        "[valid](#title) [valid](other.md#the-hub-table) [valid](other.md#limits-1) [external](https://example.com)\n"
        "`[code](code.md)` [broken](#missing) ![broken](missing.png)\n\n"
        "| link |\n| --- |\n| [broken](other.md#comment) |\n"
    )
    assert find_broken_links(page) == ["#missing", "missing.png", "other.md#comment"]
