"""Every setting, declared once: its type, its limits, its default, its help, and what it affects.

The command line, `lockstep.train` and the two Lightning classes all check their input against these classes.
`tests/test_settings_agree.py` keeps `conf/train.yaml` and the manual in line with them.
"""

import inspect
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    StrictInt,
    model_validator,
)
from pydantic.fields import FieldInfo

from lockstep import registry
from lockstep.errors import InputError, suggest
from lockstep.registry import extensible, import_path
from lockstep.schema import SAVED, Place, Section, also, declared, setting, validated
from lockstep.seeds import digest
from lockstep.tasks.spec import TaskSpec

ADAMW = "torch.optim.AdamW"
ADAM_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-7}
DEFAULT_PIECES = 8  # for `exact=true`
EPOCHS = 5  # for `max_epochs=auto`
MICRO_BATCH_TOKENS = 4096
HIDDEN: Final = "hidden"  # as `dropout`: the encoder's own on its hidden states, and none in attention or in heads
SHORT_PRECISIONS = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def default_cache_dir() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "lockstep")
    return Path(os.environ.get("LOCKSTEP_CACHE", shared)).expanduser()


Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Precision = Annotated[
    Literal["64-true", "32-true", "16-mixed", "bf16-mixed", "auto"],
    BeforeValidator(lambda value: SHORT_PRECISIONS.get(str(value), value)),
]
Limit = Annotated[PositiveInt | None, also({-1: None})]
# As in Lightning, a whole number counts and a fraction is a share.
CountOrShare = Annotated[StrictInt, Field(gt=0)] | Annotated[float, Field(gt=0, le=1)]
Devices = PositiveInt | Literal["auto"] | Annotated[list[NonNegativeInt], Field(min_length=1)]
Targets = dict[str, dict[str, Any]]  # a name -> {_target_: a class, and its arguments}


@extensible
class Model(Section):
    encoder: str = setting("sentence-transformers/all-MiniLM-L6-v2", "a hub name or a folder")
    dropout: BelowOne | Literal["hidden"] | None = setting(
        HIDDEN, "the encoder's own, but none in attention or heads; null keeps those too; a number sets them all"
    )
    freeze: StrictBool | NonNegativeInt = setting(
        False, "true trains only the heads; a number freezes the embeddings and that many lower layers"
    )
    gradient_checkpointing: bool = setting(
        False, "recompute activations in the backward pass, to save memory", "nothing"
    )
    packed: bool = setting(True, "compute no padding, where the encoder's family allows it", "rounding")
    attention: Literal["grouped", "flash", "auto"] = setting(
        "grouped", "or flash, on a GPU in 16 bits; auto suits the GPU", "rounding"
    )
    compile: Annotated[Literal["default", "reduce-overhead"] | None, also({True: "default", False: None})] = setting(
        None, "true compiles the layers; reduce-overhead adds CUDA graphs", "nothing", needs="packed"
    )


class Mixing(Section):
    """Keys other than `policy` are the policy's arguments."""

    model_config = ConfigDict(extra="allow")
    policy: str = setting("temperature", "divides the steps among the tasks that have no prob")


class Data(Section):
    root: Place = setting(".", "the base of relative paths", "content")
    split_seed: int = setting(0, "picks the held-out rows, so that runs with other seeds share a validation set")
    batch_size: PositiveInt = setting(32, "examples per optimizer step, over all devices")
    micro_batch_size: PositiveInt | None = setting(None, "the most examples on one device at once", "nothing")
    micro_batch_tokens: PositiveInt | Literal["auto"] | None = setting(
        MICRO_BATCH_TOKENS, "the most tokens on one device at once; null is no limit; auto suits the GPU", "rounding"
    )
    num_workers: NonNegativeInt | Literal["auto"] = setting(
        "auto",
        "loader processes per rank; auto is up to 4 for a GPU, and none for the CPU or your own Trainer",
        "nothing",
    )
    max_length: PositiveInt | None = setting(
        None, "the tokens at which an input is cut; null reads it whole, in windows of the encoder's limit"
    )
    cache_dir: Annotated[Place, BeforeValidator(lambda path: path or default_cache_dir())] = setting(
        None, "where tokens are kept; null is $LOCKSTEP_CACHE, or else ~/.cache/lockstep", "nothing"
    )

    @property
    def max_tokens(self) -> int | None:
        """`micro_batch_tokens`, once `gpus.suited` has replaced "auto"."""
        assert self.micro_batch_tokens != "auto"
        return self.micro_batch_tokens


