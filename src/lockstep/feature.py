"""A feature adds rows, a loss term, saved state or a final step to a run, from one file of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep import registry

if TYPE_CHECKING:
    from torch import Tensor

    from lockstep.data.loading import Feeds
    from lockstep.datamodule import MultiTaskDataModule
    from lockstep.distributed.reducer import Reducer
    from lockstep.mixing import MicroBatch, Plan
    from lockstep.model.encoder import Encoder
    from lockstep.model.network import Network
    from lockstep.module import MultiTaskModule
    from lockstep.scoring import Observer, Scorer
    from lockstep.settings import Settings
    from lockstep.tasks.base import Task
    from lockstep.tasks.batch import Batch
    from lockstep.tasks.labels import Survey
    from lockstep.tasks.spec import TaskSpec


def addon_features(settings: Settings, besides: Sequence[Feature] = ()) -> list[Feature]:
    """The add-ons' features that `settings` turn on, unless they are in `besides`. The others are not imported."""
    classes = registry.all_of("feature", "class", settings.changed_keys())
    return [each() for each in classes if each not in map(type, besides)]


@dataclass(frozen=True)
class ForwardPass:
    """One pass of the network in training, over some of a step's examples.

    Attributes:
        network: The encoder and the heads.
        logits: Those of each task that trains in this pass, by its name. A row is a window, or a word or token.
            A long text's windows may lie in several passes, and are not pooled yet.
        batches: The examples behind each task's `logits`.
        examples: The number of examples that start in this pass.
        probes: What this feature's `probes` asked for: each task's name, batch and logits.
        view: `view(1)` runs the network again with other dropout masks, and gives its `logits`. Each number has its own
            masks, and 0 has this pass's. Under DeepSpeed, all ranks must call it equally often.
    """

    network: Network
    logits: Mapping[str, Tensor]
    batches: Mapping[str, Batch]
    examples: int
    probes: Sequence[tuple[str, Batch, Tensor]]
    view: Callable[[int], Mapping[str, Tensor]]

    @property
    def tasks(self) -> Mapping[str, Task]:
        """Each task by its name, with its class, labels and keys."""
        return self.network.tasks


@dataclass(frozen=True)
class ScoredRun:
    """A run that has trained, and whose saved model is being scored.

    Attributes:
        dir: The run's folder.
        metrics: What `metrics.json` is about to hold, as far as that is known.
        scorer: Has the saved `network` and the `ranks`, and can score further sets.
        data: The tasks and their sets.
        plan: The planned steps.
        history: Every logged row.
        audit: The content of `audit.json`.
    """

    dir: Path
    metrics: dict[str, Any]
    scorer: Scorer
    data: MultiTaskDataModule
    plan: Plan
    history: list[dict[str, float]]
    audit: dict[str, Any]

    @property
    def splits(self) -> dict[str, Feeds]:
        """The sets that are scored."""
        return {split: self.data.splits[split] for split in ("val", "test")}


class Feature:
    """Subclass it, and write the hooks that you need. They are listed in the order of a run, and run on every rank.

    Turn it on with `features.NAME._target_=my_module.MyFeature`, or `MultiTaskDataModule(features=[MyFeature()])`.
    Its constructor's arguments count as deciding the result, so keep each in an attribute of the same name.
    """

    # Before training

    def survey(self, data: MultiTaskDataModule, name: str, spec: TaskSpec, found: Survey) -> Survey:
        """Change what was `found` in a task's training data, such as its labels, before the task is built from that."""
        return found

    def earlier_models(self, data: MultiTaskDataModule) -> Sequence[Path]:
        """The `model/` folders that the run learns from, besides `init_from`. What they have seen counts as seen."""
        return ()

    def prepare(self, data: MultiTaskDataModule) -> None:
        """Add rows or tasks, by changing `data.splits`, `data.tasks` and `data.groups`. See `TaskFeed.with_rows`."""

    def fingerprints(self) -> dict[str, str]:
        """A hash of each file that `prepare` has read, under a key such as "content of my file"."""
        return {}

    def adapt(self, network: Network, settings: Settings) -> None:
        """Change the network, just after it is built. `saved_weights` must undo any change to its weights' names."""

    def choose_kernels(self, module: MultiTaskModule, encoder: Encoder) -> None:
        """Give `encoder` a `runner`, if need be. It is the module's own or another feature's, and is on its device."""

    def reducer(self, module: MultiTaskModule) -> Reducer | None:
        """One to use in place of that which the strategy and `exact` give, or None."""
        return None

    def start(self, module: MultiTaskModule) -> None:
        """Training is about to start or resume. The network is on its device, and no checkpoint is loaded yet."""

    def parameter_groups(self, network: Network, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The optimizer's groups, in torch's form. Those given have `params`, `name`, `lr` and `weight_decay`.

        Each of their parameters must stay in exactly one group. The schedule scales every group's `lr`.
        """
        return groups

    # In each forward pass

    def probes(self, task: str, inputs: Batch) -> list[tuple[str, Batch]]:
        """Further heads to run on the encoder's pass over `inputs`, in a step of `task`. `loss` gets their logits."""
        return []

    def task_loss(self, task: Task, logits: Tensor, batch: Batch) -> Tensor | None:
        """A summed loss to use in place of `task.loss`, or None."""
        return None

    def loss(self, forward: ForwardPass) -> Tensor | None:
        """A further term of the loss, **summed** over this pass's examples, or None.

        Lockstep divides it by the number of rows in the global batch, so the step gets its mean on any layout.
        Multiply a term that depends on the weights alone by `forward.examples`.
        It must change no state: it may run on several threads, twice for one pass, or on a dummy that counts as 0.
        """
        return None

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values for a checkpoint. Rank 0's are saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, when a run resumes."""

    def saved_weights(self, network: Network, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """`weights` as they are to be written to `model/`."""
        return weights

    # After training, under the `RunFolder` callback

    def before_scoring(self, run: ScoredRun) -> Sequence[Observer]:
        """Fit something to the saved model's tasks. Returns functions that see the final scoring's whole outputs."""
        return ()

    def observe(self, split: str, task: Task, micro_batch: MicroBatch, logits: Tensor) -> None:
        """See this rank's part of the saved model's final scoring."""

    def after_scoring(self, run: ScoredRun) -> dict[str, Any]:
        """Further sections of `metrics.json`, the same on all ranks."""
        return {}

    def finish(self, run: ScoredRun) -> str | None:
        """Write or print something about the run. It may return a file's name, for the run's closing message."""
        return None

    # At the end of `fit`, `validate`, `test` and `predict`

    def teardown(self) -> None:
        """Let go of the device's memory, and of anything that cannot be copied with the module."""
