"""The key `model.kernels`."""

from typing import Any, Literal

from pydantic import model_validator

from lockstep.schema import Section, setting


class KernelKeys(Section):
    kernels: Literal["torch", "auto", "fused"] = setting(
        "torch", "auto takes the fused GPU kernels where they apply and pass their trial; fused insists", "rounding"
    )

    @model_validator(mode="before")
    @classmethod
    def _fused_kernels_bring_their_own_attention(cls, keys: Any) -> Any:
        """`speed=gpu` asks for flash attention only as what `auto` falls back to."""
        if isinstance(keys, dict) and (keys.get("kernels"), keys.get("attention")) == ("fused", "flash"):
            return keys | {"attention": "grouped"}
        return keys
