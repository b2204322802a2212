"""What a kind adds to its export for plain `transformers`, beside the weights."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.tasks.base import Task

SPAN_USAGE = """from transformers import AutoModelForQuestionAnswering, AutoTokenizer

model = AutoModelForQuestionAnswering.from_pretrained("path/to/this/folder")
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")"""
VECTOR_USAGE = """from sentence_transformers import SentenceTransformer

model = SentenceTransformer("path/to/this/folder")
model.similarity(model.encode_query(["a query"]), model.encode_document(["a passage", "another"]))"""


@dataclass
class ExportRecipe:
    """A kind takes its parent's recipe, and changes the fields that differ."""

    pipeline: str  # the model card's `pipeline_tag`
    usage: str  # the card's Python code that loads the model
    library: str = "transformers"  # the card's `library_name`
    notes: str = ""  # Markdown, below that code
    limit: str = ""  # what Lockstep does and the export cannot. It is printed, and stands in the card.
    config: dict[str, Any] = field(default_factory=dict)  # further keys of `config.json`
    files: dict[str, Any] = field(default_factory=dict)  # by name: an array for `.npy`, and otherwise JSON
    prefix_space: bool = False  # whether the tokenizer is to put a space before a text's first word


def default_recipe(task: "Task") -> ExportRecipe:
    """The recipe that follows from the task's head."""
    if task.pools_only:
        recipe = ExportRecipe("sentence-similarity", VECTOR_USAGE, "sentence-transformers")
    elif task.head == "sequence":
        every_label = ["top_k=None"] if task.problem_type == "multi_label_classification" else []
        usage = pipeline_usage("text-classification", "truncation=True", *every_label)
        recipe = ExportRecipe("text-classification", usage)
    elif task.head == "span":
        recipe = ExportRecipe("question-answering", SPAN_USAGE)
    else:
        pipeline = "token-classification" if task.head == "token" else "fill-mask"
        recipe = ExportRecipe(pipeline, pipeline_usage(pipeline))
    if task.can_truncate and task.truncation in (False, "middle"):
        own = "keeps both ends of a longer input" if task.truncation else "reads a longer input whole, in windows"
        recipe.limit = f"The export reads at most {task.max_length} tokens from one end. Lockstep {own}."
    if task.calibration.rows:
        recipe.notes = f"{task.calibration.summary()} It is part of the output layer."
    elif task.head != "sequence":
        recipe.notes = f"Give it at most {task.max_length} tokens at a time. Lockstep runs longer texts in windows."
    return recipe


def pipeline_usage(pipeline: str, *options: str) -> str:
    """The code that opens an export with `transformers.pipeline`."""
    arguments = ", ".join([f'"{pipeline}"', '"path/to/this/folder"', *options])
    return f"from transformers import pipeline\n\nmodel = pipeline({arguments})"
