"""What a task's calibration adds to its export for plain `transformers`."""

from lockstep.addons.confidence.calibration import calibration_of, wanted_accuracy, why_it_never_answers
from lockstep.addons.export.recipe import ExportRecipe
from lockstep.tasks.base import Task


def add_calibration(task: Task, recipe: ExportRecipe) -> None:
    calibration = calibration_of(task)
    recipe.temperature = calibration.temperature
    if wanted_accuracy(task):
        recipe.limit = f"{recipe.limit} The export never abstains. For that, use format=onnx.".strip()
    if reason := why_it_never_answers(task):
        recipe.limit += f" There, and in Lockstep, {reason}"
    if calibration.rows:
        recipe.notes = f"{calibration.summary()} It is part of the output layer."
