"""The encoding shared by kinds that give one answer for a text, a pair or many columns."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from lockstep.doc import Doc
from lockstep.tasks.batch import Example, Window
from lockstep.tasks.long_inputs import Ids, ReadsInWindows, fitted


class SequenceTask(ReadsInWindows):
    """The head returns one row of logits per example, however many windows it fills.

    Attributes:
        columns: With three or more `text` columns, the names that the model reads before their cells. They stay those
            of training, whatever a later file calls them. With one or two it is empty.
    """

    problem_type: ClassVar[str | None] = None  # tells `transformers.pipeline` how to read the logits

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.columns: list[str] = []
        if self.reader(self.spec).has_many_columns:
            self._lay_out_columns()

    def _lay_out_columns(self) -> None:
        """Short columns lead, and so keep their positions in every row."""
        names, choices = list(map(str, self.spec.text_columns)), self.decided.of_kind
        if len(choices.get("columns", ())) != len(names):
            choices.update(columns=names, order=self.survey.shortest_first or list(range(len(names))))
        self.columns, self._order = choices["columns"], choices["order"]
        first, *others = self.tokenizer.plain_pieces([f"{self.columns[at]}:" for at in self._order])
        self._headings = [first, *(self.tokenizer.separator + ids for ids in others)]
        self._room = self.max_length - self.tokenizer.special_tokens(1) - sum(map(len, self._headings))
        if (lacking := 2 * len(names) - self._room) > 0:
            problem = f"{len(names)} columns with their names need at least {self.max_length + lacking} tokens"
            remedy = "Name fewer columns, or raise max_length as far as the encoder allows"
            raise self.error("text", f"{problem}, and a window has {self.max_length}. {remedy}.")

    @abstractmethod
    def target(self, doc: Doc) -> tuple[list[float], float]:
        """A labelled document's target and weight."""

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        tokenised = self._cell_pieces if self.columns else self.tokenizer.pieces
        columns = [tokenised(texts) for texts in zip(*(doc.texts for doc in docs), strict=True)]
        examples = []
        for doc, *pieces in zip(docs, *columns, strict=True):
            target, weight = self.target(doc) if doc.meta.labelled else ([], 1.0)
            examples.append(Example.of_texts([self.windows(*pieces)], target, weight))
        return examples

    def windows(self, *texts: Ids) -> list[Window]:
        """Many columns become one text, in which every window has all their names."""
        if not self.columns:
            return super().windows(*texts)
        cut = bool(self.decided.truncate) and sum(map(len, texts)) > self._room
        windows = []
        for cells in fitted([texts[at] for at in self._order], self._room, self.decided.truncate):
            ids = [token for heading, cell in zip(self._headings, cells, strict=True) for token in heading + cell]
            windows.append(self.tokenizer.window(ids)._replace(cut=cut))
        return windows

    def _cell_pieces(self, cells: Sequence[str]) -> list[Ids]:
        return self.tokenizer.plain_pieces([cell and f" {cell}" for cell in cells])  # the space after the name's colon
