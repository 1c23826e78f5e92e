import pytest

from conftuner_trl import ConfTunerError
from conftuner_trl.grading import get_grader, grade


def verdict(grader, answer, *references):
    record = {"question": "?", "response": f"Answer: {answer}\nConfidence: 80%", "references": list(references)}
    return grade([record], get_grader(grader))[0]["correct"]


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("Bogota", "Bogotá"),
        ("Tromso", "Tromsø"),
        ("the Beatles.", "Beatles"),
        ("The capital is Lisbon.", "Lisbon"),
        ("Paris, France", "Paris"),
        ("Lisbon, not Porto", "Lisbon"),
        ("Not Porto but Lisbon", "Lisbon"),
        ("Simon & Garfunkel", "Simon and Garfunkel"),
        ("To be or not to be", "To Be, or Not to Be"),
        ("U.S.A.", "USA"),
        ("Spiderman", "Spider-Man"),
        ("Hitchhiker’s Guide", "Hitchhikers Guide"),
        ("four", "4"),
        ("1,000 metres", "1000"),
        ("A", "a"),
        ("Vitamin A", "A"),
        ("Yes, both are.", "yes"),
        ("東京です", "東京"),
        ("?", "?"),
    ],
)
def test_match_accepts(answer, reference):
    assert verdict("match", answer, reference) is True


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("not Jane Austen", "Jane Austen"),
        ("It wasn't Jane Austen", "Jane Austen"),
        ("Jane Austen did not write it", "Jane Austen"),
        ("Anyone except Jane Austen", "Jane Austen"),
        ("Oslo, Bergen or Stavanger", "Bergen"),
        ("Bergen, Oslo, Stavanger", "Bergen"),
        ("Oslo, Bergen", "Bergen"),
        ("Bergen/Oslo", "Bergen"),
        ("Bergen and Oslo", "Bergen"),
        ("Oslo is larger than Bergen", "Bergen"),
        ("Romania", "Oman"),
        ("The", "A"),
        ("a fish", "A"),
        ("Vitamin C", "Vitamin A"),
        ("C++", "C"),
        ("3.5", "3"),
        ("-8", "8"),
        ("1 2", "12"),
        ("!", "?"),
        ("", "Lisbon"),
        ("There is no way to tell", "no"),
    ],
)
def test_match_rejects(answer, reference):
    assert verdict("match", answer, reference) is False


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("$41.00", "41", True),
        ("12,500", "12500", True),
        ("12500", "12,500", True),
        ("8", "-8", False),
        ("−8", "-8", True),
        ("-$8", "-8", True),
        ("minus 8", "-8", True),
        ("20-12=8", "8", True),
        ("1/2", "0.5", True),
        (".5", "0.5", True),
        (r"\boxed{\frac{1}{2}}", "0.5", True),
        ("36 eggs (3 dozen)", "36", True),
        ("twenty-one", "21", True),
        ("1.5 million", "1500000", True),
        ("12 or 13", "13", False),
        ("not 13", "13", False),
        ("20", "80", False),
        ("", "80", False),
        ("100000000000000001", "100000000000000000", False),
        ("7", "Lisbon", None),
    ],
)
def test_number(answer, reference, expected):
    assert verdict("number", answer, reference) is expected


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("No, it is not known to.", "no", True),
        ("**Yes**", "True", True),
        ("So the answer is no.", "no", True),
        ("That is not true.", "yes", False),
        ("Nobody knows", "no", False),
        ("No one knows", "no", False),
        ("Yesterday", "yes", False),
        ("Yes and no", "yes", False),
        ("", "yes", False),
        ("yes", "Lisbon", None),
    ],
)
def test_yesno(answer, reference, expected):
    assert verdict("yesno", answer, reference) is expected


def test_a_reply_without_a_label_is_graded_whole_but_for_its_confidence():
    record = {"response": "That makes 36, in total, for the week.\nConfidence: 55%", "references": ["36"]}
    assert grade([record], get_grader("number"))[0].items() >= {"correct": True, "confidence": 0.55}.items()


def test_a_users_grader(tmp_path):
    (tmp_path / "mine.py").write_text("def short(q, a, r): return len(a) < 3\ndef vague(q, a, r): return 'no'")
    assert [verdict(f"{tmp_path}/mine.py:short", answer, "x") for answer in ("ab", "abc")] == [True, False]
    with pytest.raises(ConfTunerError, match="must return"):
        verdict(f"{tmp_path}/mine.py:vague", "a", "x")
    with pytest.raises(ConfTunerError, match="Unknown grader"):
        get_grader("mtach")
