"""What a tagger adds to an export: its moves between tags, and the model card's code that tags a text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from jinja2 import Environment, PackageLoader, StrictUndefined

from lockstep.readers.tag_roles import role_and_type
from lockstep.tasks.tagging import Tagging

if TYPE_CHECKING:
    from lockstep.addons.export.recipe import ExportRecipe

MOVES_FILE = "tag_moves.npy"
BESIDE_PIPELINE = """The pipeline finds words in its own way, and tags each word alone.
This function gives exactly the tags that Lockstep gives:"""
NO_PIPELINE = (
    "Call `model(text)`. Do not use `transformers.pipeline`, which cuts a text in another way than training did."
)


class WordsInCard(NamedTuple):
    """The card's code that makes `words` of `text`."""

    lines: Sequence[str] = ("words = text.split()",)
    imports: Sequence[str] = ()
    cuts_inside_runs: bool = False  # whether words may have no space between them


@runtime_checkable
class CutsWords(Protocol):
    def words_in_card(self) -> WordsInCard:
        """For a tagger that does not cut a text at white space."""


def adjust_for_tagger(task: Tagging, recipe: "ExportRecipe") -> None:
    words = task.words_in_card() if isinstance(task, CutsWords) else WordsInCard()
    recipe.prefix_space = True  # as `Tagging.encode` does
    if task.moves is not None:
        recipe.files[MOVES_FILE] = task.moves
    code = _card_code(task, words)
    if words.cuts_inside_runs:  # the pipeline cuts a text only as its tokenizer does, so it cannot find such words
        recipe.usage, recipe.notes = code, NO_PIPELINE
        return
    if task.tokenizer.pretrained.is_fast:
        # The pipeline joins words into entities only by the prefixes `B-` and `I-`, or by runs of one tag.
        joins = all(tag == "O" or tag[:2] in ("B-", "I-") or role_and_type(tag) == ("I", tag) for tag in task.labels)
        options = ['aggregation_strategy="first"'] if task.entities and joins else []
        recipe.use_pipeline(f"stride={task.overlap}", *options)
    recipe.notes = f"{BESIDE_PIPELINE}\n\n```python\n{code}\n```"


def _card_code(task: Tagging, words: WordsInCard) -> str:
    """The model card's `tag(text)`. If words may have no space between them, it adds `model(text)`."""
    templates = Environment(loader=PackageLoader(__package__, "."), undefined=StrictUndefined, trim_blocks=True)
    code = templates.get_template("tagger_code.jinja").render(
        task=task,
        words=words,
        roles={tag: role_and_type(tag) if task.entities else ("S", tag) for tag in task.labels},
        moves_file=MOVES_FILE,
    )
    return code.rstrip()
