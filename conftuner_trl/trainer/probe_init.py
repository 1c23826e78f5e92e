"""Start a LoRA adapter as a set of probes for whether the answer is right.

At the confidence position, what tells answers apart is a faint variation on a large constant, and gradient descent
from a random start takes many epochs to find it. Ridge regression finds it at once. So the rows of each LoRA `A`
become probes for the teacher's estimate, and detectors of the positions around the cue, all fitted to stay quiet on
the answer's tokens and the prompt's shared start. `A` is then frozen. `B` starts at zero as usual, and learns what
to write.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
from conftuner_trl.prompting.rows import LabelledRow
from conftuner_trl.trainer.objective import Objective
from conftuner_trl.trainer.probe_fit import Moments

_MAX_ROWS = 4_000
_MAX_INPUTS = 4_096  # a wider layer is probed through its first inputs, since memory grows with the square
# A verifier has no answer to protect. Its probes are only kept from drowning the states that upper layers read.
_VERIFIER_QUIET = 0.25
_GRAM_BYTES = 2**32  # per pass over the rows; a large model takes several passes


def fresh_layers(model: Any) -> dict[str, Any]:
    """The linear LoRA layers that can start as probes, by the name of their `A`."""
    return {} if probe_obstacle(model) else _linear_lora_layers(model)


def probe_obstacle(model: Any) -> str | None:
    """Why the model's adapter can't start as probes, if it can't."""
    layers, config = _linear_lora_layers(model).values(), getattr(model, "active_peft_config", None)
    if not layers:
        return "the model has no LoRA adapter on linear modules"
    if any(list(layer.lora_B) != ["default"] for layer in layers):
        return "the model has an adapter that isn't named `default`"
    if (start := getattr(config, "init_lora_weights", True)) not in (True, "gaussian"):
        return f"init_lora_weights is {start!r}, which starts the adapter in another way"
    if any(layer.lora_B["default"].weight.any() for layer in layers):
        return "the adapter has been trained already"
    return None


def _linear_lora_layers(model: Any) -> dict[str, Any]:
    return {
        f"{name}.lora_A.default.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer) and isinstance(layer.get_base_layer(), torch.nn.Linear)
    }


@dataclass
class _MarkedRow:
    """A row, and the positions in it that the regressions read.

    Attributes:
        tree: its tokens.
        places: the positions around the cue, each of which gets a detector. For a verifier, those of each sentence's
            level in turn.
        kinds: what each position around one level is, as `probe_fit` names them.
        answer: the positions along the reply, or for a verifier a sample of those, where the probes should stay quiet.
        parts: the position that predicts each field's level.
        pooled: if any, the lengths of the runs that `places` are in. Each run's mean counts as one position.
    """

    tree: TokenTree
    places: list[int]
    kinds: list[str]
    answer: Sequence[int]
    parts: list[int]
    pooled: Sequence[int] = ()


@torch.no_grad()
def fit_probes(
    forward: CachedForward,
    objective: Objective,
    rows: Sequence[LabelledRow],
    estimates: Sequence[list[float]],
    layers: dict[str, Any],
    progress: bool = True,
    on_means: bool = False,
) -> dict[str, Tensor]:
    """The `A` of each of the `layers`, from the teacher's `estimates`. They don't depend on the seed of the run.

    `on_means` fits them to the mean input over each of a verifier's sentences, and not to that at its end.
    """
    generator, state = torch.Generator().manual_seed(0), PartialState()
    chosen = torch.randperm(len(rows), generator=generator)[:_MAX_ROWS].sort().values.tolist()
    chosen = [i for i in chosen if rows[i].parts or not objective.spec.is_verifier]
    rows, estimates = [rows[i] for i in chosen], [estimates[i] for i in chosen]
    # A verifier's probes are for its sentences. Any other's are for the whole reply, with two more for its fields.
    probed = [slots[1:] if objective.spec.is_verifier else slots[:1] for slots in estimates]
    probabilities = torch.tensor([p for row in probed for p in row])
    if not layers or len(rows) < max(2, state.num_processes) or probabilities.std() < 1e-6:
        return {}  # nothing to fit
    scores = _scores(probabilities).split(list(map(len, probed)))
    of_fields: list[list[float]] = [[] if objective.spec.is_verifier else slots[1:] for slots in estimates]
    field_scores = _scores(torch.tensor([p for row in of_fields for p in row])).split(list(map(len, of_fields)))

    forward.model.eval()
    share = slice(state.process_index, None, state.num_processes)
    marked = [_mark(objective, row, on_means) for row in rows[share]]
    probes: dict[str, Tensor] = {}
    passes = list(_in_passes(_by_input(forward, _mark(objective, rows[0]), layers), layers, len(set(marked[0].kinds))))
    for number, groups in enumerate(passes, 1):
        label = "Fitting probes" + f", pass {number} of {len(passes)}" * (len(passes) > 1)
        moments = _measure(
            forward,
            [[layers[name] for name in group] for group in groups],
            marked,
            scores[share],
            field_scores[share],
            objective.spec.is_verifier,
            label if progress and state.is_main_process else None,
        )
        for group in groups:
            ranks = [layers[name].r["default"] for name in group]
            for name, weights in zip(group, moments.pop(0).fit(len(probabilities), ranks, generator), strict=True):
                probes[name] = pad(weights, (0, layers[name].in_features - weights.shape[1]))
    return probes


def _scores(probabilities: Tensor) -> Tensor:
    """Standardised. Log-odds order the unlikely answers, and the probability matters most to the Brier score."""
    scores = probabilities.logit(eps=0.01) / 2 + 4 * probabilities
    return (scores - scores.mean()) / scores.std().clamp(min=1e-6) if len(scores) > 1 else 0 * scores


