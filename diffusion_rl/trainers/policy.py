"""What the trainers that learn from rollouts' advantages share."""

from collections.abc import Callable
from typing import Any

from diffusion_rl.config.trainers.policy import PolicySettings
from diffusion_rl.objectives.rollouts import Rollouts
from diffusion_rl.trainers.rewarded import RewardedTrainer


class PolicyTrainer(RewardedTrainer):
    settings: PolicySettings
    rollouts: Rollouts

    def prepare(self) -> None:
        super().prepare()
        self.rewards.try_out(self.model.default_size, self.prompts.training[0])
        self.rollouts = Rollouts(self.settings, self.config, self.model, self.prompts, self.rewards, self.processes)

    def updates_per_epoch(self) -> int:
        return self.rollouts.updates_per_epoch

    def samples_per_update(self) -> float:
        return self.config.train.batch_size / self.settings.inner_epochs

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        others = super().state_dict()
        rollouts = self.rollouts.freeze_state()
        return lambda: others | rollouts()

    def state_dict(self) -> dict[str, Any]:
        return self.freeze_state()()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rollouts.load_state_dict(state)
