"""Built-in requests for JSON and for tool calls, which teach a model to add no confidence line to those."""

import random
from typing import Any

from conftuner_trl.records import Record

_CITIES = ("Oslo", "Lagos", "Quito", "Hanoi", "Porto", "Perth", "Leeds", "Izmir", "Tulsa", "Graz")
_NAMES = ("Amara", "Jonas", "Mei", "Pavel", "Ines", "Tariq", "Noor", "Felix")
# Each tool's description, the types of its arguments, and a request that calls for it.
_TOOLS = {
    "get_forecast": ("The weather in a city.", {"city": "string"}, "Will it rain in {city}?"),
    "set_timer": ("Start a timer.", {"minutes": "integer"}, "Set a timer for {number} minutes."),
    "find_order": ("Look up an order.", {"order_id": "integer"}, "Where is my order {number}?"),
    "send_text": ("Text a contact.", {"to": "string", "text": "string"}, "Tell {name} that I am in {city}."),
}
_FOR_JSON = (
    "{name} is {number} and lives in {city}. Give the name, the age and the city.",
    "List two things to see in {city}.",
    "Is this review positive or negative? The hotel in {city} was noisy.",
    "Make up a contact card for {name}, with a name and a job.",
    "Is {number} even?",
)
_JSON_ONLY = ("Reply with JSON only.", "Respond in valid JSON, with no other text.", "Output nothing but JSON.")


def data_requests(count: int) -> list[Record]:
    """That many conversations, of which a third offer a tool. Nothing says what a right reply is."""
    return [_request(number) for number in range(count)]


def _request(number: int) -> Record:
    draw = random.Random(number)
    values = {"city": draw.choice(_CITIES), "name": draw.choice(_NAMES), "number": draw.randint(18, 90)}
    record: Record = {"id": f"request-{number}", "row_opening": []}
    if number % 3 == 0:
        name = draw.choice(list(_TOOLS))
        return record | {"question": _TOOLS[name][2].format(**values), "tools": [_definition(name)]}
    asked, rule = draw.choice(_FOR_JSON).format(**values), draw.choice(_JSON_ONLY)
    if number % 3 == 1:
        return record | {"question": f"{asked} {rule}"}
    return record | {"question": asked, "row_opening": [{"role": "system", "content": rule}]}


def _definition(name: str) -> dict[str, Any]:
    description, types, _ = _TOOLS[name]
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
