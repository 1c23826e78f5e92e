"""The one error type that commands print as a single line."""


class ConfTunerError(ValueError):
    """Something the user can put right. The message names the cause and the fix."""
