"""Macro F1 over labels."""

from torch import Tensor

from lockstep.tasks.scores import SetF1


class LabelF1(SetF1):
    """A label of the model that is neither true nor predicted counts as 0, as it does in scikit-learn."""

    def compute(self) -> Tensor:
        right, predicted, true = self.by_class()
        return (2 * right / (predicted + true)).nan_to_num().mean()
