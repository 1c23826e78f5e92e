"""Find the positions of a row whose logits the loss reads."""

from dataclasses import dataclass

from conftuner_trl.models.base_pass import RowLayout, lay_out
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.rows import LabelledRow


@dataclass
class LossPositions(RowLayout):
    """A row's layout, and indices into its tree.

    Attributes:
        answer: the positions that predict the answer's tokens, if the loss reads them.
        valid_next: for each position of a confidence line that is read, the tokens that may follow it.
    """

    answer: list[int]
    valid_next: dict[int, list[int]]

    def keep(self) -> list[int]:
        """Every position whose logits are needed."""
        return [*self.answer, *self.valid_next]


def loss_positions(
    row: LabelledRow, levels: LevelTree, *, spell_level: bool, write_cue: bool, answer_kl: bool, answer_loss: bool
) -> LossPositions:
    """The positions for one row.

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
        slot[node]: levels.children[node] for slot in layout.slots for node in (slot if spell_level else levels.forks)
    }
    if write_cue:
        valid_next |= {i: [tokens[i + 1]] for i in range(line_break, len(tokens) - 1)}
        if not answer_kl:  # otherwise the target of the KL divergence asks for the line break
            valid_next[line_break - 1] = [tokens[line_break]]
    answer = list(range(len(row.prompt_ids) - 1, line_break)) if answer_kl or answer_loss else []
    return LossPositions(layout.tree, layout.slots, layout.forks, answer, valid_next)
