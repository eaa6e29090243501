"""Learning from pairs of a chosen and a rejected image."""

import torch.nn.functional as F
from torch import Tensor


def preference_margin(errors: Tensor, reference_errors: Tensor) -> Tensor:
    """[B]: how much more the model has improved on the chosen image than on the rejected one.

    Both arguments are denoising errors [2, B], with the chosen images' first.
    """
    chosen_gain, rejected_gain = reference_errors - errors
    return chosen_gain - rejected_gain


def dpo_loss(margin: Tensor, beta: float) -> Tensor:
    """[B]: -log sigmoid(beta margin / 2), which starts at log 2 (Diffusion-DPO, Wallace et al. 2023)."""
    return -F.logsigmoid(beta / 2 * margin)


def ranked_rightly(margin: Tensor) -> Tensor:
    """[B]: 1 where the chosen image is preferred, 0 where the rejected one is, and 1/2 for a tie."""
    return (margin.detach().sign() + 1) / 2
