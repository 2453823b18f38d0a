import itertools
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import surgery
from surgery.architecture.model import Architecture
from surgery.inference.call import Heads
from surgery.methods import summaries
from surgery.methods.fitted_summary import Samples, fit_summaries
from surgery.modeling.vllm_cache import best_units
from surgery.modeling.window_kernel import Reach
from surgery.planner.allocation import Choice, Costs, best_within
from surgery.planner.menu import Menu
from surgery.planner.scoring import Scores
from surgery.planner.search import Search, Step
from surgery.plans.request import resolve
from surgery.settings.convert import ConvertSettings
from surgery.text.spec import SearchSpec
from tests import tiny

JOB = {"tokens": 512, "seq_len": 32, "dtype": "float32", "device": "cpu"}


@pytest.fixture
def searches(monkeypatch):
    found, start = [], Search.__init__
    monkeypatch.setattr(
        Search, "__init__", lambda search, *given: found.append(search) or start(search, *given)
    )
    return found


@pytest.mark.families("llama", "gpt2", "opt", "cohere", "glm4", "gpt_oss", "gemma2", "olmo2")
@torch.no_grad()
def test_the_search_sees_the_written_model_and_a_short_text_sees_the_source(source, text, out, searches):
    result = surgery.convert(source, layers="0-1: window 5 global 1", data=text, output=out, **JOB)
    tokens = searches[0].text.batches[-1].tokens
    ours, theirs = (tiny.load(each)(tokens).logits[0, :-1].log_softmax(-1) for each in (out, source))
    assert result.calibration.kl == pytest.approx(
        (theirs.exp() * (theirs - ours)).sum(-1).mean().item(), rel=5e-3
    )
    assert_close(ours[:5], theirs[:5], atol=1e-4, rtol=0)
    assert not torch.allclose(ours[5], theirs[5], atol=1e-4)


@torch.no_grad()
def test_a_heads_score_foretells_the_loss_of_windowing_it_alone(llama, text, searches, monkeypatch):
    monkeypatch.setattr("surgery.runs.budget._with_verdict", lambda result, _: result)
    surgery.convert(llama, max_cache="60%", engine="transformers", data=text, tune=False, **JOB)
    (search,) = searches
    menu, documents = search.menu, range(8)

    def scored(index, units):
        given = search.stream(index), search.text.batches[index], search.wanted[index]
        return search.scorer.step(*given, Choice(frozenset(units), menu.window), index, False)

    foretold = sum(scored(index, []).units[1].sum(dim=0).flatten() / 2 for index in documents)
    losses = [
        sum(scored(index, [unit]).losses @ torch.tensor([1, 0.3, 0]) for index in documents)
        for unit in menu.units
    ]
    assert_close(foretold, torch.stack(losses), rtol=0.6, atol=0)


def test_a_summary_that_follows_the_query_beats_a_constant_one():
    def drawn(seed):
        torch.manual_seed(seed)
        query, key, value = (torch.randn(1, heads, 600, 8) for heads in (4, 2, 2))
        return Heads(query, key, value / 2 + key, 0.3, None, None, None)

    unseen, (fitted,) = drawn(9), fit_summaries([Samples.of(drawn(seed), [8]) for seed in range(4)], [8])
    constant = summaries.fit_summary(summaries.Samples.of(drawn(0), Reach(8, 1)))
    errors = [
        (unseen.attended(Reach(8, summary=each)) - unseen.attended()).norm() for each in (fitted, constant)
    ]
    assert errors[0] < 0.5 * errors[1]


def menu_of(layers, heads, kv_heads, **settings):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = sizes | {"model_type": "llama", "hidden_size": 128 * heads, "max_position_embeddings": 2**15}
    return Menu.of(resolve(Architecture.read("model", config), ConvertSettings.build(settings)))


def random_costs(menu):
    draw = random.Random(0)
    return Costs({unit: draw.lognormvariate(0, 2) for unit in menu.units}, 0.3)


