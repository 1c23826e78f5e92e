"""Ordinary weights that compute what an adapter, or a quantised base model, does."""

from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel

from conftuner_trl.models.loading import ModelSource


def expanded_base(source: ModelSource) -> Any:
    """The base model without quantisation, but with its rounding: the adapter was trained on the rounded weights."""
    model = replace(source, adapter=None).load()
    return model.dequantize() if source.is_quantized else model


def merged(source: ModelSource, dtype: torch.dtype) -> Any:
    """The base model with the adapter added into its weights.

    If the input and output embeddings are one matrix and the adapter changes either, they become two.
    """
    model = expanded_base(source)
    model = model.to(torch.promote_types(model.dtype, dtype))
    inputs, head = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = PeftModel.from_pretrained(model, source.adapter)
    is_adapted = model.get_input_embeddings() is not inputs or model.get_output_embeddings() is not head
    if is_adapted and head.weight is inputs.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload().to(dtype)
