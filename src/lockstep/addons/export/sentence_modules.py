"""The files in which sentence-transformers is told how an export's hidden states become one vector."""

from typing import Any

from lockstep.model.model_files import ENCODER_SETTINGS, KEPT_SETTINGS, MODEL_SETTINGS, MODES, own_settings_of


def module_files(pooling: str, normalize: bool, hidden_size: int, max_length: int) -> dict[str, Any]:
    """The JSON files, by name, that `SentenceTransformer` needs beside an encoder and its tokenizer."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    if normalize:
        paths["Normalize"] = "2_Normalize"
    modes = {f"pooling_mode_{older}": mode == pooling for mode, (_, older) in MODES.items()}
    return {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": hidden_size, **modes},
        ENCODER_SETTINGS: {"max_seq_length": max_length},
    }


def with_own_settings(files: dict[str, Any], config: Any) -> dict[str, Any]:
    """An export's `files`, with the settings of the encoder that its task has not replaced."""
    own, written = own_settings_of(config), files.get(MODEL_SETTINGS, {})
    settings = {key: own[key] for key in KEPT_SETTINGS if key in own} | written
    if any((own.get("prompts") or {}).values()):
        settings["prompts"] = own["prompts"] | written.get("prompts", {})
        settings["default_prompt_name"] = own.get("default_prompt_name")
    encoder = files[ENCODER_SETTINGS] | {"do_lower_case": bool(own.get("do_lower_case"))}
    return files | {MODEL_SETTINGS: settings, ENCODER_SETTINGS: encoder}
