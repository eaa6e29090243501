"""An update's loss, over its micro-batches."""

from collections import defaultdict
from collections.abc import Callable

from torch import Tensor

from diffusion_rl.trainers.base import Trainer, Update


def accumulate(trainer: Trainer, update: Update, backward: Callable[[Tensor], None] | None = None) -> dict[str, float]:
    """This process's share of the mean of each of the loss's terms. `backward` is given each micro-batch's share."""
    sums: dict[str, Tensor | float] = defaultdict(float)
    for batch in update.batches:
        shares = {name: values.sum() / update.size for name, values in trainer.loss(batch).items()}
        if backward:
            backward(shares["loss"])
        for name, share in shares.items():
            sums[name] += share.detach()
    return {name: float(total) for name, total in sums.items()}
