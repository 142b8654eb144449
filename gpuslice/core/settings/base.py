"""What every section of the settings file has in common."""

from typing import Any, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator
from pydantic.alias_generators import to_camel


def _key(field: str) -> str:
    return to_camel(field).replace("Mib", "MiB")


class Section(BaseModel):
    """Keys are camelCase in the file, and an unknown one is an error."""

    model_config = ConfigDict(alias_generator=_key, extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_unset(cls, value: Any) -> Any:
        # A section whose keys are all commented out is null in YAML.
        if not isinstance(value, dict):
            return value
        known = {field.alias for field in cls.model_fields.values()}
        return {key: each for key, each in value.items() if each is not None or key not in known}

    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans_for_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic accepts quoted numbers, which is wanted, but would also read YAML's `yes` as 1.
        # For a list, its own refusal says what to write.
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and kind is not bool and get_origin(kind) is not tuple:
            raise ValueError("this key does not take true or false")
        return value
