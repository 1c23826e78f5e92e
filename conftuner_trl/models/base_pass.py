"""One pass of the base model over rows that have a reply, which gives all that training and rating need from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.prompting.encoding import stop_tokens
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.layout import RowLayout, takes_line
from conftuner_trl.rows.row import LabelledRow

TOP_TOKENS = 16
# Where in the stack of layers a probe best tells right answers from wrong ones.
_PROBED_DEPTHS = (0.53, 0.67)


@dataclass(frozen=True)
class RowFeatures:
    """What the base model computes for one row.

    Attributes:
        written: [answer tokens] log-probabilities of the reply's tokens, without the one that closes it.
        ending: [] the log-probability of that one, or of any other token that ends a reply.
        entropy: [answer tokens] the entropy of each of those choices.
        hidden: [confidences, size] hidden states for the teacher's probe.
        tokens: [answer tokens + 1, TOP_TOKENS] the likeliest tokens along the answer.
        logprobs: their log-probabilities.
        forks: [confidences, forks, width] logits of the valid next tokens wherever the levels' spellings part.
    """

    written: Tensor
    ending: Tensor
    entropy: Tensor
    hidden: Tensor
    tokens: Tensor
    logprobs: Tensor
    forks: Tensor


def probed_layers(count: int) -> list[int]:
    """The layers, of `count`, whose outputs the teacher's probe reads."""
    return sorted({max(0, round(depth * count) - 1) for depth in _PROBED_DEPTHS})


def read_rows(
    forward: CachedForward,
    rows: Sequence[LabelledRow],
    layouts: Sequence[RowLayout],
    levels: LevelTree,
    stop: Sequence[int] = (),
) -> Iterator[tuple[int, RowFeatures]]:
    """Each row's index and features, in any order. The forward pass keeps their frozen states on the way.

    The probability of the `stop` tokens after the answer goes to the line break, so that a model which is held to these
    log-probabilities learns to start a confidence line there, unless the reply is JSON or a tool call.
    """
    kept = forward.cache.features
    keys = [(len(row.prompt_ids), *layout.tree.flat(), *stop) for row, layout in zip(rows, layouts, strict=True)]
    yield from ((i, kept[key]) for i, key in enumerate(keys) if key in kept)
    missing = [i for i, key in enumerate(keys) if key not in kept]

    forward.share_prefixes([rows[i].prompt_ids[:-1] for i in missing])
    first_read = [len(rows[i].prompt_ids) - 1 for i in missing]
    for batch in forward.batches([layouts[i].tree for i in missing], first_read):
        indices = [missing[i] for i in batch]
        computed = _read_batch(forward, [rows[i] for i in indices], [layouts[i] for i in indices], levels, stop)
        for i, features in zip(indices, computed, strict=True):
            if forward.invocation_length and forward.has_read(layouts[i].tree):
                kept[keys[i]] = features
            yield i, features


def _read_batch(
    forward: CachedForward, rows: list[LabelledRow], layouts: list[RowLayout], levels: LevelTree, stop: Sequence[int]
) -> Iterator[RowFeatures]:
    layers, ends = probed_layers(len(forward.layers)), stop_tokens(levels.tokenizer, forward.model)
    keep, hidden_at = [], []
    for row, layout in zip(rows, layouts, strict=True):
        predicting_answer = range(len(row.prompt_ids) - 1, len(row.prompt_ids) + len(row.answer_ids) - 1)
        keep.append([*predicting_answer, *(fork for forks in layout.forks for fork in forks)])
        hidden_at.append(range(predicting_answer.start, len(layout.tree)))
    output = forward.base_pass([layout.tree for layout in layouts], keep, layers, hidden_at)
    all_hidden = torch.cat([output.hidden[layer] for layer in layers], 1).split(list(map(len, hidden_at)))
    all_logits = output.logits.split(list(map(len, keep)))

    for row, layout, logits, hidden in zip(rows, layouts, all_logits, all_hidden, strict=True):
        count, closing = len(row.answer_ids), row.answer_ids[-1]
        logprobs = logits[:count].float().log_softmax(-1)
        written = logprobs.gather(1, torch.tensor(row.answer_ids, device=logits.device)[:, None])[:-1, 0]
        entropy = torch.special.entr(logprobs[:-1].exp()).sum(-1)
        ending = logprobs[-1, list({*ends, closing})].logsumexp(0)
        if stop and takes_line(row, levels):
            endings = list({*stop, closing})
            any_ending = logprobs[-1, endings].logsumexp(0)
            logprobs[-1, endings] = -torch.inf
            logprobs[-1, closing] = any_ending
        likeliest = logprobs.topk(TOP_TOKENS)
        forks = levels.children_logits(logits[count:].unflatten(0, (len(layout.confidences), -1)))
        parts = written, ending, entropy, _probed(row, layout, hidden), likeliest.indices, likeliest.values, forks
        yield RowFeatures(*(part.cpu() for part in parts))


def _probed(row: LabelledRow, layout: RowLayout, hidden: Tensor) -> Tensor:
    """The teacher's input for each confidence: three states side by side. `hidden` starts at the prompt's last token.

    For the whole reply they are those at its last token, at the token that closes it, and the mean over it. For a
    field they are those at its value's last token, at the end of its cue, and the mean over that cue.
    """
    count, offset = len(row.answer_ids), len(row.prompt_ids) - 1
    states = [torch.cat([hidden[count - 1], hidden[count], hidden[1 : count + 1].mean(0)])]
    for field, nodes in zip(row.parts, layout.confidences[1:], strict=True):
        cue = hidden[nodes[()] - offset - len(field.cue_ids) + 1 : nodes[()] - offset + 1]
        states.append(torch.cat([hidden[field.stop], cue[-1], cue.mean(0)]))
    return torch.stack(states)
