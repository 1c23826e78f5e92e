"""Lay a row out as a tree of tokens, and find the positions whose logits the loss reads."""

from dataclasses import dataclass

from conftuner_trl.engine.packing import TokenTree
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.trainer.collator import LabelledRow


@dataclass
class LossPositions:
    """Indices into `tree`, which holds the prompt, the answer and the cue, then the levels' tokens as branches.

    Attributes:
        answer: the positions that predict the answer's tokens, if the loss reads them.
        forks: the positions at which the model chooses between levels, in the order of `LevelTree.forks`.
        valid_next: for each position of the confidence line that is read, the tokens that may follow it.
    """

    tree: TokenTree
    answer: list[int]
    forks: list[int]
    valid_next: dict[int, list[int]]

    def keep(self) -> list[int]:
        """Every position whose logits are needed."""
        return [*self.answer, *self.valid_next]


def loss_positions(
    row: LabelledRow, levels: LevelTree, *, learn_format: bool, activated: bool, answer_kl: bool, answer_loss: bool
) -> LossPositions:
    """The positions for one row. The flags say which terms the loss has, and whether the adapter is activated."""
    tokens = [*row.prompt_ids, *row.answer_ids, *levels.cue]
    root = len(tokens) - 1  # the cue's last token
    line_break = root - len(levels.cue)

    # To learn the format, each row spells out one level. Which one is arbitrary, but the same in every epoch.
    nodes = levels.nodes(sum(tokens) % len(levels.paths) if learn_format else None)
    branches = [(node[-1], nodes.index(node[:-1]) - 1) for node in nodes[1:]]
    position = {node: root + i for i, node in enumerate(nodes)}
    valid_next = {position[node]: levels.children[node] for node in (nodes if learn_format else levels.forks)}

    if learn_format and not activated:  # such an adapter must also learn to write the cue
        valid_next |= {i: [tokens[i + 1]] for i in range(line_break, root)}
        if not answer_kl:  # otherwise the target of the KL divergence asks for the line break
            valid_next[line_break - 1] = [tokens[line_break]]
    answer = list(range(len(row.prompt_ids) - 1, line_break)) if answer_kl or answer_loss else []
    return LossPositions(TokenTree(tokens, branches), answer, [position[fork] for fork in levels.forks], valid_next)
