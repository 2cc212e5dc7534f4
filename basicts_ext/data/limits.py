"""Input size limits, checked before the memory is allocated."""

from collections.abc import Iterable

from basicts_ext.errors import UserError

MAX_CELLS = 1_000_000_000  # steps x sensors x channels; a year of 8,600 sensors at 5 minutes has 904 million
MAX_STEPS = 20_000_000
MAX_UNPACKED_BYTES = 8 * 2**30
# A mistyped year or a wrong column produces a mostly missing series well below the limits above.
MAX_SPARSITY = 100  # steps per distinct timestamp, and cells per reading
SPARSITY_EXEMPT_STEPS, SPARSITY_EXEMPT_CELLS = 10_000, 50_000_000  # MAX_SPARSITY applies only above these sizes


def check_series_size(step_count: int, values_per_step: int, hint: str = "") -> None:
    """Raise UserError if the series exceeds MAX_STEPS or MAX_CELLS. `hint` replaces the default advice."""
    if step_count > MAX_STEPS or step_count * values_per_step > MAX_CELLS:
        raise UserError(
            f"{step_count:,} steps of {values_per_step:,} values each exceed the limit of {MAX_STEPS:,} steps and "
            f"{MAX_CELLS:,} values. {hint or 'Use a shorter period, fewer sensors or a longer step.'}"
        )


def check_unpacked_size(byte_count: int) -> None:
    if byte_count > MAX_UNPACKED_BYTES:
        raise UserError(f"The unpacked size exceeds the limit of {MAX_UNPACKED_BYTES / 2**30:g} GiB.")


def format_truncated_list(items: Iterable[object], max_items: int = 6) -> str:
    """Quote and join the first `max_items` of `items`, and count the rest."""
    texts = [str(item) for item in items]
    joined = ", ".join(f"'{text[:60]}'" for text in texts[:max_items])
    return joined if len(texts) <= max_items else f"{joined} and {len(texts) - max_items} more"
