"""Choose a plan: measure the options, allocate the budget, and run the best few for their real loss."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, tee

from surgery.architecture.cache_size import ROUNDED_SHARES
from surgery.errors import SurgeryError
from surgery.planner.allocation import (
    Candidate,
    best_within,
    local_gap,
    mixed_candidates,
    served_mixes,
    shortlist,
    uniform_candidates,
)
from surgery.planner.checking import run_plans
from surgery.planner.costs import Cost, Costs, measure_costs
from surgery.planner.menu import Entries, Menu
from surgery.planner.rounds import Loss, Rounds
from surgery.planner.trials import Trials
from surgery.results.planning import PlannedLayer, Planning, TriedPlan
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import UNCHANGED

# With --max-kl, the estimates at which plans are run, as multiples of the limit: first these, then those.
KL_MULTIPLES = (1.6, 1.1, 0.75, 0.5), (0.3, 0.15, 0.05)

# A plan whose estimate is this many times the best one's is not run.
CONTENDING = 1.5

Run = tuple[str, Candidate, int | None]  # with its name, and the bits of its cache
Tried = tuple[str, Candidate, Loss]
UNRESTRICTED = "without --for"


def choose_plan(rounds: Rounds, settings: ConvertSettings) -> Planning:
    started, menu = rounds.runtime.clock(), Menu(rounds.reader.architecture, settings)
    trials = Trials(rounds, menu)
    measured: list[Costs] = []
    steps, all_steps = tee(_recorded(measure_costs(trials), measured))
    costs, candidates, uniform = _grown(menu, steps)
    if settings.max_kl:
        tried, (_, plan, loss) = _within_kl(trials, candidates)
        others = _run(trials, _rivals(menu, costs, plan.bytes))
    else:
        contenders = _contenders(menu, candidates, uniform)
        found = _run(trials, [*contenders, *_rivals(menu, costs, menu.budget)])
        tried, others = found[: len(contenders)], found[len(contenders) :]
        _, plan, loss = _best(tried)
        # The estimates may have ended the local layers too soon for a plan with more to be checked.
        if 0 < costs.measured < plan.local_count + local_gap(menu.model.layers):
            tried += _with_more_local(trials, chain([costs], steps), plan, _compounding(costs, plan, loss))
        if not settings.engine:  # whose local layers have grown until they alone cost more
            tried += _local_alone(trials, all_steps, tried)
        _, plan, loss = _best(tried)

    rows = [
        TriedPlan(name, each.bytes / menu.whole, found.kl, found.recall_kl, found.recalled, each is plan)
        for name, each, found in (*tried, *others)
    ]
    losses = {n: measured[-1].of({n: plan.entries.get(n, UNCHANGED)}).total for n in range(menu.model.layers)}
    seconds, notes = rounds.runtime.clock() - started, _notes(settings, loss, others)
    return replace(describe_plan(menu, plan.entries, losses), tried=rows, notes=notes, seconds=seconds)


def describe_plan(menu: Menu, entries: Entries, losses: dict[int, float]) -> Planning:
    layers = []
    for index in range(menu.model.layers):
        entry = entries.get(index, UNCHANGED)
        share = menu.layer_bytes(index, entry) / menu.layer_bytes(index, UNCHANGED)
        layers.append(PlannedLayer(index, entry, share, losses.get(index)))
    return Planning(layers, menu.bytes(entries), menu.bytes(entries) / menu.whole, [], [], 0)


def _recorded(steps: Iterable[Costs], measured: list[Costs]) -> Iterator[Costs]:
    for costs in steps:
        measured.append(costs)
        yield costs


def _grown(menu: Menu, steps: Iterable[Costs]) -> tuple[Costs, list[Candidate], list[Candidate]]:
    """The first costs with enough local layers, all their candidates, and the uniform ones."""
    for costs in steps:
        uniform = uniform_candidates(menu, costs)
        candidates = [*(served_mixes if menu.settings.engine else mixed_candidates)(menu, costs), *uniform]
        if _enough_local(menu, costs, candidates):
            break
    return costs, candidates, uniform


def _best(tried: list[Tried]) -> Tried:
    return min(tried, key=lambda each: Cost.of(each[2]).total)


def _compounding(costs: Costs, plan: Candidate, loss: Loss) -> float:
    """What the plan's narrow layers lost together, over the sum of what each lost alone."""
    local = costs.keeping(()).of(plan.entries).total
    narrow = plan.cost.total - local
    return max(1, (Cost.of(loss).total - local) / narrow) if narrow > 0 else 1


def _with_more_local(trials: Trials, steps: Iterable[Costs], plan: Candidate, factor: float) -> list[Tried]:
    """Runs the contenders with more local layers than `plan`, once narrow ones cost `factor` times more."""
    _, candidates, uniform = _grown(trials.menu, (costs.with_narrow_times(factor) for costs in steps))
    contenders = _contenders(trials.menu, candidates, uniform)
    return _run(trials, [each for each in contenders if each[1].local_count > plan.local_count])


def _local_alone(trials: Trials, steps: Iterable[Costs], tried: list[Tried]) -> list[Tried]:
    """Runs the best plan with no narrow layer, if it may lose less than those tried really did."""
    menu, least = trials.menu, Cost.of(_best(tried)[2]).total
    for costs in steps:
        plan = best_within(mixed_candidates(menu, costs.keeping(())), menu.budget)
        if plan and plan.local_count <= costs.measured:
            is_new = all(plan.entries != each.entries for _, each, _ in tried)
            return _run(trials, _distinct(menu, [plan])) if is_new and plan.cost.total < least else []
        if not plan or _spent(menu, costs).total >= least:
            break
    return []


