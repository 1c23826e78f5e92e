"""One pass of the base model over rows that have a reply, which gives all that training and rating need from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.packing import TokenTree
from conftuner_trl.prompting.encoding import stop_tokens
from conftuner_trl.prompting.levels import LevelTree, Node
from conftuner_trl.prompting.rows import LabelledRow

TOP_TOKENS = 16
# Where in the stack of layers a probe best tells right answers from wrong ones.
_PROBED_DEPTHS = (0.53, 0.67)


@dataclass
class RowLayout:
    """A row as one tree of tokens: the prompt, the answer and the cue, then branches for the levels and the parts.

    Each *slot* is a place where a confidence is stated. The first is for the whole reply, the rest for its parts.

    Attributes:
        tree: the tokens.
        slots: for each slot, the index in `tree` of each node of the level tree. The empty node is the cue's end.
        forks: for each slot, the indices of `LevelTree.forks`.
    """

    tree: TokenTree
    slots: list[dict[Node, int]]
    forks: list[list[int]]


def slot_prompts(row: LabelledRow, levels: LevelTree) -> list[tuple[int, tuple[int, ...]]]:
    """For each slot, how many of the row's tokens come before its level, and any cue of its own after those."""
    asked, whole = len(row.prompt_ids), len(row.prompt_ids) + len(row.answer_ids) + len(levels.cue)
    return [(whole, ()), *((whole if part.cue_ids else asked + part.stop, part.cue_ids) for part in row.parts)]


def lay_out(row: LabelledRow, levels: LevelTree, spelled_level: int | None = None) -> RowLayout:
    """The layout of a row. `spelled_level` adds the whole spelling of that level."""
    tokens = [*row.prompt_ids, *row.answer_ids, *levels.cue]
    branches: list[tuple[int, int]] = []

    def add(token: int, parent: int) -> int:
        branches.append((token, parent - len(tokens)))
        return len(tokens) + len(branches) - 1

    slots = []
    for read, cue in slot_prompts(row, levels):
        slot: dict[Node, int] = {(): read - 1}
        for token in cue:
            slot[()] = add(token, slot[()])
        for node in levels.nodes(spelled_level)[1:]:
            slot[node] = add(node[-1], slot[node[:-1]])
        slots.append(slot)
    return RowLayout(TokenTree(tokens, branches), slots, [[slot[fork] for fork in levels.forks] for slot in slots])


@dataclass(frozen=True)
class RowFeatures:
    """What the base model computes for one row.

    Attributes:
        written: [answer tokens] log-probabilities of the reply's tokens, without the one that closes it.
        ending: [] the log-probability of that one, or of any other token that ends a reply.
        entropy: [answer tokens] the entropy of each of those choices.
        hidden: [slots, size] hidden states for the teacher's probe.
        tokens: [answer tokens + 1, TOP_TOKENS] the likeliest tokens along the answer.
        logprobs: their log-probabilities.
        forks: [slots, forks, width] logits of each fork's children.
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
    log-probabilities learns to start a confidence line there.
    """
    files = forward.reuse.files
    keys = [
        ["features", len(row.prompt_ids), row.parts and [f.cue_ids for f in row.parts], layout.tree.flat(), stop]
        for row, layout in zip(rows, layouts, strict=True)
    ]
    missing = []
    for i, key in enumerate(keys):
        if files and (stored := files.load(key)):
            yield i, RowFeatures(**stored)
        else:
            missing.append(i)

    forward.share_openings([rows[i].prompt_ids[:-1] for i in missing])
    first_read = [len(rows[i].prompt_ids) - 1 for i in missing]
    for batch in forward.batches([layouts[i].tree for i in missing], first_read, by_opening=not levels.cue):
        indices = [missing[i] for i in batch]
        computed = _read_batch(forward, [rows[i] for i in indices], [layouts[i] for i in indices], levels, stop)
        for i, features in zip(indices, computed, strict=True):
            if files:
                files.save(keys[i], vars(features))
            yield i, features


def _read_batch(
    forward: CachedForward, rows: list[LabelledRow], layouts: list[RowLayout], levels: LevelTree, stop: Sequence[int]
) -> Iterator[RowFeatures]:
    if not levels.cue:
        yield from _read_sentences(forward, rows, layouts)
        return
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
        if stop:
            endings = list({*stop, closing})
            any_ending = logprobs[-1, endings].logsumexp(0)
            logprobs[-1, endings] = -torch.inf
            logprobs[-1, closing] = any_ending
        likeliest = logprobs.topk(TOP_TOKENS)
        forks = levels.children_logits(logits[count:].unflatten(0, (len(layout.slots), -1)))
        parts = written, ending, entropy, _probed(row, layout, hidden), likeliest.indices, likeliest.values, forks
        yield RowFeatures(*(part.cpu() for part in parts))


def _read_sentences(forward: CachedForward, rows: list[LabelledRow], layouts: list[RowLayout]) -> Iterator[RowFeatures]:
    """A verifier's teacher reads each sentence's last state and its mean, and no log-probabilities."""
    layers, trees = probed_layers(len(forward.layers)), [layout.tree for layout in layouts]
    replies = [range(len(row.prompt_ids), len(tree.tokens)) for row, tree in zip(rows, trees, strict=True)]
    forward.freeze_below(min(forward.depth, layers[0]))
    all_hidden = forward.hidden_states(trees, replies, layers).float().split(list(map(len, replies)))
    for row, hidden in zip(rows, all_hidden, strict=True):
        spans = [hidden, *(hidden[part.start : part.stop] for part in row.parts)]
        probed, nothing = torch.stack([torch.cat([span[-1], span.mean(0)]) for span in spans]).cpu(), torch.zeros(0)
        yield RowFeatures(
            nothing, torch.zeros(()), nothing, probed, torch.zeros(0, 0, dtype=torch.long), nothing, nothing
        )


def _probed(row: LabelledRow, layout: RowLayout, hidden: Tensor) -> Tensor:
    """For each slot, three states side by side. `hidden` starts at the prompt's last token.

    For the whole reply they are those at its last token, at the token that closes it, and the mean over it. For a
    field they are those at its value's last token, at the end of its cue, and the mean over that cue.
    """
    count, offset = len(row.answer_ids), len(row.prompt_ids) - 1
    slots = [torch.cat([hidden[count - 1], hidden[count], hidden[1 : count + 1].mean(0)])]
    for field, slot in zip(row.parts, layout.slots[1:], strict=True):
        cue = hidden[slot[()] - offset - len(field.cue_ids) + 1 : slot[()] - offset + 1]
        slots.append(torch.cat([hidden[field.stop], cue[-1], cue.mean(0)]))
    return torch.stack(slots)
