import gzip
import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import GPT2Tokenizer

from surgery import SurgeryError
from surgery.data.corpus import Corpus
from tests import tiny

TEXT = "café one\n\n two\nthree\n"
ROWS = [{"text": line} for line in TEXT.splitlines(keepends=True)]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(data, limit=1000, chat=False, **options):
    tokenizer = GPT2Tokenizer(vocab=tiny.VOCABULARY, merges=[])
    tokenizer.chat_template = tiny.CHAT_TEMPLATE if chat else None
    return tokenizer.decode(Corpus(data, **options).tokens(tokenizer, limit))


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
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_give_the_same_text(name, content):
    Path(name).write_bytes(content)
    assert read(name) == TEXT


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
        ("bad.jsonl", b'{"text": ', "could not be read as json"),
    ],
)
def test_an_unreadable_file_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(SurgeryError, match=f"{name} .*{message}"):
        read(name)
