"""One pass of the base model over rows that have a reply, which gives all that training and rating need from it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.transfers import HOST, to_host
from conftuner_trl.prompting.encoding import stop_tokens
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.layout import RowLayout, takes_line
from conftuner_trl.rows.origins import Origin
from conftuner_trl.rows.row import LabelledRow

TOP_TOKENS = 16
# On the host, the most logits that are held in float32 at once.
_HOST_LOGITS = 2**22
# Where in the stack of layers a probe best tells right answers from wrong ones.
_PROBED_DEPTHS = (0.53, 0.67)


@dataclass(frozen=True)
class RowFeatures:
    """What the base model computes for one row. All but `hidden` are in main memory.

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
    hidden_on: torch.device | None = None,
) -> Iterator[tuple[int, RowFeatures]]:
    """Each row's index and features, in any order. The forward pass keeps their frozen states on the way.

    The probability of the `stop` tokens after the answer goes to the line break, so that a model which is held to these
    log-probabilities learns to start a confidence line there, unless the reply is JSON or a tool call. The hidden
    states stay on the model's device, unless they are wanted `hidden_on` another.
    """
    kept = forward.cache.features
    keys = [(len(row.prompt_ids), *layout.tree.flat(), *stop) for row, layout in zip(rows, layouts, strict=True)]
    yield from ((i, kept[key]) for i, key in enumerate(keys) if key in kept)
    missing = [i for i, key in enumerate(keys) if key not in kept]

    forward.share_prefixes([rows[i].prompt_ids[:-1] for i in missing])
    first_read = [len(rows[i].prompt_ids) - 1 for i in missing]

    def read(batch: list[int]) -> list[RowFeatures]:
        some = [missing[i] for i in batch]
        return _read_batch(forward, [rows[i] for i in some], [layouts[i] for i in some], levels, stop, hidden_on)

    for batch, computed in forward.in_batches([layouts[i].tree for i in missing], read, first_read):
        indices = [missing[i] for i in batch]
        for i, features in zip(indices, computed, strict=True):
            if forward.invocation_length and forward.has_read(layouts[i].tree):
                kept[keys[i]] = features
            yield i, features


def _read_batch(
    forward: CachedForward,
    rows: list[LabelledRow],
    layouts: list[RowLayout],
    levels: LevelTree,
    stop: Sequence[int],
    hidden_on: torch.device | None,
) -> list[RowFeatures]:
    layers, keep, hidden_at = probed_layers(len(forward.layers)), [], []
    # Indices into the batch's logits: of those that predict a reply's own tokens, its closing one, and a level's.
    own, closing, forks, start = list[int](), list[int](), list[int](), 0
    for row, layout in zip(rows, layouts, strict=True):
        predicting_answer = range(len(row.prompt_ids) - 1, len(row.prompt_ids) + len(row.answer_ids) - 1)
        keep.append([*predicting_answer, *(fork for forks in layout.forks for fork in forks)])
        hidden_at.append(range(predicting_answer.start, len(layout.tree)))
        closing.append(start + len(row.answer_ids) - 1)
        own += range(start, closing[-1])
        forks += range(closing[-1] + 1, start := start + len(keep[-1]))
    output = forward.base_pass([layout.tree for layout in layouts], keep, layers, hidden_at)
    all_hidden = torch.cat([output.hidden[layer] for layer in layers], 1).split(list(map(len, hidden_at)))
    probed = torch.cat(list(map(_probed, rows, layouts, all_hidden)))

    along = _along_answers(output.logits, own, [token for row in rows for token in row.answer_ids[:-1]])
    at_ends = _at_ends(output.logits[closing], rows, levels, stop_tokens(levels.tokenizer, forward.model), stop)
    at_forks = levels.children_logits(output.logits[forks].unflatten(0, (-1, len(levels.forks))))
    *along, ending, last_tokens, last_logprobs, at_forks = to_host(*along, *at_ends, at_forks)

    written, entropy, tokens, logprobs = (part.split([len(row.answer_ids) - 1 for row in rows]) for part in along)
    sizes = [len(layout.confidences) for layout in layouts]
    hidden, at_forks_of = probed.to(hidden_on or probed.device).split(sizes), at_forks.split(sizes)
    return [
        RowFeatures(
            written[i].clone(),  # a view would be pickled with its whole batch
            ending[i].clone(),
            entropy[i].clone(),
            hidden[i].clone(),
            torch.cat([tokens[i], last_tokens[i, None]]),
            torch.cat([logprobs[i], last_logprobs[i, None]]),
            at_forks_of[i].clone(),
        )
        for i in range(len(rows))
    ]


def _along_answers(logits: Tensor, positions: list[int], written: list[int]) -> list[Tensor]:
    """At the `positions`: the `written` tokens' log-probabilities, the entropy, and the top tokens with theirs."""
    pairs = torch.tensor([positions, written], dtype=torch.long, device=logits.device)
    size, parts = _HOST_LOGITS // logits.shape[1] if logits.device == HOST else len(logits), []
    for at, tokens in pairs.split(max(1, size), 1):
        logprobs = logits[at].float().log_softmax(-1)
        likeliest, entropy = logprobs.topk(TOP_TOKENS), torch.special.entr(logprobs.exp()).sum(-1)
        parts.append((logprobs.gather(1, tokens[:, None])[:, 0], entropy, likeliest.indices, likeliest.values))
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _at_ends(
    logits: Tensor, rows: list[LabelledRow], levels: LevelTree, ends: Collection[int], stop: Collection[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """From the [rows, vocabulary] logits after each reply: its ending's log-probability, and the likeliest tokens."""
    logprobs = logits.float().log_softmax(-1)
    closing = torch.tensor([[row.answer_ids[-1]] for row in rows], device=logits.device)

    def closing_or(tokens: Collection[int]) -> tuple[Tensor, Tensor]:
        """The mask of each row's closing token and these, and the [rows] log-probability of any of them."""
        indices = torch.cat([closing, closing.new_tensor(list(tokens)).expand(len(rows), -1)], 1)
        mask = torch.zeros_like(logprobs, dtype=torch.bool).scatter_(1, indices, True)
        return mask, logprobs.masked_fill(~mask, -torch.inf).logsumexp(-1)

    _, ending = closing_or(ends)
    if stop:
        mask, any_ending = closing_or(stop)
        moved = logprobs.masked_fill(mask, -torch.inf).scatter_(1, closing, any_ending[:, None])
        logprobs = torch.where(mask.new_tensor([[takes_line(row, levels)] for row in rows]), moved, logprobs)
    likeliest = logprobs.topk(TOP_TOKENS)
    # After a preserved reply the model may stop or state a confidence, whichever the other rows teach.
    is_free = logprobs.new_tensor([[row.origin is Origin.PRESERVED] for row in rows], dtype=torch.bool)
    return ending, likeliest.indices, likeliest.values.masked_fill(is_free, torch.nan)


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
