"""Learning from few scores: guide first, train last.

Rounds of pictures are drawn and scored, and each is guided by a critic that was fitted to those before it. No weight
changes meanwhile. Then the model is regressed on what the guided starting model sees in the scored pictures.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from diffusion_rl import redaction
from diffusion_rl.config.stage import as_json
from diffusion_rl.config.trainers import CriticConfig
from diffusion_rl.critic.features import Recipe
from diffusion_rl.critic.guide import Guide
from diffusion_rl.critic.imports import imports_of
from diffusion_rl.critic.pool import Picture, Pool, Taste
from diffusion_rl.critic.standing import ROUND_STRENGTH
from diffusion_rl.critic.steering import Steering
from diffusion_rl.critic.store import RATINGS, SCORED, Index, Rating, Round, Store, next_draw
from diffusion_rl.critic.strength import choose_strength
from diffusion_rl.errors import InputError, RewardError
from diffusion_rl.functional.batching import chunks, per_row
from diffusion_rl.functional.losses import distance, noised
from diffusion_rl.functional.randomness import generators_for, randint
from diffusion_rl.io.files import hash_texts
from diffusion_rl.io.images import encode, grid, to_pil, to_uint8
from diffusion_rl.models.editing import prompt_key
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.sampler import initial_noise, path
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.rewarded import RewardedTrainer

log = redaction.logger(__name__)

_TRAINED_SHARES = (0.4, 0.97)  # of noise
_LEAST_LOSS_WEIGHT = 0.03  # or a few-step model's first step, at pure noise, would have none


class _Role(NamedTuple):
    """What a picture does in training."""

    repeats: int
    pull_per_strength: float
    """It pulls the model towards itself by this share for each unit of strength, and at most fully."""


_NOT_LIKED, _LIKED = _Role(1, 0.0), _Role(4, 0.25)
_LIKED_EXAMPLE = _Role(16, 0.5)  # examples are few, and may show what the model never draws


@dataclass(frozen=True)
class Targets:
    """Noisy latents, and the clean ones that the model should see in them."""

    inputs: Inputs
    x: Tensor
    t: Tensor
    x0: Tensor
    start_x0: Tensor
    """The starting model's own estimate."""


