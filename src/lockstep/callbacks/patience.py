"""Early stopping. All ranks hold the same scores, so they reach the same verdict."""

from dataclasses import dataclass


@dataclass
class Patience:
    """Counts validations since the mean score last rose by more than `min_delta`."""

    limit: int | None
    min_delta: float
    best: float | None = None
    waited: int = 0

    def runs_out(self, score: float) -> bool:
        if self.best is None or score > self.best + self.min_delta:
            self.best, self.waited = score, 0
        else:
            self.waited += 1
        return self.limit is not None and self.waited >= self.limit