@extensible
class Optim(Section):
    """Keys that are not listed here are the optimizer's arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)
    target: str = setting(ADAMW, "a subclass of torch.optim.Optimizer", alias="_target_")
    lr: NonNegativeFloat | Literal["auto"] = setting(
        "auto", "the peak learning rate; auto suits the encoder's width and depth"
    )
    head_lr_factor: NonNegativeFloat = setting(30.0, "new layers and adapters get this many times the rate")
    warmup: Share = setting(0.1, "the share of the steps in which the rate rises to its peak")
    schedule: str = setting("linear", "after the warm-up: linear, cosine, constant, or a function of your own")
    weight_decay: NonNegativeFloat = setting(0.01, "for all weights but biases and norms")
    betas: tuple[BelowOne, ...] | None = setting(
        None, "null is [0.9, 0.999] for Adam and AdamW, or the optimizer's own"
    )
    eps: PositiveFloat | tuple[float | None, ...] | None = setting(
        None, "null is 1e-7 for Adam and AdamW, or the optimizer's own"
    )
    fused: bool | Literal["auto"] = setting(
        "auto", "use the optimizer's fused kernel; auto does on the CPU", "rounding"
    )

    @model_validator(mode="before")
    @classmethod
    def _fills_in_adams_defaults(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or keys.get("_target_", ADAMW) not in (ADAMW, "torch.optim.Adam"):
            return keys
        return keys | {key: value for key, value in ADAM_DEFAULTS.items() if keys.get(key) is None}

    @property
    def arguments(self) -> dict[str, Any]:
        """The optimizer's arguments, besides the rate and the weight decay."""
        return self.model_dump(include={"betas", "eps"}, exclude_none=True) | (self.model_extra or {})


class Strategy(Section):
    name: Literal["auto", "ddp", "ddp_spawn", "deepspeed"] = setting("auto", "ddp, ddp_spawn or deepspeed", "nothing")
    stage: Annotated[int, Field(ge=0, le=3)] = setting(2, "DeepSpeed's ZeRO stage", "nothing")


