"""What every section of the config shares."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    StringConstraints,
    ValidationInfo,
    model_validator,
)

from diffusion_rl import limits
from diffusion_rl.config.parsing import BACKSLASH_ADVICE, whole_numbers
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import check_prompt, clean_line
from diffusion_rl.trees import key_names, leaves

REQUIRED: Any = ...
SECTION = "<section>"
"""In a validator's message, this stands for the path of its section."""
PLUGIN = "package.module:name"

Off = Literal[False]
Count = Annotated[int, Field(gt=0, le=2**53)]
Natural = Annotated[int, Field(ge=0, le=2**53)]
Images = Annotated[int, Field(gt=0, le=limits.IMAGES)]
Width = Annotated[int, Field(gt=0, le=limits.WIDTH)]
"""A size that memory grows with: of a picture's side, a layer, a LoRA or a sequence."""
Sides = Width | Annotated[list[Width], Field(min_length=2, max_length=2)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Reference = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][\w.]*:[A-Za-z_]\w*$")]


def _is_new(info: ValidationInfo) -> bool:
    """Whether a user has just written the config. One that a run stored is not held to later checks."""
    return bool(info.context and info.context.get("is_new"))


def _prompt(text: str, info: ValidationInfo) -> str:
    if _is_new(info):
        check_prompt(text, "in this prompt")
    return clean_line(text, "prompt")


Prompt = Annotated[str, StringConstraints(max_length=limits.TEXT_CHARACTERS), AfterValidator(_prompt)]
Prompts = Annotated[list[Prompt], Field(min_length=1)]

EXPORT_MANIFEST = "diffusion_rl.json"

ELSEWHERE = "<local>/"
"""Stands for the folder of a path that an export may not reveal."""


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys and values of the wrong type."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    all_resumable: ClassVar[bool] = False
    """Whether its keys may change when a run is resumed, unless they say otherwise."""

    @model_validator(mode="before")
    @classmethod
    def _accept_whole_floats(cls, raw: Any) -> Any:
        """Let `1e5` count steps. Float keys turn the integer back, and free-form dicts are not touched."""
        if not isinstance(raw, dict):
            return raw
        return {name: whole_numbers(value) if name in cls.model_fields else value for name, value in raw.items()}

    def at_most_one(self, *names: str) -> None:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(
                f"{' and '.join(given)} exclude each other; keep one, as with --set {SECTION}.{given[-1]}=null"
            )

    def exactly_one(self, *names: str) -> None:
        self.at_most_one(*names)
        if all(getattr(self, name) is None for name in names):
            raise ValueError(f"needs one of {', '.join(names)}")

    def changed(self, *names: str) -> list[str]:
        """Those of `names` whose value is not the default."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]

    def refuse(self, *names: str, because: str) -> None:
        """Raise InputError if any of `names` was changed from its default."""
        if changed := self.changed(*names):
            raise InputError(f"{changed[0]} has no effect, because {because}")

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy in which the keys that the user left out take these values, and still count as left out."""
        copy = self.model_copy()
        vars(copy).update({name: value for name, value in defaults.items() if self.leaves_out(name)})
        return copy

    def leaves_out(self, name: str) -> bool:
        return name not in self.model_fields_set

    def with_value(self, key: str, value: Any) -> Self:
        """A copy in which the dotted `key` has this value, which is not validated. A list's entries go by index."""
        return _with_value(self, key.split("."), value)


def _with_value(node: Any, names: list[str], value: Any) -> Any:
    if not names:
        return value
    name, *rest = names
    if isinstance(node, list):
        return [_with_value(item, rest, value) if str(place) == name else item for place, item in enumerate(node)]
    return node.model_copy(update={name: _with_value(getattr(node, name), rest, value)})


def key(default: Any, description: str, resumable: bool | None = None, **constraints: Any) -> Any:
    """A config key. A `resumable` one may change when a run is resumed, because no saved state depends on it."""
    if resumable is not None:
        constraints["json_schema_extra"] = {"resumable": resumable}
    return Field(default, description=description, **constraints)


def is_resumable(section: type[BaseModel], name: str) -> bool:
    extra = section.model_fields[name].json_schema_extra
    if isinstance(extra, dict) and "resumable" in extra:
        return bool(extra["resumable"])
    return issubclass(section, Section) and section.all_resumable


def by_type(default: str | None = None) -> Discriminator:
    """Choose a union's member by its `type`; a type with a colon in it is a plug-in."""

    def member(value: Any) -> str | None:
        name = value.get("type", default) if isinstance(value, dict) else getattr(value, "type", None)
        if name is None:
            return None
        return PLUGIN if ":" in str(name) else str(name)

    return Discriminator(member)


class Role(NamedTuple):
    """What a location is to a run. It is declared once, on the key."""

    may_move: bool = False
    """What it holds is fingerprinted, so a resumed run may find it in another place."""
    must_exist: bool = False
    is_made: bool = False
    """It is a folder that the run makes if it is missing."""
    pictures: str | None = None
    """Every picture under it is read for this purpose. Two folders of one purpose must lie apart."""


class Place(str):
    """The value of a location's key: a path, a hub id or a URL."""

    role: Role


def located(**role: Any) -> AfterValidator:
    def place(text: str, info: ValidationInfo) -> Place:
        if _is_new(info) and re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", text):
            raise ValueError(f"has a control character; {BACKSLASH_ADVICE}")
        found = Place(os.path.expanduser(text))
        found.role = Role(**role)
        return found

    return AfterValidator(place)


Location = Annotated[Name, located()]
Movable = Annotated[Name, located(may_move=True)]
InputFile = Annotated[Name, located(may_move=True, must_exist=True)]
TrainingPictures = Annotated[Name, located(may_move=True, must_exist=True, pictures="training")]
Examples = Annotated[Name, located(may_move=True, must_exist=True, pictures="examples")]


def locations(section: BaseModel | None, *prefix: str) -> Iterator[tuple[str, Place]]:
    """The key and the value of each location in a config."""
    for path, value in leaves(section.model_dump() if section else {}, prefix):
        if isinstance(value, Place):
            yield ".".join(key_names(path)), value


def is_safetensors(location: str) -> bool:
    return location.lower().endswith(".safetensors")
