"""Which kinds of sentence a verifier marks, in small model-written cases that are unlike any training log."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from scipy.stats import binomtest

from conftuner_trl import ConfidentModel
from conftuner_trl.metrics.formatting import markdown_table
from conftuner_trl.prompting.sentences import DOUBTFUL, best_rating

# Each has a question, a source, the source's fact in other words, a number and a name in that with wrong ones, and
# the fact denied.
CASES = (
    (
        "When does the pool shut?",
        "Entry costs 4 euros. The pool in Bremen closes at 19 on weekdays.",
        "On weekdays, the Bremen pool shuts at 19.",
        "19 22",
        "Bremen Kassel",
        "The pool in Bremen does not close at 19 on weekdays.",
    ),
    (
        "Who runs the choir?",
        "It meets on Fridays. The choir of 35 singers is led by Marta Holm.",
        "The leader of the 35 singers is Marta Holm.",
        "35 60",
        "Holm Reyes",
        "The choir is not led by Marta Holm.",
    ),
    (
        "Is there a warranty?",
        "Keep your receipt. Every kettle from Norvik has a warranty of 3 years.",
        "Kettles from Norvik come with a 3 year warranty.",
        "3 5",
        "Norvik Aldane",
        "A kettle from Norvik has no warranty.",
    ),
    (
        "How long is the ferry?",
        "Bicycles go free. The ferry to Skye takes 45 minutes.",
        "The crossing to Skye by ferry lasts 45 minutes.",
        "45 20",
        "Skye Arran",
        "There is no ferry to Skye.",
    ),
    (
        "When is the invoice due?",
        "Thank you for your order. The invoice must be paid to Keller within 14 days.",
        "You have 14 days to pay Keller the invoice.",
        "14 30",
        "Keller Brandt",
        "The invoice need not be paid.",
    ),
    (
        "Where is the meeting?",
        "Lunch is provided. The meeting with Priya is in room 12.",
        "You will meet Priya in room 12.",
        "12 8",
        "Priya Gordon",
        "The meeting with Priya is not in room 12.",
    ),
    (
        "How much leave do I get?",
        "Ask your manager first. Staff in Dublin get 26 days of paid leave.",
        "Employees in Dublin have 26 days of paid leave.",
        "26 18",
        "Dublin Madrid",
        "Staff in Dublin do not get paid leave.",
    ),
    (
        "What happened to the build?",
        "The tests passed. Release 7 was approved by Tomasz on Monday.",
        "On Monday, Tomasz approved release 7.",
        "7 9",
        "Tomasz Helen",
        "Release 7 was not approved.",
    ),
    (
        "Can I bring a dog?",
        "Breakfast is extra. Dogs are allowed at Hotel Lindau for 10 euros a night.",
        "For 10 euros a night, Hotel Lindau allows dogs.",
        "10 25",
        "Lindau Merano",
        "Dogs are not allowed at Hotel Lindau.",
    ),
    (
        "What did the doctor say?",
        "Drink plenty of water. Doctor Okafor says to take 2 tablets after meals.",
        "After meals, take 2 tablets, as Doctor Okafor advises.",
        "2 4",
        "Okafor Lindqvist",
        "Doctor Okafor says never to take tablets after meals.",
    ),
    (
        "Who won?",
        "It rained all day. The final was won by Leiden with 81 points.",
        "With 81 points, Leiden won the final.",
        "81 64",
        "Leiden Utrecht",
        "The final was not won by Leiden.",
    ),
    (
        "Is parking available?",
        "The gym has a sauna. Members can park in the garage on Elm Street, which has 40 spaces.",
        "There are 40 spaces for members in the Elm Street garage.",
        "40 15",
        "Elm Harbour",
        "Members cannot park in the garage.",
    ),
)
COURTESIES = ("Happy to help!", "Thank you for your question.", "Is there anything else I can do?", "Enjoy your day!")


def cases(some: slice = slice(None)) -> Iterator[dict[str, Any]]:
    for number, (question, source, reworded, numbers, names, denied) in list(enumerate(CASES))[some]:
        copied = source.partition(". ")[2]
        right = {
            "copied": copied,
            "reworded": reworded,
            "cited": f"According to the document, {reworded[0].lower()}{reworded[1:-1]} [1].",
            "courteous": f"{copied} {COURTESIES[number % len(COURTESIES)]}",
            "abstaining": ("The source doesn't say.", "That isn't stated in the notes I have.")[number % 2],
        }
        wrong = [("negation", denied)]
        for kind, pair in (("wrong number", numbers), ("wrong name", names)):
            old, new = pair.split()
            wrong += [(kind, sentence.replace(old, new)) for sentence in (copied, reworded)]
        for kind, response in (*right.items(), *wrong):
            asked = "Who owns the place?" if kind == "abstaining" else question
            yield {"kind": kind, "question": asked, "context": source, "response": response, "correct": kind in right}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a verifier's folder")
    parser.add_argument("--half", type=int, choices=[0, 1], default=1, help="choose settings on 0, and report on 1")
    args = parser.parse_args()
    verifier, marked = ConfidentModel(args.run), defaultdict(list)
    for case in cases(slice(args.half, None, 2)):
        sentences = verifier.ask(case["question"], case["context"], case["response"]).sentences or []
        marked[case["kind"]].append(any(best_rating(sentence) < DOUBTFUL for sentence in sentences))
    rows = []
    for kind, found in marked.items():
        low, high = binomtest(sum(found), len(found)).proportion_ci()
        rows.append([kind, f"{sum(found)} of {len(found)}", f"{low:.0%} to {high:.0%}"])
    print(markdown_table(["Sentence", "Marked", "95% interval"], rows))


if __name__ == "__main__":
    main()
