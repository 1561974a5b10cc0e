"""Standard output, which may be closed, a full disk, or a pipe that nobody reads any more.

typer handles only a closed pipe, and would end the others with a traceback.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _StandardOutput(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Whatever is still buffered, or printed on the way out, must not fail a second time.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if isinstance(error, BrokenPipeError):  # The reader has had enough, as `head` does.
                sys.exit(1)
            sys.exit(f"dvfsd: cannot write to standard output: {error.strerror}.")


@contextmanager
def standard_output() -> Iterator[None]:
    """Print in UTF-8, as JSON must be in any locale, and end the command in one line if printing fails."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Whoever closed it wants nothing printed there.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_WRONLY), "w", errors="replace"))
    # A stream that has been replaced, as by the loop above or by a caller that captures it, is left alone.
    if (original := sys.__stdout__) is None or sys.stdout is not original:
        yield
        return
    sys.stdout = io.TextIOWrapper(
        io.BufferedWriter(_StandardOutput(original.fileno(), "w", closefd=False)),
        encoding="utf-8",
        errors="backslashreplace",
        line_buffering=original.line_buffering or original.write_through,
    )
    try:
        yield
    finally:
        sys.stdout.flush()
