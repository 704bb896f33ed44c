"""Every link, path, make target and source name in the docs exists. These tests need no lab."""

import functools
import re

import pytest

from weftlab.programs import ROOT

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
SOURCES = ["agent", "api-relay", "bpf", "controller", "include", "lib", "plugin", "tools"]
FOLDERS = [*SOURCES, "conf", "docs", "mk", "test", ".ci", ".github"]

# A path that starts at the repository's root. One with a placeholder in capitals does not match.
PATH = re.compile(
    rf"(?<![\w/.$-])(?:{'|'.join(map(re.escape, FOLDERS))})/[a-z0-9_./*-]*(?![\w./*-])"
)


def page_name(page):
    return str(page.relative_to(ROOT))


each_page = pytest.mark.parametrize("page", PAGES, ids=page_name)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@functools.cache
def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def source_words():
    text = "".join(path.read_text() for name in SOURCES for path in (ROOT / name).rglob("*.[ch]"))
    programs = re.findall(r"^TC_PROGRAM\((\w+)\)", text, re.MULTILINE)
    return {*re.findall(r"\w+", text), *(f"weft_{name}" for name in programs)}


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_and_anchors_exist(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@each_page
def test_repository_paths_exist(page):
    paths = {path.rstrip("./") for path in PATH.findall(page.read_text())}
    assert {path for path in paths if not any(ROOT.glob(path))} == set()


@each_page
def test_make_targets_exist(page):
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("mk/*.mk")])
    targets = " ".join(re.findall(r"^\.PHONY:(.*)", rules, re.MULTILINE)).split()
    text = page.read_text()
    named = re.findall(r"(?:`|^ *|sudo )make ([a-z][a-z0-9-]+)(?![\w/-])", text, re.MULTILINE)
    fuzzers = {path.stem.replace("_", "-", 1) for path in ROOT.glob("test/fuzz/fuzz_*.c")}
    assert set(named) - {*targets, *fuzzers} == set()


# The changelog names what has been removed.
@pytest.mark.parametrize("page", [p for p in PAGES if p.name != "CHANGELOG.md"], ids=page_name)
def test_functions_maps_and_metrics_exist(page):
    """A name in backticks that ends in (), or starts with `struct`, `enum` or weft_."""
    pattern = r"`(?:(\w+_\w+)\(\)|(?:struct|enum) (\w+)|(weft_\w*[a-z0-9]))[`{]"
    named = {"".join(groups) for groups in re.findall(pattern, prose(page))}
    assert named - source_words() == set()


def test_the_table_of_drop_reasons_matches_the_header():
    header = (ROOT / "include/weft/drop.h").read_text()
    page = (ROOT / "docs/reference/flows.md").read_text()
    documented = re.findall(r"^\| `([A-Z\d_]+)` \| (\d+) \|", page, re.MULTILINE)
    assert documented and documented == re.findall(r"X\(([A-Z\d_]+), (\d+),", header)


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(MANUAL) - {target for target, _ in links(index)} == {index}


def test_pages_that_the_sources_name_exist():
    files = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    named = {
        page.decode()
        for path in files
        if path.suffix != ".pyc"
        for page in re.findall(rb"(?<![\w/])docs/[\w/-]+\.md", path.read_bytes())
    }
    assert named and {page for page in named if not (ROOT / page).exists()} == set()
