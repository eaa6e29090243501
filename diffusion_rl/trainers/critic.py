"""Learning from few scores, through a critic.

The critic is a ridge regression of all scores so far on the starting model's own features, so any reward gets a
gradient. The model is regressed on what the starting model makes of an input that is shifted along that gradient.
Each round draws a few pictures from the averaged weights, has them scored, refits the critic and takes a few updates.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from torch import Generator, Tensor

from diffusion_rl import redaction
from diffusion_rl.config.trainers import CriticConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.critic import (
    Critic,
    agreement,
    fit_critic,
    input_shift,
    pooled_features,
    spread_within_groups,
)
from diffusion_rl.functional.losses import distance, noised
from diffusion_rl.functional.randomness import generators_for, randint
from diffusion_rl.models.editing import prompt_key
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.sampler import conditioned, initial_noise, path
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.rewarded import RewardedTrainer

log = redaction.logger(__name__)

MOST_SCORES = 2048
_RECENT_LATENTS = 64
# Pictures in a row that share a prompt, so that there is something to compare among thousands of prompts.
_GROUP_SIZE = 4
# These are noise shares: sigma / (alpha + sigma).
_FEATURE_NOISE = 0.2
_LEAST_NOISE, _MOST_NOISE = 0.36, 0.9
_LONGEST_SHIFT = 0.35
# A model that misses its target by more than this share of the noise is being thrown about by its learning rate.
_WILD_ERROR = 0.2


@dataclass(frozen=True)
class Pool:
    """The latest scored pictures' features, and the latest drawn latents. It is on the CPU, and holds no graph."""

    features: list[Tensor]
    scores: Tensor
    prompts: list[str]
    latents: Tensor
    """[N, states, C, H, W]: the clean latent, after the sampler's noisy ones if the model takes few steps."""
    latent_prompts: list[str]

    @classmethod
    def empty(cls) -> "Pool":
        return cls([], torch.empty(0, dtype=torch.float64), [], torch.empty(0), [])

    def with_scores(self, features: list[Tensor], scores: Tensor, prompts: Sequence[str]) -> "Pool":
        """A score of NaN is one that the reward skipped."""
        rows = (~scores.isnan()).nonzero().flatten()
        earlier = self.features or [block[:0] for block in features]
        return replace(
            self,
            features=[torch.cat([old, new[rows]])[-MOST_SCORES:] for old, new in zip(earlier, features, strict=True)],
            scores=torch.cat([self.scores, scores[rows]])[-MOST_SCORES:],
            prompts=[*self.prompts, *(prompts[row] for row in rows)][-MOST_SCORES:],
        )

    def with_latents(self, latents: Tensor, prompts: Sequence[str]) -> "Pool":
        joined = torch.cat([self.latents, latents])[-_RECENT_LATENTS:]
        return replace(self, latents=joined, latent_prompts=[*self.latent_prompts, *prompts][-_RECENT_LATENTS:])

    def renamed(self, rename: Callable[[str], str]) -> "Pool":
        prompts, latent_prompts = (list(map(rename, own)) for own in (self.prompts, self.latent_prompts))
        return replace(self, prompts=prompts, latent_prompts=latent_prompts)

    @cached_property
    def group_of(self) -> dict[str, int]:
        return {prompt: group for group, prompt in enumerate(dict.fromkeys(self.prompts))}

    @cached_property
    def groups(self) -> Tensor:
        return torch.tensor([self.group_of[prompt] for prompt in self.prompts], dtype=torch.long)

    @property
    def spread(self) -> float:
        return spread_within_groups(self.scores, self.groups)


@dataclass(frozen=True)
class Targets:
    """Noisy latents, and the clean ones that the model should see in them."""

    inputs: Inputs
    x: Tensor
    t: Tensor
    x0: Tensor
    start_x0: Tensor | None
    """The starting model's own estimate, if there is an anchor."""


