"""Lay a row out as one tree of tokens, and find the positions whose logits are read."""

from dataclasses import dataclass

from conftuner_trl.engine.packing import TokenTree
from conftuner_trl.prompting.levels import LevelTree, Node
from conftuner_trl.prompting.replies import is_data
from conftuner_trl.rows.origins import Origin
from conftuner_trl.rows.row import LabelledRow


@dataclass
class RowLayout:
    """A row as one tree of tokens: the prompt, the answer and the cue, then branches for the levels and the parts.

    Attributes:
        tree: the tokens.
        confidences: for the reply and then each part, each `LevelTree` node's index in `tree`. `()` is the cue's end.
        forks: for each confidence, the indices in `tree` where the model chooses among the levels' next tokens.
    """

    tree: TokenTree
    confidences: list[dict[Node, int]]
    forks: list[list[int]]


def confidence_prompts(row: LabelledRow, levels: LevelTree) -> list[tuple[int, tuple[int, ...]]]:
    """For each confidence, how many of the row's tokens come before its level, and any cue of its own after those."""
    asked, whole = len(row.prompt_ids), len(row.prompt_ids) + len(row.answer_ids) + len(levels.cue)
    return [(whole, ()), *((whole if part.cue_ids else asked + part.stop, part.cue_ids) for part in row.parts)]


def takes_line(row: LabelledRow, levels: LevelTree) -> bool:
    """Whether a model should follow the reply with its confidence. JSON, a tool call and small talk just end."""
    return row.origin.is_rated and not is_data(levels.encoder.decode(row.answer_ids))


def lay_out(row: LabelledRow, levels: LevelTree, spelled_level: int | None = None) -> RowLayout:
    """The layout of a row. `spelled_level` adds the whole spelling of that level."""
    tokens = [*row.prompt_ids, *row.answer_ids, *levels.cue]
    branches: list[tuple[int, int]] = []

    def add(token: int, parent: int) -> int:
        branches.append((token, parent - len(tokens)))
        return len(tokens) + len(branches) - 1

    confidences = []
    for read, cue in confidence_prompts(row, levels):
        nodes: dict[Node, int] = {(): read - 1}
        for token in cue:
            nodes[()] = add(token, nodes[()])
        for node in levels.nodes(spelled_level)[1:]:
            nodes[node] = add(node[-1], nodes[node[:-1]])
        confidences.append(nodes)
    return RowLayout(
        TokenTree(tokens, branches), confidences, [[nodes[fork] for fork in levels.forks] for nodes in confidences]
    )


@dataclass
class LossPositions(RowLayout):
    """A row's layout, and indices into its tree.

    Attributes:
        answer: the positions that predict the answer's tokens, if the loss reads them.
        valid_next: for each position of a confidence line that is read, the tokens that may follow it.
        weight: how much the row's confidence counts in the loss.
    """

    answer: list[int]
    valid_next: dict[int, list[int]]
    weight: float

    def keep(self) -> list[int]:
        """Every position whose logits are needed."""
        return [*self.answer, *self.valid_next]


def loss_positions(
    row: LabelledRow,
    levels: LevelTree,
    *,
    spell_level: bool,
    write_cue: bool,
    answer_kl: bool,
    answer_loss: bool,
) -> LossPositions:
    """Lay out one row, and find the positions whose logits the loss reads.

    Args:
        row: the row.
        levels: the scale's tokens.
        spell_level: whether the model learns to finish a level and stop.
        write_cue: whether it learns to write the cue after its answer.
        answer_kl: whether the loss has the KL divergence along the answer.
        answer_loss: whether it has the cross-entropy on the answer.
    """
    tokens = [*row.prompt_ids, *row.answer_ids, *levels.cue]
    line_break = len(tokens) - len(levels.cue) - 1
    # Which level a row spells out is arbitrary, but the same in every epoch.
    layout = lay_out(row, levels, sum(tokens) % len(levels.paths) if spell_level else None)
    valid_next = {
        nodes[node]: levels.children[node]
        for nodes in layout.confidences
        for node in (nodes if spell_level else levels.forks)
    }
    if write_cue:
        if row.origin.is_rated:
            valid_next |= {i: [tokens[i + 1]] for i in range(line_break, len(tokens) - 1)}
        if not answer_kl and row.origin is not Origin.PRESERVED:  # otherwise the KL divergence asks for it
            ending = tokens[line_break] if takes_line(row, levels) else levels.tokenizer.eos_token_id
            valid_next[line_break - 1] = [ending]
    answer = list(range(len(row.prompt_ids) - 1, line_break)) if answer_kl or answer_loss else []
    return LossPositions(
        layout.tree, layout.confidences, layout.forks, answer, valid_next, row.weight * row.origin.is_rated
    )
