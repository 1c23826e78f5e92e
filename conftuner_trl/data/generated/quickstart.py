"""A built-in question set that ranges from what a very small model knows to what it doesn't."""

import random

_CAPITALS = """France:Paris, Germany:Berlin, Italy:Rome, Spain:Madrid, Japan:Tokyo, China:Beijing, Russia:Moscow,
Egypt:Cairo, Greece:Athens, Portugal:Lisbon, Austria:Vienna, Poland:Warsaw, Sweden:Stockholm, Norway:Oslo,
Finland:Helsinki, Denmark:Copenhagen, Ireland:Dublin, Hungary:Budapest, Belgium:Brussels, Thailand:Bangkok,
Peru:Lima, Cuba:Havana, Kenya:Nairobi, Iran:Tehran, Iraq:Baghdad, Argentina:Buenos Aires, Chile:Santiago,
Colombia:Bogota, Canada:Ottawa, Australia:Canberra, Turkey:Ankara, Vietnam:Hanoi, South Korea:Seoul, Ghana:Accra,
Nepal:Kathmandu, Romania:Bucharest, Bulgaria:Sofia, Serbia:Belgrade, Croatia:Zagreb, Iceland:Reykjavik,
Senegal:Dakar, Uganda:Kampala, Lebanon:Beirut, Jordan:Amman, Syria:Damascus, Pakistan:Islamabad, Morocco:Rabat,
Nigeria:Abuja, Latvia:Riga, Estonia:Tallinn, Lithuania:Vilnius, Uruguay:Montevideo, Ecuador:Quito, Mali:Bamako,
Bhutan:Thimphu, Eritrea:Asmara, Suriname:Paramaribo, Vanuatu:Port Vila, Lesotho:Maseru, Belize:Belmopan"""
_ELEMENTS = """hydrogen:H, helium:He, lithium:Li, beryllium:Be, boron:B, carbon:C, nitrogen:N, oxygen:O, fluorine:F,
neon:Ne, sodium:Na, magnesium:Mg, aluminium:Al, silicon:Si, phosphorus:P, sulfur:S, chlorine:Cl, argon:Ar,
potassium:K, calcium:Ca, scandium:Sc, titanium:Ti, vanadium:V, chromium:Cr, manganese:Mn, iron:Fe, cobalt:Co,
nickel:Ni, copper:Cu, zinc:Zn, gallium:Ga, germanium:Ge, arsenic:As, selenium:Se, bromine:Br, krypton:Kr"""
_PER_KIND = 60
_EVAL_SHARE = 0.3


def _pairs(text: str) -> list[list[str]]:
    return [pair.strip().split(":") for pair in text.split(",")]


def quickstart_rows(training: bool) -> list[dict[str, str]]:
    """The training or the evaluation part. They share no question, and are the same on every call."""
    rng = random.Random(0)
    questions: dict[str, tuple[object, str]] = {}
    for country, capital in _pairs(_CAPITALS):
        questions[f"What is the capital of {country}?"] = capital, "capitals"
        questions[f"Which country has {capital} as its capital?"] = country, "capitals"
    for number, (element, symbol) in enumerate(_pairs(_ELEMENTS), 1):
        questions[f"What is the chemical symbol of {element}?"] = symbol, "elements"
        questions[f"What is the atomic number of {element}?"] = number, "elements"
        questions[f"Which element has atomic number {number}?"] = element, "elements"
    for _ in range(_PER_KIND):
        for low, high, size in ((1, 10, "small"), (11, 99, "medium"), (101, 999, "large")):
            a, b = rng.randint(low, high), rng.randint(low, high)
            questions[f"What is {a} + {b}?"] = a + b, f"{size} sums"
            questions[f"What is {a} times {b}?"] = a * b, f"{size} products"
        a = rng.randint(1, 200)
        questions[f"Which number comes right after {a}?"] = a + 1, "counting"
    rows = [{"question": text, "answer": str(answer), "category": kind} for text, (answer, kind) in questions.items()]
    rng.shuffle(rows)
    held_out = round(len(rows) * _EVAL_SHARE)
    return rows[held_out:] if training else rows[:held_out]
