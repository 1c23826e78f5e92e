"""Load a model, with or without an adapter, after checking what can be checked without its weights."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub.errors import GatedRepoError
from peft import PeftModel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    FineGrainedFP8Config,
    Mxfp4Config,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.utils import cached_file
from trl import ModelConfig, get_quantization_config

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.precision import default_dtype, device, has_fast_bfloat16
from conftuner_trl.models.starting_adapter import adapter_settings, load_starting_adapter
from conftuner_trl.storage import default_cache_dir, digest, fingerprint, read_json, write_text

_HASHED_BYTES = 2**28
_WEIGHTS = (".safetensors", ".bin")
# A checkpoint in one of these forms, such as gpt-oss, has no backward pass until it is dequantised.
_EXPANDED: dict[str, Any] = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


@dataclass(frozen=True)
class ModelSource:
    """Everything that decides which weights are loaded, and in what form."""

    model_name_or_path: str
    model_revision: str | None = None
    dtype: str | None = None
    attn_implementation: str | None = None
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_quant_type: str = "nf4"
    use_bnb_nested_quant: bool = False
    bnb_4bit_quant_storage: str | None = None
    trust_remote_code: bool = False
    model_init_kwargs: dict[str, Any] | None = None
    adapter: str | None = None
    # A user's own adapter with its revision. An `adapter` that was trained on it includes it, and takes its place.
    starting_adapter: tuple[str, str | None] | None = None

    def behind_any_adapter(self) -> "ModelSource":
        """If `model_name_or_path` names an adapter, its base model with that as the `starting_adapter`."""
        name, revision = self.model_name_or_path, self.model_revision
        if not (settings := adapter_settings(name, revision)):
            return self
        if not (base := settings.get("base_model_name_or_path")):
            raise ConfTunerError(f"{name} is an adapter, and its adapter_config.json has no base_model_name_or_path.")
        return replace(
            self, model_name_or_path=base, model_revision=settings.get("revision"), starting_adapter=(name, revision)
        )

    @property
    def is_quantized(self) -> bool:
        """Whether the base model's weights are rounded to 4 or 8 bits."""
        return self.load_in_4bit or self.load_in_8bit

    def _hub_arguments(self) -> dict[str, Any]:
        return {"revision": self.model_revision, "trust_remote_code": self.trust_remote_code}

    def config(self) -> Any:
        """The model's transformers config."""
        name = self.model_name_or_path
        try:
            return AutoConfig.from_pretrained(name, **self._hub_arguments())
        except (OSError, ValueError) as error:
            if isinstance(error.__cause__, GatedRepoError):
                raise ConfTunerError(
                    f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
                ) from error
            if self.starting_adapter:
                raise ConfTunerError(
                    f"Could not load {name}, the base model of {self.starting_adapter[0]}. Correct "
                    "base_model_name_or_path in its adapter_config.json, or check your connection."
                ) from error
            raise ConfTunerError(
                f"Could not load the model {name}. Check model_name_or_path and your connection; a private or gated "
                f"model also needs `hf auth login`. ({str(error).strip().splitlines()[0]})"
            ) from error

    def tokenizer(self) -> Any:
        """The tokenizer saved with the adapter, or else the model's."""
        # Left to itself, a Mistral repository may give a tokenizer that has no Jinja template.
        if self.adapter:
            return AutoTokenizer.from_pretrained(self.adapter, mistral_format=False)
        self.config()
        if self.starting_adapter and self._starting_file("tokenizer_config.json"):
            name, revision = self.starting_adapter
            return AutoTokenizer.from_pretrained(name, mistral_format=False, revision=revision)
        return AutoTokenizer.from_pretrained(self.model_name_or_path, mistral_format=False, **self._hub_arguments())

    def _starting_file(self, name: str) -> Path | None:
        with suppress(OSError):
            if self.starting_adapter:
                path = cached_file(self.starting_adapter[0], name, revision=self.starting_adapter[1])
                return Path(path) if path else None
        return None

    def resolved_dtype(self) -> str:
        """The name of the dtype to load in. By default, the one that the device is fast in."""
        if self.dtype == "auto":
            return str(self.config().dtype or torch.float32).removeprefix("torch.")
        return self.dtype or default_dtype(has_fast_bfloat16() and self.config().dtype == torch.bfloat16)

    def skeleton(self) -> Any:
        """The architecture, without weights."""
        unset_hf_deepspeed_config()
        with torch.device("meta"):
            config = self.config()
            return auto_class(config).from_config(config, trust_remote_code=self.trust_remote_code)

    def check_memory(self) -> None:
        """Refuse a model whose weights alone would not fit."""
        model = self.skeleton()
        width = getattr(torch, self.resolved_dtype()).itemsize
        quantized = 0.55 if self.load_in_4bit else 1 if self.load_in_8bit else width
        embeddings = {id(part.weight) for part in (model.get_input_embeddings(), model.get_output_embeddings())}
        needed = sum(p.numel() * (width if id(p) in embeddings else quantized) for p in model.parameters())
        on_gpu = device().type == "cuda"
        free = torch.cuda.mem_get_info(device())[0] if on_gpu else psutil.virtual_memory().available
        if needed > free:
            fix = "Choose a smaller model" if self.load_in_4bit else "Set load_in_4bit: true, or choose a smaller model"
            raise ConfTunerError(
                f"Too little memory: the weights of {self.model_name_or_path} take {needed / 1e9:.1f} GB, and the "
                f"{'GPU' if on_gpu else 'CPU'} has {free / 1e9:.1f} GB free. {fix}."
            )

    def load(self, architecture: Any = None) -> Any:
        """Load a whole copy of the model on this process's device. Any sharding happens when training starts."""
        unset_hf_deepspeed_config()
        dtype = self.resolved_dtype()
        options = {key: value for key, value in asdict(self).items() if key in ModelConfig.__dataclass_fields__}
        arguments = {
            "dtype": getattr(torch, dtype),
            "attn_implementation": self.attn_implementation,
            "device_map": {"": device()} if device().type != "cpu" or self.is_quantized else None,
        }
        if quantization := get_quantization_config(ModelConfig(**options | {"dtype": dtype})):
            arguments["quantization_config"] = quantization
        config = self.config()
        if expanding := _EXPANDED.get((getattr(config, "quantization_config", None) or {}).get("quant_method", "")):
            if self.is_quantized:
                raise ConfTunerError(
                    f"{self.model_name_or_path} is quantised already, in a form that can't be trained on, so it is "
                    "expanded to 16 bits. Set load_in_4bit: false, or name a 16-bit checkpoint."
                )
            arguments["quantization_config"] = expanding(dequantize=True)
        arguments |= self._hub_arguments() | (self.model_init_kwargs or {})
        model = (architecture or auto_class(config)).from_pretrained(self.model_name_or_path, **arguments)
        keep_trainable(model)
        if self.adapter:
            model = PeftModel.from_pretrained(model, self.adapter, torch_device=str(device()))
        elif self.starting_adapter:
            model = load_starting_adapter(model, *self.starting_adapter)
        return model.eval()

    def fingerprint(self) -> str:
        """A hash of the weights' files and the loading settings, which changes when the model's outputs might."""
        config = cached_file(self.model_name_or_path, "config.json", revision=self.model_revision)
        assert config is not None
        folder = Path(config).parent  # for a Hub model, it is named after the commit
        weights = _stamp(folder, "*") if os.path.isdir(self.model_name_or_path) else folder.name
        settings = replace(
            self, model_revision=None, dtype=self.resolved_dtype(), adapter=None, bnb_4bit_quant_storage=None
        )
        adapter = None
        if self.adapter:
            adapter = _stamp(Path(cached_file(self.adapter, "adapter_config.json") or "").parent, "adapter_model*")
        elif self.starting_adapter:
            files = map(self._starting_file, ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"))
            adapter = [_digest_once(path) for path in files if path]
        described = {key: value for key, value in asdict(settings).items() if key != "starting_adapter"}
        return fingerprint([described, weights, adapter])

    def digests(self) -> dict[str, str]:
        """Content hashes of the `adapter`, and of the `base model` if it is a folder. A Hub commit never changes."""
        found = {}
        if os.path.isdir(self.model_name_or_path):
            files = (path for path in Path(self.model_name_or_path).iterdir() if path.suffix in _WEIGHTS)
            found["base model"] = fingerprint([_digest_once(path) for path in sorted(files) if "model" in path.name])
        if self.adapter:
            config = Path(cached_file(self.adapter, "adapter_config.json") or "")
            # An upload changes where the base model is, and PEFT writes sets in any order.
            settings = {
                k: sorted(v, key=str) if isinstance(v, list) and "modules" in k else v
                for k, v in read_json(config).items()
            }
            weights = Path(cached_file(self.adapter, "adapter_model.safetensors") or "")
            found["adapter"] = fingerprint([settings | {"base_model_name_or_path": None}, _digest_once(weights)])
        return found

    def cache_key(self, cache_dir: Path) -> str:
        """What this model's results are kept under.

        `fingerprint` misses an edit to the adapter's config, and one to a large file that keeps its size and time.
        Existing caches go by it, so it stays the key for the content that the cache first saw with it.
        """
        key, content = self.fingerprint(), fingerprint(self.digests())
        note = cache_dir / "contents" / key
        if not note.exists():
            write_text(note, content)
        return key if note.read_text(encoding="utf-8") == content else fingerprint([key, content])


def auto_class(config: Any) -> Any:
    """The class that loads a checkpoint for chat. Some with a vision tower, such as Ministral 3, have no causal one."""
    kind = type(config)
    is_vision_only = kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_vision_only else AutoModelForCausalLM


def _digest_once(path: Path) -> str:
    """A file's digest. A large file's is cached under its inode and time of change, which no copy or edit keeps."""
    stat = path.stat()
    if stat.st_size < _HASHED_BYTES:
        return digest(path)
    note = default_cache_dir() / "digests" / fingerprint([str(path.resolve()), stat.st_ino, stat.st_ctime_ns])
    if note.exists():
        return note.read_text(encoding="utf-8")
    found = digest(path)
    with suppress(ConfTunerError):  # without its note, the file is only read again
        write_text(note, found)
    return found


def _stamp(folder: Path, pattern: str) -> list[Any]:
    """Identify a folder's weights and JSON: small files by content, and large ones, slow to read, by size and time."""
    stamps: list[Any] = []
    for path in sorted(folder.glob(pattern)):
        if path.suffix in (".json", *_WEIGHTS):
            stat = path.stat()
            small = stat.st_size < _HASHED_BYTES
            stamps += [
                path.name,
                digest(path) if small else (stat.st_size, stat.st_mtime_ns),
            ]
    return stamps


def keep_trainable(model: Any) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for inference on some CPUs: it can't train or merge them after."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def context_length(config: Any) -> int | None:
    """The most tokens that the model can read, if its config says."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)
