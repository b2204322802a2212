"""SQuAD's layout of a JSON file: articles, with paragraphs, with questions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lockstep.errors import InputError


def with_questions(document: Any, path: Path) -> Any:
    """A record for each question in place of each article. Any other `document` is returned as it is."""
    given = document if isinstance(document, list) else [document]
    if not any(map(_is_article, given)):
        return document
    records: list[Any] = []
    for number, record in enumerate(given, 1):
        try:
            records += _questions(record) if _is_article(record) else [record]
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"{path}, article {number}: each SQuAD paragraph needs a `context` and a list `qas`."
            ) from None
    return records


def _is_article(record: Any) -> bool:
    return isinstance(record, dict) and isinstance(record.get("paragraphs"), list)


def _questions(article: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for paragraph in article["paragraphs"]:
        for question in paragraph["qas"]:
            answers = [] if question.get("is_impossible") else question.get("answers")
            yield {"title": article.get("title"), **question, "context": paragraph["context"], "answers": answers}
