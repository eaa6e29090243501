"""What all trainers with rewards share: their prompts, their rewards and the anchor."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import cycle
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from diffusion_rl import redaction
from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.rewards import RatingsConfig, RewardConfig
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.trainers import RewardedSettings
from diffusion_rl.data.prompts import check_prompt_files, load_prompts
from diffusion_rl.errors import InputError, RewardError
from diffusion_rl.functional.losses import distance
from diffusion_rl.functional.randomness import generator, permutation, randint
from diffusion_rl.io.files import hash_texts
from diffusion_rl.models.editing import fields_of, prompt_key, source_of, with_source
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import GuidedModel, Predictor, Sampler, guide
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.models.weights.trainable import WeightCopy, network_parameters
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.rewards.showcase import Showcase
from diffusion_rl.trainers.base import Trainer

log = redaction.logger(__name__)


_PATIENT_ROLLOUTS, _PATIENT_SCORES = 20, 512
GROUP_SIZE = 4


class Prompts:
    """The prompts to train on and to evaluate with. Where nothing needs any, there is one: the empty prompt."""

    def __init__(self, config: Stage, model: DiffusionModel, rewards: Sequence[RewardConfig]) -> None:
        self.seed = config.seed
        self.training = _load(config, model, rewards)
        self.evaluation = self.training
        if config.evaluate and config.evaluate.prompts:
            self.evaluation = list(map(with_source, config.evaluate.prompts, cycle(map(source_of, self.training))))
        self._by_key = {prompt_key(prompt): prompt for prompt in self.training}
        model.with_embeddings(Inputs(self.training[:1]))  # refuses a model that prompts cannot drive
        model.expect_prompts(self.training)

    def draw(self, rollout: int, count: int) -> list[str]:
        """Random prompts for a rollout, the same in every process."""
        rng = generator(self.seed, "prompts", rollout)
        return [self.training[randint(len(self.training), rng)] for _ in range(count)]

    def in_turn(self, rollout: int, count: int) -> list[str]:
        """Like `draw`, but each prompt comes once before any comes again."""
        shuffled = cache(partial(permutation, len(self.training), self.seed, "prompts in turn"))
        places = (divmod(index, len(self.training)) for index in range(rollout * count, (rollout + 1) * count))
        return [self.training[shuffled(lap)[place]] for lap, place in places]

    def in_groups(self, rollout: int, count: int) -> list[str]:
        """Like `in_turn`, with each prompt a few times in a row, so that its pictures can be compared."""
        chosen = self.in_turn(rollout, math.ceil(count / GROUP_SIZE))
        return [prompt for prompt in chosen for _ in range(GROUP_SIZE)][:count]

    def with_key(self, key: str) -> str:
        """The prompt that was saved under this `prompt_key`, with its fields and its source."""
        return self._by_key.get(key, key)

    def some(self, prompts: Sequence[str], count: int, purpose: str) -> list[str]:
        """At most `count` different ones of `prompts`, chosen at random and kept in their order."""
        different = list(dict.fromkeys(prompts))
        return [different[index] for index in sorted(permutation(len(different), self.seed, purpose)[:count])]

    def held_out(self, count: int) -> Inputs:
        order = permutation(len(self.evaluation), self.seed, "held out")
        return Inputs([self.evaluation[order[index % len(order)]] for index in range(count)])


def _load(config: Stage, model: DiffusionModel, rewards: Sequence[RewardConfig]) -> list[str]:
    uses = {reward.prompts for reward in rewards}
    if model.reads_text:
        uses.add("required")
    if isinstance(config.data, PromptsConfig):
        if uses == {"ignored"}:
            raise InputError("data has no effect, because neither the model nor a reward reads prompts")
        prompts = load_prompts(config.data, model)
        if model.edits and not all(map(source_of, prompts)):
            raise InputError('data: this model edits, so data.source must be a table of "prompt" and "source" columns')
        log.info('prompts: %d, starting with "%.100s"', len(prompts), prompts[0])
        return prompts
    if "required" in uses and not config.page:  # on which they are typed
        raise InputError('data: prompts are needed, such as {"type": "prompts", "source": "simple_animals"}')
    return [""]


class AnchorPoint(NamedTuple):
    """Noisy samples on the model's own trajectories, and what the starting model makes of them."""

    x: Tensor
    positions: list[int]
    reference_x0: Tensor


