"""Build an Evaluator, and refuse bad settings before a model is loaded."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from surgery.checkpoint.loading import load_tokenizer, same_vocabulary
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus, manual_tokens, name_of
from surgery.data.encoding import Encoder
from surgery.data.lengths import DEFAULT_PAIR_LEN, check_text
from surgery.data.rows import Omissions
from surgery.data.sampling import apportion
from surgery.errors import SurgeryError
from surgery.evaluation.chat import ChatProbe
from surgery.evaluation.evaluator import MANUAL, Evaluator
from surgery.evaluation.recall import make_probes
from surgery.evaluation.seq2seq import Seq2SeqEvaluator
from surgery.evaluation.tasks import Tasks
from surgery.settings.measuring import EvalSettings

DEFAULT_SCORED_LEN = 1024
DEFAULT_SEQUENCES = 8
REPORT_PROMPT = "The best way to learn a new language is"
LONGEST_REPORT_CONTEXT = 8192  # on a GPU. A CPU stops at the scoring sequence

# The sequences to score, given how many are wanted.
TextChoice = Callable[[Evaluator, int], Tensor]


def opening(evaluator: Evaluator, count: int) -> Tensor:
    """One file's first sequences, a folder's from throughout, and of a mixture, each text's share."""
    encoder, length, omitted = evaluator.encoder, evaluator.seq_len, evaluator.omitted
    if not evaluator.corpora:
        return encoder.cut(manual_tokens(encoder, count * length), length)[:count]
    parts = []
    for corpus, share in zip(
        evaluator.corpora, apportion(count, [c.weight for c in evaluator.corpora]), strict=True
    ):
        if share and len(corpus.files(Omissions())) > 1:
            found = encoder.cut(corpus.sample(encoder, omitted, 0, share, length), length)
            parts.append(
                found[torch.arange(min(share, len(found))) * len(found) // min(share, len(found) or 1)]
            )
        else:
            parts.append(
                encoder.cut(encoder.joined(corpus.items(omitted), omitted, share * length), length)[:share]
            )
    return torch.cat(parts)


def prepare_evaluator(
    source: Source, settings: EvalSettings, for_report: bool = False, choose: TextChoice = opening
) -> Evaluator:
    runtime = Runtime.choose(settings.device, settings.dtype)
    baseline = Source.locate(settings.baseline) if settings.baseline else None
    check_text(source, baseline, settings)
    sources, paired = [source, baseline] if baseline else [source], source.architecture.family.encoder_decoder
    default = DEFAULT_PAIR_LEN if paired else DEFAULT_SCORED_LEN
    length = min(each.architecture.fit_length(settings.seq_len, default) for each in sources)
    for each in sources:
        each.architecture.fit_length(max(settings.recall_lengths or [0]), length, "--recall-lengths")
        each.architecture.fit_length(max(settings.contexts or [0]), length, "--contexts")
    if settings.largest_batch and runtime.device.type != "cuda":
        raise SurgeryError(
            f"--largest-batch fills a CUDA GPU's memory, and this would run on {runtime.device}."
        )
    encoder = Encoder(load_tokenizer(source), min(each.vocabulary_size for each in sources))
    if baseline and not same_vocabulary(source, baseline):
        raise SurgeryError(
            f"{source.name} and {baseline.name} have different vocabularies, so their predictions cannot "
            "be compared. Use the model that it was converted from as --baseline."
        )
    corpora = Corpus.all_of(settings, encoder, paired)
    tasks = Tasks.load(settings.tasks, settings.task_limit) if settings.tasks else None
    blank = Evaluator(settings, runtime, baseline, encoder, corpora, Omissions(), length, [], [], None, tasks)
    if paired:
        return Seq2SeqEvaluator.of(source, blank)
    positions, evaluator = min(each.architecture.positions for each in sources), _with_text(blank, choose)
    if settings.chat and encoder.tokenizer.chat_template:
        evaluator = replace(evaluator, chat_probe=ChatProbe.of(encoder, corpora, positions))
    return _with_report_defaults(evaluator, positions) if for_report else evaluator


def _with_text(blank: Evaluator, choose: TextChoice) -> Evaluator:
    settings, length = blank.settings, blank.seq_len
    sequences = choose(blank, settings.windows or DEFAULT_SEQUENCES)
    if len(sequences) < (needed := settings.windows or 1):
        raise SurgeryError(
            f"{name_of(blank.corpora) or MANUAL} has {sequences.numel():,} tokens, and {needed * length:,} "
            "are needed "
            f"({needed} x {length:,}). Give more text, or lower --windows or --seq-len."
        )
    filler = sequences[:, blank.encoder.bos is not None :].flatten()
    probes = make_probes(blank.encoder, filler, settings.recall_lengths, length) if settings.recall else []
    return replace(blank, sequences=list(sequences), probes=probes)


def _with_report_defaults(evaluator: Evaluator, positions: int) -> Evaluator:
    settings = evaluator.settings
    longest = (
        min(positions, LONGEST_REPORT_CONTEXT)
        if evaluator.runtime.device.type == "cuda"
        else evaluator.seq_len
    )
    contexts = settings.contexts or [max(2, longest // share) for share in (8, 2, 1)]
    changes = {"prompt": settings.prompt or REPORT_PROMPT, "contexts": contexts if settings.speed else None}
    return replace(evaluator, settings=settings.override(**changes))
