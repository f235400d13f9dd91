"""Self-play, the payoff table and the league."""

import numpy as np
import pytest
import torch
from helpers import ROOT, Loop, make_trial, save

from algorithms.league.payoffs import Payoffs
from algorithms.league.self_play import SelfPlayConfig
from procgen_kit.api import Callbacks, take
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.errors import InputError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.machine import Machine
from procgen_kit.loading.trials import load_trials
from procgen_kit.options import option_names
from procgen_kit.training.preflight import prepare

ROCK, PAPER, SCISSORS = range(3)


def league(run="League", **config):
    small = {"num_envs_per_env_runner": 64, "train_batch_size": 64, "minibatch_size": 64}
    small |= {"num_epochs": 1, "model": {"fcnet_hiddens": [4]}, "max_snapshots": 4}
    game = {"payoffs": "rock_paper_scissors"}
    return Loop(make_trial("matrix_game", run, env_config=game, **small | config))


def always(loop, player, move):
    loop.policy.actors[player].head.bias.data = 30 * torch.eye(3)[move]


def with_snapshots(loop, *moves):
    for now, move in enumerate(moves, 1):
        always(loop, 0, move)
        loop.algorithm.freeze(0, now)
    loop.algorithm.make_matches()
    return loop


def test_ratings_follow_the_results():
    payoffs = Payoffs(3)
    payoffs.record(torch.tensor([[1, 0]] * 40), torch.tensor([1.0, 2.0, 3.0, -1.0] * 10))
    payoffs.record(torch.tensor([[1, 2], [2, 2]] * 20), torch.zeros(40))
    assert payoffs.points.tolist() == [[0, 10, 0], [30, 0, 10], [0, 10, 0]]
    # Odds of 3 to 1 are 400 log10(3) points.
    assert payoffs.elo(torch.arange(3), 0) == pytest.approx([0, 191, 191], abs=4)
    assert payoffs.skills[1, 0] > payoffs.skills[0, 0]
    assert (payoffs.skills[:, 1] < 25 / 3).all()


def test_the_mixture_balances_a_cycle_and_drops_a_loser():
    payoffs = Payoffs(4)
    payoffs.points[[1, 2, 0, 0, 1, 2], [0, 1, 2, 3, 3, 3]] = 100
    assert payoffs.mixture(torch.arange(4)).tolist() == pytest.approx([1 / 3] * 3 + [0], abs=1e-4)


def test_a_learner_meets_the_snapshots_that_beat_it_and_they_stay_frozen():
    loop = with_snapshots(league("SelfPlay", self_play_share=0, lr=1e-3), PAPER, SCISSORS, ROCK)
    frozen = [weight.clone() for weight in loop.policy.actors[1:].parameters()]
    loop.train(6)
    chances = loop.policy.matches[0]
    assert chances[2] > 2 * chances[4] > 20 * chances[3]
    assert loop.policy.payoffs.win_rates[3, 2] > 0.7  # From the matches among snapshots.
    assert all(map(torch.equal, frozen, loop.policy.actors[1:].parameters()))
    batch = loop.sample().batch
    players = batch.extras["players"]
    assert (players == 0).any(0).any(0).all()  # On both sides.
    assert len(loop.algorithm.prepare(batch)["targets"]) == (players == 0).sum()


def test_the_score_is_the_main_agents_alone():
    loop = with_snapshots(league("SelfPlay"), ROCK, PAPER)
    loop.policy.matches.zero_()
    loop.policy.matches[0, 2] = loop.policy.matches[2, 3] = 0.5
    returns = [outcome.total_reward for outcome in loop.sample().outcomes]
    assert set(returns) == {1}
    assert 16 < len(returns) < 48


