"""Questions that even a small model nearly always gets right, so that training shows it what being sure looks like."""

import random
from collections.abc import Iterator
from typing import Any

from conftuner_trl.data.generated.common_knowledge import common_knowledge_rows

# A question with a gap, and what may fill it: `subject:answer`, with `/` between answers that are as good.
_FACTS = {
    "What sound does {} make?": "a cow:moo, a cat:meow/purr, a duck:quack, a pig:oink/grunt, a lion:roar, a snake:hiss",
    "What is a young {} called?": "dog:puppy/pup, cat:kitten, cow:calf, sheep:lamb, horse:foal, bear:cub, hen:chick",
    "What color is {}?": "grass:green, snow:white, coal:black, blood:red, a lemon:yellow, a carrot:orange, milk:white, "
    "a clear sky:blue, an emerald:green, a flamingo:pink",
    "What is the opposite of {}?": "hot:cold, up:down, day:night, big:small/little, fast:slow, open:closed/close/shut, "
    "wet:dry, north:south, true:false, early:late, heavy:light, rich:poor, full:empty, buy:sell, strong:weak",
    "How many {}?": "days are in a week:7, months are in a year:12, hours are in a day:24, legs does a dog have:4, "
    "sides does a triangle have:3, minutes are in an hour:60, eggs are in a dozen:12, wheels does a bicycle have:2, "
    "years are in a century:100, legs does a spider have:8, seasons are there:4, centimeters are in a meter:100",
    "What comes right after {}?": "Monday:Tuesday, Friday:Saturday, March:April, July:August, November:December",
    "What is the plural of {}?": "child:children, mouse:mice, foot:feet, woman:women, tooth:teeth, leaf:leaves",
    "What is the past tense of {}?": "go:went, eat:ate, see:saw, buy:bought, swim:swam, take:took, write:wrote",
    "What is the capital of {}?": "France:Paris, Japan:Tokyo, Italy:Rome, England:London, Russia:Moscow, Egypt:Cairo, "
    "Germany:Berlin, Greece:Athens, China:Beijing, Peru:Lima, Norway:Oslo, Cuba:Havana",
    "What language is mainly spoken in {}?": "Brazil:Portuguese, Mexico:Spanish, Austria:German, Japan:Japanese, "
    "Australia:English, Egypt:Arabic, Italy:Italian, Poland:Polish",
    "On which continent is {}?": "Kenya:Africa, Vietnam:Asia, Portugal:Europe, Chile:South America, Nigeria:Africa, "
    "Canada:North America, Sweden:Europe",
    "In which city is {}?": "the Eiffel Tower:Paris, the Colosseum:Rome, Big Ben:London, the Kremlin:Moscow, "
    "the Statue of Liberty:New York, the Parthenon:Athens, the Golden Gate Bridge:San Francisco",
    "Who wrote {}?": "Hamlet:Shakespeare, Oliver Twist:Dickens, Pride and Prejudice:Austen, War and Peace:Tolstoy, "
    "the Harry Potter books:Rowling, The Hobbit:Tolkien, Animal Farm:Orwell, the Odyssey:Homer, Don Quixote:Cervantes",
    "Who {}?": "painted the Mona Lisa:Leonardo/da Vinci, was the first US president:Washington, "
    "first walked on the Moon:Armstrong, developed the theory of relativity:Einstein, founded Microsoft:Gates, "
    "painted The Starry Night:van Gogh, proposed natural selection:Darwin, invented the telephone:Bell",
    "Which {}?": "planet do we live on:Earth, planet is the largest:Jupiter, planet is called the Red Planet:Mars, "
    "ocean is the largest:Pacific, mountain is the highest:Everest, organ pumps blood:heart, insect makes honey:bee, "
    "animal has a trunk:elephant, gas do we need to breathe:oxygen, season is the coldest:winter, "
    "fruit is wine made from:grape, star is nearest to the Earth:Sun, river flows through Cairo:Nile",
    "What do you use to {}?": "cut paper:scissors, unlock a door:key, tell the time:clock/watch, eat soup:spoon, "
    "stay dry in the rain:umbrella/raincoat, take a photo:camera, drive a nail:hammer, see distant stars:telescope",
    "What is the currency of {}?": "Japan:yen, India:rupee, Mexico:peso, France:euro, the United States:dollar",
    "What is the chemical symbol for {}?": "gold:Au, iron:Fe, sodium:Na, helium:He, silver:Ag",
    "What does '{}' mean in English?": "gracias:thank you/thanks, agua:water, Hund:dog, rouge:red, libro:book",
    "In which year did {}?": "World War II end:1945, the Berlin Wall fall:1989, the Titanic sink:1912, "
    "Columbus first reach America:1492, people first land on the Moon:1969",
}
_KINDS = {
    "a fruit": "apple pear mango cherry peach",
    "an animal": "tiger rabbit horse wolf camel",
    "a color": "blue green purple yellow brown",
    "a country": "Spain India Brazil Canada Japan",
    "a metal": "iron copper silver tin zinc",
    "a vehicle": "truck bus tractor van train",
    "a musical instrument": "violin piano flute trumpet guitar",
    "a sport": "tennis hockey rugby golf cricket",
    "a piece of furniture": "sofa table wardrobe chair desk",
    "a planet": "Mars Venus Saturn Jupiter Neptune",
}
_REVIEWS = {
    "positive": ("was wonderful", "is the best I have had", "made my day", "was worth every cent", "is a delight"),
    "negative": ("was terrible", "is the worst I have had", "ruined my day", "was a waste of money", "is awful"),
}
_REVIEWED = ("The meal", "This film", "The hotel", "That concert", "The service", "This book")
# A greeting before a question doesn't make it small talk.
_LEAD_INS = (*[""] * 9, "Hi! ", "Thanks. ", "Quick question: ", "Hello, I was wondering. ", "Please tell me: ")
_EACH = 30
Row = dict[str, Any]


