"""Task kinds. Each is one file or folder with one subclass of `lockstep.tasks.base.Task`."""

KINDS = {
    "classification": f"{__name__}.classification.Classification",
    "multilabel": f"{__name__}.multilabel.Multilabel",
    "regression": f"{__name__}.regression.Regression",
    "tagging": f"{__name__}.tagging.Tagging",
    "spans": f"{__name__}.spans.Spans",
    "relations": f"{__name__}.relations.Relations",
    "qa": f"{__name__}.qa.QuestionAnswering",
    "mlm": f"{__name__}.mlm.MaskedLM",
    "embedding": f"{__name__}.embedding.Embedding",
    "ranking": f"{__name__}.ranking.Ranking",
}
