"""What an evaluation will cost, from the configs and a moment's timing of the device. No weights are read."""

from surgery.evaluation.chat import SCORED_LONG_REPLIES
from surgery.evaluation.evaluator import Evaluator
from surgery.evaluation.subject import Subject
from surgery.results.estimate import whole_model_estimate
from surgery.results.evaluation import LONG_REPLIES, PlannedEvaluation

# Of a large matrix product's rate, a forward pass reaches this share, and a decoding step costs as much as
# a forward pass over this many tokens. Measured on CPUs.
EFFICIENCY, STEP_IN_TOKENS = 0.6, 24


def plan_evaluation(subject: Subject, evaluator: Evaluator) -> PlannedEvaluation:
    """As if nothing of the baseline were stored, and every reply ran to its limit."""
    runtime, models = evaluator.runtime, [each for each in (subject, evaluator.baseline) if each]
    shared = [len(each.tokens) for each in (*evaluator.texts, *evaluator.full_contexts)]
    for probe in evaluator.chats if evaluator.baseline else []:
        shared += [probe.room] * (SCORED_LONG_REPLIES if probe.name == LONG_REPLIES else len(probe.prompts))
    lengths = shared * (1 + len(evaluator.rival_bits)) + [len(each.tokens) for each in evaluator.other_probes]
    steps = sum(probe.room for probe in evaluator.chats)

    flops = held = 0
    for model in models:
        parameters, config = model.parameters(), model.text_config
        width = config.num_hidden_layers * config.hidden_size
        flops += 2 * parameters * (sum(lengths) + STEP_IN_TOKENS * steps) + 2 * width * sum(
            n * n for n in lengths
        )
        activations = config.hidden_size * (32 * max(lengths) + sum(lengths) + 2 * model.vocabulary_size)
        held = max(held, (parameters + activations) * runtime.dtype.itemsize)
    on_disk = sum(lengths) * config.hidden_size * runtime.dtype.itemsize if evaluator.baseline else 0
    download = sum(model.files.download_bytes() for model in models)
    cost = whole_model_estimate(
        download, on_disk, held, str(runtime.device), flops / EFFICIENCY / runtime.flops_a_second()
    )
    baseline = evaluator.baseline.name if evaluator.baseline else None
    return PlannedEvaluation(
        subject.name, baseline, evaluator.context, len(models) * sum(lengths), len(models) * steps, cost
    )
