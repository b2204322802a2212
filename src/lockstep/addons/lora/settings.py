"""The keys under `model.lora`."""

from pydantic import PositiveFloat, PositiveInt

from lockstep.schema import Section, setting


class Lora(Section):
    rank: PositiveInt | None = setting(None, "train adapters of this rank in place of the encoder's weights")
    alpha: PositiveFloat = setting(8.0, "an adapter's output is multiplied by alpha / rank", needs="rank")


class LoraKeys(Section):
    lora: Lora = setting(Lora, "low-rank adapters; they need the lora extra")
