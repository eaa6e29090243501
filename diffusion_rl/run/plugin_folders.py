"""The folders of a run's config files, in which later commands look for its plug-ins too."""

from pathlib import Path

from diffusion_rl.config.root import Config
from diffusion_rl.io.run_folder import RunFolder

_NOTE = "plugin_folders"
_DEEPEST = 3  # RUN/STAGE/checkpoints/step-N


def training_plugin_folders(config: Config) -> list[str]:
    """The folder of the config's file, and those of the run that it may go on from."""
    folders = [config.plugin_folder] if config.plugin_folder else []
    folders += recorded_plugin_folders(Path(config.output_dir))
    if config.load and config.load.path and config.load.resume:
        folders += recorded_plugin_folders(Path(config.load.path))
    return list(dict.fromkeys(folders))


def recorded_plugin_folders(path: Path) -> list[str]:
    """Those of the run that `path` is, or of which it is a stage, a checkpoint or an export."""
    path = path.resolve()
    for folder in map(RunFolder, [path, *path.parents[:_DEEPEST]]):
        recorded = folder.read_notes().get(_NOTE)
        if recorded and folder.notes in folder.ledger.owned():
            return recorded
    return []


def record_plugin_folders(folder: RunFolder, plugin_folders: list[str]) -> None:
    if plugin_folders:
        folder.write_notes({_NOTE: plugin_folders})
