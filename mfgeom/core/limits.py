"""Sizes past which input is refused at once. Each lies well above what a study needs."""

from mfgeom.core.errors import MfgeomError

MAX_FILE_BYTES = 1_000_000_000
MAX_ROWS = 2_000_000
MAX_TEXT_CHARACTERS = 2_000_000
MAX_CONCEPTS = 1_000
MAX_DRAWS = 100_000
MAX_PERMUTATIONS = 1_000_000


def require_within(what: str, count: int, limit: int, fix: str) -> None:
    if count > limit:
        raise MfgeomError(f"{count:,} {what} is over the limit of {limit:,}. {fix}")


def require_count(what: str, count: int, limit: int) -> None:
    """Check a number of draws or permutations."""
    if count < 1:
        raise MfgeomError(f"The number of {what} must be at least 1, not {count}.")
    require_within(what, count, limit, "Ask for fewer.")
