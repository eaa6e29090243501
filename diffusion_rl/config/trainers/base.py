"""What a trainer's settings declare, so that the rest of the package need not know the trainer."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import ConfigDict

from diffusion_rl.config.base import REQUIRED, Reference, Section, key
from diffusion_rl.config.sample import SamplerChanges

if TYPE_CHECKING:
    from diffusion_rl.config.stage import Sections


class Epoch(NamedTuple):
    """The size of an epoch. `samples` is None until the data has been opened."""

    samples: int | None
    passes: int = 1


class TrainerSettings(Section):
    """The keys of a trainer, and what it needs from the other sections."""

    implementation: ClassVar[str]
    """`package.module:Class` of the trainer, which is imported only when it runs."""
    rolls_out: ClassVar[bool] = False
    """Whether it trains on images that the model draws and rewards score."""
    needs_trained_model: ClassVar[bool] = False
    """Whether it makes no sense on a new network with random weights."""

    type: str

    @property
    def reference(self) -> str:
        return self.implementation

    def defaults(self) -> dict[str, dict[str, Any]]:
        """Its own defaults for keys of the `train` and `sample` sections, by section."""
        return {}

    def check(self, stage: "Sections") -> None:
        """Raise ValueError where another section contradicts this one."""

    def unused_keys(self) -> dict[str, str]:
        """The keys of other sections that it cannot use, each with the reason."""
        return {}

    def training_sampler(self) -> SamplerChanges | None:
        """How the images that it draws to train on differ from the `sample` section, or None if it draws none."""
        return SamplerChanges()

    def can_rank_checkpoints(self, stage: "Sections") -> bool:
        """Whether the run may have a score by which one checkpoint is the best."""
        return True

    def is_upset_by_rounding(self, stage: "Sections") -> bool:
        """Whether its loss rests on differences between outputs that are finer than bf16."""
        return False

    def epoch(self, stage: "Sections") -> Epoch:
        return Epoch(stage.data.known_epoch_samples if stage.data else None)


class CustomTrainerConfig(TrainerSettings):
    """A trainer of your own. Its `Settings` model checks the other keys before training starts."""

    model_config = ConfigDict(extra="allow")

    type: Reference = key(REQUIRED, "`package.module:Class` of a subclass of `diffusion_rl.Trainer`.")

    @property
    def reference(self) -> str:
        return self.type
