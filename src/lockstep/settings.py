"""The types and limits of the settings. Their defaults and meanings are in `conf/`."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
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

from lockstep.defaults import ADAM_DEFAULTS, DEFAULT_PIECES, LORA_ALPHA, MICRO_BATCH_TOKENS, PROTECTION_WEIGHT
from lockstep.errors import InputError
from lockstep.seeds import digest
from lockstep.tasks.spec import Section, TaskSpec

ADAMW = "torch.optim.AdamW"
_PRECISIONS = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}

Place = Annotated[
    Path,
    BeforeValidator(lambda path: str(path) if isinstance(path, int | float) else path),
    AfterValidator(lambda path: path.expanduser().absolute()),
]
Share = Annotated[float, Field(ge=0, le=1)]
Precision = Annotated[
    Literal["64-true", "32-true", "16-mixed", "bf16-mixed"],
    BeforeValidator(lambda value: _PRECISIONS.get(str(value), value)),
]
Limit = Annotated[PositiveInt | None, BeforeValidator(lambda value: None if value == -1 else value)]
# As in Lightning, a whole number counts and a fraction is a share.
CountOrShare = Annotated[StrictInt, Field(gt=0)] | Annotated[float, Field(gt=0, le=1)]


class Lora(Section):
    rank: PositiveInt | None = None
    alpha: PositiveFloat = LORA_ALPHA


class Protection(Section):
    weight: NonNegativeFloat = PROTECTION_WEIGHT
    rehearse: bool = True


class Model(Section):
    encoder: str
    dropout: Annotated[float, Field(ge=0, lt=1)] | Literal["hidden"] | None
    gradient_checkpointing: bool
    freeze: StrictBool | NonNegativeInt = False
    lora: Lora = Lora()
    packed: bool
    attention: Literal["grouped", "flash"]
    compile: Annotated[
        Literal["default", "reduce-overhead"] | None,
        BeforeValidator(lambda value: "default" if value is True else value or None),
    ]

    @model_validator(mode="after")
    def _compiles_packed_input_only(self) -> "Model":
        if self.compile and not self.packed:
            raise ValueError("`compile` needs `packed`")
        if self.lora.rank is None and self.lora != Lora():
            raise ValueError("`lora.alpha` needs `lora.rank`")
        return self


class Mixing(Section):
    """Keys other than `policy` are the policy's arguments."""

    model_config = ConfigDict(extra="allow")
    policy: str


class Data(Section):
    root: Place
    batch_size: PositiveInt
    micro_batch_size: PositiveInt | None
    micro_batch_tokens: PositiveInt | None = MICRO_BATCH_TOKENS
    num_workers: NonNegativeInt | Literal["auto"]
    max_length: PositiveInt | None
    cache_dir: Place


class Optim(Section):
    """Keys that are not listed here are the optimizer's arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)
    target: str = Field(ADAMW, alias="_target_")
    lr: NonNegativeFloat
    head_lr_factor: NonNegativeFloat
    schedule: str = "linear"
    warmup: Share
    weight_decay: NonNegativeFloat
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], ...] | None
    eps: PositiveFloat | tuple[float | None, ...] | None
    fused: bool | Literal["auto"]

    @model_validator(mode="before")
    @classmethod
    def _fills_in_adams_defaults(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or keys.get("_target_", ADAMW) not in (ADAMW, "torch.optim.Adam"):
            return keys
        return keys | {key: value for key, value in ADAM_DEFAULTS.items() if keys.get(key) is None}

    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_dump(include={"betas", "eps"}, exclude_none=True) | (self.model_extra or {})


class Strategy(Section):
    name: Literal["auto", "ddp", "ddp_spawn", "deepspeed"]
    stage: Annotated[int, Field(ge=0, le=3)]


class Trainer(Section):
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    devices: Annotated[
        PositiveInt | Literal["auto"] | Annotated[list[NonNegativeInt], Field(min_length=1)],
        BeforeValidator(lambda value: "auto" if value == -1 else value),
    ]
    num_nodes: PositiveInt | Literal["auto"]
    precision: Precision
    tf32: bool = False
    max_steps: Limit
    max_epochs: Limit
    val_check_interval: CountOrShare | None
    check_val_every_n_epoch: PositiveInt | None
    limit_train_batches: CountOrShare | None
    limit_val_batches: Annotated[
        NonNegativeInt | None, BeforeValidator(lambda value: None if repr(value) == "1.0" else value)
    ]
    gradient_clip_val: NonNegativeFloat | None
    log_every_n_steps: PositiveInt
    enable_progress_bar: bool
    # These go to Lightning as they are.
    num_sanity_val_steps: int = 0
    enable_model_summary: bool = False
    deterministic: bool | Literal["warn"] | None = None
    benchmark: bool | None = None
    detect_anomaly: bool = False
    profiler: Literal["simple", "advanced", "pytorch"] | None = None

    def steps(self, epoch: int) -> int:
        """The run's length, given the steps in an epoch."""
        if not (steps := self.max_steps or (self.max_epochs or 0) * epoch):
            raise InputError("Set trainer.max_steps or trainer.max_epochs: the schedule needs the run's length.")
        return steps

    def steps_between_validations(self, epoch: int) -> int | None:
        """None validates only after the last step."""
        if isinstance(self.val_check_interval, float):
            return max(1, math.floor(self.val_check_interval * epoch))
        return self.val_check_interval or (self.check_val_every_n_epoch or 0) * epoch or None


