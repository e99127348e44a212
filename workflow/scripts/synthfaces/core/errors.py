"""The errors that users see without a traceback, and helpers for their messages."""


class StudyError(Exception):
    """An error in a study's config, data or training that the user can correct."""


class UnusableImageError(Exception):
    """An image cannot be stored in a face set. The message becomes its rejection reason."""


def format_count(count: float, singular: str, plural: str = "") -> str:
    """Format `count` with its noun. `plural` defaults to `singular` with an "s"."""
    return f"{count:,.0f} {singular if round(count) == 1 else plural or singular + 's'}"
