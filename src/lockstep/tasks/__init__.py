"""Task kinds. Each is one file or folder with one subclass of `lockstep.tasks.base.Task`."""

from lockstep import registry

KINDS = {
    "classification": f"{__name__}.classification:Classification",
    "regression": f"{__name__}.regression:Regression",
    "tagging": f"{__name__}.tagging:Tagging",
    "mlm": f"{__name__}.mlm:MaskedLM",
    **registry.entries("kinds"),
}
