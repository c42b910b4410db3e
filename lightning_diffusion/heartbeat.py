"""A progress counter, so that the watchdog does not mistake a long loop with an unchanging stack for a hang."""

_beats = 0


def report_progress() -> None:
    global _beats
    _beats += 1


def progress_reported() -> int:
    """Returns how often `report_progress` has been called in this process."""
    return _beats
