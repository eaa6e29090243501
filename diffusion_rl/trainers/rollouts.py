"""What the trainers that learn from advantages share: groups, scoring, and what each update trains on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.trainers import PolicySettings
from diffusion_rl.functional import policy
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import permutation
from diffusion_rl.io.messages import Counter
from diffusion_rl.models.editing import prompt_key
from diffusion_rl.trainers.rewarded import RewardedTrainer

log = redaction.logger(__name__)


class Advantages:
    """Rewards standardised within each group, by each prompt's recent rewards, or over the whole rollout."""

    def __init__(self, settings: PolicySettings) -> None:
        self.settings = settings
        self.weights = torch.tensor([reward.weight for reward in settings.rewards], dtype=torch.float64)
        self.history: dict[str, list[float]] = {}

    def __call__(self, scores: Tensor, prompts: Sequence[str]) -> Tensor:
        """[N] advantages for `scores` [N, rewards]. The prompts' histories take them in."""
        if self.settings.normalize_rewards == "group":
            scores = policy.standardize(scores.T.unflatten(1, (-1, self.settings.group_size)), eps=0).flatten(1).T
        elif self.settings.normalize_rewards:
            scores = policy.standardize(scores.T, eps=0).T
        rewards = scores @ self.weights
        advantages = self._standardized(rewards, prompts)
        if (rewards == rewards[0]).all() or not advantages.any():
            advantages = torch.zeros_like(rewards)
        return advantages.clamp(-self.settings.advantage_clip, self.settings.advantage_clip).float()

    def _standardized(self, rewards: Tensor, prompts: Sequence[str]) -> Tensor:
        if self.settings.group_size and self.settings.advantage_scale == "rollout":
            return policy.centered_group_advantages(rewards, self.settings.group_size)
        if self.settings.group_size and self.settings.advantage_scale == "rank":
            return policy.rank_advantages(rewards, self.settings.group_size)
        if self.settings.group_size:
            return policy.group_advantages(rewards, self.settings.group_size)
        if stats := self.settings.per_prompt_stats:
            advantages, self.history = policy.per_prompt_advantages(
                rewards, prompts, self.history, stats.buffer_size, stats.min_count
            )
            return advantages
        return policy.standardize(rewards)


class Group(NamedTuple):
    """This process's samples of one group. Groups and samples are numbered over the whole rollout."""

    number: int
    prompt: str
    samples: list[int]


class Drawn(NamedTuple):
    """The finished samples of some groups, and what the trainer keeps of each, batch-first and on the CPU."""

    x0: Tensor
    kept: dict[str, Tensor]


Draw = Callable[[int, Sequence[Group]], Drawn]
"""Draws some groups of an epoch."""


@dataclass(frozen=True)
class Experience:
    """One rollout. Prompts and advantages are those of all samples; `kept` has this process's own."""

    prompts: list[str]
    advantages: Tensor
    kept: dict[int, dict[str, Tensor]]


@dataclass(frozen=True)
class RolloutBatch:
    """This process's samples of one update. The first batch of a rollout carries its metrics."""

    experience: Experience
    samples: list[int]
    epoch: int
    inner_epoch: int
    metrics: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, list[float]] = field(default_factory=dict)


