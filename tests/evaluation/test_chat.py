import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoTokenizer

import surgery
from surgery.checkpoint.source import Source
from surgery.evaluation.chat import ChatProbe, loops
from surgery.inference.decoding import greedy
from surgery.text.sources import encoder_of
from tests import tiny

QUICK = {"windows": 1, "recall": False, "speed": False, "dtype": "float32"}


@pytest.fixture
def chatty():
    rows = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": "x" * 40}]
        for q in ("Hi", "Who is it?")
    ]
    Path("chat.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    return tiny.save(tiny.build("llama"), "chatty", chat=True)


def test_kl_is_measured_on_the_baselines_replies_alone(chatty, out):
    surgery.convert(chatty, groups=2, output=out)
    result = surgery.eval(out, baseline=chatty, data="chat.jsonl", **QUICK)
    tokenizer, source, model, kl = (
        AutoTokenizer.from_pretrained(chatty),
        tiny.load(chatty),
        tiny.load(out),
        [],
    )
    for question in ("Hi", "Who is it?"):
        prompt = tokenizer(f"[user]{question}{tiny.END}[assistant]", return_tensors="pt").input_ids
        whole = source.generate(prompt, max_new_tokens=16, do_sample=False)
        ours, theirs = (m(whole).logits[0, prompt.shape[1] - 1 : -1].log_softmax(-1) for m in (model, source))
        kl += F.kl_div(ours, theirs, log_target=True, reduction="none").sum(dim=-1)
    assert result.kl_by_kind["chat"] == pytest.approx(torch.stack(kl).mean().item(), rel=1e-3)
    assert (result.model.chat.turns, result.baseline.chat.prompt) == (2, "")
    assert "chat" not in surgery.eval(out, baseline=chatty, chat=False, **QUICK).kl_by_kind


@pytest.mark.parametrize(("favourite", "ended", "looped"), [(0, 1, 0), (70, 0, 1)])
def test_ending_and_looping_are_counted_whatever_the_models_own_penalties(chatty, favourite, ended, looped):
    model = tiny.load(chatty)
    model.generation_config.no_repeat_ngram_size = 2
    boost = 100 * F.one_hot(torch.tensor(favourite), len(tiny.VOCABULARY))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + boost)
    chat = ChatProbe.short(encoder_of(Source.locate(chatty)), [], 64).replies(model, "it").summary()
    assert (chat.ended, chat.looped, model.generation_config.no_repeat_ngram_size) == (ended, looped, 2)


def test_a_list_with_a_refrain_is_no_loop():
    assert loops([*range(40), *[1, 2, 3, 4, 5, 6, 7] * 10])
    assert not loops([token for item in range(20) for token in (1, 2, 3, 4, 5, 100 + item)])
    assert not loops([5, 5, 5, 5, 5])


def test_long_replies_have_room_to_outgrow_every_window_within_the_context():
    encoder = tiny.encoder(chat=tiny.CHAT_TEMPLATE)
    rooms = [ChatProbe.long(encoder, 8192, windows).room for windows in ([], [256], [256, 4096], [8192])]
    assert rooms == [1000, 1000, 4352, 1000]


@pytest.mark.families("llama", "opt", "gemma2")
def test_rows_that_stop_leave_the_batch_and_the_rest_go_on_as_they_would_alone(family):
    model, prompts = (
        tiny.build(family),
        [row[:length] for row, length in zip(tiny.tokens(3).tolist(), (9, 3, 14), strict=True)],
    )
    stops = [greedy(model, prompts[:1], 3, [])[0][-1]]
    options = {"max_new_tokens": 12, "eos_token_id": stops, "pad_token_id": 0}
    alone = [
        model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist() for prompt in prompts
    ]
    assert greedy(model, prompts, 12, stops) == alone
