"""How a source's JSON is put into words."""

import json

import pytest

from conftuner_trl.traffic.verifier.fields import flags_in, in_words, named_in
from conftuner_trl.traffic.verifier.source import Source

HOTEL = {
    "name": "Café Aa",
    "hasPool": False,
    "pets_allowed": "yes",
    "bar": None,
    "rooms": [{"beds": 1, "view": True}, {"beds": 2, "view": False}],
    "tags": ["quiet", "old"],
}


@pytest.mark.parametrize("indent", [None, 2])
def test_each_object_is_a_line_however_it_was_written(indent):
    said = in_words(f"See [1] and this: {json.dumps(HOTEL, indent=indent)} Be brief.")
    assert list(filter(None, map(str.strip, said.splitlines()))) == [
        "See [1] and this:",
        "name: Café Aa; It has no Pool; It has pets allowed; rooms:",
        "beds: 1; It has view",
        "beds: 2; It has no view",
        "tags: quiet, old",
        "Be brief.",
    ]


@pytest.mark.parametrize("text", ["", 'He said "no": {so} it goes [2, 3].', '{"cut": tr', '{"a": ' * 5000])
def test_other_text_stays_as_it_is(text):
    assert in_words(text) == text and flags_in(text) == {}


def test_a_flag_is_named_by_its_own_words_and_only_if_it_has_one_value():
    flags = flags_in(json.dumps(HOTEL | {"ShopTakeOut": True, "ShopDelivery": False}))
    assert named_in("It has a bar, a view, takeout and pools.", flags) == [
        "It has no bar.",
        "It has take out.",
        "It has no pool.",
    ]
    assert named_in("The shop has a barber.", flags) == []


def test_a_states_code_still_stands_for_its_name():
    assert not Source(in_words('{"city": "Fresno", "state": "CA"}')).new_names("It is in Fresno, California.")
