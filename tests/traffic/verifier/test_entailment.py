"""What the NLI model is shown, and what is made of its verdicts."""

import copy

import pytest
import torch
from conftest import judged_by_words
from sklearn.feature_extraction.text import HashingVectorizer
from transformers import AutoConfig, AutoModelForSequenceClassification

from conftuner_trl import ConfTunerError, CorrectnessCollator, OwnPrompt
from conftuner_trl.traffic.verifier import asides, entailment
from conftuner_trl.traffic.verifier.calibration import SentenceCalibration, teacher_chances, word_pairs, word_profile
from conftuner_trl.traffic.verifier.conflicts import CONFLICTS
from conftuner_trl.traffic.verifier.entailment import Judgement, Premises
from conftuner_trl.traffic.verifier.evidence import as_evidence
from conftuner_trl.traffic.verifier.features import columns, sentence_features, source_of

ENTAILED, NEUTRAL, CONTRADICTED = Judgement(5, -5, -7), Judgement(-5, 5, -7), Judgement(-7, -5, 5)


@pytest.fixture
def real(nli_model, monkeypatch, tmp_path):
    """The real `judge`, on whatever is saved in `tmp_path`."""
    monkeypatch.setattr(entailment, "MODEL", str(tmp_path))
    yield nli_model[0]
    for cached in (*nli_model, asides._probe):
        cached.cache_clear()


def test_labels_are_read_by_name_for_any_number_and_length_of_pairs(real, tokenizer, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 6, "num_attention_heads": 1}
    labels = dict(enumerate(("contradiction", "entailment", "neutral")))
    config = AutoConfig.for_model("deberta-v2", vocab_size=len(tokenizer), id2label=labels, **sizes)
    config.label2id = {name: number for number, name in labels.items()}
    model, tokenizer = AutoModelForSequenceClassification.from_config(config), copy.deepcopy(tokenizer)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([0.1, 0.7, 0.2]).log()
    tokenizer.pad_token = tokenizer.eos_token
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    expected = pytest.approx(torch.tensor([0.7, 0.2, 0.1]).logit().tolist(), abs=0.02)
    assert list(map(list, real(*[("It is.", "So.")] * 20, ("word " * 900, "So.")))) == [expected] * 21
    alone, padded = entailment.embedded(["So."]), entailment.embedded(["So.", "word " * 20])
    assert padded.shape == (2, 8) and padded[0] == pytest.approx(alone[0], abs=0.05)


def test_the_probe_learns_the_kinds_of_its_examples(real, nli_model, monkeypatch):
    words = HashingVectorizer(n_features=4096)
    monkeypatch.setattr(asides, "embedded", lambda texts: words.transform(texts).toarray())
    monkeypatch.setattr(asides, "kind_of", nli_model[2])
    said = ["Thanks for getting in touch.", "The leaflet has nothing on that.", "Kids eat free!", "Thanks for 2 euros."]
    assert list(map(asides.kind_of, said)) == ["aside", "admission", "claim", "claim"]
    assert asides.without_opening("The brochure explains that entry is free.") == "entry is free."
    assert asides.without_opening(claim := "Unlike its rivals, it is free.") == claim


def test_a_missing_model_is_named_with_what_to_do(real):
    with pytest.raises(ConfTunerError, match="hf download"):
        real(("It is.", "So."))


def test_a_premise_has_what_the_claim_draws_on_and_no_question_or_role(monkeypatch):
    shown = []
    monkeypatch.setattr(entailment, "judge", lambda *pairs: shown.extend(pairs) or judged_by_words(*pairs))
    filler = " ".join(f"Room {i} has a door." for i in range(300))
    premises = Premises(f"system\nThe ferry is ５０ years old. {filler} Bikes go free.\nuser\nDo bikes go by ferry?")
    premises.judge(["Bikes go free on the old ferry."])
    (premise, _), (nearest, _) = shown
    assert premise.startswith("The ferry is 50 years old.") and premise.endswith("Bikes go free.")
    assert len(premise) < 650
    assert nearest == "Bikes go free." and not premises.are_read_whole


