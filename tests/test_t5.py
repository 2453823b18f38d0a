import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoTokenizer

import surgery
from surgery import SurgeryError
from surgery.checkpoint.source import Source
from surgery.data.pairs import PairPacker
from surgery.data.rows import Omissions, Pair
from surgery.inference.model_heads import head_of
from surgery.text.sources import encoder_of
from tests import tiny

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture
def t5(tmp_path):
    return tiny.save(tiny.build("t5"), tmp_path / "t5")


@pytest.fixture
def pooled(t5):
    return Path(surgery.convert(t5, groups=2).output)


def examples():
    return [
        (line[: 5 + index % 20], line[: 3 + index % 7][::-1])
        for index, line in enumerate(tiny.prose().splitlines())
    ]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.fixture
def pairs():
    return write_rows("pairs.jsonl", ({"source": source, "target": target} for source, target in examples()))


@pytest.mark.parametrize("method", ["mean", "first"])
@pytest.mark.parametrize("groups", [1, 2])
def test_repeated_heads_convert_back_without_loss(method, groups, out):
    model = tiny.build("t5")
    for name, weight in model.decoder.named_parameters():
        if name.endswith((".k.weight", ".v.weight")):
            heads = weight.data.view(groups, tiny.HEADS // groups, -1)
            heads[:, 1:] = heads[:, :1]
    surgery.convert(tiny.save(model, "mha"), groups=groups, method=method, output=out)
    assert_close(tiny.logits(out), tiny.logits(model), **CLOSE)


@pytest.mark.parametrize("method", ["mean", "first", "random"])
def test_only_the_decoders_keys_and_values_change(t5, out, method):
    stale = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    before = tiny.tensors(t5)
    tiny.edit_tensors(t5, lambda tensors: tensors | {stale: torch.ones(32, tiny.HEADS)})
    saved = surgery.convert(t5, groups=2, method=method, output=out).parameters_saved
    after = tiny.tensors(out)
    assert after.keys() == before.keys()
    assert {name for name in before if not before[name].equal(after[name])} == {
        f"decoder.block.{block}.layer.{module}.{part}.weight"
        for block in range(tiny.LAYERS)
        for module in ("0.SelfAttention", "1.EncDecAttention")
        for part in "kv"
    }
    assert tiny.load(t5).num_parameters() - tiny.load(out).num_parameters() == saved


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_a_padded_batch_generates_what_each_row_does_alone(pooled, kernel):
    model, sources, mask = tiny.load(pooled), tiny.tokens(2, 9), torch.ones(2, 9, dtype=torch.long)
    model.set_attn_implementation(kernel)
    mask[1, 5:] = 0
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "num_beams": 2}
    together = model.generate(sources, attention_mask=mask, **options)
    for row, source in enumerate([sources[:1], sources[1:, :5]]):
        assert together[row].tolist() == model.generate(source, use_cache=False, **options)[0].tolist()


@torch.no_grad()
def test_packed_pairs_give_the_logits_of_each_alone(pooled):
    model, architecture = tiny.load(pooled), Source.locate(pooled).architecture
    packer = PairPacker(encoder_of(Source.locate(pooled)), 64, architecture)
    pieces = [Pair(source, target) for source, target in examples()[:5]]
    packed = packer.pack(pieces, Omissions())
    assert len(packed) == 1
    apart = [
        model(p.source, decoder_input_ids=p.tokens[:, :-1]).logits[0] for p in map(packer.encode, pieces)
    ]
    together = head_of(model, architecture).logits(packed.states(model)[packed.counted])
    assert_close(together, torch.cat(apart), **CLOSE)