def test_a_main_exploiter_finds_the_counter_leaves_a_snapshot_and_starts_again():
    keys = {"exploiter_share": 0.8, "league_exploiters": 0, "exploiter_reset_chance": 1}
    loop = league(lr=0.1, kl_coeff=0, snapshot_interval=1500, **keys)
    always(loop, 0, ROCK)
    policy = loop.policy
    assert policy.matches[1].nonzero().tolist() == [[0]]
    batch = loop.sample().batch
    examined = (batch.extras["players"] == 1).any(-1)
    assert loop.algorithm.learns_from(batch)[examined].equal(batch.extras["players"][examined] == 1)
    while len(policy.snapshots) == 1:
        loop.train()
    assert policy.name(3).startswith("main_exploiter_0@")
    assert policy.actors[3].head.bias.argmax() == PAPER
    assert not policy.actors[1].head.bias.any()
    assert policy.matches[0, 3] > policy.matches[0, 2]


def test_a_full_league_keeps_the_first_snapshot_and_those_in_the_mixture():
    loop = with_snapshots(league("SelfPlay"), ROCK, ROCK, PAPER)
    loop.policy.payoffs.points[[4, 4, 4, 0], [1, 2, 3, 3]] = 50
    loop.algorithm.freeze(0, 9)
    assert loop.policy.born.tolist() == [0, 0, 1, 9, 3]


def test_rollout_pits_any_two_checkpoints_or_players(tmp_path):
    rock = save(with_snapshots(league(), SCISSORS, ROCK), tmp_path / "rock" / "checkpoint_1")
    other = Loop(make_trial("matrix_game", "MAPPO"))
    always(other, 0, PAPER)
    save(other, tmp_path / "paper" / "checkpoint_1")

    def returns(**changes):
        return {each.total_reward for each in Rollout.of(rock, changes, 40, 0).play()}

    assert returns(opponent=str(tmp_path / "paper")) == {-1}
    assert returns(opponent=str(tmp_path / "paper"), player="main@1") == {1}
    assert returns(opponent=str(tmp_path / "rock")) == {0}
    assert returns() == {-1, 0, 1}
    with pytest.raises(InputError, match="one of main, "):
        returns(player="mian")


def test_callbacks_see_the_score_and_a_lost_episode_is_no_match():
    class Watch(Callbacks):
        seen = []

        def on_episode_end(self, *, episode, **kwargs):
            self.seen.append(episode.total_reward)

    trial = league("SelfPlay", self_play_share=0).trial
    loop = Loop(trial, trial.make_guarded_env(range(8), FaultGuard(None)), Watch())
    loop.env._envs[3].step = lambda actions: 1 / 0
    loop.algorithm._update(loop.sample(1).batch, 0)
    assert Watch.seen == [outcome.total_reward for outcome in loop.outcomes]
    assert any(Watch.seen)
    assert loop.policy.payoffs.points.sum() == 7


@pytest.mark.parametrize("keys", [{"opponent": "nowhere"}, {"player": "mian"}])
def test_an_evaluation_that_cannot_work_is_refused_before_training(keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        prepare([league(evaluation_interval=9, **keys).trial], Machine(1, 0))


def exploitability(loop, shares):
    """What the best reply earns against these players, each drawn with its share."""
    rows = loop.policy.roster.own_rows(take(loop.sample(1).batch.observations, (0, slice(1))))
    with torch.no_grad():
        moves = sum(s * loop.policy.actors[at](rows)[0].softmax(-1) for at, s in shares.items())
    return (np.array(loop.trial.config.env_config["payoffs"]) @ moves.numpy()).max()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_the_leagues_mixture_is_less_exploitable_than_naive_self_play(seed):
    (trial,) = load_trials(ROOT / "experiments/league/league-rock-paper-scissors.yaml")
    config = {
        k: v for k, v in trial.to_dict()["config"].items() if k in option_names(SelfPlayConfig)
    }
    naive = make_trial("matrix_game", "SelfPlay", **config | {"self_play_share": 1})
    whole, alone = (Loop(each, seed=seed) for each in (trial, naive))
    for loop in (whole, alone):
        loop.train(trial.stop["timesteps_total"] // 256)
    snapshots = whole.policy.snapshots
    shares = zip(snapshots.tolist(), whole.policy.payoffs.mixture(snapshots), strict=True)
    mixed, last = exploitability(whole, dict(shares)), exploitability(alone, {0: 1})
    print(f"Exploitability: {mixed:.2f} for the mixture, {last:.2f} for naive self-play.")
    assert mixed < min(last, 0.4)  # Uniform play has 0.4.
