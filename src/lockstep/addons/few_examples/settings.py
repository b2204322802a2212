"""A classifier's options `prototypes` and `descriptions`."""

from typing import Any

from pydantic import BaseModel, Field


class PrototypeOptions(BaseModel):
    prototypes: bool | None = None
    descriptions: dict[Any, Any] | None = Field(None, strict=False)
