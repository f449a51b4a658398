"""The progress bar. It shows only where standard error is a terminal."""

import contextlib
import math
import sys
from collections.abc import Iterator

from kernwright.core.units import duration_text
from kernwright.tuner.session import Watcher


@contextlib.contextmanager
def progress_bar(title: str, wanted: bool = True) -> Iterator[Watcher | None]:
    if not wanted or sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[state]}"),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=1, state="")

        def watch(spent: float, trials: int, best: float) -> None:
            state = f"{trials} trials" + (f", best {duration_text(best)}" if best < math.inf else "")
            bar.update(task, completed=min(spent, 0.999), state=state)

        yield watch
