import re

from docs import render

PAGES = dict(render.pages())


def test_every_table_is_what_the_benchmarks_and_the_product_give():
    stale = [path.name for path, text in PAGES.items() if text != path.read_text("utf-8")]
    assert not stale, "run: python docs/render.py"


def test_the_results_page_has_no_table_that_was_typed_in():
    assert "|" not in render.BLOCK.sub("", PAGES[render.ROOT / "docs/results.md"])


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, name, anchor)


def test_prose_lines_are_wrapped():
    lines = (line for text in PAGES.values() for line in render.BLOCK.sub("", text).splitlines())
    assert not [line for line in lines if len(line) > 120 and not line.startswith("|")]
