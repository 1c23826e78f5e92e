"""What the loss pulls a training row towards, besides its labels."""

from dataclasses import dataclass, replace
from os.path import commonprefix

import torch
from torch import Tensor
from torch.nn.functional import pad

from conftuner_trl.rows.row import LabelledRow


@dataclass(frozen=True)
class RowTargets:
    """What the starting model says about a row. The precompute pass stores these by their field names.

    Attributes:
        probabilities: the teacher's estimate that the whole reply, and then each part, is right.
        probe: those estimates from the teacher's probe alone.
        written: [answer tokens] log-probabilities of the reply's own tokens.
        tokens: [answer positions, k] the likeliest tokens along the answer.
        logprobs: [answer positions, k] their log-probabilities.
        ending: the log-probability of the reply's ending where it does.
    """

    probabilities: list[float]
    probe: list[float]
    written: Tensor
    tokens: Tensor
    logprobs: Tensor
    ending: float = 0.0

    def for_reply(self, studied: LabelledRow, given: LabelledRow) -> "RowTargets":
        """These targets, computed for the row `studied`, fitted to the row that the collator has now `given`.

        From where the reply differs, their log-probabilities are NaN, and the KL divergence leaves those out.
        """
        if given.answer_ids == studied.answer_ids:
            return self
        same = len(commonprefix([studied.answer_ids[:-1], given.answer_ids[:-1]]))
        rest = 0, 0, 0, len(given.answer_ids) - same
        return replace(
            self, tokens=pad(self.tokens[:same], rest), logprobs=pad(self.logprobs[:same], rest, value=torch.nan)
        )
