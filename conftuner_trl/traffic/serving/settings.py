"""The server's address and limits."""

import ipaddress
import os
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.roles import URL

KEY_VARIABLE = "CONFTUNER_API_KEY"
# A proxy must let through what its writer would take, such as images, and it holds requests for as long as that takes.
_IN_FRONT_OF_A_WRITER = {
    "max_body_bytes": 2**26,
    "max_upload_seconds": 60,
    "max_queue": 4096,
    "max_prompt_tokens": 8192,
}


def own_key() -> str:
    """The key that callers must send, if there is one."""
    return os.environ.get(KEY_VARIABLE, "").strip()


def _flag(default: Any, described: str) -> Any:
    return field(default=default, metadata={"help": described})


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@dataclass(frozen=True)
class ServerSettings:
    """The server's address and limits. Each field is a flag of `conftuner serve`."""

    host: str = _flag("127.0.0.1", "the address to listen on")
    port: int = _flag(8000, "the port to listen on")
    max_body_bytes: int = _flag(2**20, "a larger request gets 413")
    max_prompt_tokens: int = _flag(4096, "a longer conversation gets 400")
    max_queue: int = _flag(256, "with this many requests in progress, another gets 429")
    batch_size: int = _flag(32, "the most replies that the embedded model writes at once")
    max_upload_seconds: int = _flag(10, "a request that takes longer to arrive gets 408")
    writer_url: str = _flag("", "an OpenAI-compatible API that writes the replies")
    writer_key_env: str = _flag("", "the variable with its key; by default, each caller's own")
    max_rating_seconds: int = _flag(30, "a writer's reply that would wait longer goes on unrated")
    trusted_network: bool = _flag(False, f"serve anyone who can connect, with no {KEY_VARIABLE}")

    @classmethod
    def of(cls, **given: Any) -> "ServerSettings":
        """The settings that are given, and the defaults for that kind of server."""
        given = {name: value for name, value in given.items() if value is not None}
        defaults: dict[str, Any] = _IN_FRONT_OF_A_WRITER if given.get("writer_url") else {}
        return cls(**defaults | given)

    def writer_key(self) -> str:
        """The key that `writer_key_env` names, if it names one."""
        key = os.environ.get(self.writer_key_env, "").strip() if self.writer_key_env else ""
        if self.writer_key_env and not (key and key.isascii() and key.isprintable()):
            raise ConfTunerError("--writer_key_env takes the name of an environment variable that is set to the key.")
        return key

    def check_access(self) -> None:
        """Refuse to let just anyone read the ratings, write labels or spend the writer's key."""
        if own_key() or self.trusted_network:
            return
        fix = f"Set {KEY_VARIABLE} to a key that callers must send, or add --trusted_network."
        if self.writer_key_env:
            raise ConfTunerError(f"Anyone who can connect would spend the writer's key. {fix}")
        if not _is_loopback(self.host):
            raise ConfTunerError(f"Anyone who can reach {self.host or 'this machine'} could use the server. {fix}")

    def __post_init__(self) -> None:
        for option in fields(self):
            if option.type is int and getattr(self, option.name) < 1:
                raise ConfTunerError(f"{option.name} is {getattr(self, option.name)}. It must be 1 or more.")
        if self.port >= 2**16:
            raise ConfTunerError(f"port is {self.port}. It must be below {2**16}.")
        if self.writer_url and not URL.fullmatch(self.writer_url):
            raise ConfTunerError("--writer_url must look like https://host/v1, with no password or query.")
        if self.writer_key_env and not self.writer_url:
            raise ConfTunerError("--writer_key_env goes with --writer_url.")
        self.writer_key()
