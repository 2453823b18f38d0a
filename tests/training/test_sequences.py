import json
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

import surgery
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus
from surgery.data.packing import Packer
from surgery.data.rows import Document, Omissions
from surgery.data.sequences import Sequences
from surgery.training.models import load_teacher
from surgery.training.stream import SequenceStream, read_chunks
from tests import tiny


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]


def rows(*contents):
    lines = [json.dumps({"messages" if isinstance(each, list) else "text": each}) for each in contents]
    Path("rows.jsonl").write_text("\n".join(lines))
    return Corpus("rows.jsonl")


@pytest.fixture
def tokenizer(llama):
    loaded = AutoTokenizer.from_pretrained(llama)
    loaded.chat_template = tiny.CHAT_TEMPLATE
    return loaded


def packed(corpus, tokenizer, length=64, assistant_only=False):
    return Packer(tiny.encoder(tokenizer), length, assistant_only).pack(
        list(corpus.items(Omissions())), Omissions()
    )


def listed(sequences):
    return [tuple(row) for row in sequences.tokens.tolist()]


def test_documents_end_in_eos_and_lines_run_on(tokenizer):
    sequences = packed(rows("one", "a\n", "b\n", "two\nlines\n", "x"), tokenizer, length=7)
    assert (
        tokenizer.decode(sequences.tokens.flatten())
        == f"one{tiny.END}a\nb\ntwo\nlines\n{tiny.END}x{tiny.END}"
    )


def test_conversations_in_one_sequence_do_not_see_each_other(source, tokenizer):
    talks = [chat("hi", "there"), chat("ab", "cd")]
    distributed = SimpleNamespace(runtime=Runtime.choose("cpu", "float32"), sharded=False)
    teacher = load_teacher(Source.locate(source), distributed)
    together = packed(rows(*talks), tokenizer)
    assert len(together) == 1
    apart = [
        Sequences.of_text(tokenizer.apply_chat_template(talk, return_tensors="pt").input_ids)
        for talk in talks
    ]
    assert_close(teacher.logits(together).hidden, torch.cat([teacher.logits(each).hidden for each in apart]))
    assert torch.equal(together.targets, torch.cat([each.targets for each in apart]))


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_the_loss_can_cover_the_assistants_turns_alone(tokenizer, content):
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("m.content", content)
    sequences = packed(
        rows(chat("a", "a", "user", "é s"), chat("unanswered")), tokenizer, assistant_only=True
    )
    assert tokenizer.decode(sequences.targets) == f"a{tiny.END}é s{tiny.END}"


def test_a_long_conversation_is_cut_and_not_dropped(tokenizer):
    sequences = packed(rows(chat("q", "r" * 100)), tokenizer, length=32, assistant_only=True)
    assert (
        tokenizer.decode(sequences.targets) == "r" * 97 + tiny.END
    )  # nothing predicts a window's first token


def test_uneven_conversations_are_weighted_by_token_however_the_batch_is_split(job, tmp_path):
    surgery.convert(tiny.save(tiny.build("llama"), tmp_path / "chat", chat=True), groups=2, output="talker")
    words = tiny.prose().split()
    rows(*(chat(words[index], words[-index] * (index % 4)) for index in range(200)))
    job |= {"model": "talker", "data": "rows.jsonl", "assistant_only": True, "seq_len": 64}
    for size in (1, 4):
        surgery.uptrain(**job | {"output": f"by-{size}"}, micro_batch_size=size)
    assert_close(tiny.logits(Path("by-1")), tiny.logits(Path("by-4")), atol=1e-4, rtol=1e-4)


@pytest.fixture(params=[3000, 10**6], ids=["several chunks", "one chunk"])
def open_stream(request, text, tokenizer):
    pack = partial(Packer(tiny.encoder(tokenizer), 32, False).pack, omitted=Omissions())
    lines = [Document(line, ends=False) for line in text.read_text("utf-8").splitlines(keepends=True)]
    chunks = partial(read_chunks, lines, pack, request.param)
    return partial(SequenceStream, "text", chunks, 4)


def test_each_epoch_is_the_whole_text_reshuffled_but_for_what_is_kept_aside(open_stream):
    stream = open_stream(0)
    seen = listed(stream.take(1500))
    size = stream.position.corpus_windows
    first, second = seen[:size], seen[size : 2 * size]
    assert len(set(first)) == size > 500
    assert set(first) == set(second)
    assert first != second
    assert not set(seen) & set(listed(stream.held_out))
    assert listed(open_stream(1).take(50)) != first[:50]


@pytest.mark.parametrize("taken", [5, 300, 600, 900])
def test_a_saved_position_rejoins_the_stream(open_stream, taken):
    unbroken, resumed = open_stream(0), open_stream(0)
    unbroken.take(taken)
    resumed.seek(unbroken.position)
    assert listed(resumed.take(700)) == listed(unbroken.take(700))
    assert resumed.position == unbroken.position


def test_an_endless_corpus_is_read_only_as_far_as_it_is_needed(tokenizer):
    numbers = count()

    endless = (Document(f"{number:09}\n", ends=False) for number in numbers)
    pack = partial(Packer(tiny.encoder(tokenizer), 10, False).pack, omitted=Omissions())
    stream = SequenceStream("", partial(read_chunks, endless, pack, 1000), 2, 0)
    assert len(set(listed(stream.take(250)))) == 250
    assert next(numbers) == 301


def test_a_short_text_is_repeated_and_says_how_often(job, capsys):
    Path("short.txt").write_text("x" * 32 * 9)
    assert surgery.uptrain(**job | {"data": "short.txt"}).training.repeats == 4
    assert "read 4.0 times" in capsys.readouterr().err
