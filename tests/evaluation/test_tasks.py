import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import surgery
from surgery import SurgeryError
from tests import tiny

TASK = """
task: next_letter
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}, cache_dir: datasets}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
target_delimiter: ""
metric_list: [{metric: acc}]
"""


def test_a_local_task_is_scored_beside_the_baseline(gpt2, out):
    tokenizer, model, choices = AutoTokenizer.from_pretrained(gpt2), tiny.load(gpt2), list("abcdefghijklmnop")
    with Path("rows.jsonl").open("w") as rows:
        for question in tiny.prose(12).splitlines():  # each answer is the source's own favourite
            logits = model(tokenizer(question, return_tensors="pt").input_ids).logits[0, -1]
            answer = logits[tokenizer.convert_tokens_to_ids(choices)].argmax().item()
            print(json.dumps({"question": question, "choices": choices, "answer": answer}), file=rows)
    Path("task.yaml").write_text(TASK)
    surgery.convert(gpt2, groups=1, method="random", output=out)
    result = surgery.eval(out, baseline=gpt2, tasks="task.yaml", speed=False, recall=False, dtype="float32")
    assert result.baseline.tasks == {"next_letter": {"acc": 1.0}}
    assert result.model.tasks["next_letter"]["acc"] < 1
    kept = result.task_recovery["next_letter"]
    assert kept.share.value == pytest.approx(result.model.tasks["next_letter"]["acc"]) == 1 - kept.lost / 12
    assert kept.won == 0 and any("score on next_letter" in reason for reason in result.verdict.reasons)
    itself = surgery.eval(gpt2, baseline=gpt2, tasks="task.yaml", speed=False, recall=False, dtype="float32")
    assert itself.verdict.decision == "ship"
    assert r"next\_letter, acc" in (out / "README.md").read_text("utf-8")

    Path("rows.jsonl").unlink()
    with pytest.raises(SurgeryError, match="did not load"):
        surgery.eval(out, tasks="task.yaml")


def test_a_chat_model_is_asked_through_its_template(monkeypatch):
    model, prompts = tiny.save(tiny.build("llama", max_position_embeddings=256), "model", chat=True), []
    Path("rows.jsonl").write_text(json.dumps({"question": "Which?", "choices": ["a", "b"], "answer": 0}))
    Path("task.yaml").write_text(TASK)
    monkeypatch.setattr(
        "lm_eval.models.huggingface.HFLM.loglikelihood",
        lambda _, asked, **__: [prompts.append(each.args[0]) or (0.0, True) for each in asked],
    )
    surgery.eval(model, tasks="task.yaml", speed=False, recall=False, chat=False)
    turn = [{"role": "user", "content": "Which?"}]
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(
        turn, tokenize=False, add_generation_prompt=True
    )
    assert set(prompts) == {expected}


def test_a_missing_harness_is_named(gpt2, monkeypatch):
    monkeypatch.setattr("surgery.evaluation.tasks.find_spec", lambda _: None)
    with pytest.raises(SurgeryError, match=r"\[tasks\]"):
        surgery.eval(gpt2, tasks="hellaswag")


@pytest.mark.slow
def test_a_mistyped_task_gets_a_suggestion(gpt2):
    with pytest.raises(SurgeryError, match="Did you mean arc_easy"):
        surgery.eval(gpt2, tasks="arc_eazy")
