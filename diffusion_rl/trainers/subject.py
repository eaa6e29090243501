"""Teaching one subject or style under a word: its captions, and the anchor that keeps other prompts as they were."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Generator, Tensor

from diffusion_rl import redaction
from diffusion_rl.config.sections import SampleConfig
from diffusion_rl.config.trainers import SubjectConfig
from diffusion_rl.data.examples import Example
from diffusion_rl.data.subject import near_prompts, wide_prompts, with_word
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.losses import distance, noised
from diffusion_rl.functional.randomness import generators_for, randint
from diffusion_rl.io.files import atomic
from diffusion_rl.io.messages import Counter
from diffusion_rl.io.text import clean_line, read_text
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import Sampler, guide, initial_noise
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.captioners import load_vlm
from diffusion_rl.trainers.base import Trainer

log = redaction.logger(__name__)

_MOST_STEPS = 10
_LEAST_NOISE_SHARE = 0.3  # below which a picture's content no longer changes
_QUESTIONS = {
    False: "Describe this picture in one short sentence.",
    True: "Describe what this picture shows in one short sentence, and say nothing of its style.",
}
# Captioners open with such words, and nobody's prompts do.
_LEAD_IN = re.compile(
    r"^(in )?(this|the) (image|picture|photo),? (there (is|are)|(we|i) can see|shows|depicts|features) ", re.IGNORECASE
)


class WrittenCaptions:
    """For the pictures that have none of their own. They lie in the run's folder, where edits to them are kept."""

    def __init__(self, subject: SubjectConfig, examples: Sequence[Example], pictures: str, run: str) -> None:
        self.subject = subject
        self.uncaptioned = [example for example in examples if not example.caption]
        self.files = {
            own.name: Path(run, "captions", _relative(own.name, pictures) + ".txt") for own in self.uncaptioned
        }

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
            caption = with_word(_LEAD_IN.sub("", first_sentence), subject)
            with atomic(self.files[example.name], durable=False) as partial:
                partial.write_text(caption + "\n", encoding="utf-8")
        if missing:
            log.info("Captions, which you may edit: %s", self.files[missing[0].name].parent)


def guidance_scale(model: DiffusionModel, settings: SampleConfig) -> float:
    """That of classifier-free guidance, which is 1 where there is none."""
    return max(1.0, model.family.guidance.scale(settings)) if model.has_classifier_free_guidance else 1.0


def _relative(name: str, folder: str) -> str:
    return Path(name).relative_to(folder).as_posix() if Path(name).is_relative_to(folder) else Path(name).name


@dataclass(frozen=True)
class Held:
    """Noisy latents with prompts that lack the word, and the clean ones that the starting model sees in them."""

    inputs: Inputs
    x: Tensor
    t: Tensor
    start_x0: Tensor


class PromptAnchor:
    """mean((x0 - the starting model's x0)^2) alpha / sigma, with guidance, on that model's own pictures.

    The kind's prompts alone would let others go, and a wide list alone would let the kind go, so it has both.
    It draws the pictures, so create it while the model has its starting weights. They are kept in memory only.
    """

    def __init__(self, subject: SubjectConfig, captions: Sequence[str], trainer: Trainer, cache: bool) -> None:
        config = trainer.config
        self.model = trainer.model
        self.cache = cache
        self.start = WeightCopy(trained_weights(self.model))
        self.settings = config.evaluation_sample
        # Guidance multiplies a change, so beside a plain loss the anchor is scaled back.
        self.weight = subject.anchor_weight / (
            1 if subject.as_drawn else guidance_scale(self.model, self.settings) ** 2
        )
        wide = subject.anchor_prompts or wide_prompts(config.seed)
        near = near_prompts(subject, captions)
        self.prompts = [wide[row % len(wide)] for row in range(subject.anchor_pictures - subject.anchor_pictures // 3)]
        self.prompts += [near[row % len(near)] for row in range(subject.anchor_pictures // 3)]
        self.model.expect_prompts(self.prompts)
        self.latents = self._draw(config.seed, trainer.processes)

    @torch.no_grad()
    def _draw(self, seed: int, processes: Processes) -> Tensor:
        settings = self.settings.model_copy(update={"steps": min(self.settings.steps, _MOST_STEPS)})
        sampler = Sampler(self.model.schedule, settings)
        own_rows = processes.shard(range(len(self.prompts)))
        counter = Counter("pictures of other prompts, to hold them by", len(own_rows))
        latents = [torch.empty(0, *self.model.latent_shape)]
        for rows in chunks(own_rows, settings.batch_size):
            inputs, generators = Inputs([self.prompts[row] for row in rows]), generators_for(rows, seed, "anchor")
            noise = initial_noise(self.model, inputs, generators)
            latents.append(sampler.draw(guide(self.model, settings, inputs, self.cache), noise, generators).cpu())
            counter.add(len(rows))
        return processes.gather(torch.cat(latents))

    @torch.no_grad()
    def held(self, generators: Sequence[Generator]) -> Held:
        schedule, device = self.model.schedule, self.model.device
        rows = [randint(len(self.prompts), rng) for rng in generators]
        inputs = Inputs([self.prompts[row] for row in rows])
        timesteps = schedule.training_timesteps()
        timesteps = timesteps[schedule.noise_share(timesteps) > _LEAST_NOISE_SHARE]
        t = timesteps[[randint(len(timesteps), rng) for rng in generators]].to(device)
        x = noised(schedule, self.latents[rows].to(device), t, generators).x
        with self.start.active():
            return Held(inputs, x, t, self._estimate(inputs, x, t))

    def _estimate(self, inputs: Inputs, x: Tensor, t: Tensor) -> Tensor:
        output = guide(self.model, self.settings, inputs, self.cache)(x, t)
        return self.model.schedule.split(output[:, : x.shape[1]], x, t)[0]

    def loss(self, batch: Held) -> dict[str, Tensor]:
        squared = distance(self._estimate(batch.inputs, batch.x, batch.t), batch.start_x0, "l2")
        weighted = self.model.schedule.snr(batch.t).sqrt() * squared
        return {"loss": self.weight * weighted, "anchor": weighted}
