"""Label a file, or a typed text.

  lockstep predict run_dir=R name=TASK input=F [output=F.jsonl] [trainer.devices=4]
  lockstep predict run_dir=R name=TASK text='Where is my parcel?' [pair='a second text']

It writes one JSON line per input, in order: to `output`, or else to the terminal. The file needs the
task's text columns and no labels. Name other columns with tasks.TASK.text=, and override reader keys in
the same way. For question answering, `text` is the question and `pair` the context.
"""

from lockstep.commands.saved import SavedSettings, check_output, data_files, saved_settings
from lockstep.config.arguments import Arguments
from lockstep.errors import InputError, suggest
from lockstep.launch import launch
from lockstep.settings import Place

READING = ("format", "delimiter", "quoting", "header", "encoding")


class PredictSettings(SavedSettings):
    name: str | None = None
    input: str | None = None
    text: str | None = None
    pair: str | None = None
    output: Place | None = None
    reader_keys: tuple[str, ...] = ()  # those typed for this input, as against saved with the task


def run(arguments: Arguments) -> int:
    settings = saved_settings(arguments, PredictSettings)
    check_output(settings.output, data_files(settings))
    name = next(iter(settings.tasks)) if settings.name is None and len(settings.tasks) == 1 else settings.name
    if name not in settings.tasks:
        problem = f"the model has no task {name!r}" if name else "say which task to use"
        raise InputError(f"name: {problem}. {suggest(name or '', settings.tasks)}")
    if (settings.input is None) == (settings.text is None):
        raise InputError("Give either input=FILE or text='…'.")
    typed = [key for key in READING if arguments.value(f"tasks.{name}.{key}") is not None]
    return launch(
        "lockstep.commands.inference:predict", settings.model_copy(update={"name": name, "reader_keys": tuple(typed)})
    )
