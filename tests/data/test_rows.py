import json
from datetime import datetime

import pytest

from surgery import SurgeryError
from surgery.data.packing import Packer
from surgery.data.rows import Fields, Omissions, Pair, normalise
from tests import tiny

ASKED, ANSWERED = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
TURNS = f"[user]q{tiny.END}[assistant]a{tiny.END}"
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
)


def item(row, omitted=None, **fields):
    return normalise(row, lambda: "row 7", Fields(**{"chat": True} | fields), omitted or Omissions())


def rendered(row, template=tiny.CHAT_TEMPLATE):
    omitted = Omissions()
    return tiny.encoder(chat=template).text_of(item(row, omitted), omitted), omitted.warnings()


def learnt(row, assistant_only=True):
    encoder = tiny.encoder(chat=tiny.CHAT_TEMPLATE)
    return encoder.tokenizer.decode(
        Packer(encoder, 80, assistant_only).pack([item(row)], Omissions()).targets
    )


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, ANSWERED]},
        {"messages": json.dumps([ASKED, ANSWERED])},
        {"messages": [ASKED | {"content": [{"type": "text", "text": "q"}]}, ANSWERED]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"instruction": "q", "input": "", "output": "a"},
        {"prompt": [ASKED], "completion": [ANSWERED]},
        {"prompt": "q", "chosen": [ANSWERED], "rejected": []},
    ],
)
def test_every_usual_shape_of_a_conversation_renders_the_same(row):
    assert rendered(row) == (TURNS, [])


def test_a_model_with_no_template_reads_an_instruction_as_a_pair():
    assert item({"instruction": "q", "input": "x", "output": 4}, chat=False) == Pair("q\n\nx\n\n", "4")


def test_tools_and_calls_keep_their_own_keys_and_types():
    tools = [{"name": "f", "parameters": {"a": 1}}, {"name": "g", "parameters": {"b": "2024-01-02"}}]
    calls = [{"function": {"name": "f", "arguments": '{"a": 1}'}}, {"name": "g", "arguments": {"b": 2.5}}]
    row = {
        "messages": [ASKED, {"role": "assistant", "content": None, "tool_calls": calls}],
        "tools": json.dumps(tools),
    }
    assert rendered(row, WITH_TOOLS) == (json.dumps(tools) + 'q{"a": 1}{"b": 2.5}', [])
    assert [warning.split(":")[0] for warning in rendered(row)[1]] == [
        "Conversations whose tools the chat template drops",
        "Conversations whose tool calls the chat template drops",
    ]


def test_dropped_turns_and_reasoning_are_counted():
    row = {
        "messages": [{"role": "system", "content": "rules"}, ASKED, ANSWERED | {"reasoning_content": "why"}]
    }
    text, warnings = rendered(row, tiny.CHAT_TEMPLATE.replace("in messages", "in messages[1:]"))
    assert text == TURNS
    assert warnings == [
        "Turns that the chat template drops or rewrites: 1, starting with row 7.",
        "Turns whose reasoning the chat template drops: 1, starting with row 7.",
    ]


def test_a_template_that_raises_is_explained_with_the_row():
    with pytest.raises(SurgeryError, match="fails on row 7: must alternate\nIts turns are user, user"):
        rendered({"messages": [ASKED, ASKED]}, "{{ raise_exception('must alternate') }}")


def test_a_template_prints_the_same_date_on_any_day():
    text, _ = rendered({"messages": [ASKED]}, "{{ strftime_now('%Y-%m-%d') }}{{ messages[0].content }}")
    assert text == "2025-01-01q" != f"{datetime.now():%Y-%m-%d}q"


def test_a_turn_of_weight_0_is_read_and_not_learnt():
    row = {"messages": [ASKED, ANSWERED | {"content": "bad", "weight": 0}, ASKED, ANSWERED]}
    assert learnt(row) == f"a{tiny.END}"
    assert "bad" not in learnt(row, assistant_only=False)


def test_only_a_completion_or_a_label_is_the_assistants():
    assert learnt({"prompt": "2+2=", "completion": "4"}) == f"4{tiny.END}"
    a, b, c = (tiny.VOCABULARY[letter] for letter in "abc")
    assert (
        learnt({"input_ids": [a, b, c, 0], "labels": [-100, -100, c, -100], "attention_mask": [1, 1, 1, 0]})
        == "c"
    )


def test_an_id_past_the_embedding_is_explained():
    with pytest.raises(SurgeryError, match="token id 9,999, and the model's embedding has 257 rows"):
        learnt({"input_ids": [1, 9999]})
