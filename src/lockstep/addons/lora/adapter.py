"""An encoder that is a PEFT adapter, such as a LoRA. It is merged into its base model."""

import re
from typing import Any

import transformers
from torch import Tensor

from lockstep.errors import InputError
from lockstep.internals import optional_file
from lockstep.model.model_files import load_model
from lockstep.registry import require_extra

ADAPTER_CONFIG = "adapter_config.json"
WHOLE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
# The class around the base model, by the adapter's `task_type`.
TASK_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
}
OUTPUT_LAYER = re.compile(r"\.(classifier|classifier\.out_proj|score)\.weight$")


class Adapter:
    """The adapter `name`, on the hub or in a folder. `settings` is the content of its `ADAPTER_CONFIG`."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        require_extra("lora", "peft")
        self.name, self.settings, self.base = name, settings, settings.get("base_model_name_or_path")
        if not self.base:
            raise self._error(f"names no base model in {ADAPTER_CONFIG}")
        if settings.get("megatron_config"):
            raise self._error("would import a module of its own choice (megatron_core)")
        if any(optional_file(name, file) for file in WHOLE_WEIGHTS):
            raise self._error("lies beside a whole model's weights, which may or may not include it")

    def source_of(self, file: str) -> str:
        """The adapter if it brings `file`, and otherwise its base model."""
        return self.name if optional_file(self.name, file) else str(self.base)

    def merged(self, config: Any) -> tuple[Any, dict[str, Tensor]]:
        """The model that the adapter was trained in, and those of its weights that are not random."""
        import peft

        adapter_config, own = peft.PeftConfig.from_pretrained(self.name), peft.load_peft_weights(self.name, "cpu")
        if adapter_config.is_prompt_learning:
            raise self._error("adds virtual tokens, which cannot be merged into the weights")
        for key in filter(OUTPUT_LAYER.search, own):
            config.num_labels = len(own[key])
        model, random = load_model(self._model_class(), self.base, config)
        adapted = peft.get_peft_model(model, adapter_config)
        loading: Any = peft.set_peft_model_state_dict(adapted, dict(own))
        if unused := loading.unexpected_keys:
            raise self._error(f"has the weight {unused[0]}, which does not fit {self.base}")
        model = adapted.merge_and_unload()
        random -= {key.removeprefix("base_model.model.") for key in own}
        return model, {key: weight for key, weight in model.state_dict().items() if key not in random}

    def _model_class(self) -> Any:
        """An adapter with no `task_type` records its model's class. It counts only if `transformers` has it."""
        recorded = getattr(transformers, str((self.settings.get("auto_mapping") or {}).get("base_model_class")), None)
        if isinstance(recorded, type) and issubclass(recorded, transformers.PreTrainedModel):
            return recorded
        return getattr(transformers, TASK_CLASSES.get(str(self.settings.get("task_type")), "AutoModel"))

    def _error(self, problem: str) -> InputError:
        return InputError(f"model.encoder: the adapter {self.name} {problem}. Give a folder with one whole model.")
