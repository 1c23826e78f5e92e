"""What a sentence claims, once its citations, courtesies and admissions of ignorance are taken out.

Only citation marks are known in every language. The phrases are English, and where one is in doubt it stays.
"""

import re

from conftuner_trl.evaluation.overlap import words_of
from conftuner_trl.prompting.thoughts import after_thought_block


def _any_of(*forms: str) -> re.Pattern[str]:
    return re.compile("|".join(forms), re.I)


_KIND = (
    r"(?:source|passage|text|doc(?:ument(?:ation)?)?|article|context|note|notice|information|data|record|excerpt"
    r"|material|page|section|listing|guide|handbook|manual|summary|report|sheet|leaflet)s?\b"
)
_NUMBERS = r"(?: #?\d{1,2}(?:(?:,|,? and) \d{1,2}){0,5}\b)"
_GIVEN = r"(?: (?:provided|given|supplied|available|above|here|(?:that )?(?:i|you) (?:have|\w+ed|gave|sent))\b)"
# A word in lower case, since a name is worth checking.
_WORD = r"(?-i:[a-z'-]{1,20})"
_THE = r"(?:the|this|these|your|my|our)"
# "the provided passages", "passage 2", "the notes I have"
_DOCUMENT = rf"(?:{_THE}(?: {_WORD}){{0,3}}? {_KIND}{_NUMBERS}?|{_KIND}{_NUMBERS}){_GIVEN}?"
# Where the words around it show that it is a source, any noun will do: "the timetable".
_SOURCE = rf"(?:{_DOCUMENT}|{_THE}(?: {_WORD}){{1,3}}?{_GIVEN}?)"
_SAYS = r"(?:say|state|mention|note|indicate|explain|confirm|show|suggest|specifie|list|advise|write)s?"
_STATED_IN = r"as (?:stated|mentioned|noted|indicated|explained|shown|specified|listed|described) (?:in|on|by)"

_CITATIONS = _any_of(
    r"\[\^?(?:(?:, ?)?(?:[^\W\d]{1,12}[ :#-]?)?\d++){1,9}\]|【[^】]{1,40}】",
    r"\A\W{0,9}(?:step )?\d+[.):]\W{0,9}\s",  # the number of a list's item
    rf"[(\[](?:{_KIND}:[^()\[\]]{{1,60}}|(?:see )?(?:{_DOCUMENT}|(?:\w+ ){{0,2}}{_KIND}))[)\]]",
    rf"(?:\b(?:according to|as per|{_STATED_IN})|\A(?:based on|going by)) (?:{_DOCUMENT}|{_SOURCE}(?=[,.:)]))",
    rf"\bbased on {_DOCUMENT}|\A(?:in|from|per) (?:{_DOCUMENT}|{_SOURCE}{_GIVEN})(?=[,:])",
    rf"(?:\b(?:as )?{_DOCUMENT}|\A(?:as )?{_SOURCE}) (?:also )?{_SAYS}\b",
    rf"\b(?:(?:from|based on) what i can (?:see|tell)|according to|(?:passage|source|document)s?{_NUMBERS})\b",
)

_FEW_WORDS = rf"(?: (?!and\b){_WORD}){{0,5}}(?=[.!]|\Z)"
_MORE_HELP = (
    r"(?: (?:if|with)(?: (?:you|there|is|are|i|we|can|have|need|'d|would|like|want|any|anything|else|more|other|further"
    r"|additional|help|assistance|questions?|details?|information|you'd|there's|with)\b){1,9})?(?=[.!?]|\Z)"
)
_COURTESIES = _any_of(
    rf"\b(?:(?:thanks|thank you)(?: (?:so|very) much)? for|(?:i |we )?hope (?:this|that|you|it)){_FEW_WORDS}",
    rf"\b(?:good luck|wishing you|(?:i'm )?sorry to hear){_FEW_WORDS}|\benjoy(?: (?:your|the) {_WORD})?(?=[.!])",
    rf"\b(?:please |just )?(?:let (?:me|us) know|(?:feel free|don't hesitate) to (?:ask|reach out)){_MORE_HELP}",
    r"\bis there anything else[a-z' ]{0,40}\?",
    r"\b(?:sure|certainly|ok(?:ay)?|of course|hello|hi|apologies|unfortunately|(?:i'm |i am )?sorry|i'm afraid)\b",
    r"\b(?:thanks|thank you|(?:(?:that's|what) an? )?(?:good|great) question|you(?:'re| are) (?:very )?welcome)\b",
    r"\bhave an? \w+ (?:day|time|trip|week|weekend|evening)(?=[.!]|\Z)",
    r"\b(?:(?:i'm |i'd be )?(?:happy|glad) (?:to help|you asked|i could help)|i can help(?: you)? with that)\b",
)

