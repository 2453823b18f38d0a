"""The evaluations in a record. Each names what it judged, and is void if that changes. No torch."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from surgery.checkpoint.files import CONFIG, RECORD, Checkpoint
from surgery.errors import SurgeryError
from surgery.provenance import record as provenance
from surgery.provenance.public import for_others
from surgery.results.evaluation import Evaluation

CONDITIONS = "data", "seq_len", "windows", "dtype", "context", "cache_bits", "quick", "baseline"
HASHES = "weights_sha256", "tokenizer_sha256"


@dataclass(frozen=True)
class Judged:
    """A local output of ours, as it was before it was loaded."""

    model: Checkpoint
    stamps: list[tuple[int, ...]]

    @classmethod
    def of(cls, model: Checkpoint) -> "Judged | None":
        if model.revision or (model.folder / RECORD).is_symlink():
            return None
        with suppress(SurgeryError):
            if provenance.earlier_stages(model):
                return cls(model, _stamps(model))
        return None

    def why_no_verdict(self, baseline: Checkpoint, result: Evaluation) -> str | None:
        """A card's verdict is against the model's original source, at the context that it was made for."""
        origin = provenance.earlier_stages(self.model)[0]["source"]
        if origin["fingerprint"]:
            is_origin = origin["fingerprint"] == baseline.fingerprint
        else:
            is_origin = not provenance.earlier_stages(baseline)
        if not is_origin:
            return f"{baseline.name} is not its original source, {origin['model']}"
        context = provenance.recorded_context(self.model)
        is_paired = result.model.cache_bytes_per_source_token
        if context and (result.context or 0) < context and not is_paired:
            return f"it was made for {context:,} tokens"
        if (cache := provenance.cache_dtype(self.model)) not in (None, result.cache_dtype):
            return f"it was made for a cache in {cache}"
        return None

    def add(self, baseline: Checkpoint | None, result: Evaluation) -> dict[str, Any]:
        """It replaces an earlier one only if that measured no more. Returns the record, unsaved."""
        model, found = Checkpoint.locate(self.model.folder), asdict(result)
        hashes = _hashes(model)
        if _stamps(model) != self.stamps:
            raise SurgeryError("Its files changed while it was evaluated.")
        record = still_valid(provenance.read_record(model.folder), model)
        models = [baseline.name] if baseline and baseline.revision else []
        record["hub_ids"] = sorted({*record.get("hub_ids", []), *models, *provenance.hub_data(result.data)})
        conditions = {key: found[key] for key in CONDITIONS if key != "baseline"}
        conditions["baseline"] = baseline and (baseline.name if baseline.revision else str(baseline.folder))
        kept: tuple[str, ...] = (
            "verdict",
            "task_limit",
            "kl",
            "kl_by_kind",
            "worst_kl",
            "cache_share",
            "rivals",
        )
        kept += "cache_dtype", "engine", "reading", "task_recovery", "kl_p99", "greedy_agreement"
        figures = {key: found[key] for key in kept} | {
            "measured": _measured(found["model"]),
            "baseline_measured": found["baseline"] and _measured(found["baseline"]),
        }
        conditions, figures = for_others((conditions, figures), record["hub_ids"])
        others = [
            each
            for each in record["evaluations"]
            if not (
                conditions.items() <= for_others(each, record["hub_ids"]).items() and _covers(figures, each)
            )
        ]
        return record | {"evaluations": [*others, conditions | figures | hashes]}


def _covers(new: Any, old: Any) -> bool:
    """Whether `new` has a figure wherever `old` has one, and as many of each."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(
            _covers(new.get(key), old[key]) for key in old if key not in (*CONDITIONS, *HASHES, "reasons")
        )
    if isinstance(old, list) and isinstance(new, list):
        return len(new) >= len(old)
    return old is None or new is not None


def inherited(source: Checkpoint, export: Checkpoint | None) -> list[dict[str, Any]]:
    """The evaluations that an export takes over, for as long as its files stay. A GGUF file is None."""
    record = provenance.read_record(source.folder)
    found = still_valid(record, source)["evaluations"] if record.get("evaluations") else []
    hashes = _hashes(export) if export and found else dict.fromkeys(HASHES)
    return [each | hashes | {"inherited": True} for each in found if each["verdict"]]


def still_valid(record: dict[str, Any], model: Checkpoint) -> dict[str, Any]:
    """Without the evaluations of other weights, another config or another tokenizer."""
    hashes = _hashes(model).items()
    evaluations = record.get("evaluations", [])
    return record | {"evaluations": [e for e in evaluations if all(e[k] in (None, now) for k, now in hashes)]}


def _hashes(model: Checkpoint) -> dict[str, str]:
    return dict(zip(HASHES, (model.sha256, model.tokenizer_digest), strict=True))


def _stamps(model: Checkpoint) -> list[tuple[int, ...]]:
    """They change when a file is written or replaced."""
    found = (path.stat() for path in (model.folder / CONFIG, *model.weight_files(), *model.side_files()))
    return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in found]


def _measured(model: dict[str, Any]) -> dict[str, Any]:
    figures = {key: model[key] for key in ("perplexity", "recall", "tasks", "cache_bytes")}
    for key in ("chat", "long_replies"):
        figures[key] = model[key] and {name: model[key][name] for name in ("turns", "ended", "looped")}
    return figures
