"""Reading the files that users bring: UTF-8 text of a limited size, or an error that says what the file is instead."""

import os
import re
from typing import Any, BinaryIO

from .refusals import InputError

Source = str | os.PathLike[str] | BinaryIO

_BINARY_FORMATS = {
    b"\x1f\x8b": "compressed with gzip: unpack it with zcat",
    b"\xfd7zXZ\0": "compressed with xz: unpack it with xzcat",
    b"BZh91AY": "compressed with bzip2: unpack it with bzcat",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it with zstdcat",
    b"PK\3\4": "a zip archive or an office document: take the text out of it",
    b"%PDF-": "a PDF document: take the text out of it",
    b"{\\rtf": "a rich text document: save it as plain text",
    b"LPKSHHRH": "a systemd journal: print it with journalctl --file",
}
_SAMPLE_BYTES = 1 << 16
_NOT_TEXT = "[\x01-\x06\x0e-\x1a\x1c-\x1f\ufffd]"

_MAX_TOML_BYTES = 1 << 20
_MAX_TOML_KEYS = 1000
_MAX_KEY_PARTS = 4
_MAX_WORD = 1000
# An unclosed string matches too, which keeps the search linear.
_TOML_STRING_OR_COMMENT = (
    r'(?s)"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\[^\n])*+"?'
    r"|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+"
)


def require_text(name: str, data: bytes, error: type[InputError] = InputError) -> None:
    """Refuse a binary file by its first bytes. A few stray ones pass, since consoles and crashes leave them in logs."""
    for signature, description in _BINARY_FORMATS.items():
        if data.startswith(signature):
            raise error(f"{name} is {description}")
    sample = data.lstrip(b"\0")[:_SAMPLE_BYTES].replace(b"\0", b"").decode(errors="replace")
    if data and (not sample or len(re.findall(_NOT_TEXT, sample)) > 2 + len(sample) // 10):
        raise error(f"{name} is not UTF-8 text, but a binary file")


def read_text(
    source: Source, max_bytes: int, error: type[InputError], *, errors: str = "strict", allow_nul: bool = False
) -> str:
    """The text of a file, given by path or open in binary mode."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            return read_text(file, max_bytes, error, errors=errors, allow_nul=allow_nul)
    name, data = str(getattr(source, "name", "the input")), source.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise error(f"{name} is larger than the {max_bytes >> 20} MiB that such a file may have")
    require_text(name, data, error)
    if not allow_nul and b"\0" in data:
        raise error(f"{name} is not UTF-8 text: it has NUL bytes. If it is UTF-16, save it again as UTF-8")
    try:
        return data.decode("utf-8-sig", errors)
    except UnicodeDecodeError as fault:
        line, byte = fault.object.count(b"\n", 0, fault.start) + 1, fault.object[fault.start]
        raise error(f"{name} is not UTF-8 text: line {line} has the byte {byte:#x}. Save it again as UTF-8") from None


def split_lines(text: str) -> list[str]:
    """Unlike str.splitlines, this numbers lines as an editor does."""
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def read_toml(path: str, expected_format: int, error: type[InputError] = InputError) -> dict[str, Any]:
    """A TOML file's table, less its `format` line, which must be the expected one."""
    import tomllib

    try:
        text = "\n".join(split_lines(read_text(path, _MAX_TOML_BYTES, error)))
    except OSError as fault:
        raise error(f"{path} cannot be read: {fault.strerror}") from None
    _check_toml_limits(path, text, error)
    try:
        table = tomllib.loads(text)
    except ValueError as fault:
        raise error(f"{path} cannot be read as TOML: {fault}{_name_lookalike(text)}") from None
    except RecursionError:
        raise error(f"{path} has brackets nested too deeply") from None
    version = table.pop("format", None)
    if type(version) is not int or version != expected_format:
        found = "has no format line" if version is None else f"has format {version!r}"
        quoted = " in quotes" if isinstance(version, str) else ""
        raise error(f"{path} {found}{quoted}; this version reads `format = {expected_format}`")
    return table


def _syntax_of(toml: str) -> str:
    return re.sub(_TOML_STRING_OR_COMMENT, lambda found: "\n" * found[0].count("\n"), toml)


def _check_toml_limits(path: str, text: str, error: type[InputError]) -> None:
    """tomllib's time and memory grow with the square of a key's parts, and each table costs it a kilobyte."""
    syntax = _syntax_of(text)
    if deep := re.search(rf"(?:\.[^.,=\n]*+){{{_MAX_KEY_PARTS}}}", syntax):
        line = syntax.count("\n", 0, deep.start()) + 1
        raise error(f"{path}:{line}: a dotted key may have at most {_MAX_KEY_PARTS} parts")
    if long := re.search(rf"\b\w{{{_MAX_WORD + 1}}}", syntax):  # Python will not print a number of any length
        line = syntax.count("\n", 0, long.start()) + 1
        raise error(f"{path}:{line}: a key or a number may have at most {_MAX_WORD} characters")
    if sum(map(syntax.count, "=[{")) > _MAX_TOML_KEYS:
        raise error(f"{path} has more than the {_MAX_TOML_KEYS} keys, tables and lists that such a file may have")


def _name_lookalike(toml: str) -> str:
    """Pasted text brings no-break spaces and curly quotes, which the eye cannot tell from the right characters."""
    import unicodedata

    syntax = _syntax_of(toml)
    if found := re.search(r"[^\0-\x7f]", syntax):
        line, name = syntax.count("\n", 0, found.start()) + 1, unicodedata.name(found[0], ascii(found[0]))
        return f". Line {line} has a {name} outside quotes, where TOML takes only ASCII"
    return ""
