"""Put a streamed choice together again."""

from conftuner_trl.models.dialects import Json


def add_delta(whole: Json, choice: Json) -> None:
    """Add one chunk of a choice to the choice so far."""
    message, delta = whole["message"], choice.get("delta") or {}
    whole.setdefault("logprobs", {"content": []})["content"] += (choice.get("logprobs") or {}).get("content") or []
    for key in ("content", "refusal", "reasoning_content", "reasoning"):
        message[key] = message.get(key, "") + (delta.get(key) or "")
    for part in delta.get("tool_calls") or ():
        calls = message.setdefault("tool_calls", [])
        index = part.get("index", len(calls))  # some APIs send each call whole, with no index
        calls += ({"function": {"name": "", "arguments": ""}} for _ in range(index + 1 - len(calls)))
        for key in ("name", "arguments"):
            calls[index]["function"][key] += (part.get("function") or {}).get(key) or ""
