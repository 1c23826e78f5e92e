"""Start a LoRA adapter as a set of probes for whether the answer is right.

At the confidence position, what tells answers apart is a faint variation on a large constant, and gradient descent
from a random start takes many epochs to find it. Ridge regression finds it at once. So the rows of each LoRA `A`
become probes for the teacher's estimate, and detectors of the positions around the cue, all fitted to stay quiet on
the answer's tokens and the prompts' shared prefix: their output there is near zero. `A` is then frozen. `B` starts at
zero as usual, and learns what to write.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import pad
from tqdm.auto import tqdm

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.packing import TokenTree
from conftuner_trl.teacher.probe_fit import Moments
from conftuner_trl.teacher.study import Study

_MAX_ROWS = 4_000
_MAX_INPUTS = 4_096  # a wider layer is probed through its first inputs, since memory grows with the square


def fresh_layers(model: Any) -> dict[str, Any]:
    """The linear LoRA layers that can start as probes, by the name of their `A`."""
    return {} if probe_obstacle(model) else _linear_lora_layers(model)


def probe_obstacle(model: Any) -> str | None:
    """Why the model's adapter can't start as probes, if it can't."""
    layers, config = _linear_lora_layers(model).values(), getattr(model, "active_peft_config", None)
    if not layers:
        return "the model has no LoRA adapter on linear modules"
    if (start := getattr(config, "init_lora_weights", True)) not in (True, "gaussian"):
        return f"init_lora_weights is {start!r}, which starts the adapter in another way"
    if any(factor.weight.any() for layer in layers for factor in layer.lora_B.values()):
        return "the adapter has been trained already"
    return None


def _linear_lora_layers(model: Any) -> dict[str, Any]:
    """Those that text passes through. A vision tower's would never see a row."""
    of_text = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return {
        f"{name}.lora_A.default.weight": layer
        for name, layer in model.named_modules()
        if layer in of_text and isinstance(layer, LoraLayer) and isinstance(layer.get_base_layer(), torch.nn.Linear)
    }


@dataclass
class MarkedRow:
    """A row, and the positions in it that the regressions read.

    Attributes:
        tree: its tokens.
        estimates: the teacher's estimate for each confidence that is probed: the whole reply's, or each sentence's.
        places: the positions around each of those confidences in turn. Each position type gets a detector.
        position_types: the type of each position around one confidence, as `probe_fit` names them.
        quiet: the positions where the probes should give no output. One that is among the `places` counts only here,
            unless those are pooled.
        fields: the teacher's estimate for each field, by the position that predicts its level.
        pooled: if any, the lengths of the runs that `places` are in. Each run's mean counts as one position.
        is_probed: whether its `places` count at all.
    """

    tree: TokenTree
    estimates: list[float]
    places: list[int]
    position_types: list[str]
    quiet: Sequence[int]
    fields: dict[int, float] = field(default_factory=dict)
    pooled: Sequence[int] = ()
    is_probed: bool = True

    def counts(self, place: int) -> bool:
        """Whether that one of the `places` takes part in the regressions."""
        return self.is_probed and (bool(self.pooled) or place not in self.quiet)


def start_as_probes(
    study: Study, rows: Sequence[MarkedRow], layers: dict[str, Any], quiet_weight: float = 1.0
) -> dict[str, Tensor]:
    """Set and freeze the `A` of each of the `layers`, and return those weights. They don't depend on the run's seed."""
    layers = dict(list(layers.items())[: 1 if study.is_trial else None])
    # What a layer sees depends on what the adapter below it has been set to.
    ranks = {name: layer.r["default"] for name, layer in _linear_lora_layers(study.forward.model).items()}
    probes = study.kept(["probes", ranks, list(layers)], lambda: _fit_probes(study, rows, layers, quiet_weight))
    for name, weights in probes.items():
        layers[name].lora_A["default"].weight.requires_grad_(False).copy_(weights)
    return probes


@torch.no_grad()
def _fit_probes(
    study: Study, rows: Sequence[MarkedRow], layers: dict[str, Any], quiet_weight: float
) -> dict[str, Tensor]:
    forward, generator, state = study.forward, torch.Generator().manual_seed(0), PartialState()
    chosen = torch.randperm(len(rows), generator=generator)[:_MAX_ROWS].sort().values.tolist()
    rows = [rows[i] for i in chosen if rows[i].estimates]
    estimates = torch.tensor([estimate for row in rows for estimate in row.estimates])
    if not layers or len(rows) < max(2, state.num_processes) or estimates.std() < 1e-6:
        return {}  # nothing to fit
    scores = _scores(estimates).split([len(row.estimates) for row in rows])
    of_fields = torch.tensor([estimate for row in rows for estimate in row.fields.values()])
    field_scores = _scores(of_fields).split([len(row.fields) for row in rows])

    forward.model.eval()
    share = slice(state.process_index, None, state.num_processes)
    probes: dict[str, Tensor] = {}
    inputs, types = _by_input(forward, rows[0], layers), len(set(rows[0].position_types))
    passes = list(in_passes(inputs, layers, types, forward.budget.fitting_bytes))
    if len(passes) > 1 and forward.budget.store_bytes:  # fewer passes save more than the stored states do
        passes = list(in_passes(inputs, layers, types, forward.budget.fitting_bytes + forward.budget.store_bytes))
        if forward.reuse.store:
            forward.reuse.store.clear()
    for number, groups in enumerate(passes, 1):
        desc = study.progress("Fitting probes" + f", pass {number} of {len(passes)}" * (len(passes) > 1))
        modules = [[layers[name] for name in group] for group in groups]
        moments = _measure(forward, modules, rows[share], scores[share], field_scores[share], quiet_weight, desc)
        for group in tqdm(groups, study.progress("Solving for the probes"), disable=not desc, mininterval=1):
            ranks = [layers[name].r["default"] for name in group]
            for name, weights in zip(group, moments.pop(0).fit(len(estimates), ranks, generator), strict=True):
                probes[name] = pad(weights, (0, layers[name].in_features - weights.shape[1]))
    return probes


