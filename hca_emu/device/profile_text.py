"""Write profiles as TOML."""

import json
from collections.abc import Iterable, Mapping

from .profile import FORMAT

_HEXADECIMAL = {"vendor_id", "hw_ver", "max_msg_sz", "max_mr_size", "page_size_cap"}


def to_toml(settings: Mapping[str, object], notes: Iterable[str] = ()) -> str:
    lines = [f"# {note}" for note in notes] + [f"format = {FORMAT}"]
    for key, value in settings.items():
        lines.append(f"{key} = {f'{value:#x}' if key in _HEXADECIMAL else json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines) + "\n"
