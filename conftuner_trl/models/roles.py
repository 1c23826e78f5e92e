"""The other models that a job may call on, each either local or behind an endpoint."""

import re
from dataclasses import dataclass
from pathlib import Path

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.chat import Role, Writer
from conftuner_trl.options import nested, option
from conftuner_trl.storage import default_cache_dir

ROLES = ("answerer", "judge", "strong")
URL = re.compile(r"https?://(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d{1,5})?(?:/[^\s?#]*)?")
_LOCAL_OPTIONS = ("model_revision", "dtype", "load_in_4bit", "load_in_8bit", "chat_template_kwargs")


@dataclass
class Roles:
    """The answerer, judge and strong model. One with a URL is an endpoint, and any other is a folder or a Hub id."""

    answerer_model: str | None = option(None, "Answers the questions in the base model's place.")
    answerer_url: str | None = option(None, "The answerer's endpoint, such as http://localhost:8000/v1.")
    answerer_key_env: str | None = option(None, "The environment variable that holds that endpoint's key.")
    answerer_options: str | None = option(None, "A mapping: fields of each request, or how to load a local model.")
    judge_model: str | None = option(None, "Grades answers, and rates implicit confidence.")
    judge_url: str | None = option(None, "The judge's endpoint.")
    judge_key_env: str | None = option(None, "The environment variable that holds that endpoint's key.")
    judge_options: str | None = option(None, "A mapping: fields of each request, or how to load a local model.")
    strong_model: str | None = option(None, "The cascade's stronger model, and the writer of SaySelf's reflections.")
    strong_url: str | None = option(None, "The strong model's endpoint.")
    strong_key_env: str | None = option(None, "The environment variable that holds that endpoint's key.")
    strong_options: str | None = option(None, "A mapping: fields of each request, or how to load a local model.")
    endpoint_concurrency: int = option(8, "Requests in flight at once, for each endpoint and process.")
    endpoint_retries: int = option(4, "Further tries after a rate limit or an outage.")
    endpoint_timeout: float = option(120.0, "Seconds to wait for a reply.")
    generation_batch_size: int | None = option(None, "The most questions answered at once: 128, or what a card fits.")
    cache_dir: str | None = option(None, "Where answers are cached. By default, in the Hugging Face cache.")

    def __post_init__(self) -> None:
        for name in ("endpoint_concurrency", "endpoint_timeout", "generation_batch_size"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise ConfTunerError(f"{name} is {getattr(self, name)}. It must be above 0.")
        if self.endpoint_retries < 0:
            raise ConfTunerError(f"endpoint_retries is {self.endpoint_retries}. It must be 0 or more.")
        for name in ROLES:  # the messages don't repeat the values, which may be keys put in the wrong place
            url, variable = getattr(self, f"{name}_url"), getattr(self, f"{name}_key_env")
            if url and not URL.fullmatch(url):
                raise ConfTunerError(
                    f"{name}_url must look like https://host/v1, with no password or query. Name the environment "
                    f"variable that holds a key with {name}_key_env."
                )
            if variable and not variable.isidentifier():
                raise ConfTunerError(f"{name}_key_env takes the name of an environment variable, not the key itself.")
            if url and not getattr(self, f"{name}_model"):
                raise ConfTunerError(f"{name}_url is set, but not {name}_model. Name the model that it serves.")

    def cache(self) -> Path:
        """The folder of the answer cache."""
        return Path(self.cache_dir).expanduser() if self.cache_dir else default_cache_dir()

    def role(self, name: str) -> Role:
        """The settings of one of `ROLES`."""
        model, url, variable, options = (getattr(self, f"{name}_{k}") for k in ("model", "url", "key_env", "options"))
        if not model:
            raise ConfTunerError(
                f"This needs a {name} model. Set {name}_model to a local model, or with {name}_url to an endpoint's."
            )
        return Role(name, model, url, variable, nested(f"{name}_options", options or "{}", dict))

    def open(self, name: str, resident: bool = False) -> Writer:
        """The `Writer` for a role, checked now. Nothing is sent, and no weights are loaded, until a reply is needed.

        A local model frees its memory after each batch of calls, to leave room for training, unless `resident`.
        """
        role = self.role(name)
        if role.url:
            from conftuner_trl.models.endpoint import Endpoint

            return Endpoint(role, self.cache(), self.endpoint_concurrency, self.endpoint_retries, self.endpoint_timeout)

        from conftuner_trl.models.loading import ModelSource
        from conftuner_trl.models.local import LocalModel
        from conftuner_trl.prompting.encoding import ChatEncoder, end_of_turn

        if unknown := set(role.options) - set(_LOCAL_OPTIONS):
            raise ConfTunerError(f"{name}_options has {min(unknown)}. A local model takes {', '.join(_LOCAL_OPTIONS)}.")
        template_options = role.options.pop("chat_template_kwargs", None)
        source = ModelSource(role.model, **role.options)
        source.check_memory()
        tokenizer = source.tokenizer()
        tokenizer.eos_token = end_of_turn(tokenizer)
        encoder = ChatEncoder(tokenizer, template_options)
        return LocalModel(source, encoder, self.cache(), self.generation_batch_size, resident=resident)
