"""The folder for `ollama create` has the trained model, and a template that gives the prompt it was trained under."""

import json
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from conftuner_trl import Prompt
from conftuner_trl.cli import main
from conftuner_trl.hub.ollama import go_template
from conftuner_trl.prompting.encoding import ChatEncoder


@pytest.mark.parametrize("prompt", [Prompt(), Prompt(None, ()), Prompt('Say """{{ .Prompt }}""".\nFROM x', ())])
def test_the_templates_pieces_spell_the_chat_templates_prompt(prompt, real):
    encoder = ChatEncoder.for_prompt(real[1], prompt)
    template = go_template(encoder, prompt)
    texts = map(json.loads, re.findall(r'\{\{ ("(?:[^"\\]|\\.)*") \}\}', template))
    before_system, after_system, start, to_answer, _, _ = texts
    system, asked = {"role": "system", "content": "Be Ada."}, {"role": "user", "content": "Why?"}
    assert f"{start}Why?{to_answer}" == encoder.render(prompt.messages({"messages": [asked]}))
    whole = encoder.render(prompt.messages({"messages": [system, asked]}))
    assert f"{before_system}Be Ada.{after_system}Why?{to_answer}" == whole
    assert '"""' not in template and "\n" not in template


def test_the_folder_has_the_merged_model_and_greedy_decoding(flags, tmp_path):
    assert main(["run", "smollm2", *flags]) == 0
    export = ["export", str(tmp_path / "run"), "--engine", "ollama", "--output", str(out := tmp_path / "out")]
    assert main(export) == 1
    (tmp_path / "convert_lora_to_gguf.py").touch()
    # In the converter's place, this keeps what it was given.
    (tmp_path / "convert_hf_to_gguf.py").write_text("import shutil, sys\nshutil.copytree(sys.argv[1], sys.argv[3])")
    assert main([*export, "--llama_cpp", str(tmp_path)]) == 0
    lines = (out / "Modelfile").read_text().splitlines()
    assert {"FROM ./model.gguf", "PARAMETER temperature 0", "PARAMETER repeat_penalty 1"} < set(lines)
    merged = AutoModelForCausalLM.from_pretrained((out / "model.gguf").rename(tmp_path / "given"))
    adapted, tokens = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run"), torch.arange(20)[None]
    assert torch.allclose(merged(tokens).logits, adapted(tokens).logits, atol=1e-3)


def test_a_rater_is_refused(flags, tmp_path, capsys):
    assert main(["run", "rater", *flags]) == 0
    assert main(["export", str(tmp_path / "run"), "--engine", "ollama", "--output", str(tmp_path / "out")]) == 1
    assert "conftuner serve" in capsys.readouterr().err and not (tmp_path / "out").exists()
