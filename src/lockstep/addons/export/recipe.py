"""What a kind adds to its export for plain `transformers`, beside the weights."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from lockstep import registry
from lockstep.addons.export.tagger import adjust_for_tagger
from lockstep.model.heads import problem_type
from lockstep.tasks.base import Task
from lockstep.tasks.batch import TEXT_HEADS
from lockstep.tasks.long_inputs import ReadsInWindows
from lockstep.tasks.tagging import Tagging

SPAN_USAGE = """from transformers import AutoModelForQuestionAnswering, AutoTokenizer

model = AutoModelForQuestionAnswering.from_pretrained("path/to/this/folder")
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")"""
VECTOR_USAGE = """from sentence_transformers import SentenceTransformer

model = SentenceTransformer("path/to/this/folder")
model.similarity(model.encode_query(["a query"]), model.encode_document(["a passage", "another"]))"""


@dataclass
class ExportRecipe:
    """What goes into the export's configuration, tokenizer, files and model card."""

    pipeline: str  # the model card's `pipeline_tag`
    usage: str = ""  # the card's Python code that loads the model
    library: str = "transformers"  # the card's `library_name`
    notes: str = ""  # Markdown, below that code
    limit: str = ""  # what Lockstep does and the export cannot. It is printed, and stands in the card.
    config: dict[str, Any] = field(default_factory=dict)  # further keys of `config.json`
    files: dict[str, Any] = field(default_factory=dict)  # by name: an array for `.npy`, and otherwise JSON
    prefix_space: bool = False  # whether the tokenizer is to put a space before a text's first word
    temperature: float = 1.0  # divides the output layer

    def use_pipeline(self, *options: str) -> None:
        """Make the card open the export with `transformers.pipeline`."""
        arguments = ", ".join([f'"{self.pipeline}"', '"path/to/this/folder"', *options])
        self.usage = f"from transformers import pipeline\n\nmodel = pipeline({arguments})"


@runtime_checkable
class AdjustsExport(Protocol):
    def adjust_export(self, recipe: ExportRecipe) -> None:
        """Change the recipe that follows from the task's head."""


def recipe_for(task: Task) -> ExportRecipe:
    recipe = _recipe_of_head(task)
    if isinstance(task, ReadsInWindows) and (truncate := task.decided.truncate) in (False, "middle"):
        own = "keeps both ends of a longer input" if truncate else "reads a longer input whole, in windows"
        recipe.limit = f"The export reads at most {task.max_length} tokens from one end. Lockstep {own}."
    if task.head not in TEXT_HEADS:
        recipe.notes = f"Give it at most {task.max_length} tokens at a time. Lockstep runs longer texts in windows."
    if "confidence" in registry.addons():
        from lockstep.addons.confidence.for_export import add_calibration

        add_calibration(task, recipe)
    if isinstance(task, AdjustsExport):
        task.adjust_export(recipe)
    elif isinstance(task, Tagging):
        adjust_for_tagger(task, recipe)
    return recipe


def _recipe_of_head(task: Task) -> ExportRecipe:
    if task.head == "vector":
        return ExportRecipe("sentence-similarity", VECTOR_USAGE, "sentence-transformers")
    if task.head == "span":
        return ExportRecipe("question-answering", SPAN_USAGE)
    pipelines = {"sequence": "text-classification", "token": "token-classification", "masked_lm": "fill-mask"}
    recipe, options = ExportRecipe(pipelines[task.head]), ["truncation=True"] if task.head == "sequence" else []
    recipe.use_pipeline(*options, *(["top_k=None"] if problem_type(task) == "multi_label_classification" else []))
    return recipe
