"""Label a file, or a typed text.

  lockstep predict run_dir=R input=F [name=TASK] [output=F.csv] [top_k=3] [keep=[id]] [trainer.devices=4]
  lockstep predict run_dir=R text='Where is my parcel?' [pair='a second text'] [name=TASK]

Without `name`, every task that fits the input answers. There is one result per input, in order. `output` is
CSV, TSV or Parquet if its name says so, and otherwise JSON lines, as on the terminal. `top_k` adds the likeliest
labels with their probabilities, and `keep` copies columns of the input. With role=passage, an embedding task takes the
inputs as passages, and not as queries.

The file needs the tasks' text columns and no labels. Name other columns with tasks.TASK.text=, and override
reader keys in the same way. For question answering, `text` is the question and `pair` the context.
"""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt

from lockstep.commands import saved
from lockstep.commands.saved import SavedSettings, check_output, data_files, saved_settings
from lockstep.config.arguments import Arguments
from lockstep.distributed.launch import launch
from lockstep.errors import InputError, suggest
from lockstep.settings import Place
from lockstep.tasks.spec import Column

TASK_KEYS = ("text", "group", "batch_size", "format", "delimiter", "quoting", "header", "encoding")  # for an input file

Columns = Annotated[tuple[Column, ...], BeforeValidator(lambda keys: [keys] if isinstance(keys, str | int) else keys)]


class PredictSettings(SavedSettings):
    name: str | None = None
    input: str | None = None
    text: str | None = None
    pair: str | None = None
    output: Place | None = None
    top_k: PositiveInt | None = None
    role: str | None = None
    keep: Columns = ()
    typed_keys: dict[str, list[str]] = Field(default_factory=dict)  # by task: those typed, as against saved with it

    def used_keys(self) -> set[str]:
        keys = saved.DEVICE_KEYS | saved.LAUNCH_KEYS
        if self.text is None or self.input is not None:
            keys |= saved.SPEED_KEYS | saved.BATCH_KEYS | saved.LOOP_KEYS | {"data.root", "trainer.enable_progress_bar"}
            return keys | {f"tasks.*.{key}" for key in TASK_KEYS}
        if self.trainer.precision in ("32-true", "64-true"):  # a typed text never runs in 16 bits
            keys.add("trainer.precision")
        return keys | {"model.packed"}


def run(arguments: Arguments) -> int:
    settings = saved_settings(arguments, PredictSettings)
    check_output(settings.output, data_files(settings))
    name = next(iter(settings.tasks)) if settings.name is None and len(settings.tasks) == 1 else settings.name
    if name is not None and name not in settings.tasks:
        raise InputError(f"name: the model has no task {name!r}. {suggest(name, settings.tasks)}")
    if (settings.input is None) == (settings.text is None):
        raise InputError("Give either input=FILE or text='…'.")
    if settings.input is None and settings.keep:
        raise InputError("keep copies columns of a file, so it needs input=FILE.")
    if settings.text is None and settings.pair is not None:
        raise InputError("pair goes with text='…'. For a file, name both columns with tasks.TASK.text=[a,b].")
    given = {key for key, value in arguments.changes() if value is not None}
    typed = {task: [key for key, _ in spec if f"tasks.{task}.{key}" in given] for task, spec in settings.tasks.items()}
    return launch(
        "lockstep.commands.inference:predict", settings.model_copy(update={"name": name, "typed_keys": typed})
    )
