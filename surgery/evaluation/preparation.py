"""Set an exam: settle, or refuse, all that can be before a model is loaded."""

from dataclasses import replace

from surgery.checkpoint.loading import load_tokenizer, same_vocabulary
from surgery.checkpoint.source import Source
from surgery.data import Corpus, cut_windows
from surgery.errors import SurgeryError
from surgery.evaluation.comparison import Exam
from surgery.evaluation.pair_exam import PairExam
from surgery.evaluation.recall import make_probes
from surgery.planning import DEFAULT_PAIR_LEN, check_text
from surgery.runtime import Runtime
from surgery.settings import EvalSettings

DEFAULT_SEQ_LEN = 1024
DEFAULT_WINDOWS = 8


def set_exam(source: Source, settings: EvalSettings) -> Exam:
    runtime = Runtime.choose(settings.device, settings.dtype)
    baseline = Source.locate(settings.baseline) if settings.baseline else None
    check_text(source, baseline, settings)
    sources, paired = [source, baseline] if baseline else [source], source.architecture.family.encoder_decoder
    default = DEFAULT_PAIR_LEN if paired else DEFAULT_SEQ_LEN
    length = min(each.architecture.window_length(settings.seq_len, default) for each in sources)
    for each in sources:
        each.architecture.window_length(max(settings.recall_lengths or [0]), length, "--recall-lengths")
    tokenizer = load_tokenizer(source)
    if baseline and not same_vocabulary(source, baseline):
        raise SurgeryError(
            f"{source.name} and {baseline.name} have different vocabularies, so their predictions cannot "
            "be compared. Use the model that it was converted from as --baseline."
        )
    corpus = Corpus.of(settings, source.architecture, default_split="test")
    blank = Exam(settings, runtime, baseline, tokenizer, corpus, length, windows=[], probes=[])
    return PairExam.of(source, blank) if paired else _with_text(blank)


def _with_text(blank: Exam) -> Exam:
    settings, length = blank.settings, blank.seq_len
    tokens = blank.corpus.tokens(blank.tokenizer, length * (settings.windows or DEFAULT_WINDOWS))
    needed = length * (settings.windows or 1)
    if len(tokens) < needed:
        raise SurgeryError(
            f"{blank.corpus.name} has {len(tokens):,} tokens, and {needed:,} are needed "
            f"({settings.windows or 1} x {length:,}). Give more text, or lower --windows or --seq-len."
        )
    probes = make_probes(blank.tokenizer, tokens, settings.recall_lengths, length) if settings.recall else []
    return replace(blank, windows=list(cut_windows(tokens, length)), probes=probes)
