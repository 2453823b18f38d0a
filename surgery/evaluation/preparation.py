"""Build an Evaluator, and refuse bad settings before a model is loaded."""

from dataclasses import replace
from functools import partial

from surgery.architecture.cache_size import DEFAULT_CONTEXT
from surgery.checkpoint.files import Checkpoint
from surgery.checkpoint.tokenizer import load_tokenizer, require_same_vocabulary
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus, name_of
from surgery.data.encoding import Encoder
from surgery.data.rows import Omissions
from surgery.data.shipped import SHIPPED
from surgery.errors import SurgeryError
from surgery.evaluation.chat import ChatProbe
from surgery.evaluation.evaluator import Evaluator
from surgery.evaluation.looks import (
    FIRST_OF_DATA,
    first_count,
    long_replies,
    next_look,
    recall_lengths,
    with_probes,
    with_reading,
)
from surgery.evaluation.recall import SHORTEST
from surgery.evaluation.seq2seq import Seq2SeqEvaluator
from surgery.evaluation.spans import Scored
from surgery.evaluation.subject import Subject
from surgery.evaluation.tasks import Tasks
from surgery.evaluation.texts import TextChoice, kind_names, opening
from surgery.provenance import record as provenance
from surgery.settings.measuring import EvalSettings
from surgery.text.spec import DEFAULT_PAIR_LEN, check_text

DEFAULT_SCORED_LEN, QUICK_SCORED_LEN = 1024, 512
REPORT_PROMPT = "The best way to learn a new language is"


def prepare_evaluator(
    subject: Subject,
    settings: EvalSettings,
    for_report: bool = False,
    choose: TextChoice = opening,
    baseline: Subject | None = None,
) -> Evaluator:
    """With a baseline it measures until the verdict is decided, unless the text is given or `choose`n."""
    settings = _as_made(subject, settings)
    runtime, baseline = (
        Runtime.choose(settings.device, settings.dtype),
        baseline or _baseline(subject, settings),
    )
    both, paired = [subject, baseline] if baseline else [subject], subject.encoder_decoder
    check_text({each.name: each.encoder_decoder for each in both}, settings)

    def fitted(requested: int | None, default: int, flag: str) -> int:
        return min(each.fit_length(requested, default, flag) for each in both)

    served = provenance.recorded_context(subject.files) or DEFAULT_CONTEXT
    context = fitted(settings.context, max(served, settings.seq_len or 0), "--context")
    default = DEFAULT_PAIR_LEN if paired else QUICK_SCORED_LEN if settings.quick else DEFAULT_SCORED_LEN
    length = fitted(settings.seq_len, min(default, context), "--seq-len")
    fitted(max(settings.recall_lengths or [0]), length, "--recall-lengths")
    fitted(max(settings.contexts or [0]), length, "--contexts")
    if (shortest := min(settings.recall_lengths or [SHORTEST])) < SHORTEST:
        raise SurgeryError(
            f"A probe of {shortest} tokens has no room. Give --recall-lengths of {SHORTEST} or more."
        )
    if settings.largest_batch and runtime.device.type != "cuda":
        raise SurgeryError(
            f"--largest-batch fills a CUDA GPU's memory, and this would run on {runtime.device}."
        )

    encoder = Encoder(load_tokenizer(subject.files), min(each.vocabulary_size for each in both))
    require_same_vocabulary(subject.files, baseline.files if baseline else None, "--baseline")
    corpora = Corpus.all_of(settings, encoder, paired)
    tasks = Tasks.load(settings.tasks, settings.task_limit) if settings.tasks else None
    blank = Evaluator(settings, runtime, baseline, encoder, corpora, Omissions(), length, context, tasks)
    if paired:
        return Seq2SeqEvaluator.of(subject, blank)

    goes_on = bool(baseline and choose is opening and not (settings.quick or settings.windows))
    evaluator, windows = (
        _with_text(blank, choose, goes_on),
        [window for each in both for window in each.windows],
    )
    lengths = (
        recall_lengths(blank) & {context}
        if goes_on and not settings.recall_lengths
        else recall_lengths(blank)
    )
    evaluator = with_probes(evaluator, lengths, range(1), is_dense=goes_on or settings.quick)
    if settings.chat and encoder.tokenizer.chat_template:
        short = ChatProbe.short(
            encoder, corpora, fitted(None, max(context, DEFAULT_CONTEXT), ""), settings.quick
        )
        evaluator = replace(evaluator, chats=[short] if short else [])
    if goes_on:
        evaluator = replace(evaluator, later=partial(next_look, windows=windows, is_thorough=for_report))
    else:
        evaluator = replace(
            with_reading(evaluator, range(1 if settings.quick else 2)),
            chats=evaluator.chats + long_replies(blank, windows),
        )
    return _with_report_defaults(evaluator) if for_report else evaluator


def _as_made(subject: Subject, settings: EvalSettings) -> EvalSettings:
    """A model is judged with the engine and the cache that it was made for, unless it is being timed."""
    is_timed = settings.contexts or settings.batch_sizes or settings.largest_batch
    cache_dtype = settings.cache_dtype or (None if is_timed else provenance.cache_dtype(subject.files))
    return settings.override(
        engine=settings.engine or provenance.engine(subject.files), cache_dtype=cache_dtype
    )


def _baseline(subject: Subject, settings: EvalSettings) -> Subject | None:
    if settings.baseline or not settings.given:
        return Subject.of(Checkpoint.locate(settings.baseline)) if settings.baseline else None
    if origin := provenance.origin(subject.files, "--baseline"):
        return Subject.of(origin)
    raise SurgeryError(f"A verdict needs a baseline, and {subject.name} records no source. Give --baseline.")


def _with_text(blank: Evaluator, choose: TextChoice, goes_on: bool) -> Evaluator:
    settings, length = blank.settings, blank.seq_len
    chosen = choose(
        blank,
        settings.windows
        or max(
            len(blank.corpora),
            (1 if goes_on or settings.quick else 2) * min(FIRST_OF_DATA, first_count(blank)),
        ),
    )
    texts = [Scored.text(name, row) for name, rows in chosen.items() for row in rows]
    if len(texts) < (needed := settings.windows or 1):
        raise SurgeryError(
            f"{name_of(blank.corpora) or SHIPPED} has {len(texts) * length:,} tokens, and "
            f"{needed * length:,} are needed ({needed} x {length:,}). Give more text, or lower --windows or "
            "--seq-len."
        )
    scored = {group.name for each in texts for group, _ in each.spans}
    for name in kind_names(blank.corpora):
        if name not in scored:
            blank.omitted.add(
                "Sources with no whole sequence in their share were not scored", partial(str, name)
            )
    return replace(blank, texts=texts)


def _with_report_defaults(evaluator: Evaluator) -> Evaluator:
    """A CPU is timed only up to --seq-len."""
    settings = evaluator.settings
    longest = evaluator.context if evaluator.runtime.device.type == "cuda" else evaluator.seq_len
    contexts = settings.contexts or [max(2, longest // share) for share in (8, 2, 1)]
    timed = evaluator.timed and not settings.cache_dtype
    changes = {"prompt": settings.prompt or REPORT_PROMPT, "contexts": contexts if timed else None}
    return replace(evaluator, settings=settings.override(**changes))
