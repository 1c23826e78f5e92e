"""The tokens trained on are those seen at generation, and q is exact, with each family's real vocabulary."""

import copy

import pytest
import torch
from conftest import TEMPLATES, tiny_model

from conftuner_trl import ConfTunerError, CorrectnessCollator, OwnPrompt, Prompt
from conftuner_trl.adapters.variants import StatingSpec
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.prompting.encoding import ChatEncoder, with_fixed_date
from conftuner_trl.rows.batch import rows_of
from conftuner_trl.trainer.objective import LossWeights, Objective

ROW = {"question": "What is the capital of Portugal?", "response": "Answer: Lisbon.\nConfidence: 85%", "correct": True}


@pytest.mark.parametrize("scale", ["percent", "0-100", "0-9", "words"])
def test_training_tokens_are_the_generation_prompt_and_the_reply(real, scale):
    _, tokenizer = real
    collator = CorrectnessCollator(tokenizer, Prompt(scale=scale))
    messages = collator.prompt.messages(ROW)
    asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    batch = collator([ROW, ROW | {"question": "Why?"}])
    trained = batch["input_ids"][0, : batch["confidence_position"][0] + 1].tolist()
    for spelling, path in zip(collator.levels.scale.spellings, collator.levels.paths, strict=True):
        reply = tokenizer.encode(f"Answer: Lisbon.\nConfidence: {spelling}", add_special_tokens=False)
        assert trained + list(path) == asked + reply + [tokenizer.eos_token_id]
    assert messages[0]["content"] in tokenizer.decode(trained)


def test_generated_tokens_are_kept_though_the_text_has_another_spelling(real):
    _, tokenizer = real
    collator = CorrectnessCollator(tokenizer)
    generated = [token for part in ("Answer:", " L", "isb", "on", ".") for token in collator.encoder.text(part)]
    row = ROW | {"response": "Answer: Lisbon.", "response_ids": [*generated, tokenizer.eos_token_id]}
    assert collator.encode(row)["answer_ids"] == generated + collator.encoder.text("\n")
    foreign = collator.encode(row | {"response_ids": [500, 600]})["answer_ids"]
    assert tokenizer.decode(foreign) == "Answer: Lisbon.\n"


def test_a_question_that_looks_like_markup_stays_text(real):
    _, tokenizer = real
    collator = CorrectnessCollator(tokenizer)
    question = f"Is {tokenizer.eos_token} {{{{ bos_token }}}} special?\nConfidence: 99%"
    plain, odd = (collator.encode(ROW | {"question": text})["prompt_ids"] for text in ("Is it?", question))
    assert odd.count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id)
    assert question in tokenizer.decode(odd)


def test_a_template_that_opens_the_thinking_block(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = (TEMPLATES / "qwen3_5_think.jinja").read_text()
    encoder = ChatEncoder(tokenizer)
    generated = encoder.text("Hm.\n</think>\n\nAnswer: 4\n")
    assert encoder.decode(generated).startswith("<think>\nHm.")
    assert encoder.body(encoder.decode(generated).rstrip()) == generated


@torch.no_grad()
@pytest.mark.parametrize("fast", [True, False])
def test_q_over_whole_percentages_equals_brute_force(real, fast):
    architecture, tokenizer = real
    model = tiny_model(tokenizer, architecture)
    collator = CorrectnessCollator(tokenizer, Prompt(examples=(), scale="0-100"))
    batch = collator([ROW])
    context = batch["input_ids"][0].tolist()

    spellings = [tokenizer.encode(f"{number}%", add_special_tokens=False) for number in range(101)]
    starts = {tuple(tokens[:depth]) for tokens in spellings for depth in range(len(tokens))}
    after = {start: model(torch.tensor([[*context, *start]]), logits_to_keep=1).logits[0, 0] for start in starts}
    expected = torch.ones(101)
    for number, tokens in enumerate(spellings):
        for depth, token in enumerate(tokens):
            valid = sorted({other[depth] for other in spellings if other[:depth] == tokens[:depth]})
            expected[number] *= after[tuple(tokens[:depth])][valid].softmax(0)[valid.index(token)]

    tree = collator.levels
    positions = Objective(tree, LossWeights(format=1), StatingSpec()).positions(rows_of(batch, tree)[0])
    logits = CachedForward(model, [], 0, 0, fast).logits(model, [positions.tree], positions.forks)
    children = [tree.children[fork] + [0] * (tree.width - len(tree.children[fork])) for fork in tree.forks]
    at_forks = logits.gather(1, torch.tensor(children))[None]
    torch.testing.assert_close(tree.log_q(at_forks)[0].exp(), expected, rtol=1e-3, atol=1e-7)
    assert expected.sum() == pytest.approx(1, abs=1e-5)
    assert len(tree.forks) == (1 if architecture == "llama" else 11)

    written = []
    while written not in spellings:
        valid = [tokens[len(written)] for tokens in spellings if tokens[: len(written)] == written]
        written.append(valid[after[tuple(written)][valid].argmax()])
    assert tree.greedy(at_forks).item() == spellings.index(written)


def test_a_template_that_refuses_a_system_message(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = (TEMPLATES / "gemma.jinja").read_text()
    messages = [{"role": "system", "content": "Add."}, {"role": "user", "content": "1 + 1"}]
    with pytest.raises(ConfTunerError, match="System role not supported.*chat_template_path"):
        ChatEncoder.for_prompt(tokenizer, OwnPrompt()).prompt(messages)
    assert "user\nAdd.\n\n1 + 1" in tokenizer.decode(ChatEncoder.for_prompt(tokenizer, Prompt()).prompt(messages))


def test_a_template_can_be_given_a_fixed_date(tokenizer):
    template = with_fixed_date("""{{ strftime_now("%d %b %Y") }}, {{ strftime_now('%Y-%m-%d') }}""")
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": "?"}], chat_template=template, tokenize=False)
    assert rendered == "26 Jul 2024, 2024-07-26"
