"""The `tracker` section."""

from typing import Annotated, Any, Literal

from pydantic import Tag

from diffusion_rl.config.base import REQUIRED, Name, Section, by_type, key


class ConsoleConfig(Section):
    """Progress on the terminal. metrics.jsonl is written with any tracker."""

    type: Literal["console"] = key("console", "Progress bars, or plain lines when the output is not a terminal.")


class WandbConfig(Section):
    """Weights & Biases. The key comes from `WANDB_API_KEY` or `wandb login`."""

    type: Literal["wandb"] = key(REQUIRED, "Log to Weights & Biases.")
    project: Name = key("diffusion_rl", "The project.")
    entity: Name | None = key(None, "The user or team. Default: the account's.")
    name: Name | None = key(None, "The run's name. Default: the output folder's.")
    offline: bool = key(False, "Write to the run folder only, for `wandb sync`.")
    upload_checkpoints: bool = key(False, "Upload each checkpoint as an artifact.")
    console: bool = key(True, "Show progress on the terminal too.")
    extra: dict[str, Any] = key({}, "Values to record beside the config.")


class TensorBoardConfig(Section):
    """TensorBoard, besides the progress on the terminal. It needs the `tensorboard` package."""

    type: Literal["tensorboard"] = key(REQUIRED, "Write event files to `tensorboard/` in the run folder.")


TrackerConfig = Annotated[
    Annotated[ConsoleConfig, Tag("console")]
    | Annotated[WandbConfig, Tag("wandb")]
    | Annotated[TensorBoardConfig, Tag("tensorboard")],
    by_type("console"),
]
