"""How a sentence-transformers encoder turns its hidden states into one vector."""

from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from lockstep.files import read_json

# The names that sentence-transformers has for a pooling, in its newer and its older files.
MODES = {"first": ("cls", "cls_token"), "mean": ("mean", "mean_tokens"), "max": ("max", "max_tokens")}
MODES |= {"last": ("lasttoken", "lasttoken")}


def own_pooling(name: str) -> dict[str, Any] | None:
    """The `pooling` and `normalize` of the encoder `name`, and any `unsupported` parts. None for a plain encoder."""
    if not (modules := _json(name, "modules.json")):
        return None
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    config = (_json(name, f"{paths['Pooling']}/config.json") if "Pooling" in paths else None) or {}
    chosen = [key.removeprefix("pooling_mode_") for key, on in config.items() if "pooling_mode_" in key and on]
    given = str(config.get("pooling_mode") or " and ".join(chosen))
    pooling = next((mode for mode, names in MODES.items() if given in names), None)
    unsupported = [f"a {kind} layer" for kind in paths if kind not in ("Transformer", "Pooling", "Normalize")]
    unsupported += [f"the pooling {given!r}"] * (not pooling)
    unsupported += ["a pooling that leaves out the prefix"] * (config.get("include_prompt") is False)
    return {"pooling": pooling, "normalize": "Normalize" in paths, "unsupported": unsupported}


def _json(name: str, file: str) -> Any:
    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    path = cached_file(name, file, **optional)
    return read_json(Path(path)) if path else None
