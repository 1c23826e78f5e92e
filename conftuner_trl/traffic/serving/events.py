"""Server-sent events: split a stream into them, and read or change the JSON that one holds."""

import json
import re
from contextlib import suppress

from conftuner_trl.traffic.serving.dialects import Json

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_LONGEST_END = 4


class EventSplitter:
    """Splits a stream of bytes into server-sent events, in linear time however many parts an event comes in."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def add(self, part: bytes) -> list[bytes]:
        """The events that this part of the stream completes."""
        searched, start, events = max(0, len(self.unfinished) - _LONGEST_END), 0, []
        self.unfinished += part
        for end in [found.end() for found in _EVENT_END.finditer(self.unfinished, searched)]:
            events.append(bytes(self.unfinished[start:end]))
            start = end
        del self.unfinished[:start]
        return events


def json_object(content: bytes) -> Json | None:
    """The object that the bytes spell, if they spell one."""
    with suppress(ValueError, RecursionError):
        return value if isinstance(value := json.loads(content), dict) else None
    return None


def data_of(event: bytes) -> bytes:
    """What the event's `data` lines hold."""
    return b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")).strip()


def with_data(event: bytes, value: Json) -> bytes:
    """The event with that value as its data. An empty `event` gives a new one."""
    others = [line for line in event.splitlines() if line and not line.startswith(b"data:")]
    return b"\n".join([*others, b"data: " + json.dumps(value).encode(), b"\n"])
