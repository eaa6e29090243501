"""The `load` section."""

from typing import Literal, Self

from pydantic import model_validator

from diffusion_rl.config.base import Section, key
from diffusion_rl.config.locations import Location


class LoadConfig(Section):
    """An earlier run, or a LoRA, to start from."""

    source: Literal["file", "wandb"] = key("file", "Where it is.")
    path: Location | None = key(
        None,
        "A run, checkpoint or export folder; another tool's LoRA file or folder; or ENTITY/PROJECT/RUN_ID. "
        "Default: `output_dir`.",
    )
    resume: bool = key(False, "Continue it exactly. Otherwise only its weights and added tokens are taken.")

    @model_validator(mode="after")
    def _has_a_path(self) -> Self:
        if self.source == "wandb" and len((self.path or "").split("/")) != 3:
            raise ValueError("path must be ENTITY/PROJECT/RUN_ID")
        if self.path is None and not self.resume:
            raise ValueError("needs a path, or resume")
        return self
