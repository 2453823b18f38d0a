import gzip
import json
import tracemalloc
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner

import surgery
from surgery.checkpoint.source import Source
from surgery.cli import main
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus
from surgery.data.packing import Packer
from surgery.data.rows import Conversation, Document, Omissions
from surgery.settings.convert import ConvertSettings
from surgery.text.fitting import FitText
from surgery.training.stream import Mixture, SequenceStream, read_chunks
from tests import tiny

LINES = [f"{number:07d}\n" for number in range(20_000)]


def write(name):
    content = (
        "".join(json.dumps({"text": line}) + "\n" for line in LINES) if ".jsonl" in name else "".join(LINES)
    )
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"text": LINES}), name, row_group_size=5000)
    elif name == "folder":
        Path(name).mkdir()
        for part in range(10):
            Path(name, f"{part}.txt").write_text("".join(LINES[2000 * part : 2000 * (part + 1)]))
    else:
        Path(name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    return Corpus(name)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz", "a.parquet", "folder"])
def test_a_sample_comes_from_throughout_and_an_epoch_has_every_row_once(name):
    items = write(name).spread(Omissions(), 0, 16_000, 800)
    numbers = [int(word) for item in items if item for word in item.text.split()]
    assert sorted(numbers) == list(range(len(LINES)))
    assert {number // 5000 for number in numbers[:2000]} == {0, 1, 2, 3}


def test_one_long_line_is_never_held_whole():
    Path("line.txt").write_text("word " * 4_000_000)
    encoder = tiny.encoder()
    tracemalloc.start()
    tokens = Corpus("line.txt").sample(encoder, Omissions(), 0, 2, 32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(tokens) >= 64 and peak < 2**21


@pytest.fixture
def letters():
    for letter in "ab":
        Path(f"{letter}.txt").write_text(letter * 20_000)
    return ["a.txt=3", "b.txt"]


def test_calibration_takes_each_text_by_its_weight(llama, letters):
    settings = ConvertSettings.build({"data": letters, "tokens": 4096})
    text = FitText(Source.locate(llama), settings, Runtime.choose("cpu", "float32")).whole
    for role in ("fit", "held_out"):
        assert (torch.stack(text.sequences(role)) == tiny.VOCABULARY["a"]).float().mean() == 0.75


def test_training_takes_each_text_by_its_weight_and_rejoins_them(letters):
    def mixture():
        pack = partial(Packer(tiny.encoder(), 32, False).pack, omitted=Omissions())
        streams = [
            SequenceStream(
                name, lambda name=name: read_chunks(Corpus(name).items(Omissions()), pack, 3000), 2, 0
            )
            for name in ("a.txt", "b.txt")
        ]
        return Mixture(streams, [3, 1], Omissions())

    unbroken, resumed = mixture(), mixture()
    taken = torch.cat([unbroken.take(1).tokens for _ in range(40)])
    assert (taken == tiny.VOCABULARY["a"]).float().mean() == 0.75
    resumed.seek(unbroken.positions)
    assert torch.equal(resumed.take(7).tokens, unbroken.take(7).tokens)


def test_flags_recipes_and_mappings_name_the_same_mixture(llama, letters):
    fit = {"groups": 2, "method": "fit", "tokens": 512, "tune": False}
    Path("r.yaml").write_text(json.dumps({"stages": [{"convert": fit | {"data": [{"a.txt": 3}, "b.txt"]}}]}))
    flags = ["run", "r.yaml", str(llama), "--data", letters[0], "--data", letters[1], "-o", "flags", "--json"]
    printed = json.loads(CliRunner().invoke(main, flags, catch_exceptions=False).stdout)["conversion"][
        "calibration"
    ]
    mapped = surgery.convert(llama, data={"a.txt": 3, "b.txt": 1}, output="mapped", **fit).calibration
    listed = surgery.run("r.yaml", llama, output="listed").conversion.calibration
    assert printed["data_sha256"] == mapped.data_sha256 == listed.data_sha256
    assert "--data a.txt=3 --data b.txt" in Path("flags/README.md").read_text().replace("./", "")
    with pytest.raises(surgery.SurgeryError, match="must be more than 0"):
        surgery.convert(llama, data="a.txt=0", **fit)


def test_every_sequence_starts_with_bos_where_the_tokenizer_adds_it(text):
    encoder = tiny.encoder(chat=tiny.CHAT_TEMPLATE, bos=True)
    talk = Conversation([{"role": "user", "content": "x" * 70}], str)
    packed = Packer(encoder, 32, False).pack([Document(tiny.prose(9)), talk], Omissions())
    assert len(packed) > 10 and not packed.tokens[:, 0].any()
    assert encoder.cut(torch.arange(1, 8), 4).tolist() == [[0, 1, 2, 3], [0, 4, 5, 6]]
