"""The server's address and limits."""

from dataclasses import dataclass, field, fields

from conftuner_trl.errors import ConfTunerError

KEY_VARIABLE = "CONFTUNER_API_KEY"


@dataclass(frozen=True)
class ServerSettings:
    """Each is a flag of `conftuner serve`."""

    host: str = field(default="127.0.0.1", metadata={"help": "the address to listen on"})
    port: int = field(default=8000, metadata={"help": "the port to listen on"})
    max_body_bytes: int = field(default=2**20, metadata={"help": "a larger request gets 413"})
    max_prompt_tokens: int = field(default=4096, metadata={"help": "a longer conversation gets 400"})
    max_queue: int = field(default=256, metadata={"help": "with this many requests in progress, another gets 429"})
    batch_size: int = field(default=32, metadata={"help": "the most replies that the embedded model writes at once"})
    max_upload_seconds: int = field(default=10, metadata={"help": "a request that takes longer to arrive gets 408"})

    def __post_init__(self) -> None:
        for option in fields(self):
            if option.type is int and getattr(self, option.name) < 1:
                raise ConfTunerError(f"{option.name} is {getattr(self, option.name)}. It must be 1 or more.")
        if self.port >= 2**16:
            raise ConfTunerError(f"port is {self.port}. It must be below {2**16}.")
