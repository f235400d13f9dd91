"""Multi-agent soft actor-critic: local actors, and critics that see the state and every action."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from algorithms.actor_critic.critics import CriticAlgorithm, action_size
from algorithms.actor_critic.sac import SACConfig, squashed
from algorithms.actor_critic.temperature import Temperature
from algorithms.multi_agent.teams import MASKED, CentralCritic, Roster, Sight, TeamOptions
from procgen_kit.api import (
    Categorical,
    ExploringPolicy,
    Optimizer,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
)


class MASACConfig(TeamOptions, SACConfig):
    pass


class SoftTeam(ExploringPolicy):
    def __init__(self, config: MASACConfig, task: Task) -> None:
        super().__init__(config, task)
        self.roster = Roster(config, task)
        self.is_discrete, self.size = self.roster.space.is_discrete, self.roster.space.action_size
        if not self.is_discrete:
            action_size(task.action_space)

        def actor(agents: list[int]) -> nn.Module:
            sight = Sight(config, task, agents)
            head = nn.Linear(sight.width, self.size * (1 if self.is_discrete else 2))
            head.weight.data.mul_(0.1)
            return nn.Sequential(sight, head)

        self.actors = self.roster.team(actor)

    def forward(self, joint: Tree) -> Any:
        """`[batch, agent, ...]`: masked logits, or means and then log deviations before tanh."""
        rows = self.roster.own_rows(joint)
        outputs = self.roster.by_agent(self.actors(rows["members"], rows))
        return outputs.masked_fill(~joint["action_masks"], MASKED) if self.is_discrete else outputs

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        parameters, is_random = self(observations), explore and self.is_warming_up
        if self.is_discrete:
            logits = MASKED * ~observations["action_masks"] if is_random else parameters
            choices = Categorical(self.size)
            return (choices.sample if explore else choices.mode)(logits), {}
        mean = parameters[..., : self.size]
        if is_random:
            return 2 * torch.rand_like(mean) - 1, {}
        return squashed(parameters, torch.randn_like(mean) * explore)[0], {}


class TeamCritics(nn.Module):
    """`[critic, batch, agent, output]`. A discrete agent's outputs value its own choices."""

    def __init__(self, config: MASACConfig, task: Task) -> None:
        super().__init__()
        self.roster = roster = Roster(config, task)
        space = roster.space
        sizes = (space.action_size if space.is_discrete else 1, roster.count * space.action_size)
        self.teams = nn.ModuleList(
            roster.team(lambda _: CentralCritic(task, *sizes)) for _ in range(1 + config.twin_q)
        )

    def forward(self, joint: Tree, actions: Tensor) -> Tensor:
        """An agent's gradient flows only into its own action."""
        roster, is_own = self.roster, self.roster.ids[:, :, None]
        if is_discrete := roster.space.is_discrete:
            actions = nn.functional.one_hot(actions, roster.space.action_size).float()
        else:
            actions = actions * joint["action_masks"]
        inputs = (actions.detach() * joint["present"][..., None])[:, None] * (1 - is_own)
        if not is_discrete:
            inputs = inputs + actions[:, None] * is_own
        rows, inputs = roster.rows(joint), _own_first(inputs).flatten(0, 1)
        return torch.stack([roster.by_agent(t(rows["members"], rows, inputs)) for t in self.teams])


def _own_first(actions: Tensor) -> Tensor:
    """`[batch, agent, other, size]` as `[batch, agent, -1]`, each beginning with its own.

    A network that several agents share then always finds that in one place.
    """
    turned = [actions[:, at].roll(-at, 1) for at in range(actions.shape[1])]
    return torch.stack(turned, 1).flatten(2)


@register_algorithm("MASAC")
class MASAC(CriticAlgorithm[MASACConfig, SoftTeam]):
    """SAC for several agents, discrete or continuous, with centralised critics."""

    config_class: ClassVar[Any] = MASACConfig

    def __init__(self, config: MASACConfig, policy: SoftTeam, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.alpha = Temperature(config, 0).to(device)
        self.alpha_optimizer = Optimizer(self.alpha, config, config.alpha_lr)

    @classmethod
    def make_policy(cls, config: MASACConfig, task: Task) -> SoftTeam:
        return SoftTeam(config, task)

    def make_critics(self) -> nn.Module:
        return TeamCritics(self.config, self.task)

    def with_noise(self, joint: Tree) -> dict[str, Tree]:
        blank = torch.empty(joint["action_masks"].shape, device=self.device)
        noise = -blank.exponential_().log() if self.policy.is_discrete else blank.normal_()
        return {"observations": joint, "noise": noise}

    @independent_samples
    def soft_values(self, policy: SoftTeam, critics: Any, data: Tree) -> tuple[Tensor, Tensor]:
        """`[batch, agent]`: Q plus the weighted entropy while all follow the policy, and that."""
        joint = data["observations"]
        parameters = policy(joint)
        if policy.is_discrete:
            logs = parameters.log_softmax(-1)
            with torch.no_grad():
                all_q = critics(joint, (logs + data["noise"]).argmax(-1)).amin(0)
            q, entropy = (logs.exp() * all_q).sum(-1), -(logs.exp() * logs).sum(-1)
        else:
            pairs = torch.stack(parameters.chunk(2, -1), -1)  # So that padding can be left out.
            actions, logs = squashed(pairs, data["noise"][..., None])
            q = critics(joint, actions[..., 0])[..., 0].amin(0)
            entropy = -(logs * joint["action_masks"]).sum(-1)
        return q + self.alpha() * entropy, entropy

    @independent_samples
    def next_values(self, observations: Tree) -> Any:
        values, _ = self.soft_values(
            self.policy, self.target_critics, self.with_noise(observations)
        )
        return values * ~observations["terminated"]

    def targets(self, data: Tree) -> Tensor:
        values = self.next_values(data["next_observations"])
        return torch.addcmul(data["rewards"], data["discounts"][:, None], values)

    @independent_samples
    def critic_loss(self, critics: Any, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        q, actions = critics(data["observations"], data["actions"]), data["actions"]
        if self.policy.is_discrete:
            q = q.gather(3, actions.expand(len(q), -1, -1)[..., None])
        present = data["observations"]["present"]
        errors = (q[..., 0] - data["targets"]) * present
        report = {
            "q_mean": (q.detach()[..., 0] * present).mean(),
            "errors": errors.detach().abs().mean((0, 2)),
        }
        return (data["weights"][:, None] * errors.square()).mean(), report

    def improve_actor(self, data: Tree) -> None:
        joint = data["observations"]
        entropies = self.actor_optimizer.step(self.actor_loss, self.with_noise(joint))
        assert entropies is not None
        if self.config.target_entropy == "auto":
            options = joint["action_masks"].sum(-1)[joint["present"]].float()
            auto = 0.5 * options.log() if self.policy.is_discrete else -options
            self.alpha.target = float(auto.mean())
        each = entropies.sum() / joint["present"].sum()
        self.alpha_optimizer.step(Temperature.loss, each[None])

    @independent_samples
    def actor_loss(self, policy: SoftTeam, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        values, entropy = self.soft_values(policy, self.critics, data)
        present = data["observations"]["present"]
        return -(values * present).mean(), {"errors": (entropy * present).sum(1)}
