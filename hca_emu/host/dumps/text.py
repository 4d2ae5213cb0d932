"""Undoes what loggers, mailers and terminals do to kernel output.

Line ends cannot be trusted, since pasted logs are rewrapped and joined. So a log becomes one line of printable ASCII
with single spaces, and prefixes are recognised by their shape wherever they stand.
"""

import html
import quopri
import re

from ...errors import InputError
from ...errors.inputs import Source, read_text

MAX_LOG_BYTES = 32 << 20

_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[mK]")
_SUBJECT = re.compile(r"Subject: .{0,200}$", re.MULTILINE)
_ESCAPED_BREAK = re.compile(r"#01[125]|\\[nrt]|\\x0a|<br ?/?>")
_QUOTE_MARKS = re.compile(r" [>|][>| ]*")
_UNPRINTABLE = re.compile(r"[^ -~]+")
_AMOUNT = re.compile(r"[:*]\d{1,15}kB")

STAMP = r"\[[^\[\]]{0,30}\d[.:]\d[^\[\]]{0,30}\]"
_CLOCK = r"\d\d:\d\d:\d\d[\d.,:+Z-]{0,20}"
DATE = rf"(?:(?:[A-Z][a-z]{{2}} )?(?:[A-Za-z]{{3}} \d\d? |\d{{4}}-\d\d-\d\d[T ]){_CLOCK}|\d{{10}}\.\d{{6}})"
_PREFIX = re.compile(
    rf"""{STAMP}(?:\ [A-Za-z][\w.-]{{0,63}}\ kernel:)?
    | (?<![^ ]) (?:
        {DATE.replace(" ", "[ ]")} (?:(?:\ [^ ]{{1,64}}){{0,3}}?\ (?:kernel|vmunix)(?:\[\d\])?:)?
        | kernel: | kern\ ?:\w{{3,6}}\ ?: | \d{{1,3}},\d{{1,12}},\d{{1,18}},[-c+][^ ;]{{0,30}};
    )
    | <\d{{1,3}}> | \[\ ?[TC]\d{{1,7}}\]""",
    re.VERBOSE,
)


class LogError(InputError):
    """A kernel log cannot be used."""


def read_log(source: Source) -> str:
    """The text of a file, given by path or open in binary mode. A crash leaves NULs and broken characters in a log."""
    return read_text(source, MAX_LOG_BYTES, LogError, errors="replace", allow_nul=True)


def flatten(text: str) -> str:
    if len(text) > MAX_LOG_BYTES:
        raise LogError(f"the log is over the limit of {MAX_LOG_BYTES >> 20} MiB; cut out the part around the failure")
    text = _COLOUR.sub("", text.replace("\0", ""))
    if "=3D" in text:
        text = quopri.decodestring(text.encode(errors="replace")).decode(errors="replace")
    text = _ESCAPED_BREAK.sub(" ", _unfold(_SUBJECT.sub("", text)))
    if "&gt;" in text or "&nbsp;" in text:
        text = html.unescape(text)
    return _QUOTE_MARKS.sub(" ", _UNPRINTABLE.sub("", " " + " ".join(text.split())))


def _unfold(text: str) -> str:
    """A terminal breaks lines at its width, even inside a number. Rejoin them if that mends any."""
    lines = text.splitlines()
    width = max(map(len, lines), default=0)
    if sum(len(line) == width for line in lines) < 3:
        return text
    joined = "".join(line if len(line) == width else line + "\n" for line in lines)
    return joined if len(_AMOUNT.findall(joined)) > len(_AMOUNT.findall(text)) else text


def strip_prefixes(text: str) -> str:
    return " ".join(_PREFIX.sub(" ", text).split())
