from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

import surgery
from surgery.checkpoint.loading import load_tokenizer
from surgery.checkpoint.source import Source
from surgery.evaluation.recall import make_probes
from tests import tiny


class Copier:
    """Predicts what followed the longest earlier match of the last tokens, looking back at most `reach`."""

    device = "cpu"

    def __init__(self, reach):
        self.reach = reach

    def __call__(self, tokens, logits_to_keep, **_):
        text, guesses = "".join(map(chr, tokens[0].tolist())), []
        for end in range(len(text) - logits_to_keep + 1, len(text) + 1):
            seen = text[:end][-self.reach :]
            places = (
                seen[:-1].rfind(seen[-size:]) + size for size in range(12, 0, -1) if seen[-size:] in seen[:-1]
            )
            guesses.append(ord(seen[next(places, 0)]))
        return SimpleNamespace(logits=F.one_hot(torch.tensor([guesses]), len(tiny.VOCABULARY)))


@pytest.mark.parametrize("bos", [False, True])
def test_probes_tell_a_model_that_recalls_from_one_that_forgets(llama, bos):
    tokenizer = load_tokenizer(Source.locate(llama))
    tokenizer.add_bos_token = bos
    text = torch.tensor(tokenizer(tiny.prose(), add_special_tokens=False).input_ids)
    short, long = make_probes(tiny.encoder(tokenizer), text, [128, 2048], 64)
    assert {len(trial.tokens) for trial in long.passkeys + long.copies} == {2048}
    assert {trial.tokens[0].item() == 0 for trial in long.copies} == {bos}
    for probes, reach in ((short, 128), (long, 2048)):
        recall = probes.score(Copier(reach))
        assert recall.passkey == 1 and recall.copy > 0.95
    forgetful = long.score(Copier(128))
    assert forgetful.passkey == 0 and forgetful.copy < 0.1


def test_eval_probes_both_models_within_their_positions(text, out):
    llama = tiny.save(tiny.build("llama", max_position_embeddings=128), "llama")
    surgery.convert(llama, groups=1, output=out)
    result = surgery.eval(out, baseline=llama, data=text, speed=False)
    for measured in (result.model, result.baseline):
        assert [(each.length, each.passkey) for each in measured.recall] == [(16, None), (64, None), (128, 0)]
    assert result.break_even_tokens is None
    assert surgery.eval(out, data=text, speed=False, recall=False).model.recall is None
    for lengths, message in (("32,1k", "fewer than --recall-lengths 1024"), ([4], "16 or more")):
        with pytest.raises(surgery.SurgeryError, match=message):
            surgery.eval(out, data=text, recall_lengths=lengths)
