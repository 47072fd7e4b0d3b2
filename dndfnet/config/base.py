"""What all groups of settings share."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """A frozen, checked group of settings.

    Checkpoints store their settings, so a field added after a release needs a default that
    means what the older release did.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )
