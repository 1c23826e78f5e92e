import copy

import pytest
from conftest import TEMPLATES

from conftuner_trl.prompting.encoding import ChatEncoder, with_fixed_date
from conftuner_trl.prompting.replies import parse_reply

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
INKLING = ["<|end_message|>", "<|message_model|>", "<|content_thinking|>", "<|content_text|>"]


@pytest.mark.parametrize(
    ("template", "special", "start", "end"),
    [
        ("smollm2", ["[THINK]", "[/THINK]"], "[THINK]", "[/THINK]"),
        ("smollm2", ["<|start_reasoning|>", "<|end_reasoning|>"], "<|start_reasoning|>", "<|end_reasoning|>"),
        ("qwen3", ["<think>", "</think>"], "<think>", "</think>"),
        ("glm5", ["<think>", "</think>"], "", "</think>"),
        ("gemma4", ["<|channel>", "<channel|>"], "<|channel>thought", "<channel|>"),
        ("gemma4_v10", ["<|channel>", "<channel|>"], "<|channel>thought", "<channel|>"),
        (
            "gptoss",
            HARMONY,
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        ("inkling", INKLING, "<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    ],
)
def test_a_thought_in_special_tokens_is_not_the_answer(tokenizer, template, special, start, end):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    tokenizer.add_tokens(special, special_tokens=True)
    encoder = ChatEncoder(tokenizer)
    tokens = tokenizer.encode(f"{start}Maybe Turin.{end}Rome", add_special_tokens=False)
    text = encoder.decode([*tokens, tokenizer.eos_token_id])
    assert parse_reply(text).answer == "Rome" and "Maybe Turin." in text
    assert encoder.written(text) == tokens == encoder.body(text, tokens)[: len(tokens)]
    assert all(parse_reply(encoder.decode(tokens[:length])).answer in "Rome" for length in range(len(tokens)))


@pytest.mark.parametrize(
    "reply",
    [
        "<|channel>thought\nAnswer: Turin?<channel|>Rome",
        "<|channel|>analysis<|message|>Turin?<|end|><|start|>assistant<|channel|>final<|message|>Rome",
        "Rome\n\nQ: And of Piedmont?\nA: Turin",
        "Rome\nUser: And of Piedmont?\nAssistant: Turin",
        "Question: What is Italy's capital?\nAnswer: Rome\nQuestion: And Piedmont's?\nAnswer: Turin",
        "Let me restate it:\nQuestion: What is Italy's capital?\nAnswer: Rome",
    ],
)
def test_neither_a_thought_nor_an_invented_question_is_read(reply):
    assert parse_reply(reply).answer == "Rome"


def test_a_system_message_that_the_template_ignores_goes_into_the_users_turn(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    messages = [{"role": "system", "content": "Add."}, {"role": "user", "content": "1 + 1"}]
    for as_given in (False, True):
        assert tokenizer.decode(ChatEncoder(tokenizer, as_given=as_given).prompt(messages)) == "[Add.\n\n1 + 1]"
    assert tokenizer.apply_chat_template(messages, tokenize=False) == "[Add.\n\n1 + 1]"


def test_each_named_template_gets_the_fixed_date():
    dated = "{{ strftime_now('%Y') }}"
    assert with_fixed_date({"default": dated, "tool_use": dated}) == dict.fromkeys(
        ("default", "tool_use"), "{{ '2024' }}"
    )
