"""What the trainer and the page share: the rounds that wait for a person, and where the run stands."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from diffusion_rl.rewards.ratings.store import RatingStore

Phase = Literal["drawing", "training", "waiting", "finishing", "finished", "failed"]


class AlreadySentError(Exception):
    """The round was sent before with other likes, from another tab."""


@dataclass
class OpenRound:
    number: int
    prompts: list[str]
    pictures: list[bytes] = field(default_factory=list)
    """Those that have been drawn so far, as PNG files."""


class Board:
    """The training thread and the server's threads may call any method."""

    def __init__(self, store: RatingStore, previews: Path, first_ratings: int) -> None:
        self.store = store
        self.previews = previews
        self.first_ratings = first_ratings
        self.open_rounds: dict[int, OpenRound] = {}
        self.phase: Phase = "drawing"
        self.message = ""
        self.agreement: float | None = None
        self.wants_to_finish = False
        self.changed = threading.Event()
        """Set when the person has done something."""
        self.has_shown_the_end = threading.Event()
        self._lock = threading.Lock()

    def open_round(self, prompts_of: Callable[[int], list[str]]) -> OpenRound:
        with self._lock:
            number = max(self.store.next_number, max(self.open_rounds, default=-1) + 1)
            self.open_rounds[number] = OpenRound(number, prompts_of(number))
            return self.open_rounds[number]

    def send(self, number: int, liked: Collection[int] | None) -> None:
        """Save a round, or skip it if `liked` is None. Sending the same again, as a double click does, is fine."""
        with self._lock:
            if saved := next((saved for saved in self.store.rounds if saved.number == number), None):
                earlier = {row for row, rating in enumerate(saved.ratings) if rating.liked} if saved.ratings else None
                if earlier != (None if liked is None else set(liked)):
                    raise AlreadySentError
                return
            shown = self.open_rounds[number]
            if liked is None:
                self.store.save(number, [], [], [])
            else:
                rows = range(len(shown.prompts))
                if len(shown.pictures) < len(rows) or not set(liked) <= set(rows):
                    raise ValueError("not all of these pictures have been drawn")
                self.store.save(number, shown.pictures, shown.prompts, [row in liked for row in rows])
            del self.open_rounds[number]
        self.changed.set()

    def finish(self) -> None:
        self.wants_to_finish = True
        self.changed.set()

    def preview_files(self) -> dict[int, Path]:
        files = {path.stem.removeprefix("step-"): path for path in self.previews.glob("step-*.png")}
        return {int(step): path for step, path in files.items() if step.isdecimal()}

    def view(self) -> dict[str, Any]:
        """All that the page shows, as JSON."""
        has_ended = self.phase in ("finished", "failed")
        with self._lock:
            shown = self.open_rounds[min(self.open_rounds)] if self.open_rounds else None
            rounds = [saved.ratings for saved in self.store.rounds if saved.ratings]
        view: dict[str, Any] = {
            "phase": "finishing" if self.wants_to_finish and not has_ended else self.phase,
            "message": self.message,
            "round": shown and {"number": shown.number, "prompts": shown.prompts, "drawn": len(shown.pictures)},
            "sent": [{"liked": sum(rating.liked for rating in ratings), "size": len(ratings)} for ratings in rounds],
            "first_ratings": self.first_ratings,
            "agreement": self.agreement,
            "preview_step": max(self.preview_files(), default=None),
        }
        if has_ended:
            self.has_shown_the_end.set()
        return view