class Checkpoint(Section):
    every_n_steps: PositiveInt | None
    keep: PositiveInt
    select: Literal["best", "last"]


class EarlyStopping(Section):
    patience: PositiveInt | None
    min_delta: NonNegativeFloat


class Glue(Section):
    dir: str | None
    hub: str


class Settings(Section):
    seed: int
    run_dir: Place | None
    init_from: Place | None
    keep_tasks: bool = False
    protection: Protection = Protection()
    teacher: Place | None = None
    ckpt_path: Place | None
    exact: Annotated[
        PositiveInt | None, BeforeValidator(lambda value: DEFAULT_PIECES if value is True else value or None)
    ] = None
    trust_code: bool = False
    timeout_s: PositiveFloat
    tasks: dict[str, TaskSpec]
    glue: Glue
    model: Model
    mixing: Mixing
    data: Data
    optim: Optim
    strategy: Strategy
    trainer: Trainer
    checkpoint: Checkpoint
    early_stopping: EarlyStopping
    loggers: dict[str, dict[str, Any]]
    callbacks: dict[str, dict[str, Any]]

    @model_validator(mode="after")
    def _protects_kept_tasks_only(self) -> Self:
        if self.protection != Protection() and not self.keep_tasks:
            raise ValueError("`protection` needs `keep_tasks`")
        return self

    def changed(self, **sections: Any) -> Self:
        """A copy with some keys changed, as in `changed(seed=1, trainer={"max_steps": 5})`."""
        return self.model_validate(_merged(self.model_dump(), sections))

    def in_full_precision(self) -> Self:
        precision = "64-true" if self.trainer.precision == "64-true" else "32-true"
        return self.changed(trainer={"precision": precision, "tf32": False}, model={"attention": "grouped"})

    def digest(self) -> str:
        """Names a default folder: the same for the same work, whatever the layout."""
        return digest(
            [self.decisive(), self.data.root, self.init_from, [(t.train, t.val, t.test) for t in self.tasks.values()]]
        )

    def decisive(self) -> dict[str, Any]:
        """The settings that affect the result, by dotted key. Files count by their content instead."""
        settings = self.model_dump(mode="json")
        flat = {}
        for key, value in _flattened(settings).items():
            section, *rest = key.split(".")
            if section == "tasks" and rest[1] in _SOURCES and not isinstance(value, float):
                continue
            if (section == "protection" and not self.keep_tasks) or (
                key == "model.lora.alpha" and not self.model.lora.rank
            ):
                continue
            if (section not in _INDIFFERENT and key not in _INDIFFERENT) or (self.exact and key in _ROUNDING):
                flat[key] = value
        return flat


_SOURCES = ("train", "val", "test", "unlabelled", "teacher")
_INDIFFERENT = {
    *("run_dir", "ckpt_path", "init_from", "timeout_s", "glue", "strategy", "loggers", "callbacks", "optim.fused"),
    *("teacher", "trust_code", "model.gradient_checkpointing", "model.packed", "model.attention", "model.compile"),
    *("data.root", "data.micro_batch_size", "data.micro_batch_tokens", "data.num_workers", "data.cache_dir"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.log_every_n_steps"),
    *("trainer.enable_progress_bar", "trainer.num_sanity_val_steps", "trainer.enable_model_summary"),
    *("trainer.deterministic", "trainer.benchmark", "trainer.detect_anomaly", "trainer.profiler"),
    *("trainer.tf32", "checkpoint.every_n_steps", "checkpoint.keep"),
}
# These change only the rounding, so they count only under `exact`.
_ROUNDING = {"optim.fused", "model.packed", "model.attention", "data.micro_batch_tokens", "trainer.tf32"}


def _flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _merged(tree: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return tree | {key: _merged(tree[key], new) if isinstance(new, dict) else new for key, new in changes.items()}