class Trainer(Section):
    """A key has the meaning of the argument of Lightning's `Trainer` with the same name, if there is one."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = setting(
        "auto", "a CUDA GPU if there is one; or cpu, gpu, mps", "nothing"
    )
    devices: Annotated[Devices, also({-1: "auto"})] = setting(
        "auto", "per node; auto is the launcher's count, or every GPU, or one CPU process", "nothing"
    )
    num_nodes: PositiveInt | Literal["auto"] = setting("auto", "auto is the launcher's count, or one", "nothing")
    precision: Precision = setting("32-true", "or 64-true, bf16-mixed, 16-mixed; auto suits the GPU")
    tf32: bool = setting(False, "round the inputs of float32 matrix products on a GPU, which is faster", "rounding")
    max_steps: Limit = setting(None, "the run's length in optimizer steps; it wins over max_epochs")
    max_epochs: Limit | Literal["auto"] = setting("auto", "the run's length in epochs; auto is 5, or more for few rows")
    val_check_interval: CountOrShare | None = setting(
        None, "steps between validations, or a share of an epoch; null follows check_val_every_n_epoch"
    )
    check_val_every_n_epoch: PositiveInt | Literal["auto"] | None = setting(
        "auto", "epochs between validations; auto is 1, or more for a large val set; null validates at the end only"
    )
    limit_train_batches: CountOrShare | None = setting(None, "shortens an epoch to this many steps, or to this share")
    limit_val_batches: Annotated[NonNegativeInt | None, also({1.0: None})] = setting(
        None, "global batches per set during training; the final scores use all"
    )
    gradient_clip_val: NonNegativeFloat | None = setting(
        0.1, "the gradient's largest norm; it is low, so that no task drowns the others"
    )
    log_every_n_steps: PositiveInt = setting(10, "steps between logged losses", "nothing")
    enable_progress_bar: bool = setting(True, "draw a bar, where the output is a terminal", "nothing")
    num_sanity_val_steps: int = setting(0, "validation batches to try before training", "nothing")
    enable_model_summary: bool = setting(False, "print Lightning's table of layers", "nothing")
    deterministic: bool | Literal["warn"] | None = setting(None, "ask torch for deterministic kernels", "nothing")
    benchmark: bool | None = setting(None, "let cuDNN choose its kernels by timing them", "nothing")
    detect_anomaly: bool = setting(False, "name the operation that makes a gradient NaN, which is slow", "nothing")
    profiler: Literal["simple", "advanced", "pytorch"] | None = setting(None, "simple, advanced or pytorch", "nothing")

    def with_auto_epochs(self, epoch: int, least_steps: int, least_interval: int) -> Self:
        """With numbers of epochs for `auto`, given the steps in an epoch, and the least in a run and in an interval.

        If five epochs are too short, the run and its intervals between validations grow alike.
        """
        epochs, every, factor = self.max_epochs, self.check_val_every_n_epoch, 1
        if epochs == "auto" and not self.max_steps:
            factor = 1 if self.limit_train_batches else math.ceil(least_steps / (EPOCHS * epoch))
            epochs = EPOCHS * factor
        every = max(factor, math.ceil(least_interval / epoch)) if every == "auto" else every and every * factor
        return self.model_copy(update={"max_epochs": epochs, "check_val_every_n_epoch": every})

    def steps(self, epoch: int) -> int:
        """The run's length, given the steps in an epoch."""
        if not (self.max_steps or self.max_epochs):
            raise InputError("Set trainer.max_steps or trainer.max_epochs: the schedule needs the run's length.")
        return self.max_steps or (EPOCHS if self.max_epochs == "auto" else self.max_epochs or 0) * epoch

    def steps_between_validations(self, epoch: int) -> int | None:
        """None validates only after the last step."""
        if isinstance(self.val_check_interval, float):
            return max(1, math.floor(self.val_check_interval * epoch))
        if self.val_check_interval is None and self.check_val_every_n_epoch:
            return (1 if self.check_val_every_n_epoch == "auto" else self.check_val_every_n_epoch) * epoch
        return self.val_check_interval


class Checkpoint(Section):
    every_n_steps: PositiveInt | None = setting(500, "one is also written on a signal, and at the end", "nothing")
    keep: PositiveInt = setting(1, "above 1, that many are also kept under their steps' names", "nothing")
    select: Literal["auto", "best", "last"] = setting(
        "auto", "the weights for model/: best, last, or auto, which is last unless best wins by more than noise"
    )


class EarlyStopping(Section):
    patience: PositiveInt | None = setting(None, "stop after this many validations without a gain")
    min_delta: NonNegativeFloat = setting(0.0, "the least rise of val/score that counts as a gain")


class Glue(Section):
    dir: str | None = setting(
        None, "a glue_data folder; null looks in data.root, its glue_data/ and its glue/, then reads the hub", "content"
    )
    hub: str = setting("nyu-mll/glue", "the data set on the hub", "content")