_NOT = r"(?: not|n't|not)(?: \w+ly| seem to| appear to)?"
_DOES_NOT = rf"(?:do|does|did){_NOT}"
_INFORMATION = r"(?:\w+ ){0,2}(?:information|details?|mention)"
_OMITS = r"leaves? out|makes? no (?:mention|reference|recommendation)"
# An admission takes its clause with it. What stands beside that, such as a guess, is still a claim.
_ADMISSION = _any_of(
    rf"\A\W*(?:{_SOURCE}|it) (?:{_DOES_NOT} (?:say|state|mention|specify)|says? nothing|is silent|{_OMITS})\b",
    rf"\A\W*{_DOCUMENT} {_DOES_NOT} (?:give|provide|contain|include|cover|list|tell|address|show|have)\b",
    rf"\A\W*{_DOCUMENT} (?:has|have|gives?|provides?|makes?|contains?|lists?) no\b",
    rf"\A\W*(?:there(?: is|'s| are) no|i have no|i {_DOES_NOT} have) {_INFORMATION}\b",
    rf"\A\W*i (?:do|can?|could){_NOT} (?:know|find|tell|say|answer|see|determine|give you|confirm)\b",
    r"\A\W*(?:(?:i'm |i am )?(?:unable|not able) to (?:answer|find|tell|say|determine)|(?:i'm|i am) not sure)\b",
    rf"(?:\bis|\bare|'s){_NOT} (?:stated|mentioned|specified|(?:\w+ )?(?:in|by|of|something) {_DOCUMENT})",
)
_YES = "yes|right|correct|true"
_AGREEMENT = re.compile(rf"(?=.*(?:{_YES}))(?:(?:{_YES}|that|it|you|is|s|re|are|does)\b ?)+")
_TOPIC = re.compile(r"\b(?:how|what|when|where|who|which)\b[^,;.]+")
_CONNECTIVES = ("and", "but", "however", "although", "though", "so", "only", "because", "since", "as", "while")
_CLAUSE_BREAK = _any_of(rf"([;:()—–\n]| - |[,.!?] |\b(?:{'|'.join(_CONNECTIVES)})\b)")


def claim_of(text: str) -> str:
    """The text with a line break in the place of each phrase that claims nothing, or "" if no more is left."""
    said = text.replace("’", "'").strip()
    clauses = _CLAUSE_BREAK.split(_COURTESIES.sub("\n", said))
    claim = _CITATIONS.sub("\n", "".join("\n" if _ADMISSION.search(clause) else clause for clause in clauses).lstrip())
    return claim if claim == said or set(words_of(claim)).difference(_CONNECTIVES) else ""


def only_agrees(claim: str) -> bool:
    """Whether it says no more than yes, so that its claim is what the user asked."""
    return bool(_AGREEMENT.fullmatch(" ".join(words_of(claim))))


def admits_ignorance(text: str) -> bool:
    """Whether it says that the source, or the writer, has no answer."""
    return any(map(_ADMISSION.search, _CLAUSE_BREAK.split(_COURTESIES.sub("\n", text.replace("’", "'").strip()))))


def questions_in(admission: str) -> list[str]:
    """What it says has no answer: "when we close?", of "It doesn't say when we close."."""
    return [f"{topic}?" for topic in _TOPIC.findall(admission)]


def claims_nothing(reply: str) -> bool:
    """Whether a reply has no word, apart from thinking and courtesies. To say that one doesn't know is an answer."""
    return not words_of(_COURTESIES.sub("", after_thought_block(reply).replace("’", "'")))
