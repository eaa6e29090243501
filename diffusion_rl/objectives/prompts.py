"""The prompts of a trainer with rewards."""

from collections.abc import Sequence
from functools import cache, partial

from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.config.stage import Stage
from diffusion_rl.data.prompts import load_prompts
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import generator, permutation, randint
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel


class Prompts:
    """Where nothing needs prompts, there is one: the empty prompt."""

    def __init__(self, config: Stage, model: DiffusionModel, rewards: Sequence[RewardConfig]) -> None:
        self.seed = config.seed
        self.training = _load(config, model, rewards)
        self.evaluation = self.training
        if config.evaluate and config.evaluate.prompts:
            self.evaluation = config.evaluate.prompts
        model.with_embeddings(Inputs(self.training[:1]))  # refuses a model that prompts cannot drive
        model.expect_prompts(self.training)

    def draw(self, rollout: int, count: int) -> list[str]:
        """Random prompts for a rollout, the same in every process."""
        source = generator(self.seed, "prompts", rollout)
        return [self.training[randint(len(self.training), source)] for _ in range(count)]

    def in_turn(self, rollout: int, count: int) -> list[str]:
        """Like `draw`, but each prompt comes once before any comes again."""
        shuffled = cache(partial(permutation, len(self.training), self.seed, "prompts in turn"))
        places = (divmod(index, len(self.training)) for index in range(rollout * count, (rollout + 1) * count))
        return [self.training[shuffled(lap)[place]] for lap, place in places]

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
        return load_prompts(config.data)
    if "required" in uses:
        raise InputError('data: prompts are needed, such as {"type": "prompts", "source": "simple_animals"}')
    return [""]
