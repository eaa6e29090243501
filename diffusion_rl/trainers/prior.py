"""Class images for prior preservation."""

import logging
from itertools import count, islice
from pathlib import Path

from diffusion_rl.config.data import FolderConfig
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.trainer import PriorConfig
from diffusion_rl.data.base import ImageData
from diffusion_rl.data.folder import images_among, list_files
from diffusion_rl.data.loading import open_images
from diffusion_rl.io.images import save_png, to_pil
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.parallel.processes import Processes, chunks
from diffusion_rl.sampling import generate, seeds

log = logging.getLogger(__name__)


def class_images(prior: PriorConfig, config: Stage, model: DiffusionModel, processes: Processes) -> ImageData:
    """The folder's images, after drawing those that it lacks."""
    present = images_among(list_files(Path(prior.path)))
    unused = (index for index in count() if f"class-{index:05}.png" not in present)
    missing = processes.gather_objects(list(islice(unused, max(0, prior.images - len(present)))))[0]
    if missing:
        log.info("drawing %d class images into %s", len(missing), prior.path)
    # Whole batches are drawn even if part of one exists, so that an interruption changes no image's rounding.
    size = config.sample.batch_size
    for batch in processes.shard(
        [b for b in chunks(range(max(missing, default=-1) + 1), size) if set(b) & set(missing)]
    ):
        images = generate(model, config.sample, Inputs([prior.prompt] * len(batch)), seeds(batch, config.seed, "class"))
        for index, image in zip(batch, to_pil(images), strict=True):
            if index in missing:
                save_png(image, Path(prior.path, f"class-{index:05}.png"))
    processes.wait()
    folder = FolderConfig(type="folder", path=prior.path, caption=prior.prompt)
    return open_images(folder, model, config.seed + 1, processes, captions="required")
