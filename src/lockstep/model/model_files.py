"""Read an encoder's files, on the hub or in a folder: its weights, and what sentence-transformers says of it."""

import logging
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from lockstep.files import read_json
from lockstep.internals import optional_file

log = logging.getLogger(__name__)


MODEL_SETTINGS, ENCODER_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
KEPT_SETTINGS = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")
# The names that sentence-transformers has for a pooling, in its newer and its older files.
MODES = {
    "first": ("cls", "cls_token"),
    "mean": ("mean", "mean_tokens"),
    "max": ("max", "max_tokens"),
    "last": ("lasttoken", "lasttoken"),
}


def load_model(model_class: Any, source: str | None, config: Any, weights: Any = None) -> tuple[Any, set[str]]:
    """A float32 model with the weights of `source`, or else with `weights`, and the names of those that stay random."""
    model, found = model_class.from_pretrained(
        source,
        state_dict=weights,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
        use_kernels=False,  # or on a GPU, transformers downloads binaries to replace some layers
    )
    return model, {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}


def optional_json(name: str, file: str) -> Any:
    """The content of a JSON file of the encoder `name`, or None if it cannot be had."""
    path = optional_file(name, file)
    return read_json(Path(path)) if path else None


def is_out_of_reach(name: str, file: str) -> bool:
    """Whether neither the hub nor its cache can say if the encoder `name` has `file`."""
    if Path(name).is_dir() or try_to_load_from_cache(name, file) is not None:
        return False
    try:
        hf_hub_download(name, file)
    except LocalEntryNotFoundError:
        return True
    except HfHubHTTPError:  # the hub has answered
        return False
    return False


def own_pooling(name: str, config: Any) -> dict[str, Any] | None:
    """The `pooling` and `normalize` of the encoder `name`, and any `unsupported` parts. None for a plain encoder."""
    if not (modules := optional_json(name, "modules.json")):
        return _unknown_pooling(name, config)
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    pooler = (optional_json(name, f"{paths['Pooling']}/config.json") if "Pooling" in paths else None) or {}
    given = _mode_in(pooler)
    pooling = next((mode for mode, names in MODES.items() if given in names), None)
    unsupported = _other_modules([module["type"] for module in modules])
    if not pooling:
        unsupported.append(f"the pooling {given!r}")
    if pooler.get("include_prompt") is False:
        unsupported.append("a pooling that leaves out the prefix")
    return {"pooling": pooling, "normalize": "Normalize" in paths, "unsupported": unsupported}


def _unknown_pooling(name: str, config: Any) -> dict[str, Any] | None:
    """A model that was saved with no head is most often one for vectors, so its pooling must not be guessed."""
    has_no_head = any(each.endswith("Model") and "Head" not in each for each in config.architectures or ())
    if has_no_head and is_out_of_reach(name, "modules.json"):
        return {"unsupported": ["an unknown pooling (its modules.json is not cached, and the hub is out of reach)"]}
    return None


def _mode_in(pooler: dict[str, Any]) -> str:
    chosen = [key.removeprefix("pooling_mode_") for key, on in pooler.items() if "pooling_mode_" in key and on]
    return str(pooler.get("pooling_mode") or " and ".join(chosen))


def _other_modules(types: list[str]) -> list[str]:
    """In words, those of the modules with these import paths that Lockstep has no counterpart of."""
    found = []
    for path in types:
        if not path.startswith("sentence_transformers."):
            found.append(f"the module {path}")
        elif (kind := path.rpartition(".")[2]) not in ("Transformer", "Pooling", "Normalize"):
            found.append(f"a {kind} layer")
    return found


def gives_sentence_vectors(config: Any) -> bool:
    """Whether the encoder with this configuration came with the modules of sentence-transformers."""
    return "pooling" in (getattr(config, "sentence_pooling", None) or {})


def own_length(name: str) -> int | None:
    """The `max_seq_length` of the encoder `name`. Newer folders leave it to their tokenizer."""
    return (optional_json(name, ENCODER_SETTINGS) or {}).get("max_seq_length")


def own_settings(name: str) -> dict[str, Any]:
    """The `KEPT_SETTINGS` and `do_lower_case` of the encoder `name`, where it has them."""
    found: dict[str, Any] = {}
    for file, keys in ((MODEL_SETTINGS, KEPT_SETTINGS), (ENCODER_SETTINGS, ("do_lower_case",))):
        content = optional_json(name, file)
        if content is None and is_out_of_reach(name, file):
            log.warning(f"{file} of {name} is not cached and the hub is out of reach, so its settings are not used.")
        found |= {key: value for key, value in (content or {}).items() if key in keys and value}
    return found


def own_settings_of(config: Any) -> dict[str, Any]:
    """What `own_settings` found. An encoder's configuration holds it, so that a saved model keeps it."""
    return getattr(config, "sentence_settings", None) or {}
