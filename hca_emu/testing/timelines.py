"""The pages that --hca-timeline asks for."""

import re
import zlib
from pathlib import Path

import pytest

_NAME_CHARS = 120


def page_path(item: pytest.Item) -> Path | None:
    """None without the option. Tests whose names differ only in punctuation get a page each."""
    if item.config.option.hca_timeline is None:
        return None
    directory: Path = item.config.invocation_params.dir / item.config.option.hca_timeline
    name = re.sub(r"[^\w.-]+", "-", f"{item.path.stem}-{item.name}", flags=re.ASCII).strip("-.")[:_NAME_CHARS]
    return directory / f"{name}-{zlib.crc32(item.nodeid.encode(errors='replace')):08x}.html"
