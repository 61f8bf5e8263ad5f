"""From text to token files, and from token files to batches."""

ERROR_SUMMARY_CHARACTERS = 200


class UserError(ValueError):
    """An error that the user can fix. Its message names the cause and the fix, in one line."""


def summarize_error(error: BaseException) -> str:
    """Return the start of a library's error message, on one line, or else its class name."""
    message = " ".join(str(error).split())
    return message[:ERROR_SUMMARY_CHARACTERS] or type(error).__name__