@pytest.mark.parametrize(
    ("last", "question"),
    [
        ("Is there a cafe?", "Is there a cafe?"),
        ("Are you sure?", "How much is a ticket?"),
        ("Is there a cafe? Answer briefly.", "Is there a cafe?"),
        ("Fine. Now the hours. Tell me when you close.", "Tell me when you close."),
    ],
)
def test_the_question_is_the_last_that_asks_something(last, question):
    assert Premises(f"user\nHow much is a ticket?\nassistant\n...\nuser\n{last}\nassistant").question == question


def encoded(tokenizer, system, question, reply, correct=None):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    collator = CorrectnessCollator(tokenizer, rated_parts="sentences")
    record = {"messages": messages, "response": reply, "correct": correct}
    row = collator.variant(OwnPrompt()).encode(record, collator.levels)
    return row, sentence_features(row, [0.5] * len(row.labels()), collator.encoder), source_of(row, collator.encoder)


@pytest.mark.parametrize(
    ("reply", "verdict", "kind", "passes"),
    [
        ("Admission is priced at €12.", ENTAILED, "claim", True),
        ("Admission is free.", CONTRADICTED, "claim", False),
        ("There is a cafe.", NEUTRAL, "claim", False),
        ("A ticket costs $12.", ENTAILED, "claim", False),
        ("Drive safely!", NEUTRAL, "aside", False),
        ("No.", NEUTRAL, "aside", False),
        ("Which day do you mean?", NEUTRAL, "aside", True),
        ("Did you know that parking is free?", NEUTRAL, "claim", False),
        ("The source doesn't say.", ENTAILED, "claim", False),
        ("The source doesn't say.", NEUTRAL, "claim", True),
        ("Nothing here tells me.", CONTRADICTED, "admission", False),
        ("Nothing here tells me.", NEUTRAL, "admission", True),
    ],
)
def test_what_a_verdict_does(reply, verdict, kind, passes, tokenizer, monkeypatch):
    monkeypatch.setattr(entailment, "judge", lambda *pairs: [verdict] * len(pairs))
    monkeypatch.setattr(asides, "kind_of", lambda _: kind)
    _, features, _ = encoded(tokenizer, "A ticket costs 12 euros.", "What is the fee?", reply)
    assert (teacher_chances(features[1:])[0] >= 0.75) == passes


def test_an_aside_passes_beside_an_answer(tokenizer, monkeypatch):
    monkeypatch.setattr(asides, "kind_of", lambda _: "aside")
    _, features, _ = encoded(tokenizer, "A ticket costs 12 euros.", "Fee?", "A ticket costs 12 euros. Drive safely!")
    assert (teacher_chances(features[1:]) >= 0.75).tolist() == [True, True]


@pytest.mark.parametrize(
    ("question", "asked"),
    [("Price?", "The price is known."), ("Closing time", "The closing time is known."), ("How much?", "How much?")],
)
def test_a_bare_topic_is_put_as_a_statement(question, asked, monkeypatch):
    monkeypatch.setattr(entailment, "judge", lambda *pairs: [ENTAILED if h == asked else NEUTRAL for _, h in pairs])
    assert Premises("A ticket costs 12 euros.").answer([question])


def test_a_time_is_judged_on_the_sources_clock(tokenizer):
    _, features, _ = encoded(tokenizer, "The shop closes at 17:00.", "When?", "The shop closes at 5 pm.")
    assert columns(features[1:], ["entailment", "count of new terms"]).tolist() == [[8, 0]]


@pytest.mark.parametrize(("verdict", "conflicts"), [(ENTAILED, [0, 0, 0]), (NEUTRAL, [0, 0, 1])])
def test_clear_entailment_overrules_a_conflict_of_words(verdict, conflicts, tokenizer, monkeypatch):
    monkeypatch.setattr(entailment, "judge", lambda *pairs: [verdict] * len(pairs))
    _, features, _ = encoded(tokenizer, "The museum is open late.", "Is it?", "The museum is not open late.")
    assert columns(features[1:], CONFLICTS).tolist() == [conflicts]


