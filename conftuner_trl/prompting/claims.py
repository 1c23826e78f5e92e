"""What a sentence claims, once its citations, courtesies and admissions of ignorance are taken out.

Only citation marks are known in every language. The phrases are English.
"""

import re

from conftuner_trl.prompting.replies import after_thinking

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
_SAY = r"(?:say|said|state|mention|note|indicate|explain|confirm|show|suggest|specifie|list|advise|write)(?:s|d|ed)?"

_CITATION = (
    r"\[\^?\d+(?:, ?\d+)*\]|【[^】]{1,40}】",
    r"\A\W{0,9}(?:step )?\d+[.):]\W{0,9}\s",  # the number of a list's item
    rf"[(\[](?:(?:see |{_KIND}:)[^()\[\]]{{1,60}}|{_DOCUMENT}|(?:\w+ ){{0,2}}{_KIND})[)\]]",
    rf"\b(?:according to|based on|going by|as per|(?:as )?{_SAY} (?:in|on|by)) (?:{_DOCUMENT}|{_SOURCE}(?=[,.:)]))",
    rf"\A(?:in|from|per) (?:{_DOCUMENT}|{_SOURCE}{_GIVEN})(?=[,:])",
    rf"(?:\b(?:as )?{_DOCUMENT}|\A(?:as )?{_SOURCE}) (?:also )?{_SAY}\b",
    r"\b(?:from|based on) what i can (?:see|tell)\b|\b(?:according to|based on)\b",
)
_SHORT_COURTESY = (
    r"sure|ok(?:ay)?|of course|certainly|absolutely|hello|hi|no problem|take care|apologies|unfortunately"
    r"|(?:i'm |i am )?(?:sorry|afraid)|thanks|(?:(?:that's|what) an? )?(?:good|great|nice) (?:question|idea)"
    r"|you(?:'re| are) (?:very )?welcome|have an? \w+ (?:day|one|time|trip|week|weekend|evening)"
    r"|(?:i'm |i'd be )?(?:happy|glad) (?:to help|you asked|i could help)|i can help(?: you)?(?: with that)?"
)
# Each of these runs on to the end of its sentence, unless that has a number or a name.
_LONG_COURTESY = (
    r"(?:thanks|thank you)(?: (?:so|very) much)?(?= for|\W*\Z|[.!])|(?:i |we )?hope (?:th|you|it)\w*"
    r"|good luck|wishing you|(?:i'm )?sorry to hear|enjoy(?= the| your|!)|(?:please |just )?let (?:me|us) know"
    r"|is there anything else|(?:please )?(?:feel free|don't hesitate) to (?:ask|reach out|contact|get in touch)"
)
_COURTESY = (rf"\b(?:{_LONG_COURTESY})(?:(?-i:[a-z' ]|I\b){{0,60}}(?=[.!?]|\Z))?", rf"\b(?:{_SHORT_COURTESY})\b")

_NOT = r"(?: not|n't|not)(?: \w+ly| seem to| appear to)?"
_INFORMATION = r"(?:\w+ ){0,2}(?:information|details?|mention)"
_ADMISSION = re.compile(
    "|".join(
        rf"\b(?:{form})\b"
        for form in (
            rf"(?:{_SOURCE}|it) (?:do|does|did){_NOT} (?:say|state|mention|specify)",
            rf"(?:do|does|did){_NOT} (?:have|give|provide|contain|include) {_INFORMATION}",
            rf"{_DOCUMENT} (?:do|does|did){_NOT} (?:give|provide|contain|include|cover|list|tell|address|show)",
            rf"{_DOCUMENT} (?:has|have|gives?|makes?|contains?|lists?) no|says? nothing|silent (?:on|about)",
            rf"(?:i|we) (?:do|can?|could){_NOT} (?:know|find|tell|say|answer|see|determine)|no {_INFORMATION}",
            r"(?:unable|not able) to (?:answer|find|tell|say|determine)|(?:i'm|i am) not sure",
            rf"(?:is|are|'s){_NOT} (?:stated|mentioned|specified|(?:\w+ )?(?:in|by|of|something) {_DOCUMENT})",
        )
    ),
    re.I,
)
# An admission takes its clause with it. What stands beside that, such as a guess, is still a claim.
_CLAUSE_BREAK = re.compile(
    r"([;:—\n]|[,.!?] |\b(?:but|however|(?:al)?though|so|only|because|and(?= the| it| i\b))\b)", re.I
)
_CITATIONS, _COURTESIES = (re.compile("|".join(forms), re.I) for forms in (_CITATION, _COURTESY))


def claim_of(text: str) -> str:
    """The text with a line break in the place of each phrase that claims nothing."""
    clauses = _CLAUSE_BREAK.split(text.replace("’", "'").strip())
    claim = "".join("\n" if _ADMISSION.search(clause) else clause for clause in clauses)
    return _COURTESIES.sub("\n", _CITATIONS.sub("\n", claim))


def claims_nothing(reply: str) -> bool:
    """Whether it has no word, apart from any thinking and courtesies. To say that one doesn't know is an answer."""
    return not any(map(str.isalnum, _COURTESIES.sub("", after_thinking(reply).replace("’", "'"))))