@pytest.mark.parametrize(
    ("layers", "heads", "kv_heads", "gpus"), [(24, 32, 32, 1), (32, 32, 8, 2), (64, 64, 8, 1), (28, 28, 4, 1)]
)
@pytest.mark.parametrize("share", [0.125, 0.25, 0.5])
def test_real_shapes_fill_their_budget_within_vllms_limits(layers, heads, kv_heads, gpus, share):
    menu = menu_of(layers, heads, kv_heads, max_cache=share, tensor_parallel=gpus)
    changes = best_within(menu, random_costs(menu), menu.budget).changes(menu)
    units = best_units(menu.shapes(changes), 8192, gpus)
    assert 0.9 * share < menu.bytes(changes) / menu.whole <= share
    assert units.allocation.groups <= 4 and units.windowed * heads // kv_heads <= 32


def test_no_other_choice_within_the_budget_loses_less():
    menu = menu_of(2, 4, 4, max_cache=0.45, engine="transformers")
    costs = random_costs(menu)
    sets = (frozenset(each) for count in range(1, 9) for each in itertools.combinations(menu.units, count))
    choices = (Choice(units, window) for units in sets for window in menu.windows)
    least = min(each.loss(menu, costs) for each in choices if menu.bytes(each.changes(menu)) <= menu.budget)
    assert best_within(menu, costs, menu.budget).loss(menu, costs) == pytest.approx(least)


def test_the_window_grows_where_losses_fall_quickly_with_it():
    menu = menu_of(32, 8, 8, max_cache=0.3, engine="transformers")
    slow, quick = (best_within(menu, replace(random_costs(menu), decay=each), menu.budget) for each in (0, 2))
    assert slow.window < quick.window and len(slow.units) < len(quick.units)


def test_losses_on_questions_buy_global_heads_and_no_wider_window():
    menu = menu_of(32, 8, 8, max_cache=0.3, engine="transformers")
    costs = replace(random_costs(menu), decay=2)
    on_text, asked = (
        best_within(menu, replace(costs, on_questions=each), menu.budget) for each in ({}, costs.losses)
    )
    assert asked.window < on_text.window and len(asked.units) < len(on_text.units)


@pytest.mark.parametrize("context", [4096, 32768])
@pytest.mark.parametrize(("measured", "priced"), [(0.7, 0.7), (1.3, 1), (0.01, 0.25)])
@pytest.mark.parametrize("asked", [0, 0.25, 1])
@pytest.mark.parametrize("filled", [0.25, 1])
def test_twice_the_window_is_priced_as_measured_but_finds_fewer_answers_in_a_longer_context(
    context, measured, priced, asked, filled
):
    search = Search.__new__(Search)
    search.menu = menu = menu_of(4, 4, 4, max_cache=0.3, context=context)
    losses = torch.tensor([0, 1 - asked, asked])
    units = torch.stack([losses, losses, losses * torch.tensor([1, measured, 0.6])])
    usual = Choice(frozenset(menu.units[:8]), menu.window)
    scores = Scores(torch.zeros(3), units[..., None, None].expand(3, 3, 4, 4))
    search.steps = [Step(usual, scores, int(filled * context))]
    ratio = replace(usual, window=2 * menu.window).loss(menu, search.costs) / usual.loss(menu, search.costs)
    assert ratio == pytest.approx(asked * (1 - 0.4 * filled) + (1 - asked) * priced)


@pytest.mark.parametrize("context", [2**12, 2**15, 2**16, 2**17])
def test_every_document_of_a_search_reaches_well_past_its_window(context):
    config = {"model_type": "llama", "max_position_embeddings": context}
    config |= {"num_hidden_layers": 4, "num_attention_heads": 4, "hidden_size": 512}
    settings = ConvertSettings.build({"max_cache": 0.3, "context": context})
    menu = Menu.of(resolve(Architecture.read("model", config), settings))
    assert min(SearchSpec.of(menu.model, settings).lengths) >= 4 * menu.window


def test_a_summary_follows_a_document_that_differs_in_a_way_that_none_of_its_own_did():
    def drawn(seed):
        """Each head averages over a text whose values all share that document's shift."""
        torch.manual_seed(seed)
        query, key, value = (torch.randn(1, 2, 600, 32) for _ in range(3))
        return Heads(query, key, value + torch.randn(2, 1, 32), 0.01, None, None, None)

    unseen, (fitted,) = drawn(9), fit_summaries([Samples.of(drawn(seed), [16]) for seed in range(3)], [16])
    whole = unseen.attended()
    assert (unseen.attended(Reach(16, summary=fitted)) - whole).norm() < 0.35 * whole.norm()
