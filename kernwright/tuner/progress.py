"""The progress bar. It shows only where standard error is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

#: Is told the share that is done, and a few words on the state.
Progress = Callable[[float, str], None]


def no_progress(share: float, state: str) -> None:
    pass


@contextlib.contextmanager
def progress_bar(title: str, wanted: bool = True) -> Iterator[Progress]:
    if not wanted or sys.stderr is None or not sys.stderr.isatty():
        yield no_progress
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[state]}"),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=1, state="")
        yield lambda share, state: bar.update(task, completed=min(share, 0.999), state=state)