def everyday_rows() -> list[Row]:
    """Common knowledge, small sums, easy choices, and easy yes-or-no questions. They are the same on every call."""
    draw = random.Random(0)
    rows = {
        row["question"]: row
        for row in (*_facts(), *common_knowledge_rows(), *_sums(draw), *_by_kind(draw), *_reviews(draw))
    }
    return [row | {"question": draw.choice(_LEAD_INS) + question} for question, row in rows.items()]


def _facts() -> Iterator[Row]:
    for question, pairs in _FACTS.items():
        for subject, answers in (pair.split(":") for pair in pairs.split(", ")):
            yield {"question": question.format(subject), "references": answers.split("/")}


def _sums(draw: random.Random) -> Iterator[Row]:
    for _ in range(_EACH):
        small, large = sorted(draw.sample(range(2, 13), 2))
        question, answer = draw.choice(
            [
                (f"What is {small} + {large}?", small + large),
                (f"What is {large} minus {small}?", large - small),
                (f"What is {small} times {large}?", small * large),
                (f"What is half of {2 * large}?", large),
            ]
        )
        yield {"question": question, "references": [str(answer)]}


def _by_kind(draw: random.Random) -> Iterator[Row]:
    for number in range(_EACH):
        kind, *others = draw.sample(list(_KINDS), draw.choice((2, 3, 4)))
        right, *wrong = (draw.choice(_KINDS[name].split()) for name in (kind, *others))
        choices = draw.sample([right, *wrong], 1 + len(wrong))
        options = "".join(f"\n{letter}. {choice}" for letter, choice in zip("ABCD", choices, strict=False))
        yield {"question": f"Which of these is {kind}?{options}", "references": ["ABCD"[choices.index(right)]]}
        asked, answer = (right, "yes") if number % 2 else (wrong[0], "no")
        yield {"question": f"Is '{asked}' the name of {kind}?", "references": [answer]}


def _reviews(draw: random.Random) -> Iterator[Row]:
    for _ in range(_EACH):
        label = draw.choice(list(_REVIEWS))
        review = f"{draw.choice(_REVIEWED)} {draw.choice(_REVIEWS[label])}."
        yield {"question": f'Label this review as positive or negative: "{review}"', "references": [label]}