@extensible
class Settings(Section):
    seed: int = setting(0, "decides the order, the heads' first weights and the dropout masks")
    run_dir: Place | None = setting(
        None, "null is a new folder under outputs/; give an earlier one to continue that run", "nothing"
    )
    init_from: Place | None = setting(
        None, "a run, a model/ folder or a checkpoint whose weights to start from", "content"
    )
    ckpt_path: Place | None = setting(
        None, "a checkpoint from elsewhere to continue; run_dir's own one wins", "nothing"
    )
    trust_code: bool = setting(False, "let a saved model import code from its own folder", "nothing")
    exact: Annotated[PositiveInt | None, also({True: DEFAULT_PIECES, False: None}), also({0: None})] = setting(
        None, "N cuts each batch into N pieces, for the same bits on up to N ranks; true is 8"
    )
    timeout_s: PositiveFloat = setting(600.0, "a step that takes longer ends the job", "nothing")
    tasks: dict[str, TaskSpec] = setting(dict, "each task's name and keys")
    glue: Glue = setting(Glue, "where the GLUE tasks read from")
    model: Model = setting(Model, "the encoder, and how it runs")
    mixing: Mixing = setting(Mixing, "the policy, and its arguments")
    data: Data = setting(Data, "batches and loading")
    optim: Optim = setting(
        Optim, "other keys go to the optimizer, as in optim._target_=torch.optim.SGD optim.momentum=0.9"
    )
    strategy: Strategy = setting(Strategy, "how several ranks work together")
    trainer: Trainer = setting(Trainer, "devices, precision and the run's length")
    checkpoint: Checkpoint = setting(Checkpoint, "what is saved, and when")
    early_stopping: EarlyStopping = setting(EarlyStopping, "ends a run that no longer improves")
    features: Targets = setting(dict, "name: {_target_: a lockstep.Feature, ...}")
    loggers: Targets = setting(dict, "name: {_target_: a Lightning logger, ...}", "nothing")
    callbacks: Targets = setting(dict, "name: {_target_: a Lightning callback, ...}", "nothing")

    def changed(self, **sections: Any) -> Self:
        """A copy with some keys changed, as in `changed(seed=1, trainer={"max_steps": 5})`."""
        return self.model_validate(merged(self.model_dump(), sections))

    def changed_keys(self) -> list[str]:
        """The dotted keys that are not left to their defaults."""
        return list(flattened(self.model_dump(exclude_defaults=True)))

    def value_of(self, key: str) -> Any:
        return attrgetter(key)(self)

    def left_to_the_gpu(self) -> list[str]:
        """The dotted keys that wait for `gpus.suited` to give them a value."""
        keys = ("trainer.precision", "model.attention", "data.micro_batch_tokens")
        return [key for key in keys if self.value_of(key) == "auto"]

    def in_full_precision(self) -> Self:
        """A copy that computes in 32 bits or more, with the default kernels."""
        precision = "64-true" if self.trainer.precision == "64-true" else "32-true"
        rounding = {name for name, field in Model.model_fields.items() if declared(field, "affects") == "rounding"}
        plain = Model().model_dump(include=rounding - {"packed"})
        return self.changed(trainer={"precision": precision, "tf32": False}, model=plain)

    def decisive(self) -> dict[str, Any]:
        """The settings that decide the result, by dotted key. Files count by their content, which is not read here."""
        return dict(_decisive(self, "", exact=bool(self.exact)))

    def digest(self) -> str:
        """Names a default folder: the same for the same work, whatever the layout."""
        sets = [(task.train, task.val, task.test) for task in self.tasks.values()]
        return digest([self.decisive(), self.data.root, self.init_from, sets])


