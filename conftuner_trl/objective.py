"""Which positions of a row the loss reads, and each of its terms."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .collator import LabelledRow
from .config import ConfTunerConfig
from .engine.packing import Row
from .levels import LevelTree
from .loss import coarse_kl, teacher_loss, tokenized_brier_score

TOP_TOKENS = 16


@dataclass(frozen=True)
class Target:
    """What the starting model says about a row: the teacher's estimate, and its likeliest tokens along the answer."""

    probability: float
    tokens: Tensor
    logprobs: Tensor


@dataclass
class Reading:
    """Logits are read at `answer`, `forks` and the keys of `allowed`, all of them indices into `row`."""

    row: Row
    answer: list[int]
    forks: list[int]
    allowed: dict[int, list[int]]

    def keep(self) -> list[int]:
        return [*self.answer, *self.allowed]


class Objective:
    def __init__(self, levels: LevelTree, args: ConfTunerConfig) -> None:
        self.levels, self.args = levels, args
        self.kl_weight = 0.0 if args.preserve_answers else args.answer_kl_weight

    def reading(self, example: LabelledRow) -> Reading:
        tokens = [*example.prompt_ids, *example.answer_ids, *self.levels.cue]
        root, line_break = len(tokens) - 1, len(tokens) - len(self.levels.cue) - 1
        # To learn the format, each row spells out one level. Which one is arbitrary, but the same in every epoch.
        spelled = sum(tokens) % len(self.levels.paths) if self.args.format_weight else None
        nodes = self.levels.nodes(spelled)
        branches = [(node[-1], nodes.index(node[:-1]) - 1) for node in nodes[1:]]
        place = {node: root + i for i, node in enumerate(nodes)}
        allowed = {place[node]: self.levels.children[node] for node in self.levels.forks}
        if self.args.format_weight:
            allowed |= {place[node]: self.levels.children[node] for node in nodes}
            if not self.args.preserve_answers:
                allowed |= {i: [tokens[i + 1]] for i in range(line_break, root)}
                if not self.kl_weight:  # otherwise the target of the KL divergence asks for the line break
                    allowed[line_break - 1] = [tokens[line_break]]
        reads_answer = self.kl_weight or self.args.answer_loss_weight
        answer = list(range(len(example.prompt_ids) - 1, line_break)) if reads_answer else []
        return Reading(Row(tokens, branches), answer, [place[fork] for fork in self.levels.forks], allowed)

    def terms(
        self, logits: Tensor, readings: Sequence[Reading], correct: Tensor, targets: Sequence[Target] | None
    ) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The loss, each term in it, and the level that each row would state. `logits` follow `Reading.keep`."""
        wanted: list[list[int]] = []
        line: list[int] = []
        answer, forks, answer_share = [], [], []
        for i, reading in enumerate(readings):
            likeliest = targets[i].tokens.tolist() if targets and self.kl_weight else [[]] * len(reading.answer)
            for position, tokens in zip(reading.answer, likeliest, strict=True):
                answer.append(len(wanted))
                answer_share.append(1 / len(reading.answer))
                wanted.append([reading.row.tokens[position + 1], *tokens])
            places = {position: len(wanted) + j for j, position in enumerate(reading.allowed)}
            line += places.values()
            forks.append([places[position] for position in reading.forks])
            wanted += reading.allowed.values()
        width = max(self.levels.width, TOP_TOKENS + 1)
        index = torch.tensor([tokens + [-1] * (width - len(tokens)) for tokens in wanted], device=logits.device)
        logprobs = logits.float().log_softmax(-1).gather(1, index.clamp(min=0))

        at_forks = logprobs[index.new_tensor(forks)][..., : self.levels.width]
        log_q = self.levels.log_q(at_forks)
        values = log_q.new_tensor(self.levels.scale.values)
        args, count = self.args, len(readings)
        terms = {"tokenized_brier": (1.0, tokenized_brier_score(log_q, correct, values).mean())}
        if args.format_weight:
            valid = logprobs[line].masked_fill(index[line] < 0, -torch.inf)
            terms["format"] = args.format_weight, -valid.logsumexp(-1).sum() / count
        if args.answer_loss_weight:
            cross_entropy = -(logprobs[answer, 0] * logprobs.new_tensor(answer_share)).sum() / count
            terms["answer_loss"] = args.answer_loss_weight, cross_entropy
        if targets and args.teacher_weight:
            estimates = values.new_tensor([target.probability for target in targets])
            terms["teacher"] = args.teacher_weight, teacher_loss(log_q, estimates, values).mean()
        if targets and self.kl_weight:
            before = torch.cat([target.logprobs for target in targets]).to(logits.device)
            terms["answer_kl"] = self.kl_weight, coarse_kl(logprobs[answer, 1 : TOP_TOKENS + 1], before).sum() / count
        loss = torch.stack([weight * term for weight, term in terms.values()]).sum()
        return loss, {name: term.detach() for name, (_, term) in terms.items()}, self.levels.greedy(at_forks)
