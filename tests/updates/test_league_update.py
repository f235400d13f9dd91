"""Payoffs, matchmaking and the update of a league follow Vinyals et al., 2019."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from helpers import Loop, make_trial
from openskill.models import ThurstoneMostellerFull
from tiny_tasks import assert_close, assert_metrics, learn, perturb

from algorithms.league.payoffs import Payoffs
from procgen_kit.api import take

MAIN, MAIN_EXPLOITER, LEAGUE_EXPLOITER, FIRST = range(4)


def league(run="League", snapshots=(), envs=1, **config):
    """Return a loop whose league has a further snapshot of each of these learners."""
    small = {"num_envs_per_env_runner": envs, "train_batch_size": envs, "num_epochs": 1}
    small |= {"model": {"fcnet_hiddens": [2]}, "max_snapshots": len(snapshots) + 2}
    small |= {"env_config": {"payoffs": "rock_paper_scissors"}}
    loop = Loop(make_trial("matrix_game", run, **small | config))
    for now, learner in enumerate(snapshots, 1):
        loop.algorithm.freeze(learner, now)
    return loop


def set_win_rates(loop, player, rates, games=99):
    points = loop.policy.payoffs.points
    for other, rate in rates.items():
        points[player, other] = rate * (games + 1) - 0.5
        points[other, player] = games - points[player, other]


def distribution(loop, weights):
    """Normalise the weights of some players, each with the floor that keeps it in play."""
    chances = torch.zeros(len(loop.policy.matches))
    chances[list(weights)] = torch.tensor(list(weights.values())) + 1e-3
    return chances / chances.sum()


def hard(loop, rates, players=None):
    return distribution(loop, {each: (1 - rates[each]) ** 2 for each in players or rates})


def test_the_table_counts_a_draw_as_half_a_win_and_rates_each_match_in_turn():
    payoffs, model = Payoffs(3), ThurstoneMostellerFull()
    players = torch.tensor([[0, 1], [0, 1], [2, 2], [1, 2], [2, 0], [0, 1]])
    payoffs.record(players, torch.tensor([3.0, 0.5, 1, 0, -2, -1]))
    assert payoffs.points.tolist() == [[0, 2, 1], [1, 0, 0.5], [0, 0.5, 0]]
    expected = [[1 / 2, 5 / 8, 3 / 4], [3 / 8, 1 / 2, 1 / 2], [1 / 4, 1 / 2, 1 / 2]]
    assert payoffs.win_rates.tolist() == expected
    ratings = [[model.rating()] for _ in range(3)]
    for one, other, rank in (0, 1, 1), (0, 1, 1), (1, 2, 0), (0, 2, 1), (1, 0, 1):
        ratings[one], ratings[other] = model.rate([ratings[one], ratings[other]], ranks=[0, rank])
    assert_close(payoffs.skills, torch.tensor([[each.mu, each.sigma] for (each,) in ratings]))


def test_records_fade_are_inherited_and_are_forgotten():
    payoffs = Payoffs(4)
    payoffs.points[:] = torch.tensor([[0, 12, 1, 8], [4, 0, 6, 5], [1, 2, 0, 7], [8, 9, 3, 0]])
    payoffs.skills[:] = torch.arange(8).view(4, 2)
    payoffs.fade(1, 0.5)
    assert payoffs.points.tolist() == [[0, 6, 0.5, 4], [2, 0, 6, 5], [0.5, 2, 0, 7], [4, 9, 3, 0]]
    payoffs.inherit(3, 0)  # As if from 2 games, or from as few as were played.
    assert payoffs.points[3].tolist() == [0, 1.5, 0.5, 0]
    assert payoffs.points[:, 3].tolist() == [0, 0.5, 0.5, 0]
    assert payoffs.skills[3].tolist() == [0, 1]
    payoffs.forget(1)
    assert not payoffs.games[1].any()
    assert payoffs.skills[1].tolist() == pytest.approx([25, 25 / 3])


def test_elo_ratings_reproduce_the_odds():
    payoffs = Payoffs(4)
    payoffs.points[[1, 2, 2, 3], [2, 1, 3, 2]] = torch.tensor([1e4, 3e4, 2e4, 2e5])
    expected = [-400 * math.log10(3), 0, 400]
    assert payoffs.elo(torch.arange(1, 4), 1) == pytest.approx(expected, abs=0.1)


def test_elo_ratings_are_the_likeliest_where_the_results_form_a_cycle():
    payoffs = Payoffs(3)
    payoffs.points[:] = torch.tensor([[0, 900, 30], [20, 0, 5000], [70, 400, 0]])
    elo = torch.tensor(payoffs.elo(torch.arange(3), 0))
    expected_points = payoffs.games / (1 + 10 ** ((elo - elo[:, None]) / 400))
    assert expected_points.sum(1).tolist() == pytest.approx([930, 5020, 470], abs=0.5)


def test_the_mixture_is_the_maximin_strategy_of_the_payoffs_less_their_standard_errors():
    payoffs = Payoffs(4)
    grid = torch.tensor([(a, b, 50 - a - b) for a in range(51) for b in range(51 - a)]) / 50
    # A cycle, and then a thin lead over a well-tried player, from too thin to enough.
    tables = [[[0, 10, 20], [89, 0, 30], [4, 369, 0]]]
    tables += [[[0, lead, 0], [0, 0, 60], [0, 40, 0]] for lead in (0.1, 0.2, 0.3, 0.5, 1)]
    for wins in map(torch.tensor, tables):
        payoffs.points[1:, 1:], games = wins, wins + wins.T
        table = (wins - wins.T) / (games + 1) - (1 / (games + 1).sqrt()).mean(1, keepdim=True)
        mixture = payoffs.mixture(torch.arange(1, 4))
        assert mixture.sum() == pytest.approx(1)
        assert (mixture @ table).min() >= (grid @ table).amin(1).max() - 1e-6


@pytest.mark.parametrize(
    ("weighting", "f"),
    [("hard", lambda x: (1 - x) ** 2), ("even", lambda x: x * (1 - x)), ("uniform", lambda x: 1)],
)
def test_pfsp_weighs_each_snapshot_by_the_win_rate_against_it(weighting, f):
    config = {"pfsp_weighting": weighting, "self_play_share": 0.3, "rating_share": 0.2}
    loop, rates = league("SelfPlay", [MAIN, MAIN], **config), {1: 0.9, 2: 0.2, 3: 0.6}
    assert loop.policy.matches[MAIN, 1] == pytest.approx(0.8 * 0.7)
    loop.algorithm.make_matches()
    set_win_rates(loop, MAIN, rates, games=9)
    set_win_rates(loop, 1, {2: 0.5}, games=1)
    set_win_rates(loop, 2, {3: 0.5}, games=3)
    loop.algorithm.make_matches()
    expected = torch.zeros(5, 5)
    expected[MAIN] = 0.8 * 0.7 * distribution(loop, {at: f(x) for at, x in rates.items()})
    expected[MAIN, MAIN] = 0.8 * 0.3
    expected[[1, 1, 2], [2, 3, 3]] = 0.2 * torch.tensor([4, 16, 1]) / 21  # 1 / (1 + games)²
    assert_close(loop.policy.matches, expected)


SNAPSHOTS = [MAIN, MAIN_EXPLOITER, LEAGUE_EXPLOITER, MAIN, MAIN_EXPLOITER]


@pytest.mark.parametrize(
    ("rates", "config", "threats", "shares"),
    [
        ([0.8, 0.6, 0.2, 0.1, 0.9, 0.4], {}, [4, 5], (0.35, 0.15, 0.5)),
        ([0.6, 0.25, 0.9, 0.8, 0.25, 0.5], {}, [], (0.5, 0, 0.5)),
        ([0.6, 0.65, 0.9, 0.8, 0.2, 0.2], {"self_play_share": 0.9}, [3, 8], (0.9, 0.1, 0)),
        ([0.8, 0.6, 0.2, 0.1, 0.9, 0.4], {"verification_share": 0}, [], (0.35, 0, 0.65)),
    ],
)
def test_main_meets_itself_the_league_and_what_it_has_forgotten_or_is_exploited_by(
    rates, config, threats, shares
):
    loop, rates = league(snapshots=SNAPSHOTS, **config), dict(enumerate(rates, FIRST))
    set_win_rates(loop, MAIN, rates)
    loop.algorithm.make_matches()
    expected = shares[1] * hard(loop, rates, threats) + shares[2] * hard(loop, rates)
    expected[MAIN] = shares[0]
    assert_close(loop.policy.matches[MAIN], 0.9 * 0.6 * expected)


@pytest.mark.parametrize(("against_main", "curriculum_share"), [(0.25, 0), (0.15, 0.5)])
def test_exploiters_meet_main_or_its_past_and_the_whole_league(against_main, curriculum_share):
    loop = league(snapshots=SNAPSHOTS)
    rates = dict(enumerate([0.8, 0.6, 0.2, 0.1, 0.9, 0.4], FIRST))
    set_win_rates(loop, MAIN_EXPLOITER, rates | {MAIN: against_main})
    set_win_rates(loop, LEAGUE_EXPLOITER, rates)
    loop.algorithm.make_matches()
    past_mains = distribution(loop, {at: rates[at] * (1 - rates[at]) for at in (3, 4, 7)})
    expected = curriculum_share * past_mains
    expected[MAIN] = 1 - curriculum_share
    assert_close(loop.policy.matches[MAIN_EXPLOITER], 0.9 * 0.2 * expected)
    assert_close(loop.policy.matches[LEAGUE_EXPLOITER], 0.9 * 0.2 * hard(loop, rates))


@pytest.mark.parametrize(
    ("learner", "rates", "games", "elapsed", "config", "is_frozen"),
    [
        (MAIN, {}, 0, 99, {}, False),
        (MAIN, {}, 0, 100, {}, True),
        (MAIN_EXPLOITER, {MAIN: 0.75}, 20, 50, {}, True),
        (MAIN_EXPLOITER, {MAIN: 0.75}, 19, 50, {}, False),
        (MAIN_EXPLOITER, {MAIN: 0.75}, 20, 49, {}, False),
        (MAIN_EXPLOITER, {MAIN: 0.65}, 20, 199, {}, False),
        (MAIN_EXPLOITER, {}, 0, 200, {}, True),
        (LEAGUE_EXPLOITER, {3: 0.75, 4: 0.75}, 10, 50, {}, True),
        (LEAGUE_EXPLOITER, {3: 0.69, 4: 0.75}, 10, 50, {}, False),
        (LEAGUE_EXPLOITER, {3: 0.69, 4: 0.75}, 10, 50, {"exploiter_must_beat": "average"}, True),
        (LEAGUE_EXPLOITER, {3: 0.6, 4: 0.9}, 10, 50, {"exploiter_must_beat": "average"}, False),
    ],
)
def test_a_snapshot_is_taken_on_winning_or_in_time(
    learner, rates, games, elapsed, config, is_frozen
):
    loop = league(snapshots=[learner], snapshot_interval=100, **config)
    policy, now = loop.policy, 1 + elapsed
    perturb(policy.actors[learner])
    weights = copy.deepcopy(policy.actors[learner].state_dict())
    set_win_rates(loop, learner, rates, games)
    loop.algorithm.review(learner, now)
    assert len(policy.snapshots) == 2 + is_frozen
    if is_frozen:
        assert policy.name(5) == f"{policy.roles[learner]}@{now}"
        assert_close(policy.actors[5].state_dict(), weights)
        assert all(policy.payoffs.win_rates[5, other] > 0.6 for other in rates)


@pytest.mark.parametrize(
    ("learner", "chance", "draw", "is_reset"),
    [
        (MAIN_EXPLOITER, None, 0.99, True),
        (LEAGUE_EXPLOITER, None, 0.24, True),
        (LEAGUE_EXPLOITER, None, 0.26, False),
        (MAIN_EXPLOITER, 0, 0.0, False),
    ],
)
def test_an_exploiter_may_start_again_after_its_snapshot(
    learner, chance, draw, is_reset, monkeypatch
):
    loop = league(snapshot_interval=100, exploiter_reset_chance=chance)
    policy = loop.policy
    set_win_rates(loop, learner, {FIRST: 0.6})
    monkeypatch.setattr(torch, "rand", lambda shape: draw)
    loop.algorithm.review(learner, 200)
    assert policy.actors[learner].head.weight.equal(policy.actors[FIRST].head.weight) == is_reset
    assert (policy.payoffs.games[learner].sum() == 0) == is_reset
    assert policy.born[learner] == 200 * is_reset


def test_a_full_league_replaces_the_snapshot_outside_the_mixture_that_main_beats_most():
    loop = league("SelfPlay", [MAIN] * 4, max_snapshots=5)
    for player, beaten in (1, 2), (2, 3), (3, 1):  # A cycle, which the last two snapshots lose to.
        set_win_rates(loop, player, dict.fromkeys([beaten, 4, 5], 0.9))
    set_win_rates(loop, MAIN, {1: 0.99, 2: 0.95, 3: 0.9, 4: 0.2, 5: 0.3})
    loop.algorithm.freeze(MAIN, 9)
    assert loop.policy.born.tolist() == [0, 0, 1, 2, 3, 9]


def test_pairings_are_drawn_by_their_chances_with_random_sides():
    policy = league("SelfPlay", [MAIN]).policy
    policy.matches.zero_()[[0, 0, 1], [0, 2, 2]] = torch.tensor([0.2, 0.5, 0.3])
    state = policy.initial_state(torch.arange(4000))
    players, scored = state["players"], state["scored"]
    shares = (players[:, 0] * 3 + players[:, 1]).bincount(minlength=9) / 4000
    assert shares.tolist() == pytest.approx([0.2, 0, 0.25, 0, 0, 0.15, 0.25, 0.15, 0], abs=0.025)
    assert scored.sum(1).equal((players == MAIN).any(1).long())
    assert (players[scored] == MAIN).all()
    assert state["born"].equal((players == 2).long())


@pytest.mark.parametrize(("player", "pair"), [("main@1", 2), ("mixture", 3), ("main", 0)])
def test_in_rollout_the_chosen_player_takes_both_sides_and_the_standings_rank_all(player, pair):
    loop = league("SelfPlay", [MAIN, MAIN], player=player)
    set_win_rates(loop, 3, {1: 0.9, 2: 0.75}, 9999)
    set_win_rates(loop, MAIN, {1: 0.6}, 9999)
    loop.policy.prepare_rollout()
    state = loop.policy.initial_state(torch.arange(20))
    assert (state["players"] == pair).all()
    assert state["scored"].all()
    keys = ("Player", "Elo", "Share of the mixture", "Main's win rate against it")
    assert [tuple(row[key] for key in keys) for row in loop.policy.standings()] == [
        ("main@2", 382, 1, None),
        ("main@1", 191, 0, None),
        ("main", 70, None, None),
        ("main@0", 0, 0, pytest.approx(0.6)),
    ]


def test_a_round_teaches_each_learner_from_its_own_matches_and_records_the_results():
    config = {"normalize_advantages": False, "kl_coeff": 0, "entropy_coeff": 0, "grad_clip": None}
    config |= {"weight_decay": 0.1, "lr": 0.1}
    loop = league(envs=24, payoff_decay=0.5, snapshot_interval=24, vf_loss_coeff=0, **config)
    policy = loop.policy
    perturb(policy.actors)
    for weight in policy.value_head.parameters():
        weight.data.zero_()  # So that an advantage is the reward.
    pairs = [(0, 0), (0, 3), (1, 0), (3, 0), (0, 1), (2, 3), (3, 2), (3, 3)]
    players = torch.tensor(pairs * 3)
    state = {"players": players, "born": torch.zeros_like(players)}
    state["born"][1, 1] = 7  # This match began with a snapshot that has since been replaced.
    batch = loop.sample(1).batch
    seen = take(batch.observations, 0)
    with torch.no_grad():
        actions, extras, _ = policy.act_with_state(seen, state, True)
        rows = policy.roster.own_rows(seen)
        probabilities = [actor(rows)[0].softmax(0) for actor in policy.actors[:FIRST]]
    rewards = ((actions - actions.flip(1) + 1) % 3 - 1).float()
    returns, finished = rewards + 5 * torch.randn(24, 1), torch.arange(24) != 9
    extras = batch.extras | take(extras | {"agent_returns": returns, "finished": finished}, None)
    batch.observations["present"][0, 5, 0] = False
    batch = replace(batch, actions=actions[None], rewards=rewards[None], extras=extras)
    policy.payoffs.points[MAIN, FIRST] = 4
    snapshot = copy.deepcopy(policy.actors[FIRST].state_dict())
    metrics = learn(loop.algorithm, batch, timesteps=6)

    gradients, count, points = torch.zeros(3, 3), 0, torch.zeros(4, 4)
    points[MAIN, FIRST] = 2
    for match, side in torch.ones(24, 2).nonzero().tolist():
        player, rival = players[match, side], players[match, 1 - side]
        reward, action = rewards[match, side], actions[match, side]
        points[player, rival] += (1 + reward) / 2 * (player != rival and match not in (1, 9))
        if player < FIRST and (player, rival) != (MAIN, MAIN_EXPLOITER) and (match, side) != (5, 0):
            gradients[player] -= reward * (torch.eye(3)[action] - probabilities[player])
            count += 1
    assert gradients.any(1).all()
    assert_close(torch.stack([a.head.bias.grad for a in policy.actors[:FIRST]]), gradients / count)
    assert_close(policy.payoffs.points[:4, :4], points)
    assert_close(policy.actors[FIRST].state_dict(), snapshot)
    assert policy.name(4) == "main@30"
    assert policy.matches[MAIN, 4] > 0
    elo, skills = policy.payoffs.elo(torch.arange(5), FIRST), policy.payoffs.skills
    assert_metrics(metrics, snapshots=2, main_elo=elo[0], main_exploiter_0_skill=skills[1, 0])
