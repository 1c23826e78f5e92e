"""A model behind an OpenAI-compatible endpoint."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import openai
from openai.types.chat import ChatCompletion

from conftuner_trl.data.conversations import as_sent, read_messages
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.api import Api, is_openai
from conftuner_trl.models.cache import cached
from conftuner_trl.models.chat import Completion, Role, Sampling
from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.records import TRANSIENT, Message, counted
from conftuner_trl.storage import fingerprint, well_formed, write_text

logger = logging.getLogger(__name__)
# After this many errors in a row for each worker, the requests still waiting are recorded as failed, unsent.
_PATIENCE = 4
# How often one call goes through its requests, to get replies that are all of one version of the model.
_PASSES = 3
_ERRORS = ("rejected", *TRANSIENT)


class Endpoint:
    """Sends requests concurrently, caches the replies, and records a failed call as that row's `failure`.

    Every reply that it returns is of one version of the model, by the exact name that the endpoint gives with each.
    The cache notes the version that answered last, and another's replies are asked for again.
    """

    def __init__(self, role: Role, cache_dir: Path | None, concurrency: int, retries: int, timeout: float) -> None:
        self.role, self.cache_dir, self.concurrency = role, cache_dir, concurrency
        variable = role.key_env or ("OPENAI_API_KEY" if is_openai(str(role.url)) else None)
        self._key = os.environ.get(variable, "").strip() if variable else ""
        if variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise ConfTunerError(
                f"The {role.name} model at {role.url} needs a key. Set the environment variable that "
                f"{role.name}_key_env names{'' if role.key_env else ', or OPENAI_API_KEY'}."
            )
        self.api = Api(str(role.url), self._key, timeout, retries)
        self._refused_options: set[str] = set()
        self._errors: list[str] = []
        self._last_error = ""
        self._settings = ["endpoint", role.url, role.model]
        self._version_note = cache_dir / "versions" / fingerprint(self._settings) if cache_dir else None
        self._latest_version: str | None = None
        self._returned_version: str | None = None

    def chat(
        self,
        conversations: Sequence[Sequence[Message]],
        max_new_tokens: int,
        desc: str | None = None,
        sampling: Sampling | None = None,
    ) -> list[Completion]:
        """See `Writer.chat`."""
        draws: list[dict[str, Any]] = [{"temperature": 0}]
        if sampling:
            first = sampling.seed * sampling.count
            draws = [{"temperature": sampling.temperature, "seed": first + i} for i in range(sampling.count)]
        options = {"max_completion_tokens": max_new_tokens} | self.role.options
        requests = [
            {"messages": list(map(as_sent, messages))} | tools_field(messages) | draw | options
            for messages in conversations
            for draw in draws
        ]
        self._errors = []
        results = self._of_one_version(requests, desc)
        completions = [
            Completion(result["text"], result["failure"], tool_calls=result.get("tool_calls")) for result in results
        ]
        if failures := Counter(completion.failure for completion in completions if completion.failure):
            cause = f" The last error was: {self._last_error}" if set(failures) & set(_ERRORS) else ""
            logger.warning(f"Failed, of {len(completions)} requests to {self.role.url}: {counted(failures)}.{cause}")
        return completions

    def _of_one_version(self, requests: list[dict[str, Any]], desc: str | None) -> list[Any]:
        """A result for each request, from the cache or the endpoint, and none from an outdated version."""
        if self._version_note and self._version_note.exists():
            self._latest_version = self._version_note.read_text(encoding="utf-8")
        for _ in range(_PASSES):
            results = cached(self.cache_dir, self._settings, requests, self._send_all, desc, _lasting, self._is_latest)
            versions = {result["model"] for result in results if result.get("model")}
            if versions and not self._latest_version:  # a cache from an earlier release has no note
                self._note_version(max(versions))
            if all(map(self._is_latest, results)):
                break
        else:
            raise ConfTunerError(
                f"{self.role.url} answers for {self.role.model} with {' and '.join(sorted(versions))} by turns. Set "
                f"{self.role.name}_model to the name of one version."
            )
        earlier, self._returned_version = self._returned_version, next(iter(versions), self._returned_version)
        if earlier not in (None, self._returned_version):
            raise ConfTunerError(
                f"{self.role.model} at {self.role.url} is now {self._returned_version}, and this job has used replies "
                f"of {earlier}. Run the same command again, which asks for those anew."
            )
        return results

    def _is_latest(self, result: dict[str, Any]) -> bool:
        """Whether a result is from the model's latest version. One that names no version, such as a failure, counts."""
        return not (result.get("model") and self._latest_version) or result["model"] == self._latest_version

    def _note_version(self, version: str) -> None:
        self._latest_version = version
        if self._version_note:
            write_text(self._version_note, version)

    def concurrently(self, send: Callable[[Any], Any], requests: Sequence[Any]) -> Generator[tuple[int, Any]]:
        """Each request's index and what `send` gives for it, as they come. Closing this cancels the rest."""
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            futures = {pool.submit(send, request): i for i, request in enumerate(requests)}
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        finally:
            pool.shutdown(cancel_futures=True)

    def _send_all(self, requests: list[dict[str, Any]]) -> Iterator[tuple[int, Any]]:
        with closing(self.concurrently(self._send, requests)) as replies:
            for index, (completion, version) in replies:
                if version and version != self._latest_version:
                    self._note_version(version)
                yield index, asdict(completion) | {"model": version}

    def _send(self, request: dict[str, Any]) -> tuple[Completion, str | None]:
        """The reply, and the exact name that the endpoint gives for the model that wrote it."""
        if len(errors := self._errors) >= _PATIENCE * self.concurrency:
            return Completion(None, errors[-1]), None
        body = {key: value for key, value in request.items() if value is not None and key not in self._refused_options}
        try:
            reply = self.api.post("/chat/completions", {"model": self.role.model} | body, ChatCompletion)
        except (openai.APIError, ValueError) as error:  # a ValueError is a body that isn't JSON
            if getattr(error, "param", None) == "temperature" and "temperature" in body:
                self._refused_options.add("temperature")  # reasoning models accept only their own
                return self._send(request)
            if (failure := self._classify(error)) in _ERRORS:
                self._errors.append(failure)
            return Completion(None, failure), None
        self._errors = []
        return self._read(reply), getattr(reply, "model", None)

    def _classify(self, error: Exception) -> str:
        self._last_error = self.without_key(str(error))[:300]
        status, name = getattr(error, "status_code", 500), self.role.name
        if getattr(error, "code", None) in ("content_filter", "content_policy_violation"):
            return "refusal"
        if getattr(error, "code", None) == "insufficient_quota":  # its status is a rate limit's, but waiting won't help
            raise ConfTunerError(
                f"The account for {self.role.url} has run out of quota. Add credit, and run the same command again."
            ) from None
        if status in (401, 403):  # the server's own message may quote part of the key
            raise ConfTunerError(
                f"{self.role.url} refused access ({status}). Set {name}_key_env to the name of an environment "
                "variable that holds a key for it."
            ) from None
        if status in (404, 405):
            raise ConfTunerError(
                f"{self.role.url} doesn't serve {self.role.model} ({status}). Check {name}_model, and that {name}_url "
                "is the API's base, which usually ends in /v1."
            ) from None
        return "rate_limit" if status == 429 else "outage" if status >= 500 or status in (408, 409) else "rejected"

    def _read(self, reply: Any) -> Completion:
        choices = getattr(reply, "choices", None)
        if not choices or not choices[0].message:
            self._last_error = "the reply was not a chat completion"
            return Completion(None, "outage")
        message, ending = choices[0].message, choices[0].finish_reason
        text = self.without_key(well_formed(message.content)) if isinstance(message.content, str) else ""
        calls = self._calls(message)
        text = with_calls(text, calls)
        if message.refusal or ending == "content_filter":
            return Completion(None, "refusal")
        if ending in ("abort", "error") or not (text.strip() or ending == "length"):
            self._last_error = f"the reply was empty or aborted (finish_reason {ending})"
            return Completion(None, "outage")
        return Completion(text or None, "cut_off" if ending == "length" else None, tool_calls=calls or None)

    def _calls(self, message: Any) -> list[dict[str, Any]]:
        with suppress(ConfTunerError):  # a call without a name leaves the reply empty
            turn = message.model_dump(include={"tool_calls", "function_call"}, warnings=False) | {
                "role": "assistant",
                "content": "",
            }
            return read_messages([turn])[0].get("tool_calls", [])
        return []

    def without_key(self, text: str) -> str:
        """The text with any copy of the API key blanked out."""
        # Local servers often take a placeholder such as "EMPTY", which may be a word of the reply.
        return text.replace(self._key, "[key]") if len(self._key) > 8 else text


def _lasting(result: dict[str, Any]) -> bool:
    return result["failure"] not in _ERRORS


def tools_field(messages: Sequence[Message]) -> dict[str, Any]:
    """The field of a request that offers the conversation's tools, if it has any."""
    return {"tools": tools} if (tools := getattr(messages, "tools", None)) else {}
