"""What a run or an export leaves is the model that was trained, when it is loaded as its card says."""

import copy
import json
import re
import resource
import weakref

import pytest
import torch
from conftest import make_flags, tiny_model
from families import tiny_family
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, TokenizersBackend

from conftuner_trl import ConfidentModel
from conftuner_trl.cli import main
from conftuner_trl.hub import export
from conftuner_trl.models.loading import ModelSource

pytestmark = pytest.mark.slow


def train(base, work, *flags, recipe="smollm2"):
    return main(["run", recipe, *make_flags(base, work), "--p_true", "false", *flags])


def merge(work, *flags):
    return main(["export", str(work / "run"), "--output", str(work / "out"), *flags])


def save_base(work, model, tokenizer):
    model.save_pretrained(work / "base")
    tokenizer.save_pretrained(work / "base")
    return work / "base"


def snippets_print(folder, capsys):
    capsys.readouterr()
    for code in re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S):
        exec(code, {})
        yield capsys.readouterr().out.strip()


@pytest.mark.parametrize("options", [[], ["--load_in_4bit"]], ids=["float32", "4-bit"])
def test_every_snippet_gives_asks_reply_whatever_the_base_is_set_to(options, tokenizer, tmp_path, capsys):
    model = tiny_model(tokenizer, hidden_size=64, head_dim=16)
    settings = {"do_sample": True, "num_beams": 2, "repetition_penalty": 3.0, "no_repeat_ngram_size": 1}
    model.generation_config.update(**settings, suppress_tokens=list(range(2, len(tokenizer), 2)))
    # The base has another template than the one that the run is given.
    (tmp_path / "ours.jinja").write_text(tokenizer.chat_template)
    other = copy.deepcopy(tokenizer)
    other.chat_template = "{{ messages[-1].content }}"
    flags = ["--system_prompt", "none", "--chat_template_path", str(tmp_path / "ours.jinja"), "--max_new_tokens", "8"]
    assert train(save_base(tmp_path, model, other), tmp_path, *flags, *options) == 0 and merge(tmp_path) == 0
    reply = ConfidentModel(tmp_path / "run").ask("What is the capital of Spain?").response.partition("\nConf")[0]
    for folder in ("run", "out"):
        assert list(snippets_print(tmp_path / folder, capsys)) == [reply.strip()] * 2


def test_every_snippet_stops_at_the_end_of_the_turn(tokenizer, tmp_path, capsys):
    other = copy.deepcopy(tokenizer)
    other.add_special_tokens({"eos_token": "<|end_of_text|>"})
    model = tiny_model(other, hidden_size=64, head_dim=16)
    with torch.no_grad():  # its likeliest token is always the end of the turn, and its next likeliest a letter
        model.get_input_embeddings().weight[:, 0] = 100
        model.lm_head.weight[[tokenizer.eos_token_id, *tokenizer.encode("x")], 0] = torch.tensor([3.0, 2.0])
    assert train(save_base(tmp_path, model, other), tmp_path, "--system_prompt", "none") == 0
    for code in re.findall(r"```python\n(.*?)```", (tmp_path / "run/README.md").read_text(), re.S):
        exec(code, names := {})
        loaded = names["chat"].model if "chat" in names else names["model"]
        assert loaded.generate(input_ids=torch.tensor([[5]]), max_new_tokens=4).tolist() == [
            [5, tokenizer.eos_token_id]
        ]


@pytest.mark.parametrize(
    ("flags", "stays_tied"),
    [
        (["--lora_target_modules", "q_proj"], True),
        (["--lora_target_modules", "q_proj", "embed_tokens"], False),
        (["--lora_modules_to_save", "lm_head"], False),
    ],
    ids=["neither", "input", "output"],
)
def test_a_merge_over_tied_embeddings_gives_the_adapters_logits(flags, stays_tied, tokenizer, tmp_path):
    base = save_base(tmp_path, tiny_model(tokenizer, hidden_size=64, head_dim=16, tie_word_embeddings=True), tokenizer)
    assert train(base, tmp_path, "--lora_layer_share", "1", "--learning_rate", "0.03", *flags) == 0
    assert merge(tmp_path) == 0
    whole, tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.arange(30)[None]
    adapter = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "run")
    torch.testing.assert_close(whole(tokens).logits, adapter(tokens).logits, atol=1e-3, rtol=0)
    assert (whole.lm_head.weight is whole.get_input_embeddings().weight) == stays_tied


