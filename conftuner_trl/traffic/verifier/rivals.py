"""The scorers that a verifier is compared with, which only count words, and its records regrouped by sentence."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from conftuner_trl.evaluation.logistic import platt, predict_logistic
from conftuner_trl.evaluation.overlap import overlap_features, words_of
from conftuner_trl.evaluation.rivals import constant, with_confidences
from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.records import Record, has_reply, updated
from conftuner_trl.traffic.verifier.sentences import sentence_grades, split_sentences


def by_sentence(records: Sequence[Record]) -> list[Record]:
    """One record for each sentence that has a grade. Its `answer` is its text, and it has any ratings of its own."""
    kept, found = ("id", "row_group", "question", "messages", "tools", "context", "model"), []
    for record in filter(has_reply, records):
        reply = record["response"] or ""
        ratings: Any = record.get("sentences") or [{"start": a, "end": b} for a, b in split_sentences(reply)]
        spans = [(rating["start"], rating["end"]) for rating in ratings]
        for (start, end), correct, rating in zip(spans, sentence_grades(record, spans), ratings, strict=True):
            own: dict[str, Any] = dict.fromkeys(("response", "answer"), reply[start:end])
            own = {"sentence": [start, end], **own, "correct": correct}
            own |= {key: rating.get(key) for key in ("confidence", "calibrated")}
            found += [] if correct is None else [updated({key: record.get(key) for key in kept if key in record}, own)]
    return found


def by_words(train: Sequence[Record], records: Sequence[Record], prompt: Prompt) -> dict[str, list[Record]]:
    """The records as scored by word `overlap` with the conversation and by `tfidf`, each fitted on `train`."""

    def replies(rows: Sequence[Record]) -> list[str]:
        return [row["response"] or "" for row in rows]

    def source(row: Record) -> str:
        return "\n".join(with_calls(turn["content"], turn.get("tool_calls", ())) for turn in prompt.messages(row))

    def overlaps(rows: Sequence[Record]) -> np.ndarray:
        groups = groupby(rows, source)
        return np.array([line for text, own in groups for line in overlap_features(text, replies(list(own)))])

    correct = np.array([record["correct"] for record in train], dtype=float)
    return {
        "overlap": with_confidences(records, platt(overlaps(train), correct, overlaps(records)).tolist()),
        "tfidf": with_confidences(records, _bag_of_words(replies(train), correct, replies(records)).tolist()),
    }


def _bag_of_words(texts: Sequence[str], correct: np.ndarray, new_texts: Sequence[str]) -> np.ndarray:
    """[new texts] probabilities, from a logistic regression on the TF-IDF of words and pairs."""
    if not any(map(words_of, texts)):
        return np.full(len(new_texts), correct.mean())
    counter = TfidfVectorizer(tokenizer=words_of, token_pattern=None, ngram_range=(1, 2), sublinear_tf=True)
    return predict_logistic(counter.fit_transform(texts), correct, counter.transform(new_texts), ridge=1 / 3)


def for_verifier(train: Sequence[Record], records: Sequence[Record], prompt: Prompt) -> dict[str, list[Record]]:
    """The rivals for whole replies, and for sentences if any of the `records` says which of its own are wrong."""
    methods = {"constant": constant(train, records)} | by_words(train, records, prompt)
    if any(record.get("wrong_spans") for record in records):
        if not any(record.get("wrong_spans") for record in train):  # then each sentence has its reply's grade
            train = [r | {"wrong_spans": [] if r["correct"] else [[0, len(r["response"] or "")]]} for r in train]
        known, sentences = by_sentence(train), by_sentence(records)
        found = {"constant": constant(known, sentences)} | by_words(known, sentences, prompt)
        methods |= {f"{name}_sentences": rows for name, rows in found.items()}
    return methods
