"""Every use of the private parts of `transformers`."""

from typing import Any

from transformers.utils import cached_file


def attention_of(config: Any) -> str:
    """The name of the function in `AttentionInterface` that a model with this config calls."""
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def forget_hub_kernels(config: Any) -> None:
    """A config may name a hub repository as its kernel, and `transformers` would run that code."""
    for key in ("_attn_implementation", "_experts_implementation"):
        if "/" in str(getattr(config, key, None)):
            setattr(config, key, None)


def optional_file(model: str, file: str) -> str | None:
    """The path of a file of a hub model or a folder, or None if it has none or the hub cannot be reached."""
    return cached_file(
        model, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
