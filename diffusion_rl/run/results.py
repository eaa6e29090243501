"""Finding the model in a run folder, a checkpoint or an export."""

from pathlib import Path

from diffusion_rl.config.loading import validate
from diffusion_rl.config.root import Config
from diffusion_rl.engine.checkpoints import INDEX, Checkpoint, Checkpoints
from diffusion_rl.errors import InputError
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.models.export import MANIFEST, read_adapters, read_manifest
from diffusion_rl.run.build import Start


def latest_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint that `path` is, or the newest intact one of that run or `checkpoints` folder."""
    if (path / INDEX).exists() or path.name.startswith("step-"):
        return Checkpoint.open(path)
    return Checkpoints(path if path.name == "checkpoints" else RunFolder(path).checkpoints).latest()


def result_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint that a run exports: of its last stage that has one, the latest or the best."""
    for folder in reversed(RunFolder(path).stages() or [RunFolder(path)]):
        if checkpoint := latest_checkpoint(folder.path):
            best = checkpoint.best_step
            if best not in (None, checkpoint.step) and checkpoint.path != path and checkpoint.config().exports_best:
                return Checkpoint.open(Checkpoints(checkpoint.path.parent).path(best or 0))
            return checkpoint
    raise InputError(f"{path} is not a run, checkpoint or export folder, or has no complete checkpoint yet")


def open_result(path: Path) -> tuple[Config, Start]:
    """The config of the base model, and the weights that turn it into the result."""
    if not (path / MANIFEST).exists():
        checkpoint = result_checkpoint(path)
        return checkpoint.config(), lambda _: checkpoint.result()
    raw = read_manifest(path)["config"]
    if has_pipeline(path):
        raw["model"] |= {"pretrained": str(path), "revision": None}
        raw["unet"]["architecture"] = None
        raw["scheduler"] = {}
    return validate(Config, raw, str(path / MANIFEST)), lambda model: read_adapters(path, model)


def has_pipeline(export: Path) -> bool:
    return (export / "model_index.json").exists()