@torch.no_grad()
def test_eval_equals_the_models_own_loss_and_measures_both_caches(t5, pooled, pairs):
    result = surgery.eval(pooled, baseline=t5, data=pairs, windows=9, seq_len=32, dtype="float32", prompt="a")
    tokenizer, models, ours, theirs, labels = (
        AutoTokenizer.from_pretrained(t5),
        map(tiny.load, (pooled, t5)),
        [],
        [],
        [],
    )
    for model, logits in zip(models, (ours, theirs), strict=True):
        for pair in examples()[:9]:
            source, target = (tokenizer(side, return_tensors="pt").input_ids for side in pair)
            logits.append(model(source, labels=target).logits[0].log_softmax(dim=-1))
            labels += target[0].tolist() * (logits is ours)
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    assert result.model.perplexity == pytest.approx(F.nll_loss(ours, torch.tensor(labels)).exp().item(), 1e-4)
    assert result.kl == pytest.approx((theirs.exp() * (theirs - ours)).sum(dim=-1).mean().item(), rel=1e-2)
    predicted = surgery.inspect(t5, context=10).options[0]
    assert result.model.cache_bytes_per_token == predicted.cache_bytes_per_token == predicted.cache_bytes / 20
    assert result.model.cache_bytes_per_source_token * 2 == result.baseline.cache_bytes_per_source_token
    assert result.model.decode_tokens_per_second > 0


@pytest.mark.parametrize(
    "train", ["attention", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("all", "lora"))]
)
def test_uptraining_brings_it_nearer_its_source(t5, pooled, pairs, out, train):
    job = {"data": pairs, "seq_len": 64, "dtype": "float32"}
    training = surgery.uptrain(pooled, tokens=2048, train=train, lr=3e-3, output=out, **job).training
    assert training.after.kl < training.before.kl
    before, after = (surgery.eval(m, baseline=t5, windows=20, speed=False, **job).kl for m in (pooled, out))
    assert after < 0.9 * before
    encoder = "encoder.block.0.layer.0.SelfAttention.k.weight"
    assert tiny.tensors(out)[encoder].equal(tiny.tensors(t5)[encoder]) == (train != "all")


def test_a_head_of_its_own_stays_apart_as_in_t5_1_1(t5, pairs, out):
    tiny.edit_config(t5, remove=["scale_decoder_outputs"], tie_word_embeddings=False)
    tiny.edit_tensors(t5, lambda tensors: tensors | {"lm_head.weight": tensors["shared.weight"].flip(0)})
    pooled = Path(surgery.convert(t5, groups=2).output)
    assert not tiny.load(pooled).config.scale_decoder_outputs
    surgery.uptrain(pooled, data=pairs, tokens=256, seq_len=64, objective="lm", train="all", output=out)
    for name in ("lm_head.weight", "shared.weight"):
        assert 0 < (tiny.tensors(out)[name] - tiny.tensors(t5)[name]).abs().max() < 0.01


def test_other_and_nested_fields_give_the_same_figures(t5, pairs):
    rows = [{"translation": {"en": source, "de": target}} for source, target in examples()]
    nested = {"data": write_rows("nested.jsonl", rows), "text_field": "translation.en"}
    job = {"windows": 3, "speed": False}
    expected = surgery.eval(t5, data=pairs, **job).model
    assert surgery.eval(t5, **nested, target_field="translation.de", **job).model == expected
    with pytest.raises(SurgeryError, match="has the fields translation"):
        surgery.eval(t5, **nested, target_field="translation.fr", **job)


def test_what_it_cannot_do_is_refused(t5, pooled, llama, text, pairs):
    for call, message in (
        (lambda: surgery.convert(t5, groups=1, method="fit"), "can only be pooled"),
        (lambda: surgery.convert(t5, linear_layers="50%"), "can only be pooled"),
        (lambda: surgery.uptrain(pooled), "a `source` and a `target`"),
        (lambda: surgery.eval(t5, data=text), "is plain text"),
        (lambda: surgery.eval(t5, data=pairs, windows=500), "has 400 pairs"),
        (lambda: surgery.eval(t5, data=pairs, baseline=llama), "Only one of"),
        (lambda: surgery.eval(llama, data=pairs, target_field="target"), "is not one"),
    ):
        with pytest.raises(SurgeryError, match=message):
            call()
    missing = "encoder.block.1.layer.0.SelfAttention.v.weight"
    tiny.edit_tensors(t5, lambda tensors: {name: t for name, t in tensors.items() if name != missing})
    with pytest.raises(SurgeryError, match=f"lacks the tensor {missing}"):
        surgery.convert(t5, groups=1)
