"""What all groups of settings share."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Settings(BaseModel):
    """A frozen, checked group of settings.

    Checkpoints store their settings, so a field added after a release needs a default that
    means what the older release did.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("it is not a switch")
        return value

    @field_validator("*")
    @classmethod
    def _fits_in_a_tensor(cls, value: Any) -> Any:
        most = {int: 10**15, float: 1e38}.get(type(value))
        if most and abs(value) > most:
            raise ValueError(f"should be at most {most:.0e}")
        return value
