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
        ("The bridge between Malmo and Copenhagen is the Oresund Bridge.", "Øresund Bridge"),
        ("9 November 1989", "November 9th, 1989"),
        ("It fell on 9 November 1989", "1989-11-09"),
        ("November 9, 1989", "1989"),
        ("Blue and yellow", "yellow and blue"),
        ("Wolfgang Amadeus Mozart", "Wolfgang Mozart"),
        ("It was Wolfgang Mozart, at five", "Wolfgang Amadeus Mozart"),
        ("Mozart", "Wolfgang Amadeus Mozart"),
        ("07/20/1969", "1969-07-20"),
        ("20.07.1969", "July 20, 1969"),
        ("Phillipines", "Philippines"),
        ("Batteries", "battery"),
        ("€70", "70"),
        ("'Never Let Me Go' is by Ishiguro", "Ishiguro"),
        ("zinc", "zinc (Zn)"),
        ("부산입니다", "부산"),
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
        ("D major", "A major"),
        ("Hepatitis C virus", "Hepatitis B virus"),
        ("South Atlantic Ocean", "North Atlantic Ocean"),
        ("Leopold Mozart", "Wolfgang Amadeus Mozart"),
        ("10 November 1989", "9 November 1989"),
        ("Blue and red", "yellow and blue"),
        ("Nigeria", "Niger"),
        ("Ireland", "Iceland"),
        ("nitrite", "nitrate"),
        ("The answer is white blood cells.", "red blood cells"),
        ("I don't think it's Paris.", "Paris"),
        ("10%", "1 in 10"),
        ("Yellow, blue, and red", "blue and yellow"),
        ("Nicht Wien", "Wien"),
        ("Lyon ou Paris", "Paris"),
        ("不是上海，是杭州", "上海"),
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
        ("4.2e-27", "6.6e-34", False),
        (r"$6.6 \times 10^{-34}$", "6.6e-34", True),
        ("2 × 10⁸", "200000000", True),
        ("9:00", "5:00", False),
        ("2:30 pm", "14:30", True),
        ("1 3/4", "0.75", False),
        ("1 3/4", "1.75", True),
        (r"$1\frac{3}{4}$", "1.75", True),
        (r"$-\frac{3}{4}$", "-0.75", True),
        ("4¼", "4.25", True),
        ("0.333333", "1/3", True),
        ("0.3", "1/3", False),
        (r"$\boxed{25\,000}$", "25000", True),
        (r"$30 \text{ m}^2$", "30", True),
        (r"$2\sqrt{2}$", "2", False),
        (r"$2\sqrt{2}$", r"\sqrt{8}", True),
        ("4π", r"4\pi", True),
        (r"$4\pi$", "4", False),
        ("more than 5", "5", False),
        ("between 3 and 5", "5", False),
        ("H2O", "2", False),
        ("two hundred and fifty", "250", True),
        ("1 000 000", "1000000", True),
        ("2^10", "1024", True),
        ("9", "4 and 9", False),
        ("9, 4", "4 and 9", True),
        ("7, 8, 9", "9", False),
        ("20.0%", "20%", True),
        ("54. That took 3 steps.", "54", True),
        ("$18 for 9 eggs", "18", True),
        ("1918, on 11 November", "1918", True),
        ("7" * 5000, "7", False),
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
        ("The answer is no because it sinks.", "no", True),
        ("No other planet is larger, so yes.", "yes", True),
        ("No information is available.", "no", False),
        ("Yesterday", "yes", None),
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
