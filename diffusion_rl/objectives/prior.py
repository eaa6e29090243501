"""Class images for prior preservation."""

from contextlib import suppress
from itertools import count, islice
from pathlib import Path

from PIL import Image

from diffusion_rl import redaction
from diffusion_rl.config.data import FolderConfig
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.trainers.supervised import PriorConfig
from diffusion_rl.data.base import ImageData
from diffusion_rl.data.folder import images_among, list_files
from diffusion_rl.data.loading import open_images
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import seeds
from diffusion_rl.io.images import save_png, to_pil
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.sampling.images import generate

log = redaction.logger(__name__)


def class_images(prior: PriorConfig, config: Stage, model: DiffusionModel, processes: Processes) -> ImageData:
    """The folder's images, after drawing those that it lacks."""
    # The first process's view of the folder counts, because another may already be writing into it.
    missing = set(processes.from_main(sorted(_missing_numbers(prior))))
    if missing:
        log.info("drawing %d class images into %s", len(missing), prior.path)
        # Whole batches are drawn even if part of one exists, so that an interruption changes no image's rounding.
        batches = chunks(range(max(missing) + 1), config.sample.batch_size)
        for batch in processes.shard([batch for batch in batches if not missing.isdisjoint(batch)]):
            inputs = Inputs([prior.prompt] * len(batch))
            images = generate(model, config.training_sample, inputs, seeds(batch, config.seed, "class"))
            for number, image in zip(batch, to_pil(images), strict=True):
                if number in missing:
                    save_png(image, Path(prior.path, _file_name(number)), prompt=prior.prompt)
    processes.wait()
    _warn_of_another_prompt(prior)
    folder = FolderConfig(type="folder", path=prior.path, caption=prior.prompt, layout="plain")
    return open_images(folder, model, config.seed + 1, processes, "required")


def _warn_of_another_prompt(prior: PriorConfig) -> None:
    with suppress(OSError), Image.open(Path(prior.path, _file_name(0))) as first:  # the folder may hold the user's own
        if first.info.get("prompt", prior.prompt) != prior.prompt:
            message = 'the class images in %s were drawn for "%s", and not for "%s"; name another trainer.prior.path'
            log.warning(message, prior.path, first.info["prompt"], prior.prompt)


def _file_name(number: int) -> str:
    return f"class-{number:05}.png"


def _missing_numbers(prior: PriorConfig) -> set[int]:
    present = images_among(list_files(Path(prior.path)))
    free = (number for number in count() if _file_name(number) not in present)
    return set(islice(free, max(0, prior.images - len(present))))
