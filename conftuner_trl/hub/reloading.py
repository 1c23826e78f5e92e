"""Check that a saved model, loaded again as its card says, gives the outputs of the model that was saved.

Take `outputs_of` the model, save it, free it, and then call `check_reloaded`. One copy of the weights is enough.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from peft.tuners.lora import LoraLayer
from torch import Tensor

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.errors import ConfTunerError, is_out_of_memory
from conftuner_trl.hub.checks import unrated_checks
from conftuner_trl.hub.metadata import read_metadata, source_of, spec_of
from conftuner_trl.hub.model_files import check_was_trained
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.precision import device
from conftuner_trl.models.starting_adapter import starting_layers
from conftuner_trl.prompting.encoding import ChatEncoder

_ROWS, _POSITIONS = 4, 16
# The share of the next token's probability that rounding may move to other tokens, on average, in each precision.
# Eight-bit layers also round their inputs, about as coarsely as bfloat16 does.
_TOLERANCES = {"float32": 0.002, "float16": 0.03, "bfloat16": 0.1, "int8": 0.1}
# The share by which rounding may change the size of an adapter's outputs.
_SIZE_SHARE = 0.25


@dataclass(frozen=True)
class Outputs:
    """What a model computed on a few conversations, each with a reply. It holds no weights.

    Attributes:
        spec: how the model is asked.
        encoder: its tokenizer and chat template.
        rows: each conversation's tokens, up to where the confidence is stated.
        probabilities: for each row, the [positions, vocabulary] distribution of the next token at its last positions.
        adapter_size: the norm of all that its LoRA layers put out on those rows, if it has any and no
            starting adapter, which would be saved among them.
        precisions: the names of the dtypes that went into them.
    """

    spec: Spec
    encoder: ChatEncoder
    rows: list[list[int]]
    probabilities: list[Tensor]
    adapter_size: float | None
    precisions: set[str]


def outputs_of(model: Any, spec: Spec, encoder: ChatEncoder, mixed: str | None = None) -> Outputs:
    """Run the model, which may be wrapped for training in the `mixed` precision. Every process calls this."""
    rows = _rows(spec, encoder)
    return Outputs(spec, encoder, rows, *_run(model, rows), _precisions(model) | {mixed or "float32"})


def source_on_card(name: str, saved: dict[str, Any], base_model: str | None = None) -> ModelSource:
    """As `source_of`, in the dtype that the card gives: an adapter's base as trained, and a whole model as stored."""
    dtype = saved["base_model"].get("trained_in") if saved["is_adapter"] else "auto"
    return replace(source_of(name, saved, base_model), dtype=dtype)


def open_trained(name: str, base_model: str | None) -> tuple[ModelSource, Spec]:
    """How to load and to ask a model whose training has finished."""
    saved = read_metadata(name)
    check_was_trained(name)
    return source_on_card(name, saved, base_model), spec_of(saved)


def outputs_of_saved(source: ModelSource, spec: Spec) -> Outputs:
    """Load a model, and run it."""
    return outputs_of(source.load(), spec, ChatEncoder.for_prompt(source.tokenizer(), spec.prompt))


def check_reloaded(trained: Outputs, source: ModelSource, what: str, advice: str, architecture: Any = None) -> None:
    """Load `source`, and raise a `ConfTunerError` unless it gives the `trained` outputs, within rounding.

    Args:
        trained: the outputs to reproduce. The model that gave them should have been freed.
        source: the saved model.
        what: the error's name for it.
        advice: the error's last sentence, if the weights give other outputs.
        architecture: the class that loads the weights, if not the usual one.
    """
    clear_device_cache(garbage_collection=True)
    try:
        encoder = ChatEncoder.for_prompt(source.tokenizer(), trained.spec.prompt)
        # Both are rendered now, since a template may write the date.
        same_tokens = _rows(trained.spec, encoder) == _rows(trained.spec, trained.encoder)
        model = source.load(architecture)
        (probabilities, size), precisions = _run(model, trained.rows), _precisions(model)
    except Exception as error:  # the libraries that read the files share no narrower type
        if is_out_of_memory(error):
            raise
        raise ConfTunerError(f"{what} can't be loaded again. The cause was {type(error).__name__}: {error}") from error
    del model
    clear_device_cache(garbage_collection=True)

    if not same_tokens or encoder.tokenizer.eos_token_id != trained.encoder.tokenizer.eos_token_id:
        raise ConfTunerError(
            f"{what} has another tokenizer, chat template or end token than the trained model, once it is loaded again."
        )
    precision = max(sorted(_TOLERANCES.keys() & (precisions | trained.precisions)), key=_TOLERANCES.__getitem__)
    moved = [(a - b).abs().sum(-1) / 2 for a, b in zip(trained.probabilities, probabilities, strict=True)]
    # An adapter may act on the last position alone, which a mean over all of them would hide.
    for output, part in (("confidences", slice(-1, None)), ("replies", slice(-1))):
        share = torch.cat([row[part] for row in moved]).mean().item()
        if not share <= _TOLERANCES[precision]:
            raise ConfTunerError(
                f"{what} doesn't give the trained model's {output} once it is loaded again: {share:.1%} of the "
                f"probability goes to other tokens, where rounding to {precision} explains "
                f"{_TOLERANCES[precision]:.1%}. {advice}"
            )
    # In half precision, a weak adapter could be lost whole and move no more probability than rounding does.
    if size is not None and trained.adapter_size and not math.isclose(size, trained.adapter_size, rel_tol=_SIZE_SHARE):
        raise ConfTunerError(
            f"{what} doesn't give the trained model's confidences once it is loaded again: its layers add "
            f"{size / trained.adapter_size:.0%} as much to the base model's. {advice}"
        )


def _rows(spec: Spec, encoder: ChatEncoder) -> list[list[int]]:
    levels, rows = spec.levels(encoder), []
    for check in unrated_checks(spec)[:_ROWS]:
        row = spec.encode(check.record(), levels)
        # With no cue, the level follows the last sentence's last token, and not the end token.
        reply = row.answer_ids if levels.cue else row.answer_ids[: row.parts[-1].stop]
        rows.append([*row.prompt_ids, *reply, *levels.cue])
    return rows


@torch.no_grad()
def _run(model: Any, rows: list[list[int]]) -> tuple[list[Tensor], float | None]:
    """The `probabilities` and the `adapter_size` of `Outputs`, by the model's own forward pass, as a user runs it."""
    model.eval()
    probabilities, sizes = [], []
    last_factors = [b for layer in model.modules() if isinstance(layer, LoraLayer) for b in layer.lora_B.values()]
    with ExitStack() as hooks:
        for factor in last_factors:
            hooks.enter_context(factor.register_forward_hook(lambda _, __, added: sizes.append(added.float().norm())))
        for row in rows:  # PEFT finds an activated LoRA's invocation in the row
            tokens = torch.tensor([row], device=device())
            logits = model(input_ids=tokens, use_cache=False, logits_to_keep=_POSITIONS).logits
            probabilities.append(logits[0, -_POSITIONS:].float().softmax(-1).cpu())
    return probabilities, math.hypot(*map(float, sizes)) if last_factors and not starting_layers(model) else None


def _precisions(model: Any) -> set[str]:
    """The dtypes of the weights, and those that quantised layers compute in."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    dtypes |= {module.compute_dtype for module in model.modules() if hasattr(module, "compute_dtype")}
    return {str(dtype).removeprefix("torch.") for dtype in dtypes}
