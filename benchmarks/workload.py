"""The models, questions and adapter that the benchmarks time."""

import random
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, TokenizersBackend

from conftuner_trl import ConfTunerConfig, ConfTunerTrainer, CorrectnessCollator
from conftuner_trl.data.sources import load_questions
from conftuner_trl.data.tasks import TASKS
from conftuner_trl.records import Record

PROMPT = replace(TASKS["hotpotqa"].prompt, scale="0-9")
BATCH_SIZE = 16
# Layers, hidden size, intermediate size, heads, key-value heads, vocabulary.
RANDOM_MODELS = {
    "llama-8b": (32, 4096, 14336, 32, 8, 128_256),
    "smollm2-135m": (30, 576, 1536, 9, 3, 49_152),
    "narrow": (30, 192, 512, 3, 1, 1024),
    "tiny": (2, 64, 128, 4, 2, 1024),
}
_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"
_WORDS = "which film band river city author album county team was the of that in born founded first after by who"


def make_rows(source: str | None, count: int) -> list[Record]:
    """Questions from `source`, or generated ones of HotpotQA's length, each with a stand-in reply and label."""
    rng = random.Random(0)

    def sentence(shortest: int, longest: int) -> str:
        return " ".join(rng.choices(_WORDS.split(), k=rng.randint(shortest, longest))).capitalize()

    if source:
        questions = [record["question"] for record in load_questions(source, training=True).records[:count]]
    else:
        questions = [sentence(12, 34) + "?" for _ in range(count)]
    return [
        {"question": text, "response": f"{sentence(12, 32)}.\nAnswer: {sentence(1, 3)}", "correct": rng.random() < 0.3}
        for text in questions
    ]


def make_tokenizer(rows: list[Record]) -> Any:
    """A vocabulary learned from the rows, so that a random model needs no download."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1024, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], show_progress=False
    )
    core.train_from_iterator([m["content"] for row in rows[:200] for m in PROMPT.messages(row)], trainer)
    return TokenizersBackend(tokenizer_object=core, eos_token="</s>", pad_token="</s>", chat_template=_TEMPLATE)


@torch.no_grad()
def make_replies_end(embedding: torch.Tensor, head: torch.Tensor, tokenizer: Any) -> None:
    """Have a random model write one letter and stop. It would never stop, and a run refuses replies that are cut short.

    The first dimension of the hidden state then says whether the last token was that letter.
    """
    letter = tokenizer.encode("Z", add_special_tokens=False)[-1]
    embedding[:, 0], embedding[letter, 0] = 1e4, -1e4
    head[letter, 0], head[tokenizer.eos_token_id, 0] = 1, -1


@dataclass
class Workload:
    name: str
    device: str
    tokenizer: Any
    scratch: str

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device == "cuda" else torch.float32

    def model(self, attention: str = "sdpa", vocabulary: int | None = None) -> Any:
        torch.manual_seed(0)
        options = {"dtype": self.dtype, "attn_implementation": attention}
        if self.name in RANDOM_MODELS:
            layers, hidden, inner, heads, shared_heads, words = RANDOM_MODELS[self.name]
            sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
            config = LlamaConfig(
                **sizes,
                num_attention_heads=heads,
                num_key_value_heads=shared_heads,
                vocab_size=words,
                eos_token_id=1,
                max_position_embeddings=2**17,
            )
            with torch.device(self.device):
                model = AutoModelForCausalLM.from_config(config, **options)
        else:
            model = AutoModelForCausalLM.from_pretrained(self.name, **options).to(self.device)
        if vocabulary:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        return model.eval()

    def quantized_model(self) -> Any:
        self.model().save_pretrained(f"{self.scratch}/weights")
        nf4 = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=self.dtype,
        )
        return AutoModelForCausalLM.from_pretrained(
            f"{self.scratch}/weights", quantization_config=nf4, dtype=self.dtype, device_map={"": self.device}
        )

    def settings(self) -> dict[str, Any]:
        batch = {"per_device_train_batch_size": BATCH_SIZE, "activation_checkpointing": False, "learning_rate": 1e-5}
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": "none"}
        return {"output_dir": self.scratch, "use_cpu": self.device == "cpu", "bf16": False} | batch | quiet

    def collator(self) -> CorrectnessCollator:
        return CorrectnessCollator(self.tokenizer, PROMPT)

    def trainer(self, model: Any, rows: list[Record], **settings: Any) -> ConfTunerTrainer:
        """The product, with the paper's loss unless `settings` say otherwise."""
        plain = {"confidence_scale": PROMPT.scale, "teacher_weight": 0, "format_weight": 0, "answer_kl_weight": 0}
        chosen: dict[str, Any] = {**self.settings(), **plain, "fit_calibrated": False, **settings}
        args = ConfTunerConfig(**chosen)
        return ConfTunerTrainer(model, args, self.collator(), rows, peft_config=lora())


def lora() -> LoraConfig:
    """The paper's adapter, without dropout so that gradients can be compared."""
    return LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
