"""An update's mean loss, over its micro-batches and over the processes."""

from collections import defaultdict
from collections.abc import Callable

from torch import Tensor

from diffusion_rl.errors import RewardError
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.trainers.base import Trainer, Update


def mean_terms(
    trainer: Trainer, update: Update, processes: Processes, backward: Callable[[Tensor], None] | None = None
) -> dict[str, float]:
    """The mean of each of the loss's terms. `backward` is given each micro-batch's share of the mean loss."""
    sums: dict[str, Tensor | float] = defaultdict(float)
    with processes.failing_together(RewardError):
        for batch in update.batches:
            shares = {name: values.sum() / update.size for name, values in trainer.loss(batch).items()}
            if backward:
                backward(shares["loss"])
            for name, share in shares.items():
                sums[name] += share.detach()
    return processes.sum({name: float(total) for name, total in sums.items()})
