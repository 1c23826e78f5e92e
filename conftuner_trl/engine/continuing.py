"""Run rows that go on from tokens which an earlier pass computed, and give outputs for those tokens too."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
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
    outputs_from: Sequence[int] = (),
    **kwargs: Any,
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """The logits at `keep`, and each row's [tokens, layers, size] outputs of `layers`, the earlier tokens' first.

    Args:
        model: the model.
        packed: the rows' new tokens, with the earlier ones' keys and values as its past.
        earlier: for each row, any [tokens, layers, size] outputs for the tokens just before it.
        layers: in rising order. If any row has earlier outputs, the model's last layer is among them.
        keep: for each row, indices into it. A negative one counts back into its earlier tokens.
        outputs_from: for each row, the first index whose outputs will be read. Those before it needn't be right.
        kwargs: passed to the model.
    """
    stack = list(decoder_layers(model))
    in_parts = feeding_forward_in_parts(stack, packed.tokens.shape[1])
    if not layers:
        with in_parts:
            return packed.run(model, keep, **kwargs), [None] * len(keep)

    def joined(parts: Sequence[Tensor], which: int | slice) -> list[Tensor]:
        pairs = zip(earlier, parts, strict=True)
        return [part if past is None else torch.cat([past[:, which].to(part), part]) for past, part in pairs]

    added = accumulate(0 if past is None else len(past) for past in earlier)
    starts = [start + count for start, count in zip(packed.starts, added, strict=False)]
    places = [start + i for start, indices in zip(starts, keep, strict=True) for i in indices]
    firsts = outputs_from or [0] * len(keep)
    wanted = [
        range(start + max(0, first), end) for (start, end), first in zip(pairwise(packed.starts), firsts, strict=True)
    ]
    # The earlier tokens join the sequence as it leaves the last layer, so the model itself turns them into logits.
    with (
        in_parts,
        outputs_of(stack, layers, packed.tokens.new_tensor([i for row in wanted for i in row])) as outputs,
        replacing_output(stack[-1], lambda x: torch.cat(joined(x[0].tensor_split(packed.starts[1:-1]), -1))[None]),
    ):
        logits = forward(model, packed, packed.tokens, packed.positions, packed.tokens.new_tensor(places), **kwargs)
    stacked = torch.stack([outputs[layer][0] for layer in layers], 1)
    return logits[0], joined(stacked.split(list(map(len, wanted))), slice(None))
