"""Run rows that go on from tokens which an earlier pass computed, and give outputs for those tokens too."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.attention import forward
from conftuner_trl.engine.layers import decoder_layers, feeding_forward_in_parts, outputs_of, replacing_output
from conftuner_trl.engine.packing import Packed


def run_continued(
    model: Any,
    packed: Packed,
    earlier: Sequence[Tensor | None],
    layers: Sequence[int],
    keep: Sequence[Sequence[int]],
    **kwargs: Any,
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """The logits at `keep`, and each row's [tokens, layers, size] outputs of `layers`, the earlier tokens' first.

    Args:
        model: the model.
        packed: the rows' new tokens, with the earlier ones' keys and values as its past.
        earlier: for each row, any [tokens, layers, size] outputs for the tokens just before it.
        layers: in rising order. If any row has earlier outputs, the model's last layer is among them.
        keep: for each row, indices into it. A negative one counts back into its earlier tokens.
        kwargs: passed to the model.
    """
    stack = list(decoder_layers(model))
    in_parts = feeding_forward_in_parts(stack, packed.tokens.shape[1])
    if not layers:
        with in_parts:
            return packed.run(model, keep, **kwargs), [None] * len(keep)

    def joined(new: Tensor, which: int | slice) -> list[Tensor]:
        parts = zip(earlier, new.tensor_split(packed.starts[1:-1]), strict=True)
        return [part if past is None else torch.cat([past[:, which].to(part), part]) for past, part in parts]

    added = accumulate(0 if past is None else len(past) for past in earlier)
    starts = [start + count for start, count in zip(packed.starts, added, strict=False)]
    places = [start + i for start, indices in zip(starts, keep, strict=True) for i in indices]
    # The earlier tokens join the sequence as it leaves the last layer, so the model itself turns them into logits.
    with (
        in_parts,
        outputs_of(stack, layers) as outputs,
        replacing_output(stack[-1], lambda x: torch.cat(joined(x[0], -1))[None]),
    ):
        logits = forward(model, packed, packed.tokens, packed.positions, packed.tokens.new_tensor(places), **kwargs)
    return logits[0], joined(torch.stack([outputs[layer][0] for layer in layers], 1), slice(None))
