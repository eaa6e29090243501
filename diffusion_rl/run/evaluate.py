"""`diffusion-rl evaluate`: two sets of images, or a run against its starting model."""

from contextlib import nullcontext, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from diffusion_rl.config.evaluate import EvaluateConfig
from diffusion_rl.config.loading import validate
from diffusion_rl.data.examples import ExampleLoader
from diffusion_rl.data.loading import to_inputs
from diffusion_rl.engine.runtime import Runtime, keep_freed_memory
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.measure import ImageSet, Measurer
from diffusion_rl.evaluation.monitor import Monitor
from diffusion_rl.evaluation.sources import ImageSource, is_statistics, read_statistics, write_statistics
from diffusion_rl.io.files import cache_folder
from diffusion_rl.models.source import fingerprint
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.run.build import begin, build, check_commands, fixed
from diffusion_rl.run.results import result_checkpoint

_BATCH = 32


def evaluate_sets(
    real: str, fake: str | None, options: dict[str, Any], seed: int, save_to: Path | None, allow_pipe: bool
) -> dict[str, Any]:
    """Scores of `fake` against `real`, and how they were made. `options` are keys of the `evaluate` section."""
    runtime, settings = begin(), validate(EvaluateConfig, options, "evaluate")
    keep_freed_memory(2**17)  # or the features that pile up would pin the activations freed around them
    captions = any(reward.reads_prompts for reward in settings.rewards)
    real_source, fake_source = (
        None if location is None or is_statistics(location) else ImageSource(location, reads, allow_pipe)
        for location, reads in ((real, False), (fake, captions))
    )
    if (settings.rewards and not fake_source) or ("lpips" in settings.metrics and not (real_source and fake_source)):
        raise InputError("rewards and lpips need images, not saved statistics")
    measurer, rewards = Measurer(settings, runtime.device, seed), Rewards(settings.rewards, runtime.device)
    extractor = measurer.extractor.name if measurer.extractor else ""
    real_set = _cached(real_source, measurer, runtime) if real_source else read_statistics(Path(real), extractor)
    if save_to and not extractor:
        raise InputError("--save-stats needs fid, kid or is among the metrics")
    if save_to and runtime.processes.is_main:
        write_statistics(real_set, extractor, save_to)
    if fake is None:
        return {"statistics": str(save_to), "real_samples": len(real_set), "extractor": extractor}
    if fake_source:
        fake_set = _describe(fake_source, measurer, runtime.processes, rewards)
    else:
        fake_set = read_statistics(Path(fake), extractor)
    scores = measurer.compare(real_set, fake_set)
    scores |= {name: float(x.mean()) for name, x in fake_set.table.items() if name.startswith("reward/")}
    if measurer.lpips and real_source and fake_source:
        scores["lpips"] = _lpips(real_source, fake_source, measurer, runtime.processes)
    return scores | measurer.method(real_set, fake_set)


def _describe(
    source: ImageSource, measurer: Measurer, processes: Processes, rewards: Rewards | None = None
) -> ImageSet:
    parts = []
    with rewards.scoring(processes) if rewards else nullcontext():
        for place, batch in source.batches(_BATCH, processes):
            assert batch.images is not None
            table = measurer.describe(batch.images)
            if rewards:
                if source.captions and not all(batch.prompts):
                    _check_prompts_optional(source, rewards)
                columns = rewards.score(batch.images, batch.prompts).T
                table |= {f"reward/{name}": x for name, x in zip(rewards.names, columns, strict=True)}
            parts.append((place, table))
    if not len(images := ImageSet.gather(parts, processes)):
        raise InputError(f"{source.location}: no usable image")
    return images


def _check_prompts_optional(source: ImageSource, rewards: Rewards) -> None:
    for config in rewards.configs:
        if config.reads_prompts and ":" not in config.type:
            raise InputError(f"{config.label} needs a caption for each image of {source.location}")


def _cached(source: ImageSource, measurer: Measurer, runtime: Runtime) -> ImageSet:
    """The real set's features are kept under a hash of its files and the extractor's weights."""
    extractor, content = measurer.extractor, source.digest()
    if extractor is None or content is None:
        return _describe(source, measurer, runtime.processes)
    identity = fingerprint(extractor.network, f"{content} {extractor.name} {extractor.preprocess}")
    path = cache_folder() / "features" / f"{identity}.npz"
    if all(runtime.processes.gather_objects(path.exists())):
        with suppress(InputError):  # a damaged entry is made again
            return read_statistics(path, extractor.name)
    images = _describe(source, measurer, runtime.processes)
    if runtime.processes.is_main and len(images) > 1:
        with suppress(OSError):  # a cache that cannot be written costs only time
            write_statistics(images, extractor.name, path)
    return images


def _lpips(real: ImageSource, fake: ImageSource, measurer: Measurer, processes: Processes) -> float:
    """The mean over pairs, which are formed in sorted order."""
    distances, decoder = [torch.empty(0)], ExampleLoader([], None)
    for index, (first, second) in enumerate(zip_longest(real.records(), fake.records())):
        if first is None or second is None:
            raise InputError("lpips pairs the images in sorted order, so both sets need the same number")
        if index % processes.count == processes.rank:
            pair = decoder[[first, second]]
            if pair[0].error or pair[1].error:
                continue
            if pair[0].geometry != pair[1].geometry:
                raise InputError(f"lpips needs pairs of one size, and {first.name} and {second.name} differ")
            images = to_inputs(pair).images
            assert images is not None
            distances.append(measurer.describe_pairs(*images.split(1))["lpips"])
    return float(processes.gather(torch.cat(distances)).mean())


def evaluate_run(path: Path, options: dict[str, Any], allow_pipe: bool) -> dict[str, Any]:
    """Scores of a run's result against its starting model, with its own `evaluate` section under `options`."""
    runtime, checkpoint = begin(), result_checkpoint(path)
    stage = checkpoint.config().resolved_stages()[0]
    check_commands(stage, allow_pipe)
    inherited = {"features", "inception_layer", "samples", "prompts", "rewards"}
    if "features" in options or not {"fid", "kid", "is"} & set(options.get("metrics", ["fid"])):
        inherited -= {"features", "inception_layer"}
    own = stage.evaluate.model_dump(mode="json", include=inherited) if stage.evaluate else {}
    settings = validate(
        EvaluateConfig, own | options | {"rewards": own.get("rewards", []) + options.get("rewards", [])}, "evaluate"
    )
    built = build(stage.model_copy(update={"evaluate": settings}), fixed(checkpoint.weights("start") or {}), runtime)
    monitor = Monitor(settings, built.trainer, against_start=True)
    monitor.set_reference()
    result = checkpoint.result()
    with torch.no_grad():
        for name, parameter in built.parameters.items():
            parameter.copy_(result[name])
    scores = monitor(checkpoint.step)
    scores |= {
        f"start/{name}": float(x.mean()) for name, x in monitor.reference.table.items() if name.startswith("reward")
    }
    if (real := monitor.real_images()) is not None:
        for label, images in (("start", monitor.reference), ("result", monitor.latest)):
            compared = monitor.measurer.compare(real, images).items()
            scores |= {f"{label}_against_real/{name}": x for name, x in compared if name.startswith(("fid", "kid"))}
    return {**scores, "checkpoint": str(checkpoint.path), **monitor.method()}
