"""How a setting is declared, and how the first mistake in some settings becomes one line that names the key."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, cast, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic.fields import FieldInfo

from lockstep import registry
from lockstep.errors import InputError, suggest

S = TypeVar("S", bound=BaseModel)

# What another value of a setting changes, and so whether a run may be resumed with it:
#   result    the weights or the scores
#   rounding  only their last bits, so it counts under `exact` alone
#   content   it names files, which count by what they hold and not by where they are
#   nothing   at most the speed, the memory or the logs
Affects = Literal["result", "rounding", "content", "nothing"]

Place = Annotated[
    Path,
    BeforeValidator(lambda path: str(path) if isinstance(path, int | float) else path),
    AfterValidator(lambda path: path.expanduser().absolute()),
]
Column = NonNegativeInt | str
Columns = Column | Annotated[list[Column], Field(min_length=1)]
Source = str | list[Any] | dict[str, Any]
Probability = Annotated[float, Field(gt=0, lt=1)]
SAVED = {"saved": True}  # the context for validating values that a checkpoint holds


@dataclass(frozen=True)
class ForSomeReaders:
    """In `Annotated`, it marks a task key that only those readers take which list it in their `takes`."""

    refusal: str  # it follows "the kind tagging"
    inherited: bool = False  # by a task that joins another


def setting(default: Any, help: str, affects: Affects = "result", needs: str | None = None, **options: Any) -> Any:
    """Declare a field of a `Section`.

    Args:
        default: A value, or a function or class that makes one. `...` is none, so the key must be given.
        help: One line, for `conf/train.yaml`, the manual and `help()`.
        affects: See `Affects`.
        needs: Another field of the section. While that is off, this one has no effect and cannot be changed.
        options: Further arguments of pydantic's `Field`.
    """
    options["default_factory" if callable(default) else "default"] = default
    return Field(description=help, json_schema_extra={"affects": affects, "needs": needs}, **options)


def also(spellings: Mapping[Any, Any]) -> BeforeValidator:
    """Accept other spellings of some values. `True` and `1` are different spellings."""
    by_text = {repr(spelling): value for spelling, value in spellings.items()}
    return BeforeValidator(lambda given: by_text.get(repr(given), given))


def declared(field: FieldInfo, argument: str) -> Any:
    """What `setting` was given as `affects` or `needs`."""
    return field.json_schema_extra.get(argument) if isinstance(field.json_schema_extra, dict) else None


class Section(BaseModel):
    """A group of settings in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, validate_default=True
    )

    @classmethod
    def of(cls, section: BaseModel) -> Self:
        """`section`, typed as this mixin of its class, so that an add-on can read the keys that it has added."""
        return cast(Self, section)

    @model_validator(mode="after")
    def _every_change_has_an_effect(self, info: ValidationInfo) -> Self:
        if info.context == SAVED:
            return self
        for name, field in type(self).model_fields.items():
            needs = declared(field, "needs")
            if (
                needs
                and not getattr(self, needs)
                and getattr(self, name) != field.get_default(call_default_factory=True)
            ):
                raise ValueError(f"`{name}` needs `{needs}`")
        return self


def validated(
    schema: type[S],
    tree: Any,
    prefix: str = "",
    refused: Mapping[str, str] | None = None,
    groups: Iterable[str] = (),
    context: Any = None,
) -> S:
    """`tree` as an instance of `schema`, or else an `InputError`.

    Args:
        schema: The pydantic model.
        tree: Plain values.
        prefix: Goes before a key in the message, as in "tasks.intent.".
        refused: For keys that people expect and that do not exist, what to do instead.
        groups: Further names to suggest for a misspelt top-level key.
        context: For pydantic's validators.
    """
    try:
        return schema.model_validate(tree, context=context)
    except ValidationError as error:
        raise InputError(_explain(error, schema, prefix, refused or {}, groups)) from None


def check_task_names(names: Iterable[Any]) -> None:
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,63}", name)):
            raise InputError(f"tasks.{name}: a task's name is up to 64 letters, digits, _ and -.")


def _explain(
    error: ValidationError, schema: type[BaseModel], prefix: str, refused: Mapping[str, str], groups: Iterable[str]
) -> str:
    # A misspelt key also makes the right one missing, and the misspelling is the cause.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first = problems[0]
    place, section = _locate(first["loc"], schema)
    key = (prefix + place).removesuffix(".")
    if key in refused:
        return f"{key} is not available: {refused[key]}"
    if first["type"] == "extra_forbidden":
        known = [*section.model_fields, *(groups if section is schema else ())]
        hint = suggest(first["loc"][-1], known) if known else "There are none here."
        return f"{key} is not a setting. {hint}{registry.note_on_missing(key)}"
    if first["type"] == "missing":
        return f"{key} is missing."
    if first["type"] == "value_error":
        reason = first["msg"].removeprefix("Value error, ")
        return f"{key}: {reason}." if key else f"{reason}."
    reasons = [p["msg"] for p in problems if _locate(p["loc"], schema)[0] == place]
    wanted = dict.fromkeys(re.sub(r"^Input should be |, unable to .*| or instance of .*", "", each) for each in reasons)
    field = section.model_fields.get(place.rpartition(".")[2])
    hint = f" It is {field.description}, such as {field.examples[0]}." if field and field.examples else ""
    return f"{key} is {first['input']!r:.80}; it should be {', or '.join(wanted)}.{hint}"


def _locate(location: tuple[int | str, ...], schema: type[BaseModel]) -> tuple[str, type[BaseModel]]:
    """The dotted key of an error, without the names of a union's members, and the section that it is in."""
    parts, node, section = [], schema, schema
    for part in location:
        if get_origin(node) is dict:
            node = get_args(node)[1]
        elif isinstance(node, type) and issubclass(node, BaseModel):
            section, field = node, node.model_fields.get(str(part))
            node = field.annotation if field else None  # type: ignore[assignment]
        else:
            break
        parts.append(str(part))
    return ".".join(parts), section
