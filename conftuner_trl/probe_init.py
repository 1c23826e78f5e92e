"""Start a LoRA adapter as a set of probes for whether the answer is right.

At the confidence position, what tells answers apart is a faint variation on a large constant, and gradient descent
from a random start takes many epochs to find it. Ridge regression finds it at once. So the rows of each LoRA `A`
become probes for the teacher's estimate, and detectors of the positions around the cue, all fitted to stay quiet on
the answer's tokens and the prompt's shared start. `A` is then frozen. `B` starts at zero as usual, and learns what
to write.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate import PartialState
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import pad
from tqdm.auto import tqdm

from .collator import LabelledRow
from .engine.frozen import Runner
from .engine.packing import PREFILL_TOKENS, Row, batches
from .objective import Objective, Target
from .probe_fit import Moments

_MAX_ROWS = 4_000
_MAX_INPUTS = 4_096  # a wider layer is probed through its first inputs, since memory grows with the square
_GRAM_BYTES = 2**32  # per pass over the rows; a large model takes several passes


def fresh_layers(model: Any) -> dict[str, Any]:
    """The linear LoRA layers that have not been trained or initialised in some other way, by the name of their `A`."""
    return {
        f"{name}.lora_A.default.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
        and isinstance(layer.get_base_layer(), torch.nn.Linear)
        and list(layer.lora_B) == ["default"]
        and not layer.lora_B["default"].weight.any()
    }


@torch.no_grad()
def fit_probes(
    runner: Runner, objective: Objective, targets: dict[LabelledRow, Target], layers: dict[str, Any]
) -> dict[str, Tensor]:
    """The `A` of each of the `layers`. They depend on the rows alone, not on the seed of the run."""
    generator, state = torch.Generator().manual_seed(0), PartialState()
    rows = list(targets)
    rows = [rows[i] for i in torch.randperm(len(rows), generator=generator)[:_MAX_ROWS].sort().values]
    probabilities = torch.tensor([targets[row].probability for row in rows])
    if not layers or len(rows) < max(2, state.num_processes) or probabilities.std() < 1e-6:
        return {}  # nothing to fit
    # Log-odds order the unlikely answers, and the probability itself matters most to the Brier score.
    scores = probabilities.logit(eps=0.01) / 2 + 4 * probabilities
    scores = (scores - scores.mean()) / scores.std()

    runner.model.eval()
    share = slice(state.process_index, None, state.num_processes)
    marks = [_Marks(runner, objective, row) for row in rows[share]]
    probes: dict[str, Tensor] = {}
    for groups in _in_passes(_by_input(runner, _Marks(runner, objective, rows[0]), layers), layers, marks[0]):
        measured = _measure(runner, [[layers[name] for name in group] for group in groups], marks, scores[share])
        for group in groups:
            ranks = [layers[name].r["default"] for name in group]
            for name, weights in zip(group, measured.pop(0).fit(len(rows), ranks, generator), strict=True):
                probes[name] = pad(weights, (0, layers[name].in_features - weights.shape[1]))
    return probes


class _Marks:
    """The `places` of a row that get a detector, their `kinds`, and the positions of its `answer`."""

    def __init__(self, runner: Runner, objective: Objective, example: LabelledRow) -> None:
        reading = objective.reading(example)
        root, *later = reading.forks
        line_break = root - len(objective.levels.cue)
        kinds = {"root": [root], "later": [*later[:1], *later[1:][-1:]], "cue": list(range(line_break + 1, root))}
        self.answer = range(0)
        if not runner.cue_length:  # an activated LoRA sees nothing before the cue
            kinds |= {"break": [line_break], "last": [line_break - 1]}
            self.answer = range(len(example.prompt_ids) - 1, line_break - 1)
        self.row: Row = reading.row
        self.places = [place for places in kinds.values() for place in places]
        self.kinds = [kind for kind, places in kinds.items() for _ in places]


def _by_input(runner: Runner, marks: _Marks, layers: dict[str, Any]) -> list[list[str]]:
    """Layers that read the same states, such as q, k and v, share their sums."""
    seen = runner.watch([marks.row], [marks.places], list(layers.values()))
    groups: dict[bytes, list[str]] = {}
    for name, (inputs, _) in zip(layers, seen, strict=True):
        groups.setdefault(inputs.float().cpu().numpy().tobytes(), []).append(name)
    return list(groups.values())


def _in_passes(groups: list[list[str]], layers: dict[str, Any], marks: _Marks) -> Iterator[list[list[str]]]:
    chosen: list[list[str]] = []
    for group in groups:
        entries = sum(min(layers[names[0]].in_features, _MAX_INPUTS) ** 2 for names in [*chosen, group])
        if chosen and 4 * entries * (len(set(marks.kinds)) + 1) > _GRAM_BYTES:
            yield chosen
            chosen = []
        chosen.append(group)
    yield chosen


def _measure(runner: Runner, groups: list[list[Any]], marks: Sequence[_Marks], scores: Tensor) -> list[Moments]:
    # The first token is always watched: all others attend to it, and its states are far larger than theirs.
    start = marks[0].places if runner.cue_length else range(max(1, len(runner.prefix)))
    shared = runner.watch([marks[0].row], [start], [group[0] for group in groups])
    moments = [Moments(marks[0].kinds, x[: 0 if runner.cue_length else None, :_MAX_INPUTS].float()) for x, _ in shared]
    parts = list(batches([runner.cost(row.row) for row in marks], PREFILL_TOKENS))
    for batch in tqdm(parts, desc="Fitting probes", disable=not PartialState().is_main_process, mininterval=1):
        watch = [[*marks[i].places, *marks[i].answer] for i in batch]
        marked = torch.tensor([j < len(marks[0].places) for places in watch for j in range(len(places))])
        found = iter(runner.watch([marks[i].row for i in batch], watch, [layer for g in groups for layer in g]))
        for total, group in zip(moments, groups, strict=True):
            seen = [next(found) for _ in group]
            inputs = seen[0][0][:, :_MAX_INPUTS].float()
            outputs = [output[marked].float().unflatten(0, (len(batch), -1)) for _, output in seen]
            total.add(inputs[marked].unflatten(0, (len(batch), -1)), inputs[~marked], outputs, scores[batch].to(inputs))
    return moments
