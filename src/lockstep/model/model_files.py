"""Read an encoder's files, on the hub or in a folder."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from lockstep.files import read_json
from lockstep.model.transformers_internals import optional_file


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
