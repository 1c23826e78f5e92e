"""A reply's sentences, with their places and their grades."""

import pytest

from conftuner_trl import OwnPrompt
from conftuner_trl.adapters.variants import variant_of
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.traffic.verifier.sentences import sentence_grades, split_sentences


def parts(tokenizer, kind, reply):
    spec = variant_of(True, kind)(OwnPrompt(), parts=kind)
    row = spec.encode({"question": "?", "response": reply}, spec.levels(ChatEncoder(tokenizer)))
    return [(part.name, tokenizer.decode(row.answer_ids[part.start : part.stop]).strip()) for part in row.parts]


@pytest.mark.parametrize(
    ("joint", "sentences"),
    [
        (" ", ["Dr. Smith paid $3.5 million.", "He left the U.S. in 2001.", "Why 😀?"]),
        (
            "\r\n",
            [
                "## Steps",
                "1. Heat the oven.",
                "2. Mix",
                "**3.** Bake.",
                "### 4.1. Serve",
                "- a pinch of salt",
                "| a | b |",
            ],
        ),
        ("\n\n---\n", ["Run this:", "```python\nx = f(1). Y\n\nprint('Hi. There')\n```", "Done."]),
        (" ", ["**Be careful.**", "It is hot."]),
        ("", ["今天天气很好。", "我们去公园吧!", "你觉得呢?"]),
        ("", ["👍"]),
    ],
)
def test_sentences_index_the_reply_as_it_was_logged(tokenizer, joint, sentences):
    reply = f"  \n{joint.join(sentences)}\n"
    assert [reply[start:end] for start, end in split_sentences(reply)] == sentences
    assert [text for _, text in parts(tokenizer, "sentences", reply)] == sentences


@pytest.mark.parametrize(
    ("record", "grades"),
    [
        ({"correct": False, "wrong_spans": [[4, 6]]}, [True, False]),
        ({"correct": False, "wrong_spans": [[3, 6]]}, [False, False]),
        ({"correct": False, "wrong_spans": []}, [None, None]),
        ({"correct": True}, [True, True]),
        ({"correct": None}, [None, None]),
    ],
)
def test_a_sentence_is_wrong_if_it_overlaps_a_wrong_span(record, grades):
    assert sentence_grades(record, [(0, 4), (5, 9)]) == grades


@pytest.mark.parametrize(
    ("reply", "sentences"),
    [
        ("<think>\nAt 20. No.\n</think>\n\nIt shuts at 17.", ["It shuts at 17."]),
        ("It opened in 1932.[^a] It is long.[^b]", ["It opened in 1932.[^a]", "It is long.[^b]"]),
        ("It opened in 1932. [doc1] It is long. [1][2]", ["It opened in 1932. [doc1]", "It is long. [1][2]"]),
        ("See it. [The map](a.png) shows it.", ["See it.", "[The map](a.png) shows it."]),
        ("Es öffnet am 14. März. Es liegt im 3. Stock.", ["Es öffnet am 14. März.", "Es liegt im 3. Stock."]),
        ("I am 14. We shut at 17. Come early.", ["I am 14.", "We shut at 17.", "Come early."]),
        ("Run:\n```\nls\nIt lists them. It is quick.", ["Run:", "ls", "It lists them.", "It is quick."]),
    ],
)
def test_thoughts_citations_ordinals_and_open_fences(reply, sentences):
    assert [reply[start:end] for start, end in split_sentences(reply)] == sentences
