"""Chat templates as models really ship them."""

import json
from pathlib import Path

import pytest

from surgery.checkpoint.source import Source
from surgery.checkpoint.tokenizer import load_tokenizer
from surgery.common.runtime import Runtime
from surgery.data.packing import Packer
from surgery.data.rows import Conversation, Omissions
from surgery.data.templates import render
from surgery.evaluation.chat import ChatProbe, Replies
from surgery.text import generated
from surgery.text.forced_tokens import SHORT_SYSTEM, ForcedTokens
from surgery.text.spec import TextSpec
from tests import tiny

THINKING = tiny.CHAT_TEMPLATE.replace("%}[assistant]", "%}[assistant]<think>")
ASKED = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Here."}]


def forced(folder, template):
    encoder = tiny.encoder(chat=template)
    found = ForcedTokens.read(Source.locate(folder), encoder)
    return [encoder.tokenizer.decode(each) for each in (found.before_first_question, found.before_answer)]


def test_a_sampled_reply_opens_as_a_served_one_does(llama):
    assert forced(llama, THINKING)[1] == "<|endoftext|>[assistant]<think>"
    without_prompts = tiny.CHAT_TEMPLATE.partition("{% if add")[0]
    assert forced(llama, without_prompts)[1] == "<|endoftext|>[assistant]"


@pytest.mark.parametrize(("template", "length"), [(tiny.CHAT_TEMPLATE, 8), (THINKING, 32)])
def test_a_reasoning_models_samples_fill_a_sequence(template, length, monkeypatch):
    lengths, write = [], generated._write_samples
    monkeypatch.setattr(generated, "SAMPLE_LENGTH", 8)
    monkeypatch.setattr(
        generated, "_write_samples", lambda *given: lengths.append(given[2].length) or write(*given)
    )
    spec = TextSpec(tokens=64, length=32, context=64, seed=0)
    (folder := tiny.save(tiny.build("llama"), "source")).joinpath("chat_template.jinja").write_text(template)
    source, runtime = Source.locate(folder), Runtime.choose("cpu", "float32")
    generated.generate_sequences(source, tiny.encoder(chat=template), spec, runtime)
    assert lengths == [length] == [generated.Generation.planned(source, spec, runtime).length]


def test_a_long_default_system_prompt_gives_way_to_a_short_one_or_is_warned_of(llama, capsys):
    default = "{% if messages[0].role != 'system' %}" + "Be kind. " * 70 + "{% endif %}"
    assert forced(llama, default + tiny.CHAT_TEMPLATE)[0] == f"[system]{SHORT_SYSTEM}<|endoftext|>[user]"
    assert not capsys.readouterr().err
    forced(llama, "Be kind. " * 70 + tiny.CHAT_TEMPLATE)
    assert "opening takes" in capsys.readouterr().err


@pytest.mark.parametrize(
    "part", ["{% for p in m.content %}{{ p.text }}{% endfor %}", "{{ m.content[0]['text'] + '' }}"]
)
def test_a_template_that_reads_typed_parts_gets_them(part):
    templates = tiny.CHAT_TEMPLATE, tiny.CHAT_TEMPLATE.replace("{{ m.content }}", part)
    plain, typed = (render(tiny.encoder(chat=each).tokenizer, Conversation(ASKED, str)) for each in templates)
    assert typed == plain


def test_a_processors_template_is_used():
    folder = tiny.save(tiny.build("llama"), Path("model"))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": THINKING}))
    assert load_tokenizer(Source.locate(folder)).chat_template == THINKING


def test_a_call_is_learnt_where_the_template_demands_it_before_a_result():
    calling = tiny.CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content }}{{ m.tool_calls[0].name if m.tool_calls }}"
    )
    check = "{% if messages[2] and not messages[1].tool_calls %}{{ raise_exception('no call') }}{% endif %}"
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "find"}]}
    turns = Conversation([ASKED[0], call, {"role": "tool", "content": "oak"}, ASKED[1]], str)
    encoder = tiny.encoder(chat=check + calling)
    packed = Packer(encoder, 64, assistant_only=True).pack([turns], Omissions())
    learnt = packed.tokens[0].roll(-1)[packed.counted[0]]
    assert encoder.tokenizer.decode(learnt) == "find<|endoftext|>Here.<|endoftext|>"


def test_replies_that_are_cut_off_get_more_room_unless_they_loop_or_the_context_is_full():
    probe = ChatProbe("chat", None, ["?"], [[1] * 36], 100)
    thought, loop, ended = list(range(1, 101)), [1, 2] * 50, [5, 0]
    assert Replies(probe, [thought], [0]).with_more_room(4096).room == 400
    assert Replies(probe, [thought], [0]).with_more_room(300).room == 200
    cases = (thought, 200), (loop, 4096), (ended, 4096)
    assert not any(Replies(probe, [reply], [0]).with_more_room(context) for reply, context in cases)