def _scores(probabilities: Tensor) -> Tensor:
    """Standardised targets for the probes: log-odds, to order unlikely answers, plus the probability, for Brier."""
    scores = probabilities.logit(eps=0.01) / 2 + 4 * probabilities
    return (scores - scores.mean()) / scores.std().clamp(min=1e-6) if len(scores) > 1 else 0 * scores


def _by_input(forward: CachedForward, row: MarkedRow, layers: dict[str, Any]) -> list[list[str]]:
    """Group the layers that read the same states, such as q, k and v, so that they share their sums."""
    seen = forward.states([row.tree], [row.places], list(layers.values()))
    sums = torch.stack([torch.stack([inputs.float().sum(), inputs.float().square().sum()]) for inputs, _ in seen])
    groups: dict[tuple[float, ...], list[str]] = {}
    for name, found in zip(layers, sums.tolist(), strict=True):
        groups.setdefault((layers[name].in_features, *found), []).append(name)
    return list(groups.values())


def in_passes(
    groups: list[list[str]], layers: dict[str, Any], position_types: int, room: int
) -> Iterator[list[list[str]]]:
    """Split the groups into passes with `room` for each one's float32 sums: one per position type, and one more."""
    chosen: list[list[str]] = []
    for group in groups:
        entries = sum(min(layers[names[0]].in_features, _MAX_INPUTS) ** 2 for names in [*chosen, group])
        if chosen and 4 * entries * (position_types + 1) > room:
            yield chosen
            chosen = []
        chosen.append(group)
    yield chosen


def _measure(
    forward: CachedForward,
    groups: list[list[Any]],
    rows: Sequence[MarkedRow],
    scores: Sequence[Tensor],
    field_scores: Sequence[Tensor],
    quiet_weight: float,
    desc: str | None,
) -> list[Moments]:
    """One pass over the rows, which gives the moments of each group of layers. `desc` titles the progress bar."""
    first = next((row for row in rows if forward.has_prefix(row.tree.tokens)), rows[0])
    activated = bool(forward.invocation_length)
    # The first token always counts as prefix: all others attend to it, and its states are far larger than theirs.
    start = first.places if activated else range(max(1, min(len(forward.prefix), *first.places)))
    along_prefix = forward.states([first.tree], [start], [group[0] for group in groups])
    moments = [
        Moments(first.position_types, x[: 0 if activated else None, :_MAX_INPUTS].float()) for x, _ in along_prefix
    ]

    has_fields = any(gather_object([any(row.fields for row in rows)]))
    # Only states that generation left in the store can make a row cheaper to read.
    first_read = [next(iter(row.quiet), None) for row in rows] if forward.reuse.store else []
    layers = [layer for group in groups for layer in group]

    def read(batch: list[int]) -> list[tuple[Tensor, Tensor]]:
        keep = [[*rows[i].places, *rows[i].quiet, *rows[i].fields] for i in batch]
        return forward.states([rows[i].tree for i in batch], keep, layers)

    for batch, states in forward.in_batches([row.tree for row in rows], read, first_read, desc):
        marked, quiet, fields = (indices.to(forward.model.device) for indices in _kinds([rows[i] for i in batch]))
        pooled = [length for i in batch for length in rows[i].pooled]
        counts = [[rows[i].counts(place)] for i in batch for place in rows[i].places]
        counted = marked.new_tensor(counts, dtype=torch.float32)
        own, of_fields = (torch.cat([some[i] for i in batch]).to(counted) for some in (scores, field_scores))
        found = iter(states)
        for total, group in zip(moments, groups, strict=True):
            seen = [next(found) for _ in group]
            inputs = seen[0][0][:, :_MAX_INPUTS].float()
            at_marks, *outputs = (
                _by_level(part.float(), len(first.position_types), pooled)
                for part in (inputs[marked] * counted, *(output[marked] for _, output in seen))
            )
            total.add(at_marks, quiet_weight**0.5 * inputs[quiet], outputs, own)
            if has_fields:
                total.add_fields(inputs[fields], of_fields)
        states.clear()  # before the next batch's are computed
    return moments


def _kinds(rows: Sequence[MarkedRow]) -> list[Tensor]:
    """Among the positions that are read in a batch, the indices of the marked ones, the quiet ones and the fields'."""
    kinds = torch.tensor(
        [kind for row in rows for kind, at in enumerate((row.places, row.quiet, row.fields)) for _ in at]
    )
    return [(kinds == kind).nonzero()[:, 0] for kind in range(3)]


def _by_level(states: Tensor, positions: int, pooled: list[int]) -> Tensor:
    """Group a batch's [marked positions, size] states as [confidences, positions, size], averaging `pooled` runs."""
    if pooled:
        states = torch.stack([run.mean(0) for run in states.split(pooled)])
    return states.unflatten(0, (-1, positions))
