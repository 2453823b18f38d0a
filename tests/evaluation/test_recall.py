import re

import pytest
import torch

import surgery
from surgery.evaluation.recall import DENSE, FACTS, FAR_BACK, SPARSE, probe_sequences, recall_of
from surgery.evaluation.spans import by_group
from surgery.inference.quality import TokenScores
from tests import tiny


def recall_of_copier(sequences, reach):
    """It predicts what followed the longest earlier match of the last tokens, within `reach`."""
    right = []
    for each in sequences:
        text = "".join(map(chr, each.tokens.tolist()))
        for end in each.places.tolist():
            seen = text[:end][-reach:]
            found = (seen[:-1].rfind(seen[-n:]) + n for n in range(30, 0, -1) if seen[-n:] in seen[:-1])
            right.append(seen[next(found, 0)] == text[end])
    right = torch.tensor(right)
    (recall,) = recall_of(by_group(sequences, TokenScores((~right).float(), right, right, right)))
    return recall


@pytest.mark.parametrize("bos", [False, True])
def test_probes_tell_a_model_that_recalls_from_one_that_forgets(bos):
    encoder = tiny.encoder(bos=bos)
    sequences = probe_sequences(encoder, torch.tensor(encoder.ids(tiny.prose())), 4096, SPARSE, True)
    assert {(len(each.tokens), each.tokens[0].item() == 0) for each in sequences} == {(4096, bos)}
    whole, half, none = (recall_of_copier(sequences, reach) for reach in (4096, 2400, 32))
    assert whole.facts == FACTS >= 64
    assert whole.by_task == {"lookup": 1, "distractor": 1, "two-step": 0} and whole.copy > 0.9
    assert 0.2 < half.by_task["lookup"] < 0.8  # the facts lie at all depths
    assert none.passkey == 0 and none.copy < 0.1
    assert whole.log_probability > half.log_probability > none.log_probability


def test_a_two_step_question_has_one_right_answer_in_its_text():
    encoder = tiny.encoder()
    (sequence,) = probe_sequences(encoder, torch.tensor(encoder.ids(tiny.prose())), 16_384, DENSE, False)
    text = encoder.tokenizer.decode(sequence.tokens)
    asked = re.findall(r"The locker that (\w+) rents opens with (\d+)", text)
    assert len(asked) == FACTS // 4
    for owner, code in asked:
        (key,) = re.findall(rf"{owner} rents locker (\w+)", text)
        assert re.findall(rf"Locker {key} opens with (\d+)", text) == [code]


def test_eval_probes_both_models_within_their_positions(text, out):
    llama = tiny.save(tiny.build("llama", max_position_embeddings=192), "llama")
    surgery.convert(llama, groups=1, output=out)
    result = surgery.eval(out, baseline=llama, data=text, speed=False)
    for measured in (result.model, result.baseline):
        assert [(each.length, each.passkey) for each in measured.recall] == [(48, None), (192, 0)]
    assert result.break_even_tokens is None
    assert surgery.eval(out, data=text, speed=False, recall=False).model.recall is None
    for lengths, message in (("32,1k", "fewer than --recall-lengths 1024"), ([4], "16 or more")):
        with pytest.raises(surgery.SurgeryError, match=message):
            surgery.eval(out, data=text, recall_lengths=lengths)


def test_dense_facts_in_a_full_context_lie_beyond_a_model_that_is_blind_past_half_of_it():
    encoder = tiny.encoder()
    sequences = probe_sequences(
        encoder, torch.tensor(encoder.ids(tiny.prose())), 8192, DENSE, True, front=FAR_BACK
    )
    whole, half = (recall_of_copier(sequences, reach).by_task["lookup"] for reach in (8192, 4096))
    assert whole == 1 and half < 0.2