def _spent(menu: Menu, costs: Costs) -> Cost:
    """On the local layers that have been run."""
    return sum((costs.local[n][menu.local[0].entry] for n in costs.order[: costs.measured]), Cost())


def _enough_local(menu: Menu, costs: Costs, candidates: list[Candidate]) -> bool:
    """Whether a plan with more local layers than have been run could not be chosen."""
    spent = _spent(menu, costs)
    if limit := menu.settings.max_kl:
        return spent.kl > KL_MULTIPLES[0][0] * limit
    if (best := best_within(candidates, menu.budget)) is None:
        return False
    # An engine allows few sizes, so more local layers may suddenly let the others stay whole.
    return best.cost.total <= spent.total if menu.settings.engine else best.local_count < costs.measured


def _run(trials: Trials, runs: list[Run]) -> list[Tried]:
    losses = run_plans(trials, [(plan.entries, bits) for _, plan, bits in runs]) if runs else []
    return [(name, plan, loss) for (name, plan, _), loss in zip(runs, losses, strict=True)]


def _distinct(menu: Menu, plans: Iterable[Candidate]) -> list[Run]:
    distinct = {str(sorted(each.entries.items())): each for each in plans}
    return [(_name(each.entries), each, menu.settings.cache_bits) for each in distinct.values()]


def _name(entries: Entries) -> str:
    words = Counter(entry.partition(" ")[0] for entry in entries.values())
    single = len(set(entries.values())) == 1
    return ", ".join(
        f"{count} x {min(entries.values()) if single else word}" for word, count in words.items()
    )


def _contenders(menu: Menu, candidates: list[Candidate], uniform: list[Candidate]) -> list[Run]:
    """The shortlist and the best single method, so that a plan is never chosen that loses to that."""
    budget = min(menu.budget, menu.whole - 1)
    if not (plans := shortlist(candidates, budget, menu.model.layers)):
        raise SurgeryError(
            f"With the layers that cost least, no plan for {menu.model.name} fits. Raise --max-cache."
        )
    single = best_within((each for each in uniform if len(set(each.entries.values())) == 1), budget)
    most = CONTENDING * plans[0].cost.total
    return _distinct(menu, (each for each in (*plans, single) if each and each.cost.total <= most))


def _within_kl(trials: Trials, candidates: list[Candidate]) -> tuple[list[Tried], Tried]:
    limit, tried = trials.menu.settings.max_kl or 0, []

    def smallest(most: float) -> Candidate | None:
        size = min((each.bytes for each in candidates if each.cost.kl <= most), default=0)
        return best_within(candidates, size)

    for multiples in KL_MULTIPLES:
        gentlest = min(candidates, key=lambda each: each.cost.kl)
        tried += _run(
            trials, _distinct(trials.menu, (smallest(each * limit) or gentlest for each in multiples))
        )
        if within := [each for each in tried if each[2].kl <= limit]:
            return tried, min(within, key=lambda each: each[1].bytes)
    raise SurgeryError(
        f"No plan for {trials.menu.model.name} stays within a KL of {limit:g}. The least was "
        f"{min(loss.kl for _, _, loss in tried):.2g}. Raise --max-kl; the measurements are kept."
    )


def _rivals(menu: Menu, costs: Costs, room: float) -> list[Run]:
    """Each rounded cache that fits in `room` bytes alone, and a plan that no engine restricts."""
    runs: list[Run] = [
        (_alone(bits), Candidate({}, round(share * menu.whole), Cost()), bits)
        for bits, share in ROUNDED_SHARES.items()
        if share * menu.whole <= room
    ]
    if menu.settings.engine and (free := _unrestricted(menu, costs, room)):
        runs.append((UNRESTRICTED, free, menu.settings.cache_bits))
    return runs


def _alone(bits: int) -> str:
    return f"{bits}-bit cache alone"


def _unrestricted(menu: Menu, costs: Costs, room: float) -> Candidate | None:
    """The default local option is taken to cost what the engine's does, which is at least as much."""
    free = menu.unrestricted
    local = {n: {free.local[0].entry: each[menu.local[0].entry]} for n, each in costs.local.items()}
    candidates = mixed_candidates(free, replace(costs.keeping(free.options), local=local))
    best = best_within(candidates, room / menu.whole * free.whole)
    return best and replace(best, bytes=round(best.bytes / free.whole * menu.whole))


def _notes(settings: ConvertSettings, loss: Loss, rivals: list[Tried]) -> list[str]:
    """`loss` is the chosen plan's."""
    losses, notes = {name: found for name, _, found in rivals}, []
    for bits, share in ROUNDED_SHARES.items():
        if (found := losses.get(_alone(bits))) and Cost.of(found).total < Cost.of(loss).total:
            notes.append(
                f"With no conversion, the source's {bits}-bit cache is {share:.0%} of the size and "
                f"loses less in all. Its KL is {_kls(found)}, and this plan's is {_kls(loss)}. Use it if "
                "your engine has it, or add --cache-dtype to plan on top of it."
            )
            break
    if free := losses.get(UNRESTRICTED):
        notes.append(
            f"Keeping to what {settings.engine} serves gives KL {_kls(loss)}. A plan within this budget for "
            f"transformers alone has {_kls(free)}."
        )
    return notes


def _kls(loss: Loss) -> str:
    return f"{loss.kl:.3f} ({loss.recall_kl:.3f} on recall, {loss.opening_kl:.3f} on openings)"
