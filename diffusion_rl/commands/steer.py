"""`diffusion-rl steer`: an ordinary config for the critic, with the model family's own settings. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffusion_rl.commands.configless import Configless, free_folder
from diffusion_rl.config.stage import merge
from diffusion_rl.critic.store import rounds_of
from diffusion_rl.errors import InputError
from diffusion_rl.runs.lineage import trainings_in, trigger_words

if TYPE_CHECKING:
    from diffusion_rl.models.source import Source

_SENTENCE_MODEL = "google/siglip-base-patch16-224"


@dataclass(frozen=True)
class SteerRequest:
    model: str
    prompts: Sequence[str] = ()
    towards: str | None = None
    liked: Path | None = None
    disliked: Path | None = None
    scores: Path | None = None
    ratings: Path | None = None
    page: bool = False
    host: str | None = None
    port: int | None = None
    public_url: str | None = None
    output: Path | None = None
    overrides: Sequence[str] = ()


class Steer(Configless):
    name = "steer"

    def __init__(self, request: SteerRequest, is_trial: bool = False) -> None:
        self.request = request
        self.is_trial = is_trial
        own: dict[str, Any] = {"trainer": _trainer(request)}
        if request.prompts:
            own["data"] = {"type": "prompts", "prompts": list(request.prompts)}
        super().__init__(request.model, request.output or free_folder(request.model, "steered"), own, request.overrides)

    def fitted(self, source: "Source", preset: dict[str, Any]) -> dict[str, Any]:
        settings = preset
        if self.first.page:  # so that the very next round follows the first clicks
            settings = merge(settings, {"trainer": {"first_scores": 16}})
        if not source.reads_text or self.first.data:
            return settings
        if self.first.page and not (self.is_trial or self._taught_prompts()):  # they are typed there
            return settings
        prompts = self._known_prompts() or self._taught_prompts() or (["a picture"] if self.first.page else [])
        if not prompts:
            raise InputError(f'{self.request.model} draws from text, so give --prompt, such as --prompt "a bag"')
        return settings | {"data": {"type": "prompts", "prompts": prompts}}

    def _taught_prompts(self) -> list[str]:
        """Those that call up what the run that this one goes on from has learned."""
        load = self.first.load
        return trigger_words(trainings_in(Path(load.path))) if load and load.path else []

    def _known_prompts(self) -> list[str]:
        """Those of the pictures that have scores already."""
        from diffusion_rl.critic.imports import read_scores

        ratings = []
        for place in filter(None, (self.request.scores, self.request.ratings)):
            if place.is_dir():
                ratings += [rating for saved in rounds_of(place) for rating in saved.ratings]
            else:
                ratings += [rating for _, rating in read_scores(place)]
        return list(dict.fromkeys(rating.prompt for rating in ratings if rating.prompt))


def _trainer(request: SteerRequest) -> dict[str, Any]:
    """Scores of every kind mix. The page is served if there are none, or if it is asked for."""
    for flag, folder in (("--liked", request.liked), ("--disliked", request.disliked), ("--ratings", request.ratings)):
        if folder and not folder.is_dir():
            raise InputError(f"{flag} {folder}: this is not a folder")
    if request.scores and not request.scores.exists():
        raise InputError(f"--scores {request.scores}: there is no such table or run")
    places = {"liked": request.liked, "disliked": request.disliked, "scores": request.scores}
    files = {key: str(place) for key, place in places.items() if place}
    address = {"host": request.host, "port": request.port, "public_url": request.public_url}
    ratings: dict[str, Any] = {key: value for key, value in address.items() if value is not None}
    asks = request.page or bool(ratings) or not (files or request.ratings or request.towards is not None)
    if request.ratings:
        ratings |= {"source": str(request.ratings), "ask": asks}
    rewards = [{"type": "ratings", **ratings}] if asks or ratings else []
    if request.towards is not None:
        rewards.append({"type": "clip_score", "model": _SENTENCE_MODEL, "text": request.towards})
    return {"type": "critic", "rewards": rewards, **files}