def test_a_merged_model_that_reads_images_keeps_its_processor(tokenizer, tmp_path):
    base = save_base(tmp_path, tiny_family("gemma3", tokenizer), tokenizer)
    settings = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    (base / "processor_config.json").write_text(json.dumps(settings | {"chat_template": "the base's"}))
    assert train(base, tmp_path) == 0 and merge(tmp_path) == 0
    assert json.loads((tmp_path / "out/processor_config.json").read_text()) == settings


def drop_the_adapter(folder):
    file = f"{folder}/adapter_model.safetensors"
    save_file({name: value * ("lora_B" not in name) for name, value in load_file(file).items()}, file)


def cut_the_adapter(folder):
    with open(f"{folder}/adapter_model.safetensors", "r+b") as file:
        file.truncate(100)


@pytest.mark.parametrize(
    ("recipe", "dtype", "damage", "cause"),
    [
        ("smollm2", "float32", cut_the_adapter, "can't be loaded again"),
        ("smollm2", "bfloat16", drop_the_adapter, "doesn't give the trained model's confidences"),
        ("rater", "float32", drop_the_adapter, "doesn't give the trained model's confidences"),
    ],
)
def test_a_run_whose_saved_adapter_is_another_fails_and_can_be_resumed(
    recipe, dtype, damage, cause, model_dir, tmp_path, monkeypatch, capsys
):
    save = PeftModel.save_pretrained

    def save_badly(self, folder, **options):
        save(self, folder, **options)
        if "checkpoint" not in str(folder):
            damage(folder)

    with monkeypatch.context() as patch:
        patch.setattr(PeftModel, "save_pretrained", save_badly)
        assert train(model_dir, tmp_path, "--dtype", dtype, recipe=recipe) == 1
    assert cause in capsys.readouterr().err
    assert json.loads((tmp_path / "run/run.json").read_text())["stage"] == "started"
    for command in (["push"], ["export", "--output", str(tmp_path / "out")]):
        assert main([*command, str(tmp_path / "run")]) == 1 and "failed the check" in capsys.readouterr().err
    assert train(model_dir, tmp_path, "--dtype", dtype, recipe=recipe) == 0


def test_a_setting_of_the_base_model_that_the_card_lacks_is_named(model_dir, tmp_path, capsys):
    assert train(model_dir, tmp_path, "--model_init_kwargs", '{"hidden_act": "relu"}') == 1
    assert "loaded the base model with hidden_act" in capsys.readouterr().err


def test_a_merge_that_gives_other_outputs_leaves_no_folder(model_dir, tmp_path, monkeypatch, capsys):
    assert train(model_dir, tmp_path) == 0
    monkeypatch.setattr(export, "merged", lambda *_: AutoModelForCausalLM.from_pretrained(model_dir))
    before = set(tmp_path.iterdir())
    assert merge(tmp_path) == 1 and "The merged model doesn't give" in capsys.readouterr().err
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("options", [["--load_in_4bit", "--dtype", "bfloat16"], ["--load_in_8bit"]], ids=["nf4", "8"])
def test_rounding_is_no_fault_and_the_weights_are_never_in_memory_twice(
    options, model_dir, tmp_path, monkeypatch, capsys
):
    load, loaded = ModelSource.load, []

    def load_alone(*arguments):
        assert not any(earlier() is not None for earlier in loaded)
        model = load(*arguments)
        loaded.append(weakref.ref(model.get_input_embeddings()))
        return model

    monkeypatch.setattr(ModelSource, "load", load_alone)
    assert train(model_dir, tmp_path, *options) == 0
    assert merge(tmp_path, "--engine", "vllm") == 1 and "without --engine" in capsys.readouterr().err
    assert merge(tmp_path) == 0 and len(loaded) >= 5


def test_a_full_disk_while_saving_the_tokenizer_is_a_plain_error(model_dir, tmp_path, monkeypatch, capsys):
    save, limits = TokenizersBackend.save_pretrained, resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(*arguments, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            return save(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert train(model_dir, tmp_path) == 0
    monkeypatch.setattr(TokenizersBackend, "save_pretrained", fill_disk)
    assert merge(tmp_path) == 1 and "Could not write" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert train(model_dir, tmp_path / "cache") == 1 and "Could not write" in capsys.readouterr().err
