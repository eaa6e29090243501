"""The watch of a supervised run: how far its own prompt has come to the pictures, and how far others have moved."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffusion_rl.evaluation.probe import Probe
from diffusion_rl.evaluation.watch import Findings
from diffusion_rl.functional import pictures
from diffusion_rl.models.model import DiffusionModel

UNRELATED_PROMPTS = ("a blue coat", "a red bag", "a mountain lake")
_LEAST_KEPT = 0.7
_LEAST_DRIFT_OF_A_LEAK = 0.5
# A copy is this many times nearer to a training picture than those are to each other.
_NEARER_THAN_USUAL = 2.0


@dataclass
class SubjectWatch:
    """Distances are between mean pictures. They see colours and layout, and not a face."""

    model: DiffusionModel
    probe: Probe
    prompts: list[str]
    """The one that is taught comes first."""
    real: Tensor
    """Thumbnails of training pictures."""
    has_subject: bool
    """Without one, the mean of the training pictures is nothing that a prompt should come to or stay away from."""

    def set_reference(self) -> None:
        """Call it while the model has its starting weights."""
        self.start = self.probe.thumbnails(self.model)

    def look(self, is_start: bool = False) -> Findings:
        drawn = self.start if is_start else self.probe.thumbnails(self.model)
        own, *others = rows = [self._row(*parts) for parts in zip(self.prompts, drawn, self.start, strict=True)]
        copied = self._copied_share(drawn[0])
        kept = [row["kept"] for row in others if not math.isnan(row["kept"])]
        scores = {"subject_closed": 1 - own["kept"], "others_kept": min(kept, default=math.nan), "copied": copied}
        warnings = {}
        if copied >= 0.5:
            own["collapse"] = "copied"
            warnings["copied"] = (
                f'{copied:.0%} of the pictures of "{own["prompt"]}" are mere copies of training pictures. Export an '
                "earlier step, or add more varied pictures"
            )
        for row in others:
            if row["kept"] < _LEAST_KEPT and row["drift"] > _LEAST_DRIFT_OF_A_LEAK:
                row["collapse"] = "leaked"
                warnings[row["prompt"]] = (
                    f'the subject has leaked into "{row["prompt"]}", which keeps {row["kept"]:.0%} of its distance to '
                    "the training pictures. Export an earlier step, or use trainer.subject with a higher anchor_weight"
                )
        return Findings({name: value for name, value in scores.items() if not math.isnan(value)}, rows, warnings)

    def _row(self, prompt: str, now: Tensor, start: Tensor) -> dict[str, Any]:
        before, after = (pictures.distance_of_means(own, self.real) for own in (start, now))
        figures = {"drift": pictures.drift(now[None], start[None]), "variety": pictures.variety(now[None], start[None])}
        # A share of a distance that is lost in the noise of a few seeds would say nothing.
        is_measurable = self.has_subject and before > pictures.chance_distance(start, self.real)
        return {"prompt": prompt, "kept": after / before if is_measurable else math.nan, **figures, "collapse": None}

    def _copied_share(self, drawn: Tensor) -> float:
        real = self.real.flatten(1)
        if len(real) < 2:
            return 0.0
        to_each_other = torch.cdist(real, real).fill_diagonal_(math.inf).amin(1).median()
        nearest = torch.cdist(drawn.flatten(1), real).amin(1)
        return float((_NEARER_THAN_USUAL * nearest < to_each_other).float().mean())
