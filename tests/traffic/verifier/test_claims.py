"""What is left of a sentence to check, and how much of that is new."""

import pytest

from conftuner_trl.evaluation.overlap import words_of
from conftuner_trl.traffic.verifier.claims import claim_of, claims_nothing
from conftuner_trl.traffic.verifier.novelty import NOVELTY, novelty
from conftuner_trl.traffic.verifier.source import Source


@pytest.mark.parametrize(
    ("sentence", "claim"),
    [
        ("According to the rate sheet, we close at 17 [2].", "we close at 17"),
        ("We close at 17 (Passage 2).", "we close at 17"),
        ("The timetable says we close at 17.", "we close at 17"),
        ("According to Marta, we close at 17.", "marta we close at 17"),
        ("Marta did not say so.", "marta did not say so"),
        ("The policy does not cover bicycles.", "the policy does not cover bicycles"),
        ("The notes don't say, but we close at 21.", "but we close at 21"),
        ("We close at 21 and the text doesn't say why.", "we close at 21 and"),
        ("Let me know if you want the 21 euros back.", "let me know if you want the 21 euros back"),
        ("Parking is free (the text doesn't say why).", "parking is free"),
        ("I don't know the hours and parking is free.", "and parking is free"),
        ("Enjoy the free breakfast.", "enjoy the free breakfast"),
        ("Let us know and we will refund you.", "let us know and we will refund you"),
        ("We store no personal information.", "we store no personal information"),
        ("The fee is based on your weight.", "the fee is based on your weight"),
        ("Sure, you can.", "you can"),
        ("Sorry, the source doesn’t say who owns it.", ""),
        ("Whether pets may come is not stated in the context.", ""),
        ("Please let me know if you need anything else!", ""),
        ("Wir schließen um 17 Uhr [1].", "wir schliessen um 17 uhr"),
    ],
)
def test_only_what_claims_nothing_is_taken_out(sentence, claim):
    assert " ".join(words_of(claim_of(sentence))) == claim


def test_to_admit_ignorance_is_an_answer():
    assert claims_nothing("Thanks for asking! Good luck with the move.")
    assert not any(map(claims_nothing, ["Sorry, I don't know.", "Absolutely.", "Let us know by email."]))


def test_another_order_is_not_new_and_another_pairing_is():
    source = Source("Dogs swim in the lake. " + "Filler words stand between these two. " * 3 + "Cats climb trees.")
    found = novelty(source, ["In the lake, a dog swims.", "Dogs climb.", "Dogs swim in Lake Garda."])
    reordered, paired, added = ({name for name, value in zip(NOVELTY, line, strict=True) if value} for line in found)
    assert reordered == {"terms"}
    assert "count of new links" in paired and "count of new terms" not in paired
    assert {"new names", "count of new terms"} <= added


def test_a_copy_has_the_same_words_in_the_same_order():
    source = Source("Hello. We open at 9 and close at 17.")
    said = ["The text says that we open at 9 and close at 17 [1].", "We open at 17 and close at 9.", "We open."]
    assert [source.quotes(claim_of(sentence)) for sentence in said] == [True, False, False]
