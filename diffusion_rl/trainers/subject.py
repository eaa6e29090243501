"""Teaching one subject or style under a word: its captions, and the anchor that keeps other prompts as they were."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Generator, Tensor

from diffusion_rl import redaction
from diffusion_rl.config.trainer_kinds import SubjectConfig
from diffusion_rl.data.examples import Example
from diffusion_rl.data.subject import near_prompts, wide_prompts, with_word
from diffusion_rl.functional.losses import distance, noised
from diffusion_rl.functional.randomness import randint
from diffusion_rl.io.files import atomic
from diffusion_rl.io.text import clean_line, read_text
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.rewards.captioners import load_vlm
from diffusion_rl.trainers.images import EncodedImages, FixedTimesteps

log = redaction.logger(__name__)

_QUESTIONS = {
    False: "Describe this picture in one short sentence.",
    True: "Describe what this picture shows in one short sentence, and say nothing of its style.",
}


class WrittenCaptions:
    """For the pictures that have none of their own. They lie in the run's folder, where edits to them are kept."""

    def __init__(self, subject: SubjectConfig, examples: Sequence[Example], pictures: str, run: str) -> None:
        self.subject = subject
        self.uncaptioned = [example for example in examples if not example.caption]
        self.files = {own.name: Path(run, "captions", _relative(own.name, pictures) + ".txt") for own in self.uncaptioned}

    def read(self) -> dict[str, str]:
        present = {name: file for name, file in self.files.items() if file.is_file()}
        return {name: clean_line(read_text(file), str(file)) for name, file in present.items()}

    def write_missing(self, device: torch.device) -> None:
        subject, known = self.subject, self.read()
        # A captioner that is asked for later replaces the plain captions, and no edited one.
        replaced = (None, subject.prompt) if subject.captioner else (None,)
        missing = [example for example in self.uncaptioned if known.get(example.name) in replaced]
        captioner = load_vlm(subject.captioner) if subject.captioner and missing else None
        if captioner:
            log.info("describing %d pictures", len(missing))
            captioner.to(device)
        for example in missing:
            assert example.pixels is not None
            answer = captioner([Image.fromarray(example.pixels)], [_QUESTIONS[subject.style]])[0] if captioner else ""
            first_sentence = clean_line(answer, example.name).partition(". ")[0].rstrip(".")
            with atomic(self.files[example.name], durable=False) as partial:
                partial.write_text(with_word(first_sentence, subject) + "\n", encoding="utf-8")
        if missing:
            log.info("Captions, which you may edit: %s", self.files[missing[0].name].parent)


def _relative(name: str, folder: str) -> str:
    return Path(name).relative_to(folder).as_posix() if Path(name).is_relative_to(folder) else Path(name).name


@dataclass(frozen=True)
class Held:
    """Noisy latents with prompts that lack the word, and the starting model's output for them."""

    inputs: Inputs
    x: Tensor
    t: Tensor
    start_output: Tensor


class PromptAnchor:
    """mean((output - the starting model's output)^2), on the training pictures under other prompts.

    The kind's prompts alone would let others go, and a wide list alone would let the kind go. So each picture is
    held under one of each.
    """

    def __init__(self, subject: SubjectConfig, captions: Sequence[str], model: DiffusionModel, cache: bool) -> None:
        self.weight = subject.anchor_weight
        self.model = model
        self.cache = cache
        self.start = WeightCopy(trained_weights(model))
        self.near = near_prompts(subject, captions)
        self.wide = [subject.anchor_prompts or wide_prompts()]
        model.expect_prompts(prompt for group in (*self.near, *self.wide) for prompt in group)

    @torch.no_grad()
    def held(
        self, groups: list[list[str]], images: EncodedImages, timesteps: FixedTimesteps, generators: Sequence[Generator]
    ) -> Held:
        model = self.model
        chosen = [groups[randint(len(groups), rng)] for rng in generators]
        prompts = [group[randint(len(group), rng)] for group, rng in zip(chosen, generators, strict=True)]
        inputs = replace(images.inputs, prompts=prompts)
        t = model.schedule.training_timesteps()[timesteps.draw(generators)].to(model.device)
        x = noised(model.schedule, images.posteriors[model].mean, t, generators).x
        with self.start.active():
            return Held(inputs, x, t, model.forward(x, t, model.condition(inputs, cache=self.cache)))

    def loss(self, batch: Held) -> dict[str, Tensor]:
        output = self.model.forward(batch.x, batch.t, self.model.condition(batch.inputs, cache=self.cache))
        squared = distance(output, batch.start_output, "l2")
        return {"loss": self.weight * squared, "anchor": squared}
