import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

import surgery
from surgery import SurgeryError
from surgery.cli import main
from tests import tiny

HOSTILE = "<script>x<b> {{7*7}} $a_$ | *b* ``` [c](d) ![e](f) &amp;"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.draws
def test_the_report_stands_alone_and_any_text_in_it_stays_text(text, out):
    source = tiny.save(tiny.build("llama"), "source", chat=True)
    surgery.convert(source, groups=2, method="fit", data=text, tokens=256, tune=False, output=HOSTILE)
    flags = ["--baseline", "source", "--prompt", f"{HOSTILE}\n```\n<b>", "--report", str(out), "--json"]
    printed = json.loads(CliRunner().invoke(main, ["eval", HOSTILE, *flags], catch_exceptions=False).stdout)
    assert json.loads((out / "report.json").read_text("utf-8")) == printed | {"report": "./report.html"}

    page = Page((out / "report.html").read_text("utf-8"))
    markdown = Page(MarkdownIt().enable("table").render((out / "report.md").read_text("utf-8")))
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * 3
    assert [(out / link).is_file() for link in markdown.links] == [True] * 3
    for shown in (page, markdown):
        assert shown.text.index(printed["verdict"]["reasons"][0]) < shown.text.index("Worst KL")
        assert "baseline + 4-bit cache" in shown.text and "model + 8-bit cache" in shown.text
        assert shown.text.count(HOSTILE) >= 2
        assert not shown.tags & {"script", "b", "a", "em"}
        assert all(part in shown.text for part in (f"{printed['kl']:.4f}", "Turns that loop", "transformers"))


def test_a_report_replaces_only_a_report_and_only_when_asked(llama, out):
    options = {"speed": False, "recall": False, "windows": 1}
    surgery.convert(llama, groups=2, output=out)
    with pytest.raises(SurgeryError, match="holds a model"):
        surgery.eval(llama, output=out, overwrite=True, **options)
    assert Path(surgery.eval(llama, output="report", **options).report).is_file()
    with pytest.raises(SurgeryError, match="--overwrite"):
        surgery.eval(llama, output="report", **options)
    assert Path(surgery.eval(llama, output="report", overwrite=True, **options).report).is_file()
    with pytest.raises(SurgeryError, match="of a model"):
        surgery.push("report", "me/model")
