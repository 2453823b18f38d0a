"""What an evaluation will cost, from the configs alone. No weights are read."""

from surgery.evaluation.chat import SCORED_LONG_REPLIES
from surgery.evaluation.evaluator import Evaluator
from surgery.evaluation.subject import Subject
from surgery.inference.costs import Work
from surgery.inference.decoding import CHUNK_TOKENS
from surgery.results.evaluation import LONG_REPLIES, Evaluation, Measurements, PlannedEvaluation

# Of a large matrix product's rate, a forward pass reaches this share, and a decoding step costs as much as
# a forward pass over this many tokens. Measured on CPUs.
EFFICIENCY, STEP_IN_TOKENS = 0.6, 24


def plan_evaluation(subject: Subject, evaluator: Evaluator) -> PlannedEvaluation:
    """As if nothing were stored, every reply ran to its limit, and a clear verdict took two looks."""
    itemsize = evaluator.runtime.dtype.itemsize
    models = [each for each in (subject, evaluator.baseline) if each]
    blank = Evaluation(
        Measurements("", 0), "", 0, 0, "", kl_by_kind={g.name: 0 for e in evaluator.texts for g, _ in e.spans}
    )
    lengths, steps = list[int](), 0
    for look in filter(None, (evaluator, evaluator.later and evaluator.later(evaluator, blank))):
        shared = [len(each.tokens) for each in (*look.texts, *look.full_contexts)]
        for probe in look.chats if look.baseline else []:
            shared += [probe.room] * (
                SCORED_LONG_REPLIES if probe.name == LONG_REPLIES else len(probe.prompts)
            )
        lengths += shared * (1 + len(look.rival_caches)) + [len(each.tokens) for each in look.other_probes]
        lengths += [look.context] * len(look.reading.seeds if look.reading else ())
        steps += sum(probe.room for probe in look.chats)
    work = Work(sum(model.files.download_bytes() for model in models))
    for model in models:
        size, hidden = model.size(), model.text_config.hidden_size
        work.flops += (
            sum(size.flops(n, n) for n in lengths) + size.flops(STEP_IN_TOKENS * steps)
        ) / EFFICIENCY
        activations = hidden * (32 * max(lengths) + sum(lengths) + 2 * model.vocabulary_size)
        matrices = size.pair_bytes * min(CHUNK_TOKENS, max(lengths)) * max(lengths)
        work.device_memory = max(work.device_memory, (size.parameters + activations) * itemsize + matrices)
        work.disk = sum(lengths) * hidden * itemsize if evaluator.baseline else 0
    baseline, cost = evaluator.baseline.name if evaluator.baseline else None, work.estimate(evaluator.runtime)
    return PlannedEvaluation(
        subject.name, baseline, evaluator.context, len(models) * sum(lengths), len(models) * steps, cost
    )
