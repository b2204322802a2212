"""The files that an encoder may have beside its weights, on the hub or in a folder."""

from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from lockstep.files import read_json
from lockstep.model.transformers_internals import optional_file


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
