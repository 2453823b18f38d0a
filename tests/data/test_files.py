import bz2
import gzip
import json
import lzma
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from surgery import SurgeryError
from surgery.data.corpus import Corpus
from surgery.data.rows import Fields, Omissions
from tests import tiny

TEXT = "café one\n\n two\nthree\n"
ROWS = [{"text": line} for line in TEXT.splitlines(keepends=True)]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(data, limit=1000, chat=False, text_field="text", omitted=None, **options):
    encoder, omitted = tiny.encoder(chat=tiny.CHAT_TEMPLATE if chat else None), omitted or Omissions()
    corpus = Corpus(data, Fields(text_field), **options)
    return encoder.tokenizer.decode(encoder.joined(corpus.items(omitted), omitted, limit))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.raw", TEXT.encode()),
        ("notes [v2].txt", TEXT.encode()),
        ("_draft", TEXT.encode()),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("packed.txt.gz", gzip.compress(TEXT.encode(), mtime=0)),
        ("rows.jsonl", JSON_LINES.encode()),
        ("windows.JSONL", JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("rows.jsonl.gz", gzip.compress(JSON_LINES.encode(), mtime=0)),
        ("gaps.jsonl", (JSON_LINES + '{"text": null}\n{"text": ""}\n').encode()),
        ("list.json", json.dumps(ROWS).encode()),
        ("indented.json", json.dumps(ROWS, indent=2).encode()),
        ("rows.jsonl.bz2", bz2.compress(JSON_LINES.encode())),
        ("packed.txt.xz", lzma.compress(TEXT.encode())),
        ("rows.jsonl.zst", pa.compress(JSON_LINES.encode(), "zstd", asbytes=True)),
        (
            "unused.jsonl",
            JSON_LINES.replace("}", ', "n": 1}', 1).encode() + b'{"text": "", "n": {"x": NaN}}',
        ),
        ("rows.jsonl.lz4", pa.compress(JSON_LINES.encode(), "lz4", asbytes=True)),
        ("odd.json", json.dumps([row | {"n": float("nan"), "id": 2**70} for row in ROWS]).encode()),
        ("rows.csv", ("n,text\r\n" + "".join(f'1,"{row["text"]}"\r\n' for row in ROWS)).encode("utf-8-sig")),
        ("semicolons.csv", ("n;text\n" + "".join(f'1;"{row["text"]}"\n' for row in ROWS)).encode()),
        ("rows.tsv", ("text\tn\n" + "".join(f'"{row["text"]}"\t1\n' for row in ROWS)).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_give_the_same_text(name, content):
    Path(name).write_bytes(content)
    assert read(name) == TEXT


def test_a_zip_holds_one_file_beside_what_macos_adds():
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.writestr("__MACOSX/._rows.jsonl", b"\0")
        archive.writestr("rows.jsonl", JSON_LINES)
    assert read("rows.zip") == TEXT
    with zipfile.ZipFile("rows.zip", "a") as archive:
        archive.writestr("more.jsonl", JSON_LINES)
    with pytest.raises(SurgeryError, match="holds 2 files"):
        read("rows.zip")


def test_parquet_documents_in_another_field():
    pq.write_table(pa.table({"body": ["one", "two"]}), "rows.parquet")
    assert read("rows.parquet", text_field="body") == "one\n\ntwo\n\n"
    with pytest.raises(SurgeryError, match="Choose --text-field from: body"):
        read("rows.parquet")


def test_a_folder_is_read_in_order_without_its_readme():
    Path("corpus").mkdir()
    for name, content in {
        "b.jsonl": JSON_LINES,
        "a.txt": "first",
        "README.md": "no",
        ".DS_Store": "no",
    }.items():
        Path("corpus", name).write_text(content, encoding="utf-8")
    assert read("corpus") == "first\n" + TEXT


def test_conversations_go_through_the_chat_template():
    Path("chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "hi"}]}))
    assert read("chat.jsonl", chat=True) == "[user]hi<|endoftext|>"
    with pytest.raises(SurgeryError, match="no chat template"):
        read("chat.jsonl")


def test_a_hub_data_set_is_streamed_only_as_far_as_needed(monkeypatch):
    def endless():
        while True:
            yield {"text": "ab\n"}

    def load_dataset(*arguments, streaming):
        assert (arguments, streaming) == (("owner/set", "raw"), True)
        return {"train": [], "validation": endless()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("owner/set:raw:validation", limit=6) == "ab\nab\n"
    with pytest.raises(SurgeryError, match="no split 'test', only train, validation"):
        read("owner/set:raw", default_split="test")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("old.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("bad.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3 is not valid JSON"),
        ("bad.json", b'[\n{"text": "a"},\n{text}]', "line 3 is not valid JSON"),
        ("bare.jsonl", b'{"text": "a"}\n7\n', "line 2 is not a JSON object"),
        ("latin.txt", b"one\ncaf\xe9\n", "is not UTF-8, near .*caf"),
        ("latin.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2 is not valid JSON: .utf-8"),
        ("wide.csv", b"text,n\na,1\nb,2,3\n", "line 3 has more cells"),
        ("weights.bin", b"abc\0def", "not UTF-8 text"),
        ("cut.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:20], "could not be read"),
        ("cut.parquet", b"PAR1", "could not be read"),
    ],
)
def test_an_unreadable_file_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(SurgeryError, match=f"{name}.*{message}"):
        read(name)


def test_a_cell_keeps_what_was_typed():
    Path("rows.csv").write_text("text\n007\nNA\n1e3\n2024-01-02\n")
    assert read("rows.csv").split() == ["007", "NA", "1e3", "2024-01-02"]


@pytest.mark.parametrize("layout", ["files", "folders", "saved"])
def test_a_folder_gives_the_split_that_the_command_takes(layout):
    if layout == "saved":
        splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
        datasets.DatasetDict(splits).save_to_disk("set")
    for name in ("train", "test") * (layout != "saved"):
        path = Path(f"set/{name}-00000-of-00001.jsonl" if layout == "files" else f"set/{name}/part.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"text": name}))
    assert read("set", omitted=(omitted := Omissions())) == "train\n\n"
    assert "outside the train split were left out: 1" in omitted.warnings()[0]
    assert read("set", default_split="test") == "test\n\n"


def test_rows_without_text_are_counted():
    Path("rows.jsonl").write_text('{"text": "a"}\n{"title": "b"}\n{"text": null}\n')
    assert read("rows.jsonl", omitted=(omitted := Omissions())) == "a\n\n"
    assert omitted.warnings() == [
        "Rows with no text in a field 'text' were left out: 2, starting with rows.jsonl, line 2."
    ]