class Rollouts:
    """Draws and scores an epoch's samples, and deals them out to its updates.

    Each process trains on the samples that it drew, so only rewards are exchanged.
    """

    def __init__(self, settings: PolicySettings, trainer: RewardedTrainer) -> None:
        self.settings = settings
        self.trainer = trainer
        self.config = config = trainer.config
        self.rewards = trainer.rewards
        self.processes = processes = trainer.processes
        self.advantages = Advantages(settings)
        self.group_size = settings.group_size or 1
        self.batches_per_pass = settings.samples_per_epoch // config.train.batch_size
        self.updates_per_epoch = self.batches_per_pass * settings.inner_epochs

        batches = chunks(range(settings.samples_per_epoch), config.train.batch_size)
        self.own_samples = [sample for batch in batches for sample in processes.shard(batch)]
        self._sample_order = processes.gather(torch.tensor(self.own_samples)).argsort()
        # What is left of the latest rollout.
        self._kept: dict[int, dict[str, Tensor]] = {}
        self._advantages = torch.empty(0)
        self._updates_left = 0

    def batches(self, step: int, draw: Draw) -> Iterator[RolloutBatch]:
        """The batches of the updates that follow the first `step`. Each epoch starts with a rollout."""
        for current in count(step):
            epoch, index = divmod(current, self.updates_per_epoch)
            prompts = self._prompts(epoch)
            metrics: dict[str, float] = {}
            histograms: dict[str, list[float]] = {}
            if index == 0:
                self.trainer.signal.check()
                scores = self._roll_out(epoch, prompts, draw)
                self._advantages = self.advantages(scores, prompts)
                self.trainer.signal.note(len(scores), differ=bool(self._advantages.any()))
                if epoch == 0 and not self._advantages.any():
                    log.info("the scores are all alike so far, so there is nothing to learn yet")
                metrics, histograms = self._summary(epoch, scores)
            self._updates_left = self.updates_per_epoch - index - 1
            inner_epoch, batch = divmod(index, self.batches_per_pass)
            samples = self._samples(epoch, inner_epoch, batch)
            experience = Experience(prompts, self._advantages, self._kept)
            yield RolloutBatch(experience, samples, epoch, inner_epoch, metrics, histograms)

    def _prompts(self, epoch: int) -> list[str]:
        groups = self.settings.samples_per_epoch // self.group_size
        prompts = self.trainer.prompts
        draw = prompts.in_turn if self.settings.takes_prompts_in_turn else prompts.draw
        return [prompt for prompt in draw(epoch, groups) for _ in range(self.group_size)]

    def _samples(self, epoch: int, inner_epoch: int, batch: int) -> list[int]:
        order: Sequence[int] = range(self.settings.samples_per_epoch)
        if inner_epoch > 0:  # samples are drawn independently, so the first pass needs no shuffle
            order = permutation(len(order), self.config.seed, "replay", epoch, inner_epoch)
        return [sample for sample in chunks(order, self.config.train.batch_size)[batch] if sample in self._kept]

    @torch.no_grad()
    def _roll_out(self, epoch: int, prompts: list[str], draw: Draw) -> Tensor:
        """Draw and score this process's samples, and return the scores [N, rewards] of all."""
        self._kept.clear()
        batch_size = self.config.sample.batch_size
        groups = [
            Group(number, prompts[number * self.group_size], list(samples))
            for number, samples in groupby(self.own_samples, lambda sample: sample // self.group_size)
        ]
        counter = Counter(f"rollout {epoch + 1}, images of this process", len(self.own_samples))
        with self.rewards.scoring(self.processes, self.trainer.showcase) as scoring:
            for wave in chunks(groups, batch_size):
                if scoring.failed:
                    break
                samples = [sample for group in wave for sample in group.samples]
                drawn = draw(epoch, wave)
                for row, sample in enumerate(samples):
                    self._kept[sample] = {name: values[row] for name, values in drawn.kept.items()}
                for x0, part in zip(drawn.x0.split(batch_size), chunks(samples, batch_size), strict=True):
                    scoring.submit(self.trainer.model.decode(x0), [prompts[sample] for sample in part])
                counter.add(len(samples))
            return scoring.gather()[self._sample_order]

    def _summary(self, epoch: int, scores: Tensor) -> tuple[dict[str, float], dict[str, list[float]]]:
        total = scores @ self.rewards.weights
        metrics = {"epoch": epoch + 1, "reward/mean": float(total.mean()), "reward/std": float(total.std())}
        histograms = {}
        for name, column in zip(self.rewards.names, scores.T, strict=True):
            metrics[f"reward/{name}"] = float(column.mean())
            histograms[f"rewards/{name}"] = column.tolist()
        return metrics, histograms

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        # Nothing is copied: while updates are left, no rollout replaces the samples that they need.
        return partial(self._state_dict, self.advantages.history, self._updates_left)

    def _state_dict(self, history: dict[str, list[float]], updates_left: int) -> dict[str, Any]:
        """Unfinished rollouts are saved in sample order, so that any number of processes can go on with them."""
        state: dict[str, Any] = {"history": [(prompt_key(prompt), past) for prompt, past in history.items()]}
        if updates_left:
            state["trajectories"] = {}
            for name in self._kept[self.own_samples[0]]:
                own = torch.stack([self._kept[sample][name] for sample in self.own_samples])
                state["trajectories"][name] = self.processes.gather(own)[self._sample_order]
            state |= {"advantages": self._advantages, "updates_left": updates_left}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.advantages.history = {self.trainer.prompts.with_key(key): past for key, past in state["history"]}
        if "trajectories" in state:
            for sample in self.own_samples:
                self._kept[sample] = {name: values[sample].clone() for name, values in state["trajectories"].items()}
            self._advantages = state["advantages"]
            self._updates_left = state["updates_left"]


class PolicyTrainer(RewardedTrainer):
    """A trainer that learns from the advantages of rollouts."""

    settings: PolicySettings
    rollouts: Rollouts

    def prepare(self) -> None:
        super().prepare()
        self.rewards.try_out(self.model.default_size, self.prompts.training[0])
        self.rewards.normalized = self.settings.normalize_rewards
        self.rollouts = Rollouts(self.settings, self)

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
