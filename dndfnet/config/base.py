"""What all groups of settings share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

# A run is known by its "identity" settings. It may go on with another value of an "adjustable"
# one, though that can alter the result. An "operational" one says where and how it is carried out.
Role = Literal["identity", "adjustable", "operational"]
When = Callable[[Any], object]  # given all of a run's settings


@dataclass(frozen=True)
class Declaration:
    default: Any  # `...` if it is derived, and cannot be typed
    meaning: str
    role: Role = "identity"
    when: When | None = None

    def __call__(self, schema: dict[str, Any]) -> None:
        if self.default is not ...:
            schema["new"] = self.default


def setting(
    default: Any,
    meaning: str,
    *,
    role: Role = "identity",
    when: When | None = None,
    **limits: Any,
) -> Any:
    """Declare a setting. `default` is what a new run has, unless a preset or an override differs.

    `when` says whether it has an effect, if that depends on other settings. Runs store their
    settings, so one that is added after a release also goes into `formats.FORMER_SETTINGS`.
    """
    declaration = Declaration(default, meaning, role, when)
    return Field(description=meaning, json_schema_extra=declaration, **limits)


def derived(value: Any, role: Role = "identity") -> Any:
    """Declare what dndfnet works out, and stores among the settings."""
    return Field(value, json_schema_extra=Declaration(..., "", role))


class Settings(BaseModel):
    """A frozen, checked group of settings."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Of every setting that can be typed, with a dictionary for each group."""
        values = {}
        for name, field in cls.model_fields.items():
            if isinstance(own := field.json_schema_extra, Declaration):
                if own.default is not ...:
                    values[name] = own.default
            elif isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                values[name] = field.annotation.defaults()
        return values

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        """By dotted key."""
        found = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.json_schema_extra, Declaration):
                found[name] = field.json_schema_extra
            elif isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                found |= {f"{name}.{k}": v for k, v in field.annotation.declarations().items()}
        return found

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("it is not a switch")
        return value

    @field_validator("*")
    @classmethod
    def _fits_in_a_tensor(cls, value: Any) -> Any:
        most = {int: 10**15, float: 1e38}.get(type(value))
        if most and abs(value) > most:
            raise ValueError(f"should be at most {most:.0e}")
        return value
