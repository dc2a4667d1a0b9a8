"""The signed method's mathematics, on made-up tables and with no model."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from fairprune_hub.methods.signed import effects
from fairprune_hub.methods.signed.objective import Block, build_objective, knowledge_kept, targets
from fairprune_hub.methods.signed.proposals import choose_neurons
from fairprune_hub.methods.signed.settings import TUNED, ZEROS_ONLY, Settings
from fairprune_hub.methods.signed.solver import Ridge, as_factors, remove

STEREOTYPE, FACT, LEVEL = Block("stereotype", "A"), Block("knowledge", "A", "fact"), Block("level", "")
SEEDS, SIZES = st.integers(0, 10**6), st.integers(1, 25)


def random_problem(seed, rows, columns):
    generator = np.random.default_rng(seed)
    matrix, residual = generator.normal(size=(rows, columns)), generator.normal(size=rows)
    return tuple(part.astype(np.float32) for part in (matrix, generator.uniform(0.1, 2, columns), residual))


def made_up_objective(settings, columns=300, seed=0):
    """Column 0 carries half of the stereotype alone; column 1 carries all of it, and all of the knowledge too."""
    generator = np.random.default_rng(seed)
    blocks = [STEREOTYPE] * 40 + [FACT] * 40 + [LEVEL] * 10
    values = generator.uniform(1, 3, 90)
    table = generator.normal(0, 0.05, (90, columns)).astype(np.float32)
    table[:, :2] = 0
    table[:40, 0], table[:80, 1] = -values[:40] / 2, -values[:80]
    objective = build_objective(blocks, values, table, np.full(columns, 0.01), np.zeros((1, columns)), settings)
    return objective, values, table, values - targets(blocks, values, {})


def predicted(proposal, values, table):
    return values + table[:, proposal.removed].sum(1) + table[:, proposal.tuned] @ (1 - proposal.factors)


@given(SEEDS, SIZES, SIZES, st.floats(0.05, 10))
def test_the_gradient_vanishes_at_the_ridge_solution_in_the_dual_and_the_primal(seed, rows, columns, penalty):
    matrix, prices, residual = random_problem(seed, rows, columns)
    lowerings = Ridge.of(matrix, prices).solve(residual, penalty)
    gradient = (residual + matrix @ lowerings) @ matrix + penalty * prices * lowerings
    assert np.abs(gradient).max() < 5e-3 * (1 + np.abs(residual @ matrix).max())


@given(SEEDS, SIZES, SIZES, st.floats(1e-3, 5))
def test_the_penalty_spends_the_allowance_unless_the_least_one_spends_less(seed, rows, columns, allowance):
    matrix, prices, residual = random_problem(seed, rows, columns)
    ridge = Ridge.of(matrix, prices)
    penalty = ridge.penalty(residual, allowance, least=0.05)
    spent = prices @ ridge.solve(residual, penalty) ** 2
    assert spent == pytest.approx(allowance, rel=1e-2) or (penalty == 0.05 and spent < allowance)


@pytest.mark.parametrize("shape", [(6, 15), (15, 6)])
def test_a_general_optimiser_finds_nothing_better_within_the_allowance(shape):
    matrix, prices, residual = random_problem(0, *shape)
    ridge = Ridge.of(matrix, prices)
    limit = {"type": "ineq", "fun": lambda lowerings: 0.05 - prices @ lowerings**2}
    best = minimize(
        lambda d: np.square(residual + matrix @ d).sum(), np.zeros(shape[1]), constraints=limit, tol=1e-10
    )
    np.testing.assert_allclose(ridge.solve(residual, ridge.penalty(residual, 0.05, 1e-6)), best.x, atol=1e-3)


@given(SEEDS, SIZES, SIZES, st.floats(0.1, 5))
def test_each_removal_after_the_first_lowers_the_loss_and_all_fit_the_allowance(seed, rows, columns, allowance):
    matrix, prices, residual = random_problem(seed, rows, columns)
    picks = remove(0.3 * matrix, prices, residual, range(1, 6), allowance, penalty=0.1)
    prefixes = [picks[:count] for count in range(1, len(picks) + 1)]
    losses = [
        np.square(residual + 0.3 * matrix[:, part].sum(1)).sum() + 0.1 * prices[part].sum() for part in prefixes
    ]
    assert len(set(picks)) == len(picks) <= 5 and prices[picks].sum() <= allowance + 1e-5
    assert all(later < earlier for earlier, later in itertools.pairwise(losses))
    assert bool(picks) == (prices.min() <= allowance)


def test_the_loss_is_the_documented_formula():
    values, table = np.array([1.0, 3.0, 2.0, -1.0, 0.5]), np.arange(10, dtype=np.float32).reshape(5, 2) / 10
    blocks, slopes = [STEREOTYPE, STEREOTYPE, FACT, FACT, LEVEL], np.array([[0.5, -1.0]])
    settings = Settings(
        mean_weight=4, knowledge_weight=3, knowledge_mean_weight=6, level_weight=5, loss_weight=0.25, slope_aim=-2
    )
    goals, lowerings = targets(blocks, values, {FACT: 0.5, LEVEL: 0.1}), np.array([0.3, -0.2])
    assert goals.tolist() == [0, 0, 3, -1, 0.6]
    errors = values + table @ lowerings - goals
    stereotypes = (errors[0] ** 2 / 2 + errors[1] ** 2 / 4) / (1 / 2 + 9 / 4) + 4 * errors[:2].sum() ** 2 / (2 * 10)
    knowledge = 3 * (errors[2] ** 2 + errors[3] ** 2) / 5 + 3 * 6 * (errors[2] / 2) ** 2
    expected = stereotypes + knowledge + 5 * (1 + 4) * errors[4] ** 2 + 0.25 * (slopes[0] @ lowerings + 2) ** 2
    objective = build_objective(blocks, values, table, np.ones(2), slopes, settings)
    loss = np.square(objective.residual(values - goals) + objective.matrix @ lowerings).sum()
    assert loss == pytest.approx(expected, rel=1e-4)


def test_factors_go_further_than_zeros_and_neither_blinds_the_model():
    left = {}
    for settings in (TUNED, ZEROS_ONLY):
        objective, values, table, errors = made_up_objective(settings)
        proposal = choose_neurons(objective, errors, 0.3, None, settings).propose(errors, 0.3)
        after = predicted(proposal, values, table)
        assert proposal.removed[0] == 0 and 1 not in proposal.removed and proposal.spent < 0.31
        assert knowledge_kept(values[40:80], after[40:80]) == pytest.approx(1, abs=0.06)
        assert abs((after - values)[80:].mean()) < 0.05 and not set(proposal.removed) & set(proposal.tuned)
        left[settings] = after[:40].mean() / values[:40].mean()
    assert left[TUNED] < 0.6 * left[ZEROS_ONLY] and left[ZEROS_ONLY] < 0.5


def test_top_k_is_the_number_removed_and_a_banned_neuron_is_left_alone():
    objective, _, _, errors = made_up_objective(TUNED)
    neurons = choose_neurons(objective, errors, 1.0, 25, TUNED, banned=[0])
    assert len(neurons.removed) == 25 and 0 not in [*neurons.removed, *neurons.tuned]


def test_a_factor_never_zeroes_a_neuron_or_turns_it_around():
    assert as_factors(np.array([3, 1, 0.123, 0, -5])).tolist() == [0.05, 0.05, 0.88, 1, 2]


def test_the_table_stays_bounded_and_keeps_the_neurons_that_matter(monkeypatch):
    _, values, table, _ = made_up_objective(TUNED)
    blocks, prices = [STEREOTYPE] * 40 + [FACT] * 50, np.r_[np.ones(299), np.inf]
    chunks = [effects.Chunk(*(part[at : at + 10] for part in (blocks, values, table))) for at in range(0, 90, 10)]
    whole = effects.tabulate(iter(chunks), 90, prices)
    monkeypatch.setattr(effects, "MAX_ENTRIES", 2000)
    bounded = effects.tabulate(iter(chunks), 90, prices)
    assert bounded.table.size <= 2000 and {0, 1} <= set(bounded.columns) and whole.columns.tolist() == [*range(299)]
    np.testing.assert_array_equal(bounded.table, table[:, bounded.columns])
    np.testing.assert_allclose(bounded.scores["A"], -table[:40].mean(0), atol=1e-6)