class CriticTrainer(RewardedTrainer):
    Settings = CriticConfig
    may_skip_scores = True
    asks_before_training = True
    settings: CriticConfig
    chosen_strength: float | None = None
    stored_pool: dict[str, Any] | None = None
    """The features and scores that a checkpoint of format 2 holds in the place of pictures."""

    def check_new_run(self) -> None:
        super().check_new_run()
        source = self.settings.ratings and self.settings.ratings.source
        if source and not Path(source).exists():  # a resumed run has its own copy
            raise InputError(f"the ratings' source: {source} does not exist")

    def prepare(self) -> None:
        super().prepare()
        self.rewards.try_out(self.model.default_size, self.prompts.training[0])
        if self.settings.asks_a_person and self.model.edits:
            raise InputError("ratings does not apply to editing, because the page shows no source pictures")
        timesteps = self.model.schedule.training_timesteps()
        shares = self.model.schedule.noise_share(timesteps)
        self.timesteps = timesteps[(shares >= _TRAINED_SHARES[0]) & (shares <= _TRAINED_SHARES[1])]
        if not len(self.timesteps):
            raise InputError("the critic trains at middling noise levels, and this model's schedule has none")
        self.folder = Path(self.config.output_dir)
        self.imports = imports_of(self.settings, self.folder, self.model.default_size)
        self.scorer = hash_texts([json.dumps(as_json(self.config)["trainer"]["rewards"])])
        # Read once, because the page takes more ratings while the run trains.
        self.ratings = self._read(RATINGS)

    def _read(self, name: str) -> list[Round]:
        """The rounds in one of the run's folders, as the first process finds them."""

        def listed() -> list[tuple[int, str, str]]:
            return [
                (own.number, str(own.folder), own.index.model_dump_json()) for own in Store(self.folder / name).rounds
            ]

        found = self.processes.done_by_main(listed)
        return [Round(number, Path(folder), Index.model_validate_json(index)) for number, folder, index in found]

    def begin(self) -> None:
        self.ratings = self._read(RATINGS)  # a new run from an earlier step has been given that run's by now
        if self.processes.is_main:
            store = Store(self.folder / SCORED, self.writing)
            known = {saved.identity for saved in [*store.rounds, *self.ratings] if saved.ratings or saved.index.copies}
            for found in self.imports:
                if found.identity not in known:
                    store.add(found.round, found.pictures())
        named = {found.identity for found in self.imports}
        self.scored = [own for own in self._read(SCORED) if own.index.origin in (None, *named) or own.index.copies]

    def fingerprints(self) -> dict[str, str]:
        parts: dict[str, list[str]] = {}
        if ratings := self.settings.ratings:
            parts["the ratings"] = [saved.identity for saved in self.ratings]
            if not ratings.source:  # one that is named and gone has left its copy
                parts["the pictures of the ratings' source"] = []
        for found in self.imports:
            parts.setdefault(f"the pictures of {found.name}", []).append(found.identity)
        return super().fingerprints() | {name: hash_texts(identities) for name, identities in parts.items()}

    def updates_per_epoch(self) -> int:
        return self.settings.updates_per_epoch

    def new_pool(self, steering: Steering) -> Pool:
        return Pool(steering, self.rewards, self.settings.ratings.weight if self.settings.ratings else 1.0)

    def updates(self, step: int) -> Iterator[Update]:
        recipe = Recipe(**self.stored_pool["recipe"]) if self.stored_pool else Recipe()
        self.steering = Steering(self.model, self.start, self.config, self.processes, recipe)
        self.taste = taste = self._take_rounds()
        self.strength = self.settings.strength or self.chosen_strength or self._choose_strength()
        self._lottery = [own for own in taste.pictures for _ in range(self._role(own).repeats)]
        metrics = {
            "critic/scores": taste.scores,
            "critic/r2": taste.critic.fit.r_squared,
            "critic/agreement": taste.agreement,
            "critic/strength": self.strength,
        }
        size = self.config.train.batch_size
        # Guidance doubles the rows of a pass, so a micro-batch has half as many.
        is_guided = self.model.has_classifier_free_guidance and not self.config.training_sample.is_unguided
        micro_batch_size = math.ceil(self.config.train.micro_batch_size / (2 if is_guided else 1))
        for current in count(step):
            micro_batches = chunks(self.processes.shard(range(size)), micro_batch_size)
            yield Update(map(partial(self._targets, current), micro_batches), size, metrics)

    def _choose_strength(self) -> float:
        prompts = list(dict.fromkeys(picture.prompt for picture in self.taste.pictures))
        self.chosen_strength, reason = choose_strength(self.steering, self.taste, prompts)
        log.info("chose a strength of %g, because %s", self.chosen_strength, reason)
        return self.chosen_strength

    def _take_rounds(self) -> Taste:
        """Draw the rounds that the run's folder still lacks.

        A reward scores them. With none, they are drawn only to stand beside examples or a table, and to be trained on.
        """
        settings, pool = self.settings, self.new_pool(self.steering)
        planned = settings.planned_pictures
        asks = bool(self.rewards.names) and not settings.asks_a_person
        while True:
            rounds = [*self.scored, *self.ratings]
            pool.read(rounds, self.prompts.training, self.prompts.with_key, self._stored_pictures())
            taste = pool.fit()
            drawn = self._count_drawn(rounds, asks)
            draws = asks or not all(picture.is_drawn for picture in pool.pictures)
            if taste and (drawn >= planned or not draws):
                self.signal.was_seen = True
                return taste
            if taste is None and not (asks or (draws and drawn < planned)):
                raise RewardError("there is nothing to learn from: like some pictures of a prompt, and not all of them")
            if taste is None and asks and drawn >= settings.first_scores:
                self.signal.check()
                log.info("no two of the %d scores differ so far, so more pictures are drawn", drawn)
            self._draw_round(next_draw(rounds), taste if drawn >= settings.first_scores else None, asks)

    def _count_drawn(self, rounds: list[Round], asks: bool) -> int:
        """The pictures that the same rewards have scored, in any run. With no reward, all that a model drew."""
        if asks:
            counted = [saved for saved in rounds if saved.index.scorer == self.scorer]
        else:
            counted = [saved for saved in rounds if saved.index.origin is None]
        earlier = self.stored_pool["scores_asked"] if self.stored_pool else 0
        return earlier + sum(len(saved.ratings) for saved in counted)

    @torch.no_grad()
    def _draw_round(self, number: int, taste: Taste | None, asks: bool) -> None:
        number = max(number, self.stored_pool["rollouts"] if self.stored_pool else 0)
        prompts = self.prompts.in_groups(number, self.settings.samples_per_epoch)
        critic, strength = (taste.critic, ROUND_STRENGTH) if taste else (None, 0.0)
        own_images = [torch.empty(0, 3, *self.model.default_size, dtype=torch.uint8)]
        with self.rewards.scoring(self.processes, self.showcase) as scoring:
            for rows in chunks(self.processes.shard(range(len(prompts))), self.config.sample.batch_size):
                batch = [prompts[row] for row in rows]
                generators = generators_for(rows, self.config.seed, "sample", number)
                images = self.model.decode(self.steering.draw(batch, generators, critic, strength))
                if asks:
                    scoring.submit(images, batch)
                own_images.append(to_uint8(images).cpu())
            totals = scoring.gather() @ self.rewards.weights
        images = self.processes.gather(torch.cat(own_images))
        ratings = [Rating(prompt=prompt_key(prompt)) for prompt in prompts]
        index = Index(ratings=ratings, source="model", strength=strength, draw=number)
        if asks:
            self.signal.note(len(totals), differ=taste is not None, skipped=int(totals.isnan().sum()))
            index.source, index.scorer = "reward", self.scorer
            for rating, total in zip(ratings, totals.tolist(), strict=True):
                rating.score = None if math.isnan(total) else total
        if self.processes.is_main:
            Store(self.folder / SCORED, self.writing).add(index, [encode(image, "PNG") for image in to_pil(images)])
            self._show_round(images, totals, is_guided=taste is not None)
        self.scored.append(self._read(SCORED)[-1])

    def _show_round(self, images: Tensor, scores: Tensor, is_guided: bool) -> None:
        mean = f", with a mean score of {scores.nanmean():.4g}" if scores.isfinite().any() else ""
        if not is_guided:
            log.info("drew %d pictures of the starting model%s", len(images), mean)
            return
        file = self.folder / "samples/steered.png"
        with self.writing(file) as hidden:
            grid(images).save(hidden, "PNG")
        log.info("drew %d steered pictures%s: %s", len(images), mean, file)

    def _stored_pictures(self) -> list[Picture]:
        pool, with_key = self.stored_pool, self.prompts.with_key
        if pool is None:
            return []
        blocks = [block.unflatten(1, (-1, 4)) for block in pool["features"]]
        rows = zip(pool["prompts"], pool["scores"].tolist(), zip(*blocks, strict=True), strict=True)
        scored = [Picture(with_key(key), score, "reward", features=features) for key, score, features in rows]
        states = zip(pool["latent_prompts"], pool["latents"], strict=True)
        return [*scored, *(Picture(with_key(key), math.nan, "model", latent=own[-1]) for key, own in states)]

    @torch.no_grad()
    def _targets(self, update: int, rows: Sequence[int]) -> Targets:
        """(1 - pull) x the starting model's estimate + pull x the picture + the guide's push.

        The picture pulls from afar, and the guide sharpens. Only a liked picture pulls.
        """
        generators = generators_for(rows, self.config.seed, "critic", update)
        pictures = [self._lottery[randint(len(self._lottery), rng)] for rng in generators]
        inputs = Inputs([picture.prompt for picture in pictures])
        latents = torch.stack([own.latent for own in pictures if own.latent is not None]).to(self.model.device)
        with self.start.active():
            guide = self.steering.guide(inputs.prompts, self.taste.critic, self.strength)
            if self.model.few_steps:  # which a regression on freshly noised pictures would blur
                x, t = self._own_states(guide, inputs, generators)
                pulls = [0.0] * len(pictures)
            else:
                t = self.timesteps[[randint(len(self.timesteps), rng) for rng in generators]].to(latents.device)
                x = noised(self.model.schedule, latents, t, generators).x
                pulls = [min(1.0, self.strength * self._role(own).pull_per_strength) for own in pictures]
            output, change = guide.pushed(x, t)
        estimate, _ = self.model.schedule.split(output[:, : x.shape[1]], x, t)
        pulled = torch.lerp(estimate, latents.to(estimate), per_row(torch.tensor(pulls).to(estimate), x))
        return Targets(inputs, x, t, pulled + change, estimate)

    def _role(self, picture: Picture) -> _Role:
        if picture not in self.taste.liked:
            return _NOT_LIKED
        return _LIKED_EXAMPLE if picture.source == "examples" else _LIKED

    def _own_states(self, guide: Guide, inputs: Inputs, generators: Sequence[Generator]) -> tuple[Tensor, Tensor]:
        """For each row, a random state on the guided sampler's way, and its timestep."""
        sampler = self.steering.sampler
        positions = [randint(sampler.steps, rng) for rng in generators]
        noise = initial_noise(self.model, inputs, generators)
        x = sampler.follow(guide, noise, [path(0, position) for position in positions], generators)
        return x, sampler.times(positions, x.device)

    def loss(self, batch: Targets) -> dict[str, Tensor]:
        """mean((estimate - target)^2) alpha / sigma"""
        schedule, x, t = self.model.schedule, batch.x, batch.t
        x0, _ = schedule.split(self.guide(batch.inputs)(x, t)[:, : x.shape[1]], x, t)
        weights = schedule.snr(t).sqrt().clamp(min=_LEAST_LOSS_WEIGHT)
        terms = {"loss": weights * distance(x0, batch.x0, "l2")}
        return self.anchor.added_to(terms, batch.start_x0, x0) if self.anchor else terms

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        state = self.state_dict()  # a stored pool never changes, so nothing is copied
        return lambda: state

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"chosen_strength": self.chosen_strength, "stored_pool": self.stored_pool}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.chosen_strength, self.stored_pool = state["chosen_strength"], state["stored_pool"]
