"""Start a LoRA adapter as a set of probes for whether the answer is right.

At the confidence position, what tells answers apart is a faint variation on a large constant, and gradient descent
from a random start takes many epochs to find it. Ridge regression finds it at once. So the rows of each LoRA `A`
become probes for the teacher's estimate, and detectors of the positions around the cue, all fitted to stay quiet on
the answer's tokens. `A` is then frozen. `B` starts at zero as usual, and learns what to write.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from peft.tuners.lora import LoraLayer
from torch import Tensor
from tqdm.auto import tqdm

from .collator import LabelledRow
from .engine.decoding import PREFILL_TOKENS
from .engine.frozen import Runner
from .engine.packing import batches
from .objective import Objective, Target

_MAX_ROWS = 4_000
_GRAM_BYTES = 2**31  # per pass over the rows; a large model takes several passes
_ANSWER_WEIGHT = 0.05
_RIDGE = 0.05


class _Moments:
    """Running sums over one layer's inputs and outputs, at the marked positions of each row and along its answer."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, marked: Tensor, answer: Tensor, outputs: Tensor, scores: Tensor) -> None:
        flat = marked.flatten(0, 1)
        parts = {
            "gram": flat.T @ flat,
            "answer_gram": answer.T @ answer,
            "probe": torch.einsum("b,bpd->pd", scores, marked),
            "mean": marked.sum(0),
            "answer": answer.sum(0, keepdim=True),
            "output_mean": outputs.sum(0),
            "output_square": outputs.square().sum(0),
        }
        self.sums = {name: self.sums[name].add_(part) if self.sums else part for name, part in parts.items()}

    def rows(self, count: int, rank: int, generator: torch.Generator) -> Tensor:
        """[rank, inputs]. Each row's output varies about as much as the layer's own does."""
        moments = {name: reduce(total, "sum") / count for name, total in self.sums.items()}
        gram, answer_gram, mean = moments["gram"].double(), moments["answer_gram"].double(), moments["mean"]
        variance = (gram.diagonal() - mean.square().sum(0)).clamp(min=0)
        ridge = _RIDGE * (variance + 0.1 * variance.mean()) + 1e-4 * (gram + answer_gram).diagonal() + 1e-12
        factor = torch.linalg.cholesky(gram + _ANSWER_WEIGHT * answer_gram + ridge.diag())
        # A low rank keeps the first of these: the confidence's own positions.
        wanted = torch.cat([torch.stack([moments["probe"], mean], 1).flatten(0, 1), moments["answer"]])[:rank]
        fitted = torch.cholesky_solve(wanted.double().T, factor)
        noise = torch.randn(len(gram), rank - len(wanted), generator=generator).to(gram)
        weights = torch.cat([fitted, torch.linalg.solve_triangular(factor.T, noise, upper=True)], 1).T
        size = ((weights @ (gram + answer_gram + ridge.diag())) * weights).sum(1, keepdim=True) / len(mean)
        spread = (moments["output_square"] - moments["output_mean"].square()).mean().clamp(min=0).sqrt()
        return weights * spread / (size + 1e-20).sqrt()


def _fresh_layers(model: Any) -> list[Any]:
    """The linear LoRA layers that have not been trained or initialised in some other way."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, LoraLayer)
        and isinstance(layer.get_base_layer(), torch.nn.Linear)
        and list(layer.lora_B) == ["default"]
        and not layer.lora_B["default"].weight.any()
    ]


def _in_passes(layers: list[Any]) -> Iterator[list[Any]]:
    group: list[Any] = []
    for layer in layers:
        if group and sum(8 * member.in_features**2 for member in [*group, layer]) > _GRAM_BYTES:
            yield group
            group = []
        group.append(layer)
    if group:
        yield group


@torch.no_grad()
def start_as_probes(runner: Runner, objective: Objective, targets: dict[LabelledRow, Target], seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    rows = list(targets)
    rows = [rows[i] for i in torch.randperm(len(rows), generator=generator)[:_MAX_ROWS].sort().values]
    state = PartialState()
    probabilities = torch.tensor([targets[row].probability for row in rows])
    if len(rows) < max(2, state.num_processes) or probabilities.std() < 1e-6:
        return  # nothing to fit
    # Log-odds order the unlikely answers, and the probability itself matters most to the Brier score.
    scores = probabilities.logit(eps=0.01) / 2 + 4 * probabilities
    scores = (scores - scores.mean()) / scores.std()
    share = slice(state.process_index, None, state.num_processes)
    for layers in _in_passes(_fresh_layers(runner.model)):
        for layer, moments in zip(layers, _measure(runner, objective, layers, rows[share], scores[share]), strict=True):
            weight = layer.lora_A["default"].weight
            weight.copy_(moments.rows(len(rows), len(weight), generator)).requires_grad_(False)


def _measure(
    runner: Runner, objective: Objective, layers: list[Any], rows: Sequence[LabelledRow], scores: Tensor
) -> list[_Moments]:
    readings = [objective.reading(row) for row in rows]
    moments = [_Moments() for _ in layers]
    groups = list(batches([runner.cost(reading.row) for reading in readings], PREFILL_TOKENS))
    for batch in tqdm(groups, desc="Fitting probes", disable=not PartialState().is_main_process, mininterval=1):
        marked, answer = [], []
        for i in batch:
            root, *later = readings[i].forks
            # The adapter sees only the cue, or else the answer's last token and the line break too.
            first = root + 1 - (runner.cue_length or len(objective.levels.cue) + 2)
            marked.append([root, *later[:1], *later[1:][-1:], *range(first, root)])
            answer.append(range(0) if runner.cue_length else range(len(rows[i].prompt_ids) - 1, first))
        batch_scores = scores[batch].to(runner.model.device)
        watch = [[*places, *rest] for places, rest in zip(marked, answer, strict=True)]
        is_marked = torch.tensor([j < len(marked[0]) for places in watch for j in range(len(places))])
        found = runner.watch([readings[i].row for i in batch], watch, layers)
        for total, (inputs, outputs) in zip(moments, found, strict=True):
            at_marks = (states[is_marked].float().unflatten(0, (len(batch), -1)) for states in (inputs, outputs))
            total.add(next(at_marks), inputs[~is_marked].float(), next(at_marks), batch_scores)
    return moments
