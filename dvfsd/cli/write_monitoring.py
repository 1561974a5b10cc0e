"""`dvfsd write-monitoring`."""

from pathlib import Path
from typing import Annotated

import typer

from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import replace_file, shipped
from dvfsd.base.text import printable


def write_monitoring(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write. It is created.")],
    force: Annotated[bool, typer.Option("--force", help="Replace files that differ.")] = False,
) -> None:
    """Write out the Prometheus scrape job, rules and alerts, and the Grafana dashboard."""
    files = {directory / file.name: file.read_bytes() for file in sorted(shipped("monitoring").iterdir())}
    try:
        # A site's own prometheus.yml and rules.yml have these same names.
        differing = [path.name for path in files if path.exists() and path.read_bytes() != files[path]]
        if differing and not force:
            raise DvfsdError(
                f"{directory} holds another {', '.join(differing)}, so nothing was written. "
                "Name a new directory, or replace them with --force."
            )
        directory.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            print(printable(f"Wrote {replace_file(path, content)}."))
    except OSError as error:
        raise DvfsdError(
            f"cannot write in {directory}: {error.strerror}. Name a directory that you can write."
        ) from error
