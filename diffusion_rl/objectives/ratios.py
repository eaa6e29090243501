"""The clipped policy loss of a micro-batch of sampler steps."""

import torch
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.trainers.ddpo import DDPOConfig
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.functional.policy import clipped_policy_loss, normalized_log_ratio
from diffusion_rl.objectives.replay import Transitions
from diffusion_rl.sampling.sampler import Sampler

log = redaction.logger(__name__)

_TOLERATED_CLIPPING = 0.1
_CLIPS_ON_ROUNDING = (
    "the first update after a rollout clipped %.0f%% of its terms, on rounding alone, which slows learning. Use "
    "train.precision fp16 or fp32, or one update a rollout (train.batch_size = trainer.samples_per_epoch), or a wider "
    "trainer.clip_range"
)


class PolicyLoss:
    def __init__(self, settings: DDPOConfig, sampler: Sampler, is_on_policy: bool) -> None:
        self.settings = settings
        self.sampler = sampler
        self.is_on_policy = is_on_policy
        self._clipped: list[Tensor] = []
        self._has_warned = False

    def __call__(self, step: Gaussian, batch: Transitions) -> dict[str, Tensor]:
        """The terms of each of the batch's steps, whose present distribution is `step`."""
        lengths: Tensor | float = 1.0
        if batch.old_mean is None:
            log_ratio = step.log_prob(batch.x_next) - batch.old_log_prob
        else:
            log_ratio = normalized_log_ratio(step.mean, Gaussian(batch.old_mean, step.std.detach()), batch.x_next)
            lengths = self.sampler.step_lengths([batch.positions[row] for row in batch.input_rows], step.mean.device)
        deviation = log_ratio.expm1().abs()
        if self.is_on_policy:  # the ratio is 1, and anything else is rounding
            log_ratio = log_ratio - log_ratio.detach()

        is_clipped = (log_ratio.detach().expm1().abs() > self.settings.clip_range).float()
        self._clipped.append(is_clipped)
        loss = clipped_policy_loss(log_ratio, batch.advantages, self.settings.clip_range) / lengths
        terms = {"loss": loss, "ratio_deviation": deviation, "clip_fraction": is_clipped}
        if batch.reference is not None:
            terms["kl"] = step.kl(batch.reference[batch.input_rows])
        if self.settings.kl_weight:
            terms["loss"] = loss + self.settings.kl_weight * terms["kl"]
        return terms

    def end_update(self, followed_a_rollout: bool) -> None:
        """The weights that drew a rollout have a ratio of 1 on it, so what they clip is rounding."""
        if followed_a_rollout and self._clipped and not self._has_warned:
            share = float(torch.cat(self._clipped).mean())
            if share > _TOLERATED_CLIPPING:
                self._has_warned = True
                log.warning(_CLIPS_ON_ROUNDING, 100 * share)
        self._clipped.clear()