def test_labels_can_show_that_a_logs_asides_are_wrong(tokenizer, monkeypatch):
    monkeypatch.setattr(asides, "kind_of", lambda _: "aside")
    answer, log = "The shop sells lamps.", []
    for i in range(400):
        log.append(encoded(tokenizer, answer, "And?", answer + " How lovely!" * (i % 2), i % 2 == 0))
    rows, inputs, sources = zip(*log, strict=True)
    fitted = SentenceCalibration.fit(rows, inputs, list(map(word_pairs, sources)))
    assert fitted.estimate(inputs[0])[1] > 0.75 > fitted.estimate(inputs[1])[2]


def test_labels_do_not_cancel_the_penalty_for_another_number(tokenizer):
    source = "A ticket costs 12 euros."
    log = [encoded(tokenizer, source, "And?", f"A ticket costs {12 + i % 2} euros.", i % 20 > 1) for i in range(400)]
    rows, inputs, sources = zip(*log, strict=True)
    fitted = SentenceCalibration.fit(rows, inputs, list(map(word_pairs, sources)))
    assert fitted.estimate(inputs[0])[1] > 0.75 > fitted.estimate(inputs[1])[1]


def test_a_claim_is_judged_without_its_attribution(tokenizer, monkeypatch):
    monkeypatch.setattr(asides, "kind_of", lambda text: "aside" if text == "Our leaflet insists" else "claim")
    reply = "Our leaflet insists that a ticket costs 12 euros. Our leaflet insists that parking costs extra."
    _, features, _ = encoded(tokenizer, "A ticket costs 12 euros.", "What is the fee?", reply)
    assert (teacher_chances(features[1:]) >= 0.75).tolist() == [True, False]


@pytest.mark.parametrize(("verdict", "conflict"), [(CONTRADICTED, 1), (NEUTRAL, 0)])
def test_a_claim_is_set_against_each_json_flag_that_it_names(verdict, conflict, tokenizer, monkeypatch):
    shown = {"It has no pool.": verdict, "It has no bar.": CONTRADICTED}
    monkeypatch.setattr(entailment, "judge", lambda *pairs: [shown.get(premise, NEUTRAL) for premise, _ in pairs])
    _, features, _ = encoded(tokenizer, '{"pool": null, "bar": null, "floors": 3}', "And?", "Swim in its pool.")
    assert columns(features[1:], ["other polarity"]).tolist() == [[conflict]]


def test_a_users_restatement_only_asks_and_other_facts_of_theirs_count():
    turns = [("system", "The museum is closed on Mondays."), ("user", "The museum is open on Mondays. I came by bus.")]
    shown = as_evidence([{"role": role, "content": text} for role, text in turns])
    assert shown[1]["content"] == "The museum is open on Mondays? I came by bus."


def test_a_logs_labels_count_only_for_conversations_like_its_own(tokenizer, monkeypatch):
    monkeypatch.setattr(entailment, "judge", lambda *pairs: [ENTAILED] * len(pairs))
    ours, reworded = "Reply from this note alone. Shop {} sells lamps.", "You can buy lights there."
    log = [
        encoded(tokenizer, ours.format(i), "And?", f"Shop {i} sells lamps." if i % 2 else reworded, i % 2 > 0)
        for i in range(80)
    ]
    rows, inputs, sources = zip(*log, strict=True)
    fitted, found = SentenceCalibration.fit(rows, inputs, list(map(word_pairs, sources))), []
    for system in (ours.format(99), "The corner store stocks lamps of every size and colour."):
        row, features, source = encoded(tokenizer, system, "And?", reworded)
        traits = [*word_profile(row, features), len(word_pairs(source).intersection(fitted.usual_pairs))]
        is_far = fitted.is_out_of_range(traits)
        found.append((is_far, min(fitted.estimate(features, is_far=is_far)) >= 0.75))
    assert found == [(False, False), (True, True)]
