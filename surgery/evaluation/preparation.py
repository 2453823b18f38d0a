"""Set an exam: settle, or refuse, all that can be before a model is loaded."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from surgery.checkpoint.loading import load_tokenizer, same_vocabulary
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus, cut_windows
from surgery.data.lengths import DEFAULT_PAIR_LEN, check_text
from surgery.errors import SurgeryError
from surgery.evaluation.chat import Interview
from surgery.evaluation.evaluator import Exam
from surgery.evaluation.recall import make_probes
from surgery.evaluation.seq2seq import PairExam
from surgery.evaluation.tasks import Tasks
from surgery.settings.base import EvalSettings

DEFAULT_SCORED_LEN = 1024
DEFAULT_WINDOWS = 8
REPORT_PROMPT = "The best way to learn a new language is"
LONGEST_REPORT_CONTEXT = 8192  # on a GPU. A CPU stops at the scoring window

# The tokens to score, given how many are wanted.
TextChoice = Callable[[Exam, int], Tensor]


def opening(exam: Exam, wanted: int) -> Tensor:
    return exam.corpus.tokens(exam.tokenizer, wanted)


def set_exam(
    source: Source, settings: EvalSettings, for_report: bool = False, choose: TextChoice = opening
) -> Exam:
    runtime = Runtime.choose(settings.device, settings.dtype)
    baseline = Source.locate(settings.baseline) if settings.baseline else None
    check_text(source, baseline, settings)
    sources, paired = [source, baseline] if baseline else [source], source.architecture.family.encoder_decoder
    default = DEFAULT_PAIR_LEN if paired else DEFAULT_SCORED_LEN
    length = min(each.architecture.window_length(settings.seq_len, default) for each in sources)
    for each in sources:
        each.architecture.window_length(max(settings.recall_lengths or [0]), length, "--recall-lengths")
        each.architecture.window_length(max(settings.contexts or [0]), length, "--contexts")
    if settings.largest_batch and runtime.device.type != "cuda":
        raise SurgeryError(
            f"--largest-batch fills a CUDA GPU's memory, and this would run on {runtime.device}."
        )
    tokenizer = load_tokenizer(source)
    if baseline and not same_vocabulary(source, baseline):
        raise SurgeryError(
            f"{source.name} and {baseline.name} have different vocabularies, so their predictions cannot "
            "be compared. Use the model that it was converted from as --baseline."
        )
    corpus = Corpus.of(settings, source.architecture, default_split="test")
    tasks = Tasks.load(settings.tasks, settings.task_limit) if settings.tasks else None
    blank = Exam(settings, runtime, baseline, tokenizer, corpus, length, [], [], None, tasks)
    if paired:
        return PairExam.of(source, blank)
    positions, exam = min(each.architecture.positions for each in sources), _with_text(blank, choose)
    if settings.chat and tokenizer.chat_template:
        exam = replace(exam, interview=Interview.of(tokenizer, corpus, positions))
    return _with_more_to_show(exam, positions) if for_report else exam


def _with_text(blank: Exam, choose: TextChoice) -> Exam:
    settings, length = blank.settings, blank.seq_len
    tokens = choose(blank, length * (settings.windows or DEFAULT_WINDOWS))
    needed = length * (settings.windows or 1)
    if len(tokens) < needed:
        raise SurgeryError(
            f"{blank.corpus.name} has {len(tokens):,} tokens, and {needed:,} are needed "
            f"({settings.windows or 1} x {length:,}). Give more text, or lower --windows or --seq-len."
        )
    probes = make_probes(blank.tokenizer, tokens, settings.recall_lengths, length) if settings.recall else []
    return replace(blank, windows=list(cut_windows(tokens, length)), probes=probes)


def _with_more_to_show(exam: Exam, positions: int) -> Exam:
    settings = exam.settings
    longest = min(positions, LONGEST_REPORT_CONTEXT) if exam.runtime.device.type == "cuda" else exam.seq_len
    contexts = settings.contexts or [max(2, longest // share) for share in (8, 2, 1)]
    changes = {"prompt": settings.prompt or REPORT_PROMPT, "contexts": contexts if settings.speed else None}
    return replace(exam, settings=settings.override(**changes))
