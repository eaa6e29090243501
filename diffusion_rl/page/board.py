"""All that the page shows and that a person can change. The server's threads and the worker share it.

Nothing here imports torch, so that the page is served while that loads.
"""

import hashlib
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from diffusion_rl import limits
from diffusion_rl.critic.standing import clicked, round_strength
from diffusion_rl.critic.store import RATINGS, Index, Rating, Round, Store, next_draw
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic, remove_leftovers
from diffusion_rl.io.images import decode_image, encode
from diffusion_rl.io.text import check_prompt, clean_line
from diffusion_rl.page.advice import advice

LORAS, LORA_INDEX = "loras", "lora.json"
_LONGEST_EXAMPLE_SIDE = 2048
_MOST_SHOWN_PROMPTS = 64

Action = TypeVar("Action", bound=Callable[..., None])
ACTIONS: set[str] = set()
"""The names of the board's methods that the page may call."""


class Draft(BaseModel):
    """The round that waits for the person."""

    number: int
    prompts: list[str]
    strength: float
    hearts: set[int] = set()


class Unsent(BaseModel):
    """What a resumed page needs besides the sent rounds."""

    format_version: Annotated[int, Field(le=1)] = 1
    added_prompts: list[str] = []
    removed_prompts: list[str] = []
    strength: float | None = None
    draft: Draft | None = None


class Lora(BaseModel):
    """One that was made and kept. Its folder is an export, with pictures to compare."""

    number: int
    strength: float | None
    ratings: int
    file: str | None
    """The one to download."""
    prompts: list[str] = []
    """Those of its pictures."""


@dataclass
class Trial:
    """The same seeds of a prompt, with no steering and with it."""

    prompt: str
    plain: list[int] = field(default_factory=list)
    steered: list[int] = field(default_factory=list)
    """Both hold keys of `Board.shown`."""
    strength: float = 0.0
    """The strength at which `steered` was drawn. It lags behind the dial while the worker is busy."""


@dataclass
class Making:
    """The LoRA that was asked for."""

    strength: float
    step: int = 0
    total: int | None = None
    seconds_left: float | None = None


def _action(method: Action) -> Action:
    ACTIONS.add(method.__name__)
    return method


