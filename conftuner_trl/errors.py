"""The one error type that commands print as a single line, and checks that many of them share."""


class ConfTunerError(ValueError):
    """Something the user can put right. The message names the cause and the fix."""


def check_fraction(name: str, value: float | None) -> None:
    """Refuse a setting that is given and lies outside 0 to 1."""
    if value is not None and not 0 <= value <= 1:
        raise ConfTunerError(f"{name} is {value:g}. Give a fraction between 0 and 1, such as 0.4 for 40%.")


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch reports a lack of main memory as a plain `RuntimeError`."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("allocate memory", "out of memory"))
