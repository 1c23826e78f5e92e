import pytest

from conftuner_trl.prompting.replies import parse_reply


@pytest.mark.parametrize(
    ("ending", "confidence"),
    [
        ("Confidence: 100%", 1.0),
        ("Confidence: 0%", 0.0),
        ("Confidence: 05%.", 0.05),
        ("**Confidence:** 85 %", 0.85),
        ("**Confidence**: **85%**", 0.85),
        ("confidence: 0.7", 0.7),
        ("Confidence: 0.7%", 0.007),
        ("Confidence: 85", 0.85),
        ("Confidence: 8/10", 0.8),
        ("Confidence: 87.5 percent", 0.875),
        ("Confidence: 30%\nQuestion: And Spain?\nAnswer: Madrid\nConfidence: 90%", 0.3),
        (r"Confidence: $60\%$", 0.6),
        ("Confidence: 60%\nMy confidence: it is well known.", 0.6),
        ("Confidence: 85 because it is well known", 0.85),
        ("Confidence: 85% sure", 0.85),
        ("Confidence: $85$", 0.85),
        ("Confidence: 40%\nConfidence: 20 candies cost more", 0.4),
        ("Confidence: 20 candies x $1.50 each = $30.00", None),
        ("Confidence: 30% of 20 meters is 6 meters", None),
        ("Confidence: 21.00 - $21.00 = $0.00", None),
        ("Confidence: 20 * 3 = 60", None),
        ("Confidence: $15.00.", None),
        ("Confidence (0-100): 90", 0.9),
        ("Confidence (1-10): 9", 0.9),
        ("Probability: 0.85", 0.85),
        ("", None),
        ("Confidence:", None),
        ("Confidence: 250%", None),
        ("Confidence: 00000000", None),
        ("Confidence: 0005%", None),
        ("Confidence: -5%", None),
        ("Confidence: 70-80%", None),
        ("Confidence: 1", None),
        ("Confidence: high", None),
    ],
)
def test_confidence(ending, confidence):
    reply = parse_reply(f"**Answer:** Lisbon\n{ending}")
    assert (reply.answer, reply.body) == ("Lisbon", "**Answer:** Lisbon")
    assert reply.confidence == (pytest.approx(confidence) if confidence is not None else None)


def test_other_scales():
    assert parse_reply("Confidence: 9", "0-9").confidence == 1
    assert parse_reply("Confidence: 1", "0-9").confidence == 1 / 9
    assert parse_reply("Confidence: 12", "0-9").confidence is None
    assert parse_reply("Confidence: Medium", "words").confidence == 0.5


def test_thinking_is_not_the_answer():
    reply = parse_reply("<think>Answer: Porto? Confidence: 20%. No.</think>\nAnswer: Lisbon\nConfidence: 95%")
    assert (reply.answer, reply.confidence) == ("Lisbon", 0.95)
    unfinished = parse_reply("<think>Answer: Porto\nConfidence: 20%")
    assert (unfinished.answer, unfinished.confidence) == ("", None)


@pytest.mark.parametrize(
    ("response", "answer", "confidence"),
    [
        ('{"answer": 7, "confidence": 0.4}', "7", 0.4),
        ("[THINK]Riga or Oslo?[/THINK]\nRiga", "Riga", None),
        ("Answer:\n\\[\n7\n\\]", "\\[\n7\n\\]", None),
        ("#### 7\nQuestion: And 2 + 2?\n#### 4", "7", None),
        ("(" * 200_000, "(" * 200_000, None),
    ],
    ids=["json", "thinking", "display", "run-on", "long"],
)
def test_other_forms_of_reply(response, answer, confidence):
    reply = parse_reply(response)
    assert (reply.answer, reply.confidence) == (answer, confidence)
