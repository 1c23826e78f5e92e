"""Look into a model's stack of decoder layers, and run only part of it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import starmap
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from conftuner_trl.engine.transfers import HOST

MOST_PASS_TOKENS = 16_384
_HOST_MLP_TOKENS = 1_024
_FEW_ROWS = range(2, 49)


def decoder_layers(model: Any) -> torch.nn.ModuleList:
    """The model's stack of decoder layers, whatever its architecture calls it."""
    count = model.config.get_text_config().num_hidden_layers
    stacks = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    return next(stack for stack in stacks if len(stack) == count)


def layers_name(model: Any) -> str:
    """The name of the stack of decoder layers among the model's modules, such as `model.layers`."""
    layers = decoder_layers(model)
    return next(name for name, module in model.named_modules() if module is layers)


def depths(layers: Sequence[torch.nn.Module]) -> dict[torch.nn.Module, int]:
    """For each module within the layers, the index of its layer."""
    return {module: i for i, layer in enumerate(layers) for module in layer.modules()}


def frozen_depth(model: Any, is_changed: Callable[[str, Tensor], bool] | None = None) -> int:
    """How many layers, from the bottom, have no parameter that `is_changed`: by default, by training or an adapter."""
    # An adapter that is loaded for inference asks for no gradients.
    is_changed = is_changed or (lambda name, parameter: parameter.requires_grad or "lora_" in name)
    stack = [model.get_input_embeddings(), *decoder_layers(model)]
    first = next((i for i, part in enumerate(stack) if any(starmap(is_changed, part.named_parameters()))), 0)
    return max(first - 1, 0)


@contextmanager
def outputs_of(
    layers: Sequence[torch.nn.Module], indices: Iterable[int], tokens: Tensor | slice = slice(None)
) -> Iterator[dict[int, Tensor]]:
    """Collect the hidden states that leave the given layers, at those `tokens`."""
    states: dict[int, Tensor] = {}
    handles = [
        layers[i].register_forward_hook(
            lambda _, __, output, i=i: states.update(
                {i: (output[0] if isinstance(output, tuple) else output)[:, tokens]}
            )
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
def _replacing_forward(modules: Sequence[torch.nn.Module], replace: Callable[[Any], Any]) -> Iterator[None]:
    """Give each module the `forward` that `replace` makes of its own."""
    patched = [vars(module).get("forward") for module in modules]
    for module in modules:
        vars(module)["forward"] = replace(module.forward)
    try:
        yield
    finally:
        for module, earlier in zip(modules, patched, strict=True):
            del vars(module)["forward"]
            if earlier:
                vars(module)["forward"] = earlier


def skipping(layers: Sequence[torch.nn.Module], output: Tensor | None = None) -> AbstractContextManager[None]:
    """Make the layers do no work: they return `output`, or else their input."""
    return _replacing_forward(layers, lambda _: lambda states, *_, **__: states if output is None else output)


def feeding_forward_in_parts(layers: Sequence[torch.nn.Module], tokens: int) -> AbstractContextManager[None]:
    """Run the MLPs on a few of the `tokens` at a time. In a long row, their wide activations would set the peak."""
    # Each part dequantises any 4-bit weights again, so a device cuts only a row that is longer than any pass.
    size = _HOST_MLP_TOKENS if next(layers[0].parameters()).device == HOST else MOST_PASS_TOKENS
    parts = (part for layer in layers for part in layer.children()) if tokens > size + _HOST_MLP_TOKENS else ()
    return _replacing_forward(
        [part for part in parts if type(part).__name__.endswith("MLP")],
        lambda forward: lambda states: torch.cat([forward(part) for part in states.split(size, -2)], -2),
    )


def plain_linears(model: Any) -> list[torch.nn.Linear]:
    """The model's float32 linear layers on the host, other than any whose `forward` a library has replaced."""
    linears = (
        module for module in model.modules() if type(module) is torch.nn.Linear and "forward" not in vars(module)
    )
    return [module for module in linears if (module.weight.device, module.weight.dtype) == (HOST, torch.float32)]


def weights_first(linears: Sequence[torch.nn.Linear], rows: int) -> AbstractContextManager[None]:
    """Compute (W x')' in place of x W'. For a few rows, the CPU's routines are up to twice as fast that way."""

    def product(layer: torch.nn.Linear, states: Tensor) -> Tensor:
        output = (layer.weight @ states.flatten(0, -2).T).T.contiguous().unflatten(0, states.shape[:-1])
        return output if layer.bias is None else output + layer.bias

    return _replacing_forward(linears if rows in _FEW_ROWS else (), lambda forward: partial(product, forward.__self__))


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