def _decisive(section: Section, prefix: str, exact: bool) -> Iterator[tuple[str, Any]]:
    plain = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        key, value, needs = field.alias or name, getattr(section, name), declared(field, "needs")
        counts = {"nothing": False, "rounding": exact, "content": isinstance(value, float)}  # a share is no file
        if not counts.get(declared(field, "affects"), True) or (needs and not getattr(section, needs)):
            continue
        if isinstance(value, Section):
            yield from _decisive(value, f"{prefix}{key}.", exact)
        elif name == "tasks":
            for task, spec in value.items():
                yield from _decisive(spec, f"tasks.{task}.", exact)
        else:
            yield from flattened({key: plain[key]}, prefix).items()
    yield from flattened({key: plain[key] for key in section.model_extra or {}}, prefix).items()


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def merged(tree: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(tree)
    for key, value in changes.items():
        result[key] = merged(tree.get(key) or {}, value) if isinstance(value, dict) else value
    return result


# The keyword arguments of the two Lightning classes. Each is a setting under a short name.

C = TypeVar("C", bound=type)
Keywords = Mapping[str, str]  # an argument's name -> the setting's dotted key


def _of_addons(of_class: str) -> list[Keywords]:
    return [manifest.get("keywords", {}).get(of_class, {}) for manifest in registry.addons().values()]


DATA_KEYWORDS = {
    **{name: f"data.{name}" for name in Data.model_fields},
    **{name: name for name in ("seed", "exact", "init_from", "trust_code")},
    **{name: key for table in _of_addons("data") for name, key in table.items()},
}
MODULE_KEYWORDS = {
    "optimizer": "optim._target_",
    **{name: f"optim.{name}" for name in Optim.model_fields if name not in ("target", "betas", "eps")},
    **{
        name: f"model.{name}"
        for name in ("dropout", "freeze", "gradient_checkpointing", "packed", "attention", "compile")
    },
    **{name: key for table in _of_addons("module") for name, key in table.items()},
}


def as_tree(keywords: Keywords, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` as nested settings."""
    tree: dict[str, Any] = {}
    for name, value in arguments.items():
        if name not in keywords:
            hint = suggest(name, keywords) + registry.note_on_missing()
            raise InputError(f"{name} is not an argument of this class. {hint}")
        *sections, key = keywords[name].split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[key] = value
    return tree


def with_changes(settings: Settings, tree: Mapping[str, Any], context: Any = None) -> Settings:
    """`settings` with the values in `tree`, or an `InputError` that names the first wrong one."""
    given = settings.model_dump(exclude_unset=True, include=set(Settings.model_fields))
    settings = validated(Settings, merged(given, tree), context=context)
    for key in settings.left_to_the_gpu():
        raise InputError(f"{key}: auto needs `lockstep.train`, which knows the GPUs. Give this class a value.")
    return settings


def module_settings(settings: Settings, arguments: Mapping[str, Any], saved: bool = False) -> Settings:
    """`settings` with the arguments of `MultiTaskModule`. If they are `saved` ones, some may have no effect."""
    named = {name: value for name, value in arguments.items() if name != "optimizer_args"}
    for name in named.keys() & {"optimizer", "schedule"}:
        named[name] = import_path(named[name])
    tree = merged({"optim": dict(arguments["optimizer_args"] or {})}, as_tree(MODULE_KEYWORDS, named))
    return with_changes(settings, tree, SAVED if saved else None)


def module_arguments(settings: Settings) -> dict[str, Any]:
    """The arguments of `MultiTaskModule` that give `settings`."""
    values = flattened(settings.model_dump(exclude={"tasks"}))
    return {name: values[key] for name, key in MODULE_KEYWORDS.items()} | {"optimizer_args": settings.optim.arguments}


def keywords_of_unused_addons(settings: Settings) -> list[str]:
    """A checkpoint leaves these arguments of `MultiTaskModule` out, so that it opens without those add-ons."""
    changed = set(settings.changed_keys())
    return [name for table in _of_addons("module") if changed.isdisjoint(table.values()) for name in table]


def all_fields(section: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Each setting's dotted key and declaration."""
    for name, field in section.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Section):
            yield from all_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field


def default_of(key: str) -> Any:
    """The default of the setting with this dotted key, as JSON gives it back. None if it has none."""
    section, *rest = key.split(".")
    field = TaskSpec.model_fields.get(rest[1]) if section == "tasks" and len(rest) == 2 else _FIELDS.get(key)
    if field is None or field.is_required():
        return None
    return json.loads(json.dumps(field.get_default(call_default_factory=True), default=str))


_FIELDS = dict(all_fields())


def with_keywords_listed(keywords: Keywords) -> Callable[[C], C]:
    """A decorator that adds `keywords` to a class's docstring, with their defaults and their help."""

    def add_to(cls: C) -> C:
        fields = dict(all_fields())
        lines = [
            f"    {name}={fields[key].default!r}: {fields[key].description} ({key})" for name, key in keywords.items()
        ]
        cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Settings:", *lines])
        return cls

    return add_to
