"""Denoising diffusion policy optimisation (Black et al. 2023), with optional groups and a step window."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby
from typing import Any

import torch
from torch import Tensor, nn

from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.trainer import DDPOConfig
from diffusion_rl.data.prompts import load_prompts
from diffusion_rl.errors import InputError
from diffusion_rl.functional import policy
from diffusion_rl.functional.randomness import generator, permutation, randint
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.weights import network_parameters, swapped
from diffusion_rl.parallel.processes import chunks
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.sampling import Sampler
from diffusion_rl.trainers.base import Trainer, Update
from diffusion_rl.trainers.rollout import Rollout, Trajectories

log = logging.getLogger(__name__)

# With no KL term in the loss, the extra forward pass that measures it is made on one update in so many.
_MEASURE_KL_EVERY = 10


@dataclass(frozen=True)
class Replay:
    """A micro-batch. Each state is the (sample, window step) pairs that share one network input."""

    states: Sequence[list[tuple[int, int]]]
    measure_kl: bool


class DDPOTrainer(Trainer):
    """Each process trains on the trajectories that it drew; only rewards are exchanged."""

    Settings = DDPOConfig
    settings: DDPOConfig
    rewards: Rewards

    def parameters(self) -> dict[str, nn.Parameter]:
        named = network_parameters(self.model, self.config.unet)
        self.trained = list(named.values())
        return named

    def prepare(self) -> None:
        self.prompts = self._load_prompts()
        self.model.complete(Inputs(self.prompts[:1]))  # refuses a model that prompts cannot drive
        self.model.cache_prompts = True
        self.sampler = Sampler(self.model, self.config.sample)
        self.rollout = Rollout(self.sampler, self.settings, self.config.seed)
        if not self.rollout.width:
            raise InputError(f"sample.steps = {self.config.sample.steps}: no step adds noise, so none can be trained")
        self.steps_trained = max(1, int(self.rollout.width * self.settings.timestep_fraction + 1e-9))
        self.reference = [parameter.detach().clone() for parameter in self.trained]
        self.rewards = Rewards(self.settings.rewards, self.model.device)
        self.rewards.try_out(self.model.size, self.prompts[0])

        batches = chunks(range(self.settings.samples_per_epoch), self.config.train.batch_size)
        self.own = [sample for batch in batches for sample in self.processes.shard(batch)]
        self.row_of = {sample: row for row, sample in enumerate(self.own)}
        self.gathered_order = self.processes.gather(torch.tensor(self.own)).argsort()
        self.history: dict[str, list[float]] = {}
        self.trajectories: Trajectories | None = None
        self.updates_left = 0

    def _load_prompts(self) -> list[str]:
        reads_prompts = self.model.text or any(reward.reads_prompts for reward in self.settings.rewards)
        if isinstance(self.config.data, PromptsConfig):
            if not reads_prompts:
                raise InputError("data has no effect, because neither the model nor a reward reads prompts")
            return load_prompts(self.config.data)
        if self.model.text or any(x.reads_prompts and ":" not in x.type for x in self.settings.rewards):
            raise InputError('data: prompts are needed, such as {"type": "prompts", "source": "simple_animals"}')
        return [""]

    def updates_per_epoch(self) -> int:
        return self.settings.samples_per_epoch // self.config.train.batch_size * self.settings.inner_epochs

    def samples_per_update(self) -> float:
        return self.config.train.batch_size / self.settings.inner_epochs

    def updates(self, step: int) -> Iterator[Update]:
        for current in count(step):
            epoch, index = divmod(current, self.updates_per_epoch())
            self.group_prompts = self._draw_prompts(epoch)
            metrics, histograms = self._roll_out(epoch) if index == 0 else ({}, {})
            self.updates_left = self.updates_per_epoch() - index - 1
            measure_kl = self.settings.kl_weight > 0 or current % _MEASURE_KL_EVERY == 0
            states = chunks(self._states(epoch, index), self.config.train.micro_batch_size)
            size = self.config.train.batch_size * self.steps_trained
            yield Update([Replay(part, measure_kl) for part in states], size, metrics, histograms)

    def _draw_prompts(self, epoch: int) -> list[str]:
        source = generator(self.config.seed, "prompts", epoch)
        groups = self.settings.samples_per_epoch // self.rollout.group_size
        return [self.prompts[randint(len(self.prompts), source)] for _ in range(groups)]

    def _prompts_of(self, samples: Sequence[int]) -> list[str]:
        return [self.group_prompts[sample // self.rollout.group_size] for sample in samples]

    def _roll_out(self, epoch: int) -> tuple[dict[str, float], dict[str, list[float]]]:
        self.trajectories, batch_size = None, self.config.sample.batch_size
        trajectories, done = self.rollout.empty(len(self.own)), 0
        groups = [list(group) for _, group in groupby(self.own, lambda sample: sample // self.rollout.group_size)]
        with self.rewards.scoring(self.processes) as scoring, torch.no_grad():
            for wave in chunks(groups, batch_size):
                if scoring.failed:
                    break
                samples = [sample for group in wave for sample in group]
                rows = slice(done, done := done + len(samples))
                finals = self.rollout.draw(epoch, samples, self.group_prompts, trajectories, rows)
                for x0, part in zip(finals.split(batch_size), chunks(samples, batch_size), strict=True):
                    scoring.submit(self.model.decode(x0), self._prompts_of(part))
            scores = scoring.gather()[self.gathered_order]
        self.trajectories, self.advantages = trajectories, self._advantages(scores)
        columns = dict(zip(self.rewards.names, scores.T, strict=True))
        total = scores @ self.rewards.weights
        metrics = {"epoch": epoch + 1, "reward/mean": float(total.mean()), "reward/std": float(total.std())}
        metrics |= {f"reward/{name}": float(column.mean()) for name, column in columns.items()}
        return metrics, {f"rewards/{name}": column.tolist() for name, column in columns.items()}

    def _advantages(self, scores: Tensor) -> Tensor:
        settings = self.settings
        rewards = (
            policy.standardize(scores.T, eps=0).T if settings.normalize_rewards else scores
        ) @ self.rewards.weights
        if settings.group_size:
            advantages = policy.group_advantages(rewards, settings.group_size)
        elif stats := settings.per_prompt_stats:
            advantages, self.history = policy.per_prompt_advantages(
                rewards, self.group_prompts, self.history, stats.buffer_size, stats.min_count
            )
        else:
            advantages = policy.standardize(rewards)
        if (rewards == rewards[0]).all() or not advantages.any():
            log.warning("the rewards that are compared are all equal, so this rollout teaches nothing")
            advantages = torch.zeros_like(rewards)
        return advantages.clamp(-settings.advantage_clip, settings.advantage_clip).float()

    def _states(self, epoch: int, index: int) -> list[list[tuple[int, int]]]:
        """This process's terms of an update, grouped by their network input."""
        seed, total, width = self.config.seed, self.settings.samples_per_epoch, self.rollout.width
        inner, part = divmod(index, total // self.config.train.batch_size)
        # Samples are drawn independently, so only later passes need a shuffle.
        order = permutation(total, seed, "replay", epoch, inner) if inner else range(total)
        states: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for sample in filter(self.row_of.__contains__, chunks(order, self.config.train.batch_size)[part]):
            offsets: Sequence[int] = range(width)
            if self.steps_trained < width:
                offsets = permutation(width, seed, "timesteps", epoch, inner, sample)[: self.steps_trained]
            for offset in offsets:
                owner = sample if offset else sample // self.rollout.group_size
                states.setdefault((offset, owner), []).append((sample, offset))
        return [states[key] for key in sorted(states)]

    def loss(self, batch: Replay) -> dict[str, Tensor]:
        assert self.trajectories is not None
        stored, device = self.trajectories, self.model.device
        samples, offsets = torch.tensor([term for state in batch.states for term in state]).T
        rows = torch.tensor([self.row_of[sample] for sample in samples.tolist()])
        sizes = torch.tensor([len(state) for state in batch.states])
        first, state_of = sizes.cumsum(0) - sizes, torch.repeat_interleave(sizes).to(device)

        x = stored.latents[rows[first], offsets[first]].to(device)
        at = stored.starts[rows[first]] + offsets[first]
        t, t_next = self.sampler.timesteps[at], self.sampler.timesteps[at + 1]
        guidance = self.sampler.guidance(Inputs(self._prompts_of(samples[first].tolist())))
        if batch.measure_kl:
            with torch.no_grad(), swapped(self.trained, self.reference):
                reference = self.sampler.step(x, t, t_next, guidance)
        step = self.sampler.step(x, t, t_next, guidance)

        log_prob = step[state_of].log_prob(stored.latents[rows, offsets + 1].to(device))
        log_ratio = log_prob - stored.log_probs[rows, offsets].to(device)
        deviation = log_ratio.expm1().abs()
        terms = {
            "loss": policy.clipped_policy_loss(
                log_ratio, self.advantages[samples].to(device), self.settings.clip_range
            ),
            "ratio_deviation": deviation,
            "clip_fraction": (deviation > self.settings.clip_range).float(),
        }
        if batch.measure_kl:
            terms["kl"] = step.kl(reference).index_select(0, state_of)
        if self.settings.kl_weight:
            terms["loss"] = terms["loss"] + self.settings.kl_weight * terms["kl"]
        return terms

    def held_out(self, count: int) -> Iterator[Inputs]:
        prompts = (self.config.evaluate and self.config.evaluate.prompts) or self.prompts
        order = permutation(len(prompts), self.config.seed, "held out")
        yield Inputs([prompts[order[index % len(order)]] for index in range(count)])

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"history": list(self.history.items())}
        if self.updates_left and self.trajectories:
            parts = vars(self.trajectories).items()
            state["trajectories"] = {name: self.processes.gather(part)[self.gathered_order] for name, part in parts}
            state |= {"advantages": self.advantages, "updates_left": self.updates_left}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = dict(state["history"])
        if "trajectories" in state:
            self.trajectories = Trajectories(**{name: part[self.own] for name, part in state["trajectories"].items()})
            self.advantages, self.updates_left = state["advantages"], state["updates_left"]
