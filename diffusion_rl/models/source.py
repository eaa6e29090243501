"""Where a diffusion checkpoint's parts come from."""

from pathlib import Path
from typing import Any

from diffusion_rl.config.locations import ELSEWHERE
from diffusion_rl.config.model import ModelConfig
from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import Repository

INDEX = "model_index.json"


class Source(Repository):
    """A diffusers pipeline in a folder or on the hub. Families ask it for their parts by name."""

    @classmethod
    def open(cls, config: ModelConfig) -> "Source":
        assert config.pretrained
        if config.pretrained.startswith(ELSEWHERE):
            raise InputError(
                f"the base model is a local folder named {Path(config.pretrained).name}, whose place the export does "
                "not record; give it with --set model.pretrained=FOLDER"
            )
        folder = Path(config.pretrained)
        if config.revision and folder.is_dir():
            raise InputError(f"model.revision does not apply to the folder {folder}")
        if not (folder / INDEX).exists() and any(folder.glob("*.json")):
            raise InputError(
                f"model.pretrained: {config.pretrained} has no {INDEX}, so it is not a diffusers pipeline. "
                "To start from a run or an exported LoRA, name its base model here and the folder in load.path"
            )
        return cls(config.pretrained, config.revision)

    def index(self) -> dict[str, Any]:
        """The pipeline's class, components and settings."""
        return self.json(INDEX)

    def has(self, component: str) -> bool:
        library, _ = self.index().get(component, [None, None])
        return library is not None

    def scheduler(self) -> dict[str, Any]:
        return self.json("scheduler/scheduler_config.json", "scheduler_config.json")
