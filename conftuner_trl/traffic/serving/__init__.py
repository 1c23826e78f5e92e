"""`conftuner serve`: OpenAI's chat completions, with a rating on each choice. It needs the `serve` extra."""
