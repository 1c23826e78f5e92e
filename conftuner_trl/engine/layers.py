"""Look into a model's stack of decoder layers, and run only part of it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor


def decoder_layers(model: Any) -> torch.nn.ModuleList:
    """The model's stack of decoder layers, whatever its architecture calls it."""
    count = model.config.get_text_config().num_hidden_layers
    stacks = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    return next(stack for stack in stacks if len(stack) == count)


def layers_name(model: Any) -> str:
    """The name of that stack among the model's modules, such as `model.layers`."""
    layers = decoder_layers(model)
    return next(name for name, module in model.named_modules() if module is layers)


def frozen_depth(model: Any) -> int:
    """How many layers, from the bottom, compute the same thing however the model is trained."""
    stack = [model.get_input_embeddings(), *decoder_layers(model)]
    # An adapter that is loaded for inference asks for no gradients.
    changes = (any(p.requires_grad or "lora_" in name for name, p in part.named_parameters()) for part in stack)
    first = next((i for i, does in enumerate(changes) if does), 0)
    return max(first - 1, 0)


@contextmanager
def outputs_of(layers: Sequence[torch.nn.Module], indices: Iterable[int]) -> Iterator[dict[int, Tensor]]:
    """Collect the hidden states that leave the given layers."""
    states: dict[int, Tensor] = {}
    handles = [
        layers[i].register_forward_hook(
            lambda _, __, output, i=i: states.update({i: output[0] if isinstance(output, tuple) else output})
        )
        for i in indices
    ]
    try:
        yield states
    finally:
        for handle in handles:
            handle.remove()


def replacing_output(layer: torch.nn.Module, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
    """Pass the hidden states that leave the layer through `change`."""
    return layer.register_forward_hook(
        lambda _, __, output: (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)
    )


@contextmanager
def adapting_every_token(layers: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Run an activated LoRA in these layers as a plain one, which saves PEFT masking each module's input and output."""
    adapted = [module for layer in layers for module in layer.modules() if isinstance(module, LoraLayer)]
    variants = [module.lora_variant for module in adapted]
    for module in adapted:
        module.lora_variant = {}
    try:
        yield
    finally:
        for module, variant in zip(adapted, variants, strict=True):
            module.lora_variant = variant


@contextmanager
def skipping(layers: Sequence[torch.nn.Module], output: Tensor | None = None) -> Iterator[None]:
    """Make the layers do no work: they return `output`, or else their input."""
    patched = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        vars(layer)["forward"] = lambda states, *_, **__: states if output is None else output
    try:
        yield
    finally:
        for layer, earlier in zip(layers, patched, strict=True):
            del vars(layer)["forward"]
            if earlier:
                vars(layer)["forward"] = earlier


@contextmanager
def only_logits_of(model: Any, tokens: Sequence[int]) -> Iterator[None]:
    """Let a plain output layer compute only these tokens' logits, and give 0 for the others."""
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear or head.bias is not None or "forward" in vars(head):
        yield
        return
    indices = torch.tensor(tokens, device=head.weight.device)

    def forward(states: Tensor) -> Tensor:
        logits = states @ head.weight[indices].T
        return logits.new_zeros(*logits.shape[:-1], head.out_features).index_copy_(-1, indices, logits)

    vars(head)["forward"] = forward
    try:
        yield
    finally:
        del vars(head)["forward"]


def linear_modules(model: Any, indices: Sequence[int]) -> list[str]:
    """The names of the linear modules within those decoder layers, other than a mixture's experts and routers."""
    layers = decoder_layers(model)
    names = {name for i in indices for name, module in layers[i].named_modules() if type(module) is torch.nn.Linear}
    return sorted(name for name in names if not re.search(r"expert|router|(?:^|[._])gate$", name))


def target_pattern(model: Any, indices: Sequence[int], names: Iterable[str]) -> str:
    """A pattern, for PEFT, of the modules with those names in those decoder layers, and in no vision tower."""
    return rf"{re.escape(layers_name(model))}\.({'|'.join(map(str, indices))})\.({'|'.join(map(re.escape, names))})"
