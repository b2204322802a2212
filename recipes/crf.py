"""A linear-chain CRF on top of the tagger (Lample et al., 2016). Use it as `tasks.ner.kind=recipes.crf.Crf`."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lockstep.tasks import tag_schemes
from lockstep.tasks.batch import Batch
from lockstep.tasks.tagging import UNSEEN, Tagging

IMPOSSIBLE = -1e4  # finite, so that its gradient is 0 and not NaN


class Crf(Tagging):
    """A path's score is the sum of its words' logits and of a learnt score for each move from one tag to the next."""

    targets_per = "example"  # a sentence that fills several windows is still one chain, so it stays in one micro-batch
    loss_keys = ("weight",)

    def new_parameters(self) -> dict[str, Tensor]:
        """From the row's tag to the column's. The last row is the sentence's start, and the last column its end."""
        if self.spec.class_weights:
            raise self.error("class_weights", "a CRF scores whole sentences. Remove the key.")
        return {"transitions": torch.zeros(self.outputs + 1, self.outputs + 1)}

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Minus the log-probability of the true tags. A word whose tag training never had may take any."""
        transitions, target = self.learnt("transitions", logits), batch.tensor(batch.target, torch.long)[:, None]
        is_wrong = (target != UNSEEN) & (target != torch.arange(self.outputs, device=logits.device))
        both = torch.stack([logits, logits.masked_fill(is_wrong, IMPOSSIBLE)], 1)
        lengths = batch.picks_per_example
        prefixes = forward_algorithm(pad_sequence(list(both.split(lengths))), transitions)  # [words, rows, 2, tags]
        at_last_word = prefixes[batch.tensor(lengths) - 1, batch.tensor(range(len(lengths)))]
        all_paths, true_paths = (at_last_word + transitions[:-1, -1]).logsumexp(-1).unbind(1)
        return batch.weighted_sum(all_paths - true_paths)

    def best_path(self, log_probs: Tensor) -> tuple[list[int], list[float]]:
        """Viterbi's path among those that the tag scheme allows, and the marginal probability of each of its tags."""
        if not len(log_probs):
            return [], []
        transitions = self.learnt("transitions", log_probs)
        # The search wants no move above 0. All paths have as many moves, so the shift does not change the best.
        moves = (transitions - transitions.max()).numpy() + (0 if self.moves is None else self.moves)
        path = tag_schemes.best_path(log_probs.numpy(), moves)
        prefixes = forward_algorithm(log_probs, transitions)
        suffixes = forward_algorithm(log_probs.flip(0), transitions.T).flip(0)
        marginals = (prefixes + suffixes - log_probs).softmax(-1)
        return path, marginals[range(len(path)), path].tolist()


def forward_algorithm(logits: Tensor, transitions: Tensor) -> Tensor:
    """For each word and tag of `logits` [words, ..., tags], the log-sum-exp of the scores of the paths up to there."""
    totals, moves = [transitions[-1, :-1] + logits[0]], transitions[:-1, :-1]
    for word in logits[1:]:
        totals.append((totals[-1][..., None] + moves).logsumexp(-2) + word)
    return torch.stack(totals)