class Board:
    """Change it only inside `changing`. An action refuses with InputError, whose message the page shows."""

    def __init__(self, status: str) -> None:
        self.version = 0
        self.status = status
        self.problem = self.ending = ""
        self.folder: Path | None = None
        self.was_touched = threading.Event()
        """Set when the person has done something."""
        self._lock = threading.RLock()

    def open(self, folder: Path, prompts: Sequence[str] | None, strength: float | None, reads_text: bool) -> None:
        """Take over a run's folder, whose lock is held. The config's `prompts` are None if they are in a file."""
        with self.changing():
            remove_leftovers(folder / RATINGS)
            remove_leftovers(folder / LORAS)
            self.store = Store(folder / RATINGS)
            self.unsent = _read(Unsent, folder / RATINGS / "page.json") or Unsent()
            indices = (_read(Lora, path) for path in folder.glob(f"{LORAS}/*/{LORA_INDEX}"))
            self.loras = sorted(filter(None, indices), key=lambda lora: lora.number)
            self.folder = folder
            self.given_prompts = list(prompts or [])
            self.given_strength = strength
            self.takes_prompts = prompts is not None
            self.reads_text = reads_text
            self.has_taste = self.is_done = False
            self.learned_from: list[Round] = []
            """The rounds that the worker had read when it last set `has_taste`."""
            self.trial: Trial | None = None
            self.making: Making | None = None
            self.shown: dict[int, bytes] = {}
            self.drawn: dict[int, bytes] = {}
            """The draft's pictures, by their rows."""
            self._take_up_draft()

    def _take_up_draft(self) -> None:
        draft = self.unsent.draft
        if draft is None or draft.number < next_draw(self.store.rounds):  # it was sent just before a crash
            self.unsent.draft = None
            return
        files = {row: self.draft_folder / f"{row:02}.png" for row in range(len(draft.prompts))}
        self.drawn = {row: file.read_bytes() for row, file in files.items() if file.is_file()}
        draft.hearts &= self.drawn.keys()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                self.version += 1

    def say(self, status: str) -> None:
        if status != self.status:
            with self.changing():
                self.status = status

    def end(self, message: str) -> None:
        with self.changing():
            self.ending = message

    @property
    def prompts(self) -> list[str]:
        if not (self.reads_text and self.takes_prompts):
            return self.given_prompts or [""]
        kept = [prompt for prompt in self.given_prompts if prompt not in self.unsent.removed_prompts]
        return kept + [prompt for prompt in self.unsent.added_prompts if prompt not in kept]

    @property
    def strength(self) -> float:
        """The dial's. Until it is turned, it stays a little above that of the rounds, which are only half liked."""
        return self.unsent.strength or self.given_strength or round_strength(self.store.rounds) + 1

    @property
    def draft_folder(self) -> Path:
        return self.store.folder / "open"

    @property
    def rating_count(self) -> int:
        return sum(rating.value is not None for saved in self.store.rounds for rating in saved.ratings)

    def start_round(self, draft: Draft) -> None:
        with self.changing():
            shutil.rmtree(self.draft_folder, ignore_errors=True)
            self.unsent.draft, self.drawn = draft, {}
            self._save_unsent()

    def add_picture(self, draft: Draft, row: int, picture: bytes) -> None:
        with self.changing(), self._noting_a_full_disk():
            if draft is self.unsent.draft:
                self.drawn[row] = picture
                with atomic(self.draft_folder / f"{row:02}.png") as partial:
                    partial.write_bytes(picture)

    def _save_unsent(self) -> None:
        with self._noting_a_full_disk(), atomic(self.store.folder / "page.json") as partial:
            partial.write_text(self.unsent.model_dump_json(indent=1), "utf-8")

    @contextmanager
    def _noting_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.problem = f"The open round could not be saved ({error.strerror}), so a stop would lose its hearts."

    def act(self, action: Callable[[], None]) -> None:
        """Carry out one of the person's actions."""
        with self.changing():
            if self.folder is None or self.ending:
                raise InputError("The run has ended." if self.ending else "The run is still starting. Try again.")
            self.problem = ""
            action()
            self._save_unsent()
        self.was_touched.set()

    def _open_round(self, number: int) -> Draft:
        if self.unsent.draft is None or self.unsent.draft.number != number:
            raise InputError("That round is no longer open.")
        return self.unsent.draft

    @_action
    def heart(self, number: int, row: int, liked: bool) -> None:
        draft = self._open_round(number)
        if row not in self.drawn:
            raise InputError("That picture has not been drawn.")
        draft.hearts = draft.hearts | {row} if liked else draft.hearts - {row}

    @_action
    def send(self, number: int, skip: bool = False) -> None:
        """A round that has been sent already, by a double click or from another tab, stays as it is."""
        if number < next_draw(self.store.rounds):
            return
        draft = self._open_round(number)
        if skip and draft.hearts:
            raise InputError("This round has hearts, which skipping would drop.")
        if not skip and len(self.drawn) < len(draft.prompts):
            raise InputError("Not all of this round has been drawn.")
        rows = range(0 if skip else len(draft.prompts))
        ratings = [Rating(prompt=draft.prompts[row], liked=row in draft.hearts) for row in rows]
        self.store.add(Index(ratings=ratings, strength=draft.strength, draw=number), [self.drawn[row] for row in rows])
        self.unsent.draft = None

    @_action
    def change(self, number: int, row: int, liked: bool | None) -> None:
        """Rate a stored picture anew. An example may also be left out, with None."""
        saved = self._stored(number)
        if saved is None or not 0 <= row < len(saved.ratings) or (liked is None and saved.index.source == "clicks"):
            raise InputError("There is no such picture.")
        self.store.change(number, row, liked)

    def add_example(self, name: str, content: bytes, liked: bool) -> None:
        origin = hashlib.sha256(content).hexdigest()
        if same := next((saved for saved in self.store.rounds if saved.index.origin == origin), None):
            self.store.change(same.number, 0, liked)
            return
        picture = decode_image(content, name)
        picture.thumbnail((_LONGEST_EXAMPLE_SIDE, _LONGEST_EXAMPLE_SIDE))
        picture.info.clear()
        self.store.add(Index(ratings=[Rating(liked=liked)], source="examples", origin=origin), [encode(picture, "PNG")])

    @_action
    def add_prompt(self, text: str) -> None:
        prompt = self._prompt(text)
        if prompt not in self.prompts:
            self.unsent.added_prompts.append(prompt)
            self._follow_prompts()

    @_action
    def remove_prompt(self, text: str) -> None:
        prompt = self._prompt(text)
        self.unsent.added_prompts = [added for added in self.unsent.added_prompts if added != prompt]
        self.unsent.removed_prompts.append(prompt)
        self._follow_prompts()

    def _prompt(self, text: str) -> str:
        if not (self.reads_text and self.takes_prompts):
            raise InputError("This run's prompts cannot be changed here.")
        check_prompt(text, "The prompt")
        if not (prompt := clean_line(text, "The prompt")):
            raise InputError("The prompt is empty.")
        return prompt

    def _follow_prompts(self) -> None:
        """An open round is drawn anew, unless that would drop hearts."""
        if self.unsent.draft and not self.unsent.draft.hearts:
            self.unsent.draft = None

    @_action
    def try_prompt(self, text: str) -> None:
        check_prompt(text, "The prompt")
        self.trial = Trial(clean_line(text, "The prompt") if self.reads_text else "")

    @_action
    def turn_dial(self, strength: Annotated[float, Field(gt=0, le=100)]) -> None:
        self.unsent.strength = strength

    @_action
    def make_lora(self) -> None:
        if not self.has_taste:
            raise InputError("There is nothing to learn from yet.")
        self.making = self.making or Making(self.strength)

    @_action
    def finish(self) -> None:
        self.is_done = True

    def _stored(self, number: int) -> Round | None:
        return next((saved for saved in self.store.rounds if saved.number == number), None)

    def picture(self, kind: str, number: int, row: int) -> bytes | None:
        """A PNG file of the open round, of a stored one, of the trial or of a LoRA's comparison."""
        with self._lock, suppress(LookupError, OSError):
            if self.folder is None:
                return None
            if kind == "open" and self.unsent.draft and self.unsent.draft.number == number:
                return self.drawn[row]
            if kind == "rated" and (saved := self._stored(number)):
                return (saved.folder / saved.ratings[row].file).read_bytes()
            if kind == "trial":
                return self.shown[number]
            if kind in ("start", "guide", "lora"):
                return (self.folder / LORAS / str(number) / "compared" / f"{kind}-{row}.png").read_bytes()
        return None

    def lora_file(self, number: int) -> tuple[Path, str] | None:
        """The file to download, and the name to give it."""
        for lora in self.loras if self.folder else []:
            if self.folder and lora.number == number and lora.file:
                name = f"{self.folder.resolve().name}-{number}.safetensors"
                return self.folder / LORAS / str(number) / lora.file, name
        return None

    def view(self) -> dict[str, Any]:
        """All that the page shows, as JSON."""
        with self._lock:
            view = {"version": self.version, "status": self.status, "problem": self.problem, "ending": self.ending}
            if self.folder is None:
                return view
            draft, rounds = self.unsent.draft, self.store.rounds
            examples = [saved for saved in rounds if saved.index.source == "examples"]
            has_read_all_rounds = self.learned_from == rounds
            lacks_taste = has_read_all_rounds and not self.has_taste
            return view | {
                "name": self.folder.resolve().name,
                "folder": str(self.folder),
                "reads_text": self.reads_text,
                "takes_prompts": self.takes_prompts,
                "prompts": self.prompts[:_MOST_SHOWN_PROMPTS],
                "prompt_count": len(self.prompts),
                "draft": draft and draft.model_dump(mode="json") | {"drawn": sorted(self.drawn)},
                "rounds": [_listed(saved) for saved in clicked(rounds)],
                "examples": [_listed(saved) for saved in examples],
                "example_bytes": limits.EXAMPLE_BYTES,
                "rating_count": self.rating_count,
                "advice": advice(rounds, lacks_taste, self.reads_text),
                "has_taste": self.has_taste,
                "lacks_taste": lacks_taste,
                "strength": self.strength,
                "trial": self.trial and vars(self.trial).copy(),
                "making": self.making and vars(self.making).copy(),
                "loras": [lora.model_dump() for lora in self.loras],
                "is_done": self.is_done,
            }


def _listed(saved: Round) -> dict[str, Any]:
    return {"number": saved.number, "liked": [rating.liked for rating in saved.ratings]}


Saved = TypeVar("Saved", bound=BaseModel)


def _read(kind: type[Saved], path: Path) -> Saved | None:
    try:
        return kind.model_validate_json(path.read_bytes()) if path.exists() else None
    except ValidationError:
        raise InputError(f"{path} is damaged, or was written by a later diffusion_rl; move it away") from None
