"""One pass of the starting model over the training rows, which gives each row the targets of its loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate import PartialState
from torch import Tensor
from tqdm.auto import tqdm

from conftuner_trl.distributed import map_across_processes
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.packing import PREFILL_TOKENS, TokenTree, batches
from conftuner_trl.trainer.collator import LabelledRow
from conftuner_trl.trainer.teacher import estimate

TOP_TOKENS = 16
# Where in the stack of layers a probe best tells right answers from wrong ones.
_PROBED_DEPTHS = (0.53, 0.67)


@dataclass(frozen=True)
class RowTargets:
    """What the starting model says about a row. The targets cache stores these by their field names.

    Attributes:
        probability: the teacher's estimate that the answer is right.
        tokens: [answer positions, TOP_TOKENS] the likeliest tokens along the answer.
        logprobs: [answer positions, TOP_TOKENS] their log-probabilities.
    """

    probability: float
    tokens: Tensor
    logprobs: Tensor


@dataclass(frozen=True)
class _RowFeatures:
    """The teacher's inputs for one row, and the `tokens` and `logprobs` of its targets."""

    hidden: Tensor
    statistics: Tensor
    tokens: Tensor
    logprobs: Tensor


def compute_targets(
    forward: CachedForward, rows: Sequence[LabelledRow], trees: Sequence[TokenTree], stop: Sequence[int]
) -> list[RowTargets]:
    """The targets of each row.

    Args:
        forward: runs the starting model, and keeps its frozen states for training.
        rows: the training rows.
        trees: the same rows, as training will run them.
        stop: tokens that end a reply. Their probability after the answer goes to the line break, so that the
            model learns to start a confidence line there. Empty to leave it where it is.
    """
    forward.model.eval()
    features = map_across_processes(lambda part: _features(forward, part, stop), list(zip(rows, trees, strict=True)))
    question_numbers = {prompt: i for i, prompt in enumerate(dict.fromkeys(row.prompt_ids for row in rows))}
    probabilities = estimate(
        torch.stack([row.hidden for row in features]),
        torch.stack([row.statistics for row in features]),
        torch.tensor([float(row.correct) for row in rows]),
        torch.tensor([question_numbers[row.prompt_ids] for row in rows]),
    )
    return [RowTargets(p, row.tokens, row.logprobs) for p, row in zip(probabilities.tolist(), features, strict=True)]


def _features(
    forward: CachedForward, pairs: Sequence[tuple[LabelledRow, TokenTree]], stop: Sequence[int]
) -> list[_RowFeatures]:
    layers = sorted({max(0, round(depth * len(forward.layers)) - 1) for depth in _PROBED_DEPTHS})
    found: dict[int, _RowFeatures] = {}
    groups = list(batches([forward.cost(tree) for _, tree in pairs], PREFILL_TOKENS))
    for batch in tqdm(groups, desc="Reading the answers", disable=not PartialState().is_main_process, mininterval=1):
        rows, trees = zip(*(pairs[i] for i in batch), strict=True)
        # From the prompt's last token to the line break.
        spans = [range(len(row.prompt_ids) - 1, len(row.prompt_ids) + len(row.answer_ids)) for row in rows]
        output = forward.base_pass(trees, [span[:-1] for span in spans], layers, spans)
        all_logprobs = output.logits.float().log_softmax(-1).split([len(span) - 1 for span in spans])
        all_hidden = torch.cat([output.hidden[layer] for layer in layers], 1).split([len(span) for span in spans])
        for i, row, logprobs, hidden in zip(batch, rows, all_logprobs, all_hidden, strict=True):
            found[i] = _row_features(row.answer_ids, logprobs, hidden, stop)
    return [found[i] for i in range(len(pairs))]


def _row_features(answer_ids: Sequence[int], logprobs: Tensor, hidden: Tensor, stop: Sequence[int]) -> _RowFeatures:
    """`logprobs`, [answer, vocabulary], predict the answer's tokens. `hidden` starts one token before the answer."""
    line_break = answer_ids[-1]
    written = logprobs.gather(1, torch.tensor(answer_ids, device=logprobs.device)[:, None])[:-1]
    entropy = torch.special.entr(logprobs[:-1].exp()).sum()
    statistics = torch.stack([written.sum(), entropy, written.min() if len(written) else entropy])
    if stop:
        endings = list({*stop, line_break})
        any_ending = logprobs[-1, endings].logsumexp(0)
        logprobs[-1, endings] = -torch.inf
        logprobs[-1, line_break] = any_ending
    likeliest = logprobs.topk(TOP_TOKENS)
    at_last_token, at_line_break, over_answer = hidden[-2], hidden[-1], hidden[1:].mean(0)
    probed = torch.cat([at_last_token, at_line_break, over_answer])
    return _RowFeatures(probed.cpu(), statistics.cpu(), likeliest.indices.cpu(), likeliest.values.cpu())
