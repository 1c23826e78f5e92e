"""Start a verifier's adapter as a *relay*, which carries the teacher's score from the middle layers to the top one.

The middle layers show best whether a sentence is wrong, and the upper ones bury that. In each layer that the teacher
probes, the LoRA is set by regression, in two steps:

1. The value projection adds a probe's score for each token to the values, so that attention averages it over the
   sentence.
2. The modules that write to the residual stream probe the sentence's last token, and all add their scores along one
   direction, the *carrier*.

Everything below the top layer is then frozen. That layer learns to state the score as a level, on cached states.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.layers import depths, frozen_depth
from conftuner_trl.models.base_pass import probed_layers
from conftuner_trl.teacher.probe_init import MarkedRow, start_as_probes
from conftuner_trl.teacher.study import Study

# A fused projection gives the queries, the keys and then the values.
_VALUES, _FUSED = ("v_proj", "qkv_proj"), "qkv_proj"
_WRITERS = ("o_proj", "out_proj", "down_proj", "output_linear", "dense", "fc2")
# How much a probe's score moves each output of its module, beside how much that output varies by itself.
_VALUE_SIZE, _CARRIER_SIZE = 1.0, 0.2
# The rows of a fitted `A` that are probes: for a level's first token, and for any later ones.
_PROBE_ROWS = (0, 2)
# The weight of keeping probes *quiet*, near zero, on other tokens. There is no answer to protect, so it only keeps
# them from drowning the states that upper layers read.
_QUIET = 0.25
# LoRA layers, by the name of their `A`.
Layers = dict[str, Any]


@torch.no_grad()
def build_relay(
    study: Study, layers: Layers, at_ends: Sequence[MarkedRow], on_means: Sequence[MarkedRow]
) -> dict[str, Tensor]:
    """Set and freeze the adapter below the top layer, start the rest as probes, and return those weights by name.

    An adapter that has no module to write the score, or none to read it, only starts as probes.

    Args:
        study: the precompute pass. Its model is left with the rows' cached states below the layers that are trained.
        layers: the adapter's untrained layers.
        at_ends: the rows, marked at each sentence's last token.
        on_means: the rows, marked over each whole sentence.
    """
    forward, fit = study.forward, partial(start_as_probes, study, quiet_weight=_QUIET)
    below, values, writers = _parts(forward.layers, layers)
    weights = {}
    if has_relay(forward.layers, layers):
        for layer in below.values():
            layer.lora_dropout["default"] = torch.nn.Identity()
        for name in fit(on_means, values):
            _write(values[name], _PROBE_ROWS[:1], _VALUE_SIZE)
            if name.split(".")[-4] == _FUSED:
                values[name].lora_B["default"].weight[: -_value_size(forward.model.config.get_text_config())] = 0
        for name in fit(at_ends, writers):
            _write(writers[name], _PROBE_ROWS[: len(study.levels.forks)], _CARRIER_SIZE)
        weights = {
            name.replace(".lora_A.", f".{part}."): getattr(layer, part)["default"].weight.requires_grad_(False)
            for name, layer in below.items()
            for part in ("lora_A", "lora_B")
        }
    depth = frozen_depth(forward.model, lambda _, parameter: parameter.requires_grad)
    forward.freeze_below(depth, [layout.tree for layout in study.layouts], study.progress("Reading with the probes"))
    top = fit(at_ends, {name: layer for name, layer in layers.items() if name not in weights})
    return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()} | top


def has_relay(stack: Sequence[Any], layers: Layers) -> bool:
    """Whether an adapter with these untrained layers has a module to write the score, and one to read it."""
    below, _, writers = _parts(stack, layers)
    return bool(writers) and len(below) < len(layers)


def missing_step(stack: Sequence[Any], layers: Layers) -> str | None:
    """What the adapter lacks for a whole relay, in words for the user."""
    if not has_relay(stack, layers):
        return "It has no relay, which needs an adapter on the output modules of the middle layers and on the top layer"
    if not _parts(stack, layers)[1]:
        return f"Its relay lacks the first step, which needs an adapter on {' or '.join(_VALUES)} in the middle layers"
    return None


def _parts(stack: Sequence[Any], layers: Layers) -> tuple[Layers, Layers, Layers]:
    """The layers below the top of the decoder's `stack`, and of those the middle's value projections and writers."""
    depth_of, probed = depths(stack[:-1]), probed_layers(len(stack))
    below = {name: layer for name, layer in layers.items() if layer in depth_of}
    middle = {name: layer for name, layer in below.items() if probed[0] <= depth_of[layer] <= probed[-1]}
    values, writers = ({n: m for n, m in middle.items() if n.split(".")[-4] in kinds} for kinds in (_VALUES, _WRITERS))
    return below, values, writers


def _value_size(config: Any) -> int:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return (getattr(config, "num_key_value_heads", None) or config.num_attention_heads) * head_size


def _write(layer: Any, rows: Sequence[int], size: float) -> None:
    """Make the layer add each of those rows' scores along random signs, which all modules of its width share."""
    for row in (row for row in rows if row < layer.r["default"]):
        signs = torch.randint(2, (layer.out_features,), generator=torch.Generator().manual_seed(row)) * 2.0 - 1
        layer.lora_B["default"].weight[:, row] = signs * size / layer.scaling["default"]
