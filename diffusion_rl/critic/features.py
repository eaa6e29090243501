"""What the denoiser's own blocks make of a picture."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from diffusion_rl.functional.critic import View, cell_means
from diffusion_rl.functional.losses import noised
from diffusion_rl.models.inputs import Condition
from diffusion_rl.models.model import DiffusionModel


class Recipe(NamedTuple):
    """How features are made. Only those of one recipe can be compared."""

    noise_share: float = 0.5
    has_late_blocks: bool = True


class _HasAllFeatures(Exception):
    """Ends a pass after the last block that is read."""


def _end_pass() -> None:
    raise _HasAllFeatures


def _end_graph() -> None:
    torch.set_grad_enabled(False)


class Features:
    """A picture's features are a list of blocks, each [B, C, 4]: first its latent, and then the denoiser's."""

    def __init__(self, model: DiffusionModel, recipe: Recipe, timesteps: Tensor) -> None:
        """The features are read at the nearest of `timesteps` to the recipe's noise share."""
        self.model = model
        self.recipe = recipe
        self.timestep = timesteps[(model.schedule.noise_share(timesteps) - recipe.noise_share).abs().argmin()]
        early = model.denoiser.early_blocks
        late = model.denoiser.late_blocks if recipe.has_late_blocks else []
        self.blocks = [*early, *late]

        places = range(1 + len(self.blocks))
        first, second = places[: 1 + len(early)], places[1 + len(early) :]
        sets = [second, first, places] if second else [first]
        self.views = [View(blocks, keeps_layout) for blocks in sets for keeps_layout in (False, True)]
        """Subjects are best read from the late blocks, and colours from the early ones, so a fit may choose."""

    @torch.no_grad()
    def of_pictures(self, x0: Tensor, condition: Condition, generators: Sequence[Generator]) -> list[Tensor]:
        """The features of clean latents, which are noised first. The rest of the denoiser is not run."""
        t = self.timestep.to(x0.device).expand(len(x0))
        x = noised(self.model.schedule, x0, t, generators).x
        with self.eagerly(), self._reading(self.blocks, _end_pass) as outputs, suppress(_HasAllFeatures):
            self.model.own_forward(x, t, condition)
        return [cell_means(x0), *self._pooled(outputs, x, condition)]

    def of_pass(self, x: Tensor, t: Tensor, condition: Condition, count: int) -> tuple[Tensor, list[Tensor]]:
        """The denoiser's output, and the first `count` blocks of features of that pass, on the graph of `x`.

        Call it, and take the gradient, inside `eagerly`.
        """
        with torch.enable_grad():
            # Leaving this inner block switches the gradient back on, which `_end_graph` has switched off.
            with torch.enable_grad(), self._reading(self.blocks[: count - 1], _end_graph) as outputs:
                output = self.model.own_forward(x, t, condition)
            return output.detach(), [cell_means(x), *self._pooled(outputs, x, condition)]

    def eagerly(self) -> AbstractContextManager[Any]:
        """Compiled blocks do not see new hooks. A checkpointed block is run again in the backward pass, too."""
        return torch.compiler.set_stance("force_eager") if self.model.is_compiled else nullcontext()

    @contextmanager
    def _reading(self, blocks: Sequence[nn.Module], after_the_last: Callable[[], None]) -> Iterator[list[Any]]:
        outputs: list[Any] = []

        def keep(_block: nn.Module, _inputs: Any, output: Any) -> None:
            outputs.append(output)
            if len(outputs) == len(blocks):
                after_the_last()

        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_hook(keep))
            yield outputs

    def _pooled(self, outputs: list[Any], x: Tensor, condition: Condition) -> list[Tensor]:
        """Each position is scaled to unit length, so that the features mean the same at every noise level."""
        maps = [self.model.denoiser.feature_map(output, x, condition) for output in outputs]
        return [cell_means(F.normalize(own.float())) for own in maps]