class CriticTrainer(RewardedTrainer):
    Settings = CriticConfig
    may_skip_scores = True
    settings: CriticConfig
    critic: Critic | None = None

    def prepare(self) -> None:
        super().prepare()
        self.rewards.try_out(self.model.default_size, self.prompts.training[0])
        timesteps = self.model.schedule.training_timesteps()
        shares = self.model.schedule.noise_share(timesteps)
        self.feature_timestep = timesteps[(shares - _FEATURE_NOISE).abs().argmin()]
        self.timesteps = timesteps[(shares >= _LEAST_NOISE) & (shares <= _MOST_NOISE)]
        if not len(self.timesteps):
            raise InputError("the critic trains at middling noise levels, and this model's schedule has none")
        self.pool = Pool.empty()
        self.rollouts = self.scores_asked = 0
        self.unit = 0.0
        """The spread of the first scores, in which `strength` counts."""
        self.caution = 1.0
        guidance = self.model.family.guidance.scale(self.config.training_sample)
        is_guided = self.model.has_classifier_free_guidance and guidance > 1
        self.wild_error = _WILD_ERROR * (math.sqrt(guidance) if is_guided else 1)  # guidance magnifies any error
        self._errors: list[Tensor] = []

    def updates_per_epoch(self) -> int:
        return self.settings.updates_per_epoch

    def samples_per_update(self) -> float:
        return self.settings.samples_per_epoch / self.settings.updates_per_epoch

    def updates(self, step: int) -> Iterator[Update]:
        size = self.config.train.batch_size
        # Guidance doubles the rows of a pass, so a micro-batch has half as many.
        is_guided = self.model.has_classifier_free_guidance and not self.config.training_sample.is_unguided
        micro_batch_size = math.ceil(self.config.train.micro_batch_size / (2 if is_guided else 1))
        for current in count(step):
            metrics = {}
            if current % self.settings.updates_per_epoch == 0:
                if not self.gather_scores(current // self.settings.updates_per_epoch):
                    return
                metrics = self.refit()
            elif self.critic is None:
                self.refit()
            micro_batches = chunks(self.processes.shard(range(size)), micro_batch_size)
            yield Update(map(partial(self._targets, current), micro_batches), size, metrics)

    def gather_scores(self, round_number: int) -> bool:
        """Add the scores that this round needs to the pool. Returns False if there is to be no such round."""
        self._score_rollout()
        while self.scores_asked < self.settings.first_scores or not (self.unit or self.pool.spread):
            if self.scores_asked >= self.settings.first_scores:
                self.signal.check()
                log.info("all %d scores are alike so far, so more pictures are drawn", self.scores_asked)
            self._score_rollout()
        return True

    def _score_rollout(self) -> None:
        prompts = self.rollout_prompts(self.rollouts)
        own = []
        with self.rewards.scoring(self.processes, self.showcase) as scoring:
            for rows in chunks(self.processes.shard(range(len(prompts))), self.config.sample.batch_size):
                own.append(self.draw(self.rollouts, rows, prompts))
                with torch.no_grad():
                    scoring.submit(self.model.decode(own[-1][:, -1]), [prompts[row] for row in rows])
            scores = scoring.gather() @ self.rewards.weights
        latents = torch.cat(
            [part for parts in self.processes.gather_objects([part.cpu() for part in own]) for part in parts]
        )
        self.pool = self.pool.with_latents(latents, prompts)
        self.add_scores(latents[:, -1], scores, prompts)
        self.rollouts += 1

    def rollout_prompts(self, rollout: int) -> list[str]:
        size = self.settings.samples_per_epoch
        chosen = self.prompts.in_turn(rollout, math.ceil(size / _GROUP_SIZE))
        return [prompt for prompt in chosen for _ in range(_GROUP_SIZE)][:size]

    @torch.no_grad()
    def draw(self, rollout: int, rows: Sequence[int], prompts: list[str]) -> Tensor:
        """The latents of these rows of a rollout, as the pool keeps them."""
        inputs = Inputs([prompts[row] for row in rows])
        generators = generators_for(rows, self.config.seed, "sample", rollout)
        guided = self.guide(inputs)
        states = [initial_noise(self.model, inputs, generators)]
        with self.average.active() if self.average else nullcontext():
            for step in range(self.sampler.steps):
                states.append(self.sampler.follow(guided, states[-1], [path(step, step + 1)] * len(rows), generators))
        return torch.stack(states if self.model.few_steps else states[-1:], dim=1)

    @torch.no_grad()
    def add_scores(self, latents: Tensor, scores: Tensor, prompts: list[str]) -> None:
        """Every process gives the same arguments, and finds the features of its share."""
        own = []
        for rows in chunks(self.processes.shard(range(len(latents))), self.config.sample.batch_size):
            generators = generators_for([self.scores_asked + row for row in rows], self.config.seed, "features")
            inputs = Inputs([prompts[row] for row in rows])
            with self.start.active():
                blocks = self._features(latents[list(rows)].to(self.model.device), inputs, generators)
            own.append([block.cpu() for block in blocks])
        parts = [part for parts in self.processes.gather_objects(own) for part in parts]
        self.pool = self.pool.with_scores([torch.cat(blocks) for blocks in zip(*parts, strict=True)], scores, prompts)
        self.scores_asked += len(scores)
        self.signal.note(len(scores), differ=self.pool.spread > 0)

    def _features(self, x0: Tensor, inputs: Inputs, generators: Sequence[Generator]) -> list[Tensor]:
        t = self.feature_timestep.to(x0.device).expand(len(x0))
        x = noised(self.model.schedule, x0, t, generators).x
        condition = conditioned(self.model, self.config.training_sample, inputs).positive
        return pooled_features(x0, self.model.feature_maps(x, t, condition))

    def refit(self) -> dict[str, float]:
        """Fit the critic to the pool, and return what to log."""
        pool = self.pool
        self.unit = self.unit or pool.spread
        self.critic = fit_critic(pool.features, pool.scores, pool.groups)
        return {
            "reward/mean": float(pool.scores[-self.settings.samples_per_epoch :].mean()),
            "critic/scores": self.scores_asked,
            "critic/r2": self.critic.r_squared,
            "critic/agreement": agreement(self.critic.predictions, pool.scores, pool.groups),
        }

    @torch.no_grad()
    def _targets(self, update: int, rows: Sequence[int]) -> Targets:
        pool, schedule, device = self.pool, self.model.schedule, self.model.device
        generators = generators_for(rows, self.config.seed, "critic", update)
        chosen = [randint(len(pool.latents), rng) for rng in generators]
        inputs = Inputs([pool.latent_prompts[index] for index in chosen])
        x, t = self._noisy(pool.latents[chosen].to(device), generators)

        estimate, _ = schedule.clipped(*self._split(inputs, x, t), x, t)
        alpha, sigma = schedule.coefficients(t)
        with self.start.active():
            gradient = self.settings.strength / self.unit * self._critics_gradient(estimate, inputs, generators)
            target, _ = self._split(inputs, x + sigma * input_shift(gradient, alpha, sigma, _LONGEST_SHIFT), t)
            start_x0 = self._split(inputs, x, t)[0] if self.anchor else None
        return Targets(inputs, x, t, target, start_x0)

    def _noisy(self, latents: Tensor, generators: Sequence[Generator]) -> tuple[Tensor, Tensor]:
        """An input and its timestep for each row. A few-step model is trained only where its sampler has been."""
        if self.model.few_steps:
            positions = [randint(self.sampler.steps, rng) for rng in generators]
            return latents[range(len(latents)), positions], self.sampler.times(positions, latents.device)
        t = self.timesteps[[randint(len(self.timesteps), rng) for rng in generators]].to(latents.device)
        return noised(self.model.schedule, latents[:, -1], t, generators).x, t

    def _split(self, inputs: Inputs, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The clean latent and the noise that the guided model sees in `x`."""
        return self.model.schedule.split(self.guide(inputs)(x, t)[:, : x.shape[1]], x, t)

    @torch.enable_grad()
    def _critics_gradient(self, x0: Tensor, inputs: Inputs, generators: Sequence[Generator]) -> Tensor:
        assert self.critic
        weights = torch.stack([self.critic.weights(self.pool.group_of.get(prompt)) for prompt in inputs.prompts])
        x0 = x0.detach().requires_grad_()
        features = torch.cat(self._features(x0, inputs, generators), dim=1)
        (gradient,) = torch.autograd.grad((features * weights.to(features)).sum(), x0)
        return gradient

    def loss(self, batch: Targets) -> dict[str, Tensor]:
        x0, _ = self._split(batch.inputs, batch.x, batch.t)
        alpha, sigma = (values.flatten() for values in self.model.schedule.coefficients(batch.t))
        loss = distance(x0, batch.x0, "l2") / sigma**2
        error = alpha * loss.detach().sqrt()
        self._errors.append(error)
        terms = {"loss": loss, "critic/error": error}
        if self.anchor and batch.start_x0 is not None:
            return self.anchor.added_to(terms, batch.start_x0, x0)
        return terms

    def lr_factor(self) -> float:
        return self.caution

    def end_update(self, step: int) -> None:
        error = float(self.processes.gather(torch.cat(self._errors or [torch.empty(0)])).mean())
        self._errors = []
        if error > self.wild_error:
            self.caution /= 2
            log.warning("at step %d the loss has grown, so the learning rate is halved; train.lr is too high", step)

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        state = self.state_dict()  # a pool never changes, so nothing is copied
        return lambda: state

    def state_dict(self) -> dict[str, Any]:
        saved = self.pool.renamed(prompt_key)
        pool = {part.name: getattr(saved, part.name) for part in fields(Pool)}
        counts = {"rollouts": self.rollouts, "scores_asked": self.scores_asked}
        return super().state_dict() | counts | {"pool": pool, "unit": self.unit, "caution": self.caution}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.pool = Pool(**state["pool"]).renamed(self.prompts.with_key)
        self.rollouts, self.scores_asked = state["rollouts"], state["scores_asked"]
        self.unit, self.caution = state["unit"], state["caution"]
