"""Lay a row out as one tree of tokens, and find the positions whose logits are read."""

from dataclasses import dataclass, replace
from os.path import commonprefix

from conftuner_trl.engine.packing import TokenTree
from conftuner_trl.prompting.levels import LevelTree, Node
from conftuner_trl.prompting.replies import is_data
from conftuner_trl.prompting.variety import asks_for_word
from conftuner_trl.rows.row import LabelledRow


@dataclass
class RowLayout:
    """A row as one tree of tokens: the prompt, the answer and the cue, then branches for the levels and the parts.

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


def takes_line(row: LabelledRow, levels: LevelTree) -> bool:
    """Whether a model should follow the reply with its confidence. JSON or a tool call must stay valid, so it ends."""
    return not is_data(levels.encoder.decode(row.answer_ids))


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


@dataclass
class WordBranch:
    """The tokens that may follow each position of a word, its forks, and whether the row's prompt asks for one."""

    valid_next: dict[int, list[int]]
    forks: list[int]
    is_asked: bool


@dataclass
class LossPositions(RowLayout):
    """A row's layout, and indices into its tree.

    Attributes:
        answer: the positions that predict the answer's tokens, if the loss reads them.
        valid_next: for each position of a confidence line that is read, the tokens that may follow it.
        weight: the row's.
        words: the branch for low, medium and high, if the loss reads it.
    """

    answer: list[int]
    valid_next: dict[int, list[int]]
    weight: float
    words: WordBranch | None = None

    def keep(self) -> list[int]:
        """Every position whose logits are needed."""
        return [*self.answer, *self.valid_next, *(self.words.valid_next if self.words else ())]


def loss_positions(
    row: LabelledRow,
    levels: LevelTree,
    *,
    spell_level: bool,
    write_cue: bool,
    answer_kl: bool,
    answer_loss: bool,
    words: bool,
) -> LossPositions:
    """The positions for one row.

    Args:
        row: the row.
        levels: the scale's tokens.
        spell_level: whether the model learns to finish a level and stop.
        write_cue: whether it learns to write the cue after its answer.
        answer_kl: whether the loss has the KL divergence along the answer.
        answer_loss: whether it has the cross-entropy on the answer.
        words: whether the model learns which word it would give in the level's place.
    """
    tokens = [*row.prompt_ids, *row.answer_ids, *levels.cue]
    line_break = len(tokens) - len(levels.cue) - 1
    # Which level a row spells out is arbitrary, but the same in every epoch.
    layout = lay_out(row, levels, sum(tokens) % len(levels.paths) if spell_level else None)
    valid_next = {
        slot[node]: levels.children[node] for slot in layout.slots for node in (slot if spell_level else levels.forks)
    }
    if write_cue:
        valid_next |= {i: [tokens[i + 1]] for i in range(line_break, len(tokens) - 1)}
        if not answer_kl:  # otherwise the target of the KL divergence asks for the line break
            ending = tokens[line_break] if takes_line(row, levels) else levels.tokenizer.eos_token_id
            valid_next[line_break - 1] = [ending]
    answer = list(range(len(row.prompt_ids) - 1, line_break)) if answer_kl or answer_loss else []
    positions = LossPositions(layout.tree, layout.slots, layout.forks, answer, valid_next, row.weight)
    return _with_words(positions, levels, asks_for_word(levels.encoder.decode(row.prompt_ids))) if words else positions


def _with_words(positions: LossPositions, levels: LevelTree, is_asked: bool) -> LossPositions:
    """Add the words as a branch, from where their cue parts from the number's. If one `is_asked` for, it is spelled."""
    words, tokens, branches = levels.words, positions.tree.tokens, list(positions.tree.branches)
    shared = len(commonprefix([levels.cue, words.cue]))
    stem = tuple(words.cue[shared:])
    nodes = words.nodes(sum(tokens) % len(words.paths) if is_asked else None)
    following = {stem[:i]: [token] for i, token in enumerate(stem)} | {stem + n: words.children[n] for n in nodes}
    index: dict[Node, int] = {(): len(tokens) - len(levels.cue) + shared - 1}
    for path in sorted(following)[1:]:
        branches.append((path[-1], index[path[:-1]] - len(tokens)))
        index[path] = len(tokens) + len(branches) - 1
    branch = WordBranch(
        {index[path]: valid for path, valid in following.items()},
        [index[stem + fork] for fork in words.forks],
        is_asked,
    )
    return replace(positions, tree=TokenTree(tokens, branches), words=branch)
