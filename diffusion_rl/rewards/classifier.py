"""A classifier's opinion as a reward."""

from dataclasses import replace

from torch import Tensor

from diffusion_rl.config.messages import nearest
from diffusion_rl.config.rewards import ClassifierConfig
from diffusion_rl.errors import InputError
from diffusion_rl.models.vision import Preprocess, load_vision
from diffusion_rl.rewards.base import VisionReward


class Classifier(VisionReward):
    def __init__(self, config: ClassifierConfig) -> None:
        self.model = load_vision(config.model)
        if not self.model.labels:
            raise InputError(f"{config.model} is not a classifier")
        self.score = config.score
        self.classes = sorted({self._index(label) for label in config.labels})
        if config.image_size and isinstance(self.model.preprocess, Preprocess):
            self.model.preprocess = replace(self.model.preprocess, resize=[config.image_size], crop=config.image_size)

    def _index(self, label: str | int) -> int:
        """A label is an index, a class's whole name, or one of its comma-separated synonyms."""
        names = [name.lower() for name in self.model.labels]
        if isinstance(label, int):
            if label >= len(names):
                raise InputError(f"label {label}: {self.model.name} has only {len(names)} classes")
            return label
        found = [i for i, name in enumerate(names) if label.lower() in (name, *name.split(", "))]
        if len(found) > 1:
            choices = "; ".join(f"{i} ({names[i]})" for i in found)
            raise InputError(f'label "{label}" fits several classes; give an index: {choices}')
        if not found:
            hint = nearest(label, [synonym for name in names for synonym in name.split(", ")])
            raise InputError(f'{self.model.name} has no class "{label}"{hint}')
        return found[0]

    def with_gradient(self, images: Tensor, prompts: list[str]) -> Tensor:
        logits = self.model.forward(images).logits
        assert logits is not None
        log_probability = logits.log_softmax(1)[:, self.classes].logsumexp(1)
        return log_probability.exp() if self.score == "probability" else log_probability