class Anchor:
    """MSE between the current and the starting model's x0 predictions."""

    def __init__(self, start: WeightCopy, sampler: Sampler, weight: float) -> None:
        self.weight = weight
        self.sampler = sampler
        self.start = start

    @torch.no_grad()
    def at(self, predict: Predictor, x: Tensor, positions: list[int]) -> AnchorPoint:
        with self.start.active():
            return AnchorPoint(x, positions, self.sampler.estimate(predict, x, positions))

    def added_to(self, terms: dict[str, Tensor], reference_x0: Tensor, x0: Tensor) -> dict[str, Tensor]:
        """Add weight x mean((x0 - reference x0)^2) to the loss, where `x0` is the trained model's estimate."""
        squared = distance(x0, reference_x0, "l2")
        return terms | {"loss": terms["loss"] + self.weight * squared, "anchor": squared}


class Signal:
    """Ends a run whose rewards have never told two pictures apart. A reward that is rarely given gets a fair chance."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.was_seen = False
        self.rollouts = self.scores = self.skipped = 0

    def note(self, scores: int, differ: bool, skipped: int = 0) -> None:
        self.skipped += skipped
        self.rollouts += 1
        self.scores += scores
        self.was_seen |= differ

    def check(self, is_last_chance: bool = False) -> None:
        has_had_its_chance = self.rollouts >= _PATIENT_ROLLOUTS and self.scores >= _PATIENT_SCORES
        if self.was_seen or not (has_had_its_chance or is_last_chance):
            return
        fault = "gave the same score to all pictures that were compared"
        if 2 * self.skipped > self.scores:
            fault = f"returned None {self.skipped} times, and never told two pictures apart"
        raise RewardError(
            f"the reward {' + '.join(self.names)} {fault}, in {self.rollouts} rollouts with {self.scores} pictures, "
            "so there is nothing to learn. Check that it works, with `diffusion-rl evaluate --fake FOLDER --reward "
            "...`, or ask for something less rare"
        )


class RewardedTrainer(Trainer):
    """Trains the denoiser on its own images of some prompts."""

    may_skip_scores: ClassVar[bool] = False

    settings: RewardedSettings
    rewards: Rewards
    """Those that need no person."""
    prompts: Prompts
    sampler: Sampler
    anchor: Anchor | None = None
    start: WeightCopy
    """The weights before the first update."""

    def check_new_run(self) -> None:
        if isinstance(self.config.data, PromptsConfig):
            check_prompt_files(self.config.data, self.model)

    def parameters(self) -> dict[str, nn.Parameter]:
        return network_parameters(self.model, self.config.unet)

    def prepare(self) -> None:
        settings, config, model = self.settings, self.config, self.model
        self.prompts = Prompts(config, model, settings.rewards)
        self.sampler = Sampler(model.schedule, config.training_sample)
        automatic = [reward for reward in settings.rewards if not isinstance(reward, RatingsConfig)]
        self.rewards = Rewards(automatic, model.device, self.may_skip_scores, settings.learns_from_rewards_alone)
        self.rewards.check_prompts([*self.prompts.training, *self.prompts.evaluation])
        self.showcase = Showcase()
        self.signal = Signal([reward.label for reward in settings.rewards])
        self.start = WeightCopy(trained_weights(model), offload=not settings.needs_start_in_updates)
        if settings.drift_budget or settings.anchor_weight:
            self.anchor = Anchor(self.start, self.sampler, settings.anchor_weight)

    def guide(self, inputs: Inputs) -> GuidedModel:
        """The model as rollouts guide it."""
        return guide(self.model, self.config.training_sample, inputs, cache=True)

    def fingerprints(self) -> dict[str, str]:
        fields = [json.dumps(fields_of(prompt), sort_keys=True) for prompt in self.prompts.training]
        rewards = zip(self.rewards.names, self.rewards.rewards, strict=True)
        return {
            **{f"the pictures of the reward {name}": own.fingerprint for name, own in rewards if own.fingerprint},
            "the prompts": hash_texts(map(prompt_key, self.prompts.training)),
            "the prompts' fields": hash_texts(fields),
        }

    def check_result(self) -> None:
        self.signal.check(is_last_chance=True)

    def state_dict(self) -> dict[str, Any]:
        return {"has_had_signal": self.signal.was_seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.signal.was_seen = state["has_had_signal"]

    def held_out(self, count: int) -> Iterator[Inputs]:
        yield self.prompts.held_out(count)
