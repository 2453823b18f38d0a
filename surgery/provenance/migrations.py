"""Bring what earlier releases stored up to today's formats, as it is loaded. No torch.

No other module knows that an older format existed. Bundled checkpoints need nothing here, since each of
their formats only adds kinds of layer. The second release kept the format numbers of the first, and its
states are told apart by `text_format`.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from surgery.checkpoint.files import Checkpoint
from surgery.common.json_yaml import read_json
from surgery.common.progress import say
from surgery.errors import SurgeryError
from surgery.provenance.inputs import NOT_INPUTS, TEACHER_KEY, TEXT_KEY, TOKENIZER_KEY, WEIGHTS_KEY, Inputs
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import parse_plan, plan_text

Saved = dict[str, Any]
# Settings that the first release lacked. A sweep's keys name them only where they differ from these.
ADDED_SETTINGS = {"context": None, "quick": False, "rivals": True, "cache_dtype": None, "engine": None}


def recipe(content: Saved) -> Saved:
    """Of `run` or `sweep`. `fp8_cache` was an FP8 cache that the card did not record."""

    def scoring(settings: Any) -> Any:
        if not isinstance(settings, dict) or "fp8_cache" not in settings:
            return settings
        others = _without(settings, "fp8_cache")
        return {"cache_dtype": "fp8", **others, "record": False} if settings["fp8_cache"] else others

    def stage(given: Any) -> Any:
        has_eval = isinstance(given, dict) and "eval" in given
        return given | {"eval": scoring(given["eval"])} if has_eval else given

    if isinstance(content.get("stages"), list):
        return content | {"stages": list(map(stage, content["stages"]))}
    return stage(content)


def record(saved: Saved) -> Saved:
    """surgery.json. The first release had no context, verdict, rivals or long replies."""
    if "stages" not in saved:
        return saved
    saved.setdefault("loader", "AutoModelForCausalLM")
    saved["recipe"] = saved.get("recipe") and recipe(saved["recipe"])
    for stage in saved["stages"]:
        stage["source"].setdefault("fingerprint", None)
        # A sweep recorded its own key for the models that it kept.
        if "time limit" in stage.get("inputs", {}):
            hashes = {
                key: stage["inputs"].get(key) for key in (WEIGHTS_KEY, TOKENIZER_KEY, TEACHER_KEY, TEXT_KEY)
            }
            stage["inputs"] = _without(stage["settings"], *NOT_INPUTS) | hashes
    for cache in (stage["cache"] for stage in saved["stages"] if "cache" in stage):
        cache.setdefault("context", None)
        cache["after"].setdefault("description", [])
    for evaluation in saved.get("evaluations", []):
        absent = dict.fromkeys(("verdict", "context", "cache_bits", "worst_kl", "cache_share", "task_limit"))
        absent["tokenizer_sha256"] = None
        evaluation |= absent | {"quick": False, "kl_by_kind": {}, "rivals": []} | evaluation
    return saved


def finished_stage(stage: Saved, source: Checkpoint, current: Inputs) -> Inputs:
    """Of a recipe's finished stage. The first release recorded only its settings and its source's path."""
    if "inputs" in stage:
        return dict(stage["inputs"])
    inputs = current | _without(stage["settings"], *NOT_INPUTS)
    place = {"model": source.name if source.revision else str(source.folder), "revision": source.revision}
    return (
        inputs
        if place.items() <= stage["source"].items()
        else inputs | {WEIGHTS_KEY: stage["source"]["model"]}
    )


def fit_state(saved: Saved, source: Checkpoint, current: Inputs, text_digest: Callable[[], str]) -> Saved:
    """Format 1 knew its source by SHA-256, its text by the tokens, and a budget by the plan that met it."""
    if saved["format_version"] > 1:
        return saved
    old = saved["identity"]
    shapes = dict.fromkeys(key for key in current if key in ConvertSettings.shape_keys())
    identity = current | shapes | _without(old, "source", "text", "tokens", "seq_len")
    if old["source"] != source.sha256[:16]:
        identity[WEIGHTS_KEY] = old["source"]
    if current.keys() & {"max_cache", "max_kl"} and old.get("layers"):
        saved["plan"] = parse_plan(str(identity.pop("layers")))
        identity |= {key: current.get(key) for key in ("max_cache", "max_kl", "groups")}
    if _reads_text_as_today(saved) and TEXT_KEY in current and old["text"] != text_digest():
        identity[TEXT_KEY] = old["text"]
    progress = {
        "text": old["text"],
        "streams_after": len(saved["reports"]),
        "ranking": saved["ranking"] or [],
    }
    return saved | progress | {"identity": identity}


def saved_plan(state: Path) -> str | None:
    """Of an unfinished budget whose layers are being fitted, as --layers writes it. Its shapes may be any."""
    with suppress(SurgeryError, KeyError, TypeError, AttributeError):  # a damaged state is refused later
        saved = read_json(state)
        return saved["identity"].get("layers") or plan_text(saved["plan"]) or None
    return None


def training_state(saved: Saved, model: Checkpoint, teacher: Checkpoint | None, current: Inputs) -> Saved:
    """Format 1 knew its models by SHA-256, and kept its progress under a key of its own."""
    if saved["format_version"] > 1:
        return saved
    old, progress = saved["identity"], saved["saved"]
    identity = current | _without(old, "model", "teacher", "data", "tokenizer or chat template")
    if old["model"] != model.sha256[:16]:
        identity[WEIGHTS_KEY] = old["model"]
    if old["teacher"] != (teacher and teacher.sha256[:16]):
        identity[TEACHER_KEY] = old["teacher"]
    if _reads_text_as_today(saved):
        identity |= {TEXT_KEY: old["data"], TOKENIZER_KEY: old["tokenizer or chat template"]}
    else:
        say("The first release saved this run, so it goes on from the start of its text, as read today.")
        progress = progress | {"positions": []}
    return saved | progress | {"identity": identity}


def sweep_points(saved: Saved) -> Saved:
    """The first release's keys match no point of today's, so its points stay, and are measured again."""
    for point in saved["points"].values():
        if "linear_layers" in point:
            point["chosen_layers"] = point.pop("linear_layers")
        for evaluation in point["evaluations"]:
            if saved["format_version"] == 1 and evaluation["data"] != "the built-in texts":
                for model in filter(None, (evaluation["model"], evaluation.get("baseline"))):
                    model["chat"] = model.get("chat") and model["chat"] | {"prompt": "", "reply": ""}
            if evaluation.pop("fp8_cache", False):
                evaluation["cache_bits"] = 8
            if evaluation.get("cache_bits"):
                evaluation.setdefault("cache_dtype", "fp8")
            if (kl := evaluation.pop("reply_kl", None)) is not None:
                evaluation.setdefault("kl_by_kind", {})["chat"] = kl
    return saved


def keyed_settings(settings: Saved) -> Saved:
    """As a sweep's keys have always hashed them. A hash cannot be migrated, so its input keeps its form."""
    unset = (key for key, default in ADDED_SETTINGS.items() if settings.get(key, default) == default)
    retired = {"fp8_cache": False} if "rivals" in settings else {}
    return _without(settings, *unset) | retired


def _reads_text_as_today(state: Saved) -> bool:
    return bool(state.get("text_format", 1) > 1)


def _without(saved: Saved, *keys: str) -> Saved:
    return {key: value for key, value in saved.items() if key not in keys}