def _mark(objective: Objective, row: LabelledRow, on_means: bool = False) -> _MarkedRow:
    positions = objective.positions(row)
    if on_means:
        spans = [range(len(row.prompt_ids) + part.start, len(row.prompt_ids) + part.stop) for part in row.parts]
        single = [random.Random(span.stop).choice(span) for span in spans]
        places = [place for span in spans for place in span]
        return _MarkedRow(positions.tree, places, ["root"], single, [], list(map(len, spans)))
    if objective.spec.is_verifier:
        places = [place for root, *later in positions.forks[1:] for place in (root, *later[:1], *later[1:][-1:])]
        others = sorted(set(range(len(row.prompt_ids), len(positions.tree.tokens))) - set(places))
        quiet = sorted(random.Random(len(others)).sample(others, min(len(others), len(row.parts))))
        return _MarkedRow(
            positions.tree, places, ["root", "later", "later"][: len(places) // len(row.parts)], quiet, []
        )
    root, *later = positions.forks[0]
    line_break = root - len(objective.levels.cue)
    by_kind = {"root": [root], "later": [*later[:1], *later[1:][-1:]], "cue": list(range(line_break + 1, root))}
    answer = range(0)
    if objective.spec.prompt.is_own:  # there the adapter starts at the token that closes the reply
        by_kind["break"] = [line_break]
    if not objective.spec.activated:  # an activated LoRA sees nothing before the cue
        by_kind |= {"break": [line_break], "last": [line_break - 1]}
        answer = range(len(row.prompt_ids) - 1, line_break - 1)
    places = [place for places in by_kind.values() for place in places]
    kinds = [kind for kind, places in by_kind.items() for _ in places]
    return _MarkedRow(positions.tree, places, kinds, answer, [slot[()] for slot in positions.slots[1:]])


def _by_input(forward: CachedForward, row: _MarkedRow, layers: dict[str, Any]) -> list[list[str]]:
    """Group the layers that read the same states, such as q, k and v, so that they share their sums."""
    seen = forward.inputs_and_outputs([row.tree], [row.places], list(layers.values()))
    groups: dict[bytes, list[str]] = {}
    for name, (inputs, _) in zip(layers, seen, strict=True):
        groups.setdefault(inputs.float().cpu().numpy().tobytes(), []).append(name)
    return list(groups.values())


def _in_passes(groups: list[list[str]], layers: dict[str, Any], kinds: int) -> Iterator[list[list[str]]]:
    """As many groups at a time as have room for a float32 matrix for each kind of position, and one for the answer."""
    chosen: list[list[str]] = []
    for group in groups:
        entries = sum(min(layers[names[0]].in_features, _MAX_INPUTS) ** 2 for names in [*chosen, group])
        if chosen and 4 * entries * (kinds + 1) > _GRAM_BYTES:
            yield chosen
            chosen = []
        chosen.append(group)
    yield chosen


def _measure(
    forward: CachedForward,
    groups: list[list[Any]],
    rows: Sequence[_MarkedRow],
    scores: Sequence[Tensor],
    field_scores: Sequence[Tensor],
    is_verifier: bool,
    label: str | None,
) -> list[Moments]:
    """One pass over the rows, which gives the moments of each group of layers. `label` names the progress bar."""
    first, activated = rows[0], bool(forward.invocation_length)
    # The first token always counts as prefix: all others attend to it, and its states are far larger than theirs.
    start = first.places if activated else range(max(1, len(forward.prefix)))
    along_prefix = forward.inputs_and_outputs([first.tree], [start], [group[0] for group in groups])
    moments = [Moments(first.kinds, x[: 0 if activated else None, :_MAX_INPUTS].float()) for x, _ in along_prefix]

    has_fields = any(gather_object([any(row.parts for row in rows)]))
    first_read = [row.answer[0] if row.answer else None for row in rows]
    quiet_weight = _VERIFIER_QUIET if is_verifier else 1
    parts = list(forward.batches([row.tree for row in rows], first_read, by_opening=is_verifier))
    for batch in tqdm(parts, label, disable=not label, mininterval=1):
        keep = [[*rows[i].places, *rows[i].answer, *rows[i].parts] for i in batch]
        is_marked = torch.tensor(
            [j < len(rows[i].places) for i, places in zip(batch, keep, strict=True) for j in range(len(places))]
        )
        is_field = torch.tensor(
            [place in rows[i].parts for i, places in zip(batch, keep, strict=True) for place in places]
        )
        layers = [layer for group in groups for layer in group]
        found = iter(forward.inputs_and_outputs([rows[i].tree for i in batch], keep, layers))
        for total, group in zip(moments, groups, strict=True):
            seen = [next(found) for _ in group]
            inputs = seen[0][0][:, :_MAX_INPUTS].float()
            at_marks, *outputs = (
                _by_level(states[is_marked].float(), len(first.kinds), [n for i in batch for n in rows[i].pooled])
                for states in (inputs, *(output for _, output in seen))
            )
            total.add(
                at_marks,
                quiet_weight**0.5 * inputs[~is_marked & ~is_field],
                outputs,
                torch.cat([scores[i] for i in batch]).to(inputs),
            )
            if has_fields:
                total.add_fields(inputs[is_field], torch.cat([field_scores[i] for i in batch]).to(inputs))
    return moments


def _by_level(states: Tensor, positions: int, pooled: list[int]) -> Tensor:
    """[levels, positions, size], from the [marked positions, size] states of a batch."""
    if pooled:
        states = torch.stack([run.mean(0) for run in states.split(pooled)])
    return states.unflatten(0, (-1, positions))
