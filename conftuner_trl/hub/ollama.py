"""Write a folder for `ollama create`: the merged model, and a Modelfile with its prompt and greedy decoding."""

import json
import logging
import shlex
import tempfile
from pathlib import Path

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.gguf import check_converters, convert, fill_for_converter
from conftuner_trl.hub.reloading import open_trained
from conftuner_trl.outputs import new_folder
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.storage import write_text

logger = logging.getLogger(__name__)
_MARK = "\U0010fffa"
# Ollama's own defaults sample, and penalise a digit of the confidence that the reply has used already.
_GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1}


def export_ollama(model: str, output: Path, llama_cpp: Path | None, base_model: str | None = None) -> str:
    """Write the folder, with the weights in 16-bit GGUF by the converter in `llama_cpp`. Returns Ollama's commands."""
    source, spec = open_trained(model, base_model)
    if not spec.states_confidence:
        raise ConfTunerError(
            "This adapter rates a reply only once it is given the cue, which Ollama can't do. Use `conftuner serve`."
        )
    if not llama_cpp:
        raise ConfTunerError(
            "Give a clone of https://github.com/ggml-org/llama.cpp as --llama_cpp, for its converter. Ollama's own "
            "knows few architectures, and can split a prompt into other tokens than the model was trained on."
        )
    check_converters(llama_cpp)
    encoder = ChatEncoder.for_prompt(source.tokenizer(), spec.prompt)
    parameters = _GREEDY | {"stop": f'"{encoder.tokenizer.eos_token}"'}
    lines = ["FROM ./model.gguf", f'TEMPLATE """{go_template(encoder, spec.prompt)}"""']
    lines += [f"PARAMETER {key} {value}" for key, value in parameters.items()]
    with new_folder(output) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        whole = fill_for_converter(source, spec, Path(scratch, "model"), merge=True)
        convert(llama_cpp / "convert_hf_to_gguf.py", folder / "model.gguf", "f16", whole)
        write_text(folder / "Modelfile", "\n".join(lines) + "\n")
    return f"ollama create tuned --file {shlex.quote(str(output / 'Modelfile'))}\n  ollama run tuned"


def go_template(encoder: ChatEncoder, prompt: Prompt) -> str:
    """The chat template with the prompt's opening messages, in Go's syntax, from the text that it puts around turns."""

    def around(*roles: str) -> list[str]:
        messages = prompt.messages({"messages": [{"role": role, "content": _MARK} for role in roles]})
        text, tokenizer = encoder.render(encoder.fitted(messages)), encoder.tokenizer
        # Ollama adds the first token itself, if the tokenizer does.
        adds_first = tokenizer.bos_token and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        return (text.removeprefix(tokenizer.bos_token) if adds_first else text).split(_MARK)

    (start, to_answer), (before_system, after_system, _) = around("user"), around("system", "user")
    _, after_user, after_reply, _ = around("user", "assistant", "user")
    if around("system", "user", "assistant", "user") != [
        before_system,
        after_system,
        after_user,
        after_reply,
        to_answer,
    ]:
        logger.warning(
            "In a chat of several turns Ollama will get the system message first, unlike the model's template."
        )
    return (
        f"{{{{ if .System }}}}{_text(before_system)}{{{{ .System }}}}{_text(after_system)}"
        f"{{{{ else }}}}{_text(start)}{{{{ end }}}}"
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if $last }}}}{_text(to_answer)}{{{{ else }}}}{_text(after_user)}{{{{ end }}}}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{_text(after_reply)}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )


def _text(text: str) -> str:
    """An action that prints the text. As a quoted string, nothing in it can end the template or be run as one."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
