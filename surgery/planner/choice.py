"""Choose a plan: measure the options, allocate the budget, and run the best few for their real loss."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from surgery.architecture.cache_size import ROUNDED_SHARES
from surgery.calibration.rounds import Loss, Rounds
from surgery.errors import SurgeryError
from surgery.planner.allocation import Candidate, best_within, mixed_candidates, shortlist, uniform_candidates
from surgery.planner.checking import run_plans
from surgery.planner.costs import Cost, Costs, measure_costs
from surgery.planner.menu import Entries, Menu
from surgery.planner.trials import Trials
from surgery.results.planning import PlannedLayer, Planning, TriedPlan
from surgery.settings.convert import ConvertSettings
from surgery.settings.layer_specs import UNCHANGED

# With --max-kl, the estimates at which plans are run, as multiples of the limit: first these, then those.
KL_MULTIPLES = (1.6, 1.1, 0.75, 0.5), (0.3, 0.15, 0.05)

Tried = tuple[str, Candidate, Loss]


def choose_plan(rounds: Rounds, settings: ConvertSettings) -> Planning:
    started, menu = rounds.runtime.clock(), Menu(rounds.reader.architecture, settings)
    trials = Trials(rounds, menu)
    costs = measure_costs(trials)
    uniform = uniform_candidates(menu, costs)
    candidates = uniform if settings.engine else [*mixed_candidates(menu, costs), *uniform]
    tried, chosen = (_within_kl if settings.max_kl else _within_cache)(trials, candidates, uniform)
    _, plan, loss = chosen
    others, notes = _comparisons(trials, costs, plan, loss)

    def layer(index: int) -> PlannedLayer:
        entry, own = plan.entries.get(index, UNCHANGED), menu.layer_bytes(index, UNCHANGED)
        return PlannedLayer(
            index, entry, menu.layer_bytes(index, entry) / own, costs.of({index: entry}).total
        )

    rows = [
        TriedPlan(name, each.bytes / menu.whole, found.kl, found.recall_kl, found.recalled, each is plan)
        for name, each, found in (*tried, *others)
    ]
    layers, seconds = list(map(layer, range(menu.model.layers))), rounds.runtime.clock() - started
    return Planning(layers, plan.bytes, plan.bytes / menu.whole, rows, notes, seconds)


def _run(trials: Trials, plans: Iterable[Candidate | None]) -> list[Tried]:
    distinct = list({str(sorted(each.entries.items())): each for each in plans if each}.values())
    losses = run_plans(trials, [(each.entries, trials.menu.settings.cache_bits) for each in distinct])
    return [(_name(each.entries), each, loss) for each, loss in zip(distinct, losses, strict=True)]


def _name(entries: Entries) -> str:
    words = Counter(entry.partition(" ")[0] for entry in entries.values())
    single = len(set(entries.values())) == 1
    return ", ".join(
        f"{count} x {min(entries.values()) if single else word}" for word, count in words.items()
    )


def _within_cache(
    trials: Trials, candidates: list[Candidate], uniform: list[Candidate]
) -> tuple[list[Tried], Tried]:
    menu = trials.menu
    budget = min(menu.budget, menu.whole - 1)
    plans = shortlist(candidates, budget, menu.model.layers)
    # The best single method runs too, so that a plan is never chosen that loses to it.
    single = best_within((each for each in uniform if len(set(each.entries.values())) == 1), budget)
    if not plans:
        raise SurgeryError(
            f"With the layers that cost least, no plan for {menu.model.name} fits. Raise --max-cache."
        )
    tried = _run(trials, [*plans, single])
    return tried, min(tried, key=lambda each: each[2].total)


def _within_kl(trials: Trials, candidates: list[Candidate], _: list[Candidate]) -> tuple[list[Tried], Tried]:
    limit, tried = trials.menu.settings.max_kl or 0, []

    def smallest(most: float) -> Candidate | None:
        size = min((each.bytes for each in candidates if each.cost.kl <= most), default=0)
        return best_within(candidates, size)

    for multiples in KL_MULTIPLES:
        gentlest = min(candidates, key=lambda each: each.cost.kl)
        tried += _run(trials, (smallest(multiple * limit) or gentlest for multiple in multiples))
        if within := [each for each in tried if each[2].kl <= limit]:
            return tried, min(within, key=lambda each: each[1].bytes)
    raise SurgeryError(
        f"No plan for {trials.menu.model.name} stays within a KL of {limit:g}. The least was "
        f"{min(loss.kl for _, _, loss in tried):.2g}. Raise --max-kl; the measurements are kept."
    )


def _comparisons(trials: Trials, costs: Costs, plan: Candidate, loss: Loss) -> tuple[list[Tried], list[str]]:
    """With a rounded cache alone, where that is small enough, and with a plan that no engine restricts."""
    menu, settings, tried, notes = trials.menu, trials.menu.settings, list[Tried](), list[str]()
    room = menu.budget if settings.max_cache else plan.bytes
    for bits, share in ROUNDED_SHARES.items():
        if share * menu.whole <= room:
            (found,) = run_plans(trials, [({}, bits)])
            tried.append((f"{bits}-bit cache alone", Candidate({}, round(share * menu.whole), Cost()), found))
            if found.total < loss.total and not notes:
                notes.append(
                    f"With no conversion, the source's {bits}-bit cache is {share:.0%} of the size and "
                    f"loses less: KL {found.kl:.3f} and {found.recall_kl:.3f} on recall, against this "
                    f"plan's {loss.kl:.3f} and {loss.recall_kl:.3f}. Use it if your engine has it, or add "
                    "--cache-dtype to plan on top of it."
                )
    if settings.engine and (free := _unrestricted(trials, costs, plan)):
        tried.append(free)
        notes.append(
            f"Keeping to what {settings.engine} serves gives KL {loss.kl:.3f} and {loss.recall_kl:.3f} on "
            f"recall. A plan of this size for transformers alone has {free[2].kl:.3f} and "
            f"{free[2].recall_kl:.3f}."
        )
    return tried, notes


def _unrestricted(trials: Trials, costs: Costs, plan: Candidate) -> Tried | None:
    """From the same measurements: any mix of their options, no padding, and the default local option."""
    menu, free = (
        trials.menu,
        Menu(trials.menu.model, trials.menu.settings.model_copy(update={"engine": None})),
    )
    if (best := best_within(mixed_candidates(menu, costs), plan.bytes / menu.whole * free.whole)) is None:
        return None
    swap = (menu.local[0].entry, free.local[0].entry) if menu.local and free.local else ("", "")
    entries = {layer: entry.replace(*swap) for layer, entry in best.entries.items()}
    (loss,) = run_plans(trials, [(entries, menu.settings.cache_bits)])
    return (
        "without --for",
        replace(best, entries=entries, bytes=round(best.bytes / free.whole * menu.whole)),
        loss,
    )
