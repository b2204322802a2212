import pytest

from tests.support.contract import case


@case(marks=[pytest.mark.lora])
def lora(lockstep, folder):
    return [lockstep.tasks("colour", "cloze"), "model.lora.rank=2"]
