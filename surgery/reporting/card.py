"""The model card, written from an output's record. No torch."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

import yaml

from surgery.common import markdown
from surgery.common.markdown import code
from surgery.common.units import format_bytes
from surgery.provenance.public import without_paths
from surgery.reporting.commands import commands
from surgery.settings.convert import ConvertSettings
from surgery.transforms.registry import asked_for

PLOT = "training.png"
# Only the text between these lines is rewritten, so a user's own additions are kept.
OPENING, CLOSING = "<!-- surgery: evaluation -->", "<!-- surgery: end of evaluation -->"


def render_card(record: dict[str, Any]) -> str:
    record = without_paths(record)
    stages = record["stages"]
    parts = [
        f"---\n{yaml.safe_dump(_metadata(record), sort_keys=False, allow_unicode=True)}---",
        f"# {code(stages[0]['source']['model'].removeprefix('./'))}, with a smaller KV cache",
        "Made with `surgery`. Its base model's licence applies.",
        "## Evaluation",
        _evaluations(record),
        "## Method",
        *_cache(stages),
        *(_plan(stage["plan"]) for stage in stages if "plan" in stage),
        "\n".join(f"{number}. {_stage(stage)}" for number, stage in enumerate(stages, start=1)),
        *[f"![Loss and gradients in training]({PLOT})"] * (PLOT in record["files"]),
        "## Loading it",
        *_loading(record),
        "## Making it again",
        markdown.block("sh", list(commands(stages))),
    ]
    return "\n\n".join(parts) + "\n"


def with_evaluations(card: str, record: dict[str, Any]) -> str:
    section = f"^{OPENING}$.*?^{CLOSING}$"
    return re.sub(section, lambda _: _evaluations(without_paths(record)), card, count=1, flags=re.M | re.S)


def _metadata(record: dict[str, Any]) -> dict[str, Any]:
    origin, gguf = record["stages"][0]["source"], record["stages"][-1].get("gguf")
    # Unless it is stated, the Hub would list a GGUF as a quantisation of the source.
    base = {"base_model": origin["model"], "base_model_relation": "finetune"} if origin["revision"] else {}
    library = {"library_name": "gguf" if gguf else "transformers"}
    return base | record.get("licence", {}) | library | {"tags": ["surgery", "kv-cache"]}


def _cache(stages: list[dict[str, Any]]) -> Iterator[str]:
    if conversions := [stage["cache"] for stage in stages if "cache" in stage]:
        ends = conversions[0]["before"], conversions[-1]["after"]
        rows = [
            ["Attention", *(end["attention"] for end in ends)],
            ["Cache a token", *(format_bytes(end["cache_bytes_per_token"]) for end in ends)],
        ]
        if (context := conversions[-1].get("context")) and context == conversions[0].get("context"):
            rows.append(
                [f"Cache at {context:,} tokens", *(format_bytes(end.get("cache_bytes", 0)) for end in ends)]
            )
        if ends[1]["state_bytes"]:
            rows.append(["Fixed state a sequence", *(format_bytes(end["state_bytes"]) for end in ends)])
        yield markdown.table([f"In {conversions[-1]['dtype']}", "Before", "After"], rows)
        yield from map(markdown.text, ends[1].get("description", []))


def _plan(plan: dict[str, Any]) -> str:
    rows = [
        [
            str(each["layer"]),
            code(each["shape"]),
            f"{'█' * round(20 * each['cache_share'])} {each['cache_share']:.0%}",
        ]
        for each in plan["layers"]
    ]
    return markdown.table(["Layer", "Shape", "Its cache, of the source's"], rows)


def _stage(stage: dict[str, Any]) -> str:
    settings = stage["settings"]
    if stage["verb"] == "export":
        gaps = [f" In {gap['dtype']}, that moved it by a KL of {gap['kl']:.1e}." for gap in stage["gaps"]]
        gguf = f" It was written as {code(stage['gguf'])}." if stage["gguf"] else ""
        return f"It was exported as stock {code(stage['model_type'])}.{''.join(gaps)}{gguf}"
    if training := stage.get("training"):
        aim = "match its teacher" if settings["objective"] == "distill" else "predict text"
        return f"It was trained to {aim}, on {training['tokens']:,} tokens of {code(training['data'])}."
    text = (
        f"Calibration read {each['tokens']:,} tokens of {code(each['data'])}."
        if (each := stage.get("calibration"))
        else ""
    )
    asked = ConvertSettings.model_construct(**settings)
    return " ".join([*(transform.describe(asked) for transform in asked_for(asked)), text]).strip()


def _evaluations(record: dict[str, Any]) -> str:
    parts = [
        part for evaluation in reversed(record.get("evaluations", [])) for part in _evaluation(evaluation)
    ]
    stages = record["stages"]
    if not any("training" in s for s in stages) and any(
        s["settings"].get("method", "fit") != "fit" for s in stages
    ):
        warning = ["**Its heads were shared with no fitting or training, so expect nonsense from it.**"]
    else:
        warning = []
    return "\n\n".join([OPENING, *warning, *(parts or ["These weights are not evaluated."]), CLOSING])


def verdict_markdown(verdict: dict[str, Any]) -> Iterator[str]:
    yield f"**Verdict: {markdown.text(verdict['decision'])}.**"
    yield "\n".join(f"- {markdown.text(reason)}" for reason in verdict["reasons"])


def _evaluation(result: dict[str, Any]) -> Iterator[str]:
    """A record from the first release lacks the keys that are read with `get`."""
    yield from verdict_markdown(result["verdict"]) if result.get("verdict") else []
    models = [each for each in (result["measured"], result["baseline_measured"]) if each]
    beside = f", beside {code(result['baseline'])}" if result["baseline"] else ""
    beside += f", with this model's cache in {result['cache_bits']} bits" if result.get("cache_bits") else ""
    yield (
        f"On {result['windows']} sequences of up to {result['seq_len']:,} tokens of {code(result['data'])}, "
        f"in {result['dtype']}{beside}:"
    )
    rows = [["Perplexity", *(f"{each['perplexity']:,.2f}" for each in models)]]
    if result["baseline"]:
        rows.append(["KL, nats a token", f"{result['kl']:.4f}", ""])
    for name, kl in result.get("kl_by_kind", {}).items():
        rows.append([markdown.text(f"KL, {name}"), f"{kl:.3f}", ""])
    if context := result.get("context"):
        rows.append([f"Cache at {context:,} tokens", *(format_bytes(each["cache_bytes"]) for each in models)])
    for key, replies in (("chat", "Chat replies"), ("long_replies", "Long replies")):
        for outcome in ("ended", "looped") if models[0].get(key) else ():
            rows.append([f"{replies} that {outcome}", *(f"{each[key][outcome]:.0%}" for each in models)])
    for probed in zip(*(each["recall"] or [] for each in models), strict=True):
        for probe in ("passkey", "copy"):
            if probed[0][probe] is not None:
                label = f"{probe.title()} at {probed[0]['length']:,} tokens"
                rows.append([label, *(f"{each[probe]:.0%}" for each in probed)])
    for task, scores in (models[0].get("tasks") or {}).items():
        for metric in scores:
            label = markdown.text(f"{task}, {metric}") + (
                f", first {n:,}" if (n := result["task_limit"]) else ""
            )
            rows.append([label, *(f"{each['tasks'][task][metric]:.3f}" for each in models)])
    yield markdown.table(["", *["This model", "Baseline"][: len(models)]], rows)
    if rivals := result.get("rivals"):
        rows = [["This model", f"{result['cache_share']:.0%}", f"{result['worst_kl']:.3f}"]]
        for rival in rivals:
            name = f"The {rival['of']}, with its cache in {rival['bits']} bits"
            rows.append([name, f"{rival['cache_share']:.0%}", f"{rival['worst_kl']:.3f}"])
        yield markdown.table(["", "Share of a 16-bit cache", "Worst KL"], rows)


def _loading(record: dict[str, Any]) -> Iterator[str]:
    stages = record["stages"]
    serve: dict[str, list[str]] = next((stage["serve"] for stage in reversed(stages) if "serve" in stage), {})
    if not (serve and stages[-1].get("gguf")):
        yield _in_transformers(record)
    yield from (markdown.block("sh", lines) for lines in serve.values())


def _in_transformers(record: dict[str, Any]) -> str:
    if gguf := record["stages"][-1].get("gguf"):
        return markdown.block("sh", [shlex.join(["llama-server", "-m", gguf])])
    auto = record.get("loader", "AutoModelForCausalLM")
    trust = ", trust_remote_code=True" * any(name.endswith(".py") for name in record["files"])
    lines = [
        f"from transformers import {auto}, AutoTokenizer",
        "",
        "# MODEL is this repo's id, or its folder",
        f"tokenizer = AutoTokenizer.from_pretrained(MODEL{trust})",
        f"model = {auto}.from_pretrained(MODEL{trust})",
    ]
    return markdown.block("python", lines)
