"""The core and the reader of logs both read OpenAI's messages, and must agree on them."""

from itertools import product

import pytest

from conftuner_trl.data.messages import openai_turns
from conftuner_trl.traffic.logs.chat_forms import to_chat

CONTENTS = [None, "", " Yes.\n", '{"a": 1}', [{"type": "text", "text": text} for text in ("", "One ", "two")]]
CALLS = [{"type": "function", "function": {"name": "find", "arguments": given}} for given in ('{"a": 1}', "{", "", {})]
EXTRAS = [{}, {"name": "Ada", "tool_call_id": "c"}, {"refusal": None}, {"tool_calls": [*CALLS, CALLS[0] | {"id": "c"}]}]


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_both_readers_give_the_same_turns(role):
    messages = [{"role": role, "content": content} | extra for content, extra in product(CONTENTS, EXTRAS)]
    assert openai_turns(messages) == to_chat(messages).turns


@pytest.mark.parametrize("extra", [{"refusal": "No."}, {"reasoning_content": "Hm."}, {"content": [{"type": "image"}]}])
def test_the_core_leaves_a_message_with_anything_more(extra):
    assert openai_turns([{"role": "assistant", "content": "Yes."} | extra]) is None
