"""Progress display: a bar on a terminal, or an occasional line in a log file."""

import io
import sys
from typing import Any

from tqdm import tqdm

from lightning_diffusion.distributed.placement import is_first_process
from lightning_diffusion.heartbeat import report_progress


class _Lines(io.TextIOBase):
    """A stream that prints each redraw of a bar as a separate line."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


class _Bar(tqdm):
    def update(self, n: float | None = 1) -> bool | None:
        report_progress()
        return super().update(n)


def progress_bar(title: str | None, total: int | None, **options: Any) -> Any:
    """Returns a tqdm bar that only rank 0 displays. Short jobs, and jobs without a `title`, show nothing."""
    if sys.stderr.isatty():
        style: dict[str, Any] = {"dynamic_ncols": True, "delay": 1}
    else:
        layout = "{desc}: {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"
        if total is None:
            layout = "{desc}: {n_fmt} [{elapsed}{postfix}]"
        style = {"file": _Lines(), "mininterval": 15, "maxinterval": 60, "delay": 5, "bar_format": layout}
    return _Bar(desc=title, total=total, disable=title is None or not is_first_process(), **{**style, **options})
