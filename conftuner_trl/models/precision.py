"""The one place that decides the dtypes: of the weights, of mixed precision, and of 4-bit storage."""

import os
from typing import Any

import torch
from accelerate import PartialState

from conftuner_trl.errors import ConfTunerError

_MIXED = {"bf16": "bfloat16", "fp16": "float16"}


def device() -> torch.device:
    """This process's device."""
    found = PartialState().device
    return torch.device("cpu") if found.type == "cpu" else found


def _cuda_half() -> str:
    """A T4 or a V100 only emulates bfloat16, which is slow."""
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def has_fast_bfloat16() -> bool:
    """Whether the CPU has instructions for products in bfloat16. Without them, float32 is far faster."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def default_dtype(is_fast: bool = False) -> str:
    """What to load weights in: half precision on a GPU, and on a CPU bfloat16 only if that `is_fast` and exact."""
    if device().type == "cpu":
        return "bfloat16" if is_fast else "float32"
    return _cuda_half() if device().type == "cuda" else "bfloat16" if device().type == "mps" else "float32"


def mixed_precision(bf16: bool | None, fp16: bool, use_cpu: bool, dtype: Any = None) -> str | None:
    """The dtype that training computes in, or None for the weights' own.

    The trainer's flags decide, or else accelerate's config. Failing those, a GPU follows weights that are loaded in a
    half `dtype`, and otherwise takes its own.
    """
    if bf16 or fp16:
        return "bfloat16" if bf16 else "float16"
    if launched := _MIXED.get(os.environ.get("ACCELERATE_MIXED_PRECISION", "")):
        return launched
    if bf16 is False or use_cpu or not torch.cuda.is_available():
        return None
    name = str(dtype).removeprefix("torch.")
    return name if name in _MIXED.values() else _cuda_half()


def settle_parameters(model: Any, mixed: str | None, is_sharded: bool) -> None:
    """Refuse 4-bit weights that sharding would destroy, and keep an adapter in float32."""
    for parameter in model.parameters():
        if is_sharded and hasattr(parameter, "quant_storage"):
            sharded_storage(mixed, parameter.dtype)
        # With 4-bit weights TRL casts the adapter to bfloat16, where small updates can round away.
        if parameter.requires_grad and hasattr(model, "peft_config"):
            parameter.data = parameter.data.float()


def sharded_storage(mixed: str | None, given: Any = None) -> str:
    """The dtype to pack 4-bit weights into under FSDP or ZeRO-3.

    Only floats are sharded, and those are cast to the mixed precision. A cast would destroy the packed bits, so the
    storage must have that dtype already.
    """
    needed, name = mixed or "float32", str(given).removeprefix("torch.")
    if given and name != needed and getattr(torch, name).is_floating_point:
        raise ConfTunerError(
            f"Sharded training casts weights to {needed}, which would destroy 4-bit weights that are stored as {name}. "
            f"Set bnb_4bit_quant_storage to {needed}."
        )
    return name if given else needed
