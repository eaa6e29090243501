"""`diffusion-rl evaluate`: a set of images against another, or with rewards alone."""

from contextlib import nullcontext, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from diffusion_rl.config.loading import validate
from diffusion_rl.config.sections import EvaluateConfig
from diffusion_rl.data.examples import ExampleLoader
from diffusion_rl.data.loading import to_inputs
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.probe import joined_in_order
from diffusion_rl.evaluation.scores import ImageSet, Measurer, reward_scores
from diffusion_rl.evaluation.sets import ImageSource, is_statistics, read_statistics, write_statistics
from diffusion_rl.io.files import cache_folder
from diffusion_rl.io.hub import fingerprint
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.training.environment import launched

_BATCH = 32


def evaluate_sets(
    real: str | None, fake: str | None, options: dict[str, Any], seed: int, save_to: Path | None, allow_pipe: bool
) -> dict[str, Any]:
    """Scores of `fake`, against `real` if given, and how they were made. `options` are keys of `evaluate`."""
    settings = validate(EvaluateConfig, options, "evaluate") if real else _settings_for_one_set(options)
    reads_captions = any(reward.prompts != "ignored" for reward in settings.rewards)
    real_source = _images_at(real, False, allow_pipe)
    fake_source = _images_at(fake, reads_captions, allow_pipe)
    if (settings.rewards and not fake_source) or ("lpips" in settings.metrics and not (real_source and fake_source)):
        raise InputError("rewards and lpips need images, not saved statistics")
    if save_to and not settings.needs_features:
        raise InputError("--save-stats needs fid, kid or is among the metrics")

    with launched() as parallel:
        processes = parallel.processes
        measurer = Measurer(settings, parallel.device, seed)
        rewards = Rewards(settings.rewards, parallel.device)
        extractor = _extractor_name(measurer)
        real_images = real_set(real, real_source, measurer, processes) if real else ImageSet()
        if save_to and processes.is_main:
            write_statistics(real_images, extractor, save_to)
        if fake is None:
            return {"statistics": str(save_to), "real_samples": len(real_images), "extractor": extractor}

        if fake_source:
            fake_images = _measure(fake_source, measurer, processes, rewards)
        else:
            fake_images = read_statistics(Path(fake), extractor)
        # With no real set, only the Inception Score is left to compute, which reads the second set alone.
        scores = measurer.compare(real_images if real else fake_images, fake_images)
        scores |= reward_scores(fake_images, start=ImageSet())
        if measurer.lpips and real_source and fake_source:
            scores["lpips"] = _lpips(real_source, fake_source, measurer, processes)
        return scores | measurer.method(real_images, fake_images)


def real_set(location: str, source: ImageSource | None, measurer: Measurer, processes: Processes) -> ImageSet:
    """The images of `source`, or if there is none the statistics that are saved at `location`."""
    if source:
        return _cached(source, measurer, processes)
    return read_statistics(Path(location), _extractor_name(measurer))


def _extractor_name(measurer: Measurer) -> str:
    return measurer.extractor.name if measurer.extractor else ""


def _settings_for_one_set(options: dict[str, Any]) -> EvaluateConfig:
    settings = validate(EvaluateConfig, {"metrics": []} | options, "evaluate")
    if comparisons := [metric for metric in settings.metrics if metric != "is"]:
        raise InputError(f"{comparisons[0]} compares two sets of images, so it needs --real")
    if not (settings.metrics or settings.rewards):
        raise InputError("--fake needs --real to compare with, or a --reward to score")
    return settings


def _images_at(location: str | None, reads_captions: bool, allow_pipe: bool) -> ImageSource | None:
    if location is None or is_statistics(location):
        return None
    return ImageSource(location, reads_captions, allow_pipe)


def _measure(source: ImageSource, measurer: Measurer, processes: Processes, rewards: Rewards | None = None) -> ImageSet:
    parts = []
    with rewards.scoring(processes) if rewards else nullcontext():
        for place, batch in source.batches(_BATCH, processes):
            assert batch.images is not None
            table = measurer.measure(batch.images)
            if rewards:
                if source.captions and not all(batch.prompts):
                    _check_prompts_optional(source, rewards)
                columns = rewards.score(batch.images, batch.prompts).T
                table |= {f"reward/{name}": x for name, x in zip(rewards.names, columns, strict=True)}
            parts.append((list(range(place, place + len(batch))), table))
    images = ImageSet(joined_in_order(parts, processes)[0])
    if not len(images):
        raise InputError(f"{source.location}: no usable image")
    return images


def _check_prompts_optional(source: ImageSource, rewards: Rewards) -> None:
    for config in rewards.configs:
        if config.prompts == "required":
            raise InputError(f"{config.label} needs a caption for each image of {source.location}")


def _cached(source: ImageSource, measurer: Measurer, processes: Processes) -> ImageSet:
    """The real set's features are kept under a hash of its files and the extractor's weights."""
    extractor = measurer.extractor
    content = source.digest()
    if extractor is None or content is None:
        return _measure(source, measurer, processes)
    identity = fingerprint(extractor.network, f"{content} {extractor.name} {extractor.preprocess}")
    path = cache_folder() / "features" / f"{identity}.npz"
    if all(processes.gather_objects(path.exists())):
        with suppress(InputError):  # a damaged entry is made again
            return read_statistics(path, extractor.name)
    images = _measure(source, measurer, processes)
    if processes.is_main and len(images) > 1:
        with suppress(OSError):  # a cache that cannot be written costs only time
            write_statistics(images, extractor.name, path)
    return images


def _lpips(real: ImageSource, fake: ImageSource, measurer: Measurer, processes: Processes) -> float:
    """The mean over pairs, which are formed in sorted order."""
    distances = [torch.empty(0)]
    loader = ExampleLoader([], None)
    for index, (first, second) in enumerate(zip_longest(real.records(), fake.records())):
        if first is None or second is None:
            raise InputError("lpips pairs the images in sorted order, so both sets need the same number")
        if index % processes.count == processes.rank:
            pair = list(loader.stream([first, second]))
            if pair[0].error or pair[1].error:
                continue
            if pair[0].geometry != pair[1].geometry:
                raise InputError(f"lpips needs pairs of one size, and {first.name} and {second.name} differ")
            images = to_inputs(pair).images
            assert images is not None
            distances.append(measurer.measure_pairs(*images.split(1))["lpips"])
    return float(processes.gather(torch.cat(distances)).mean())
