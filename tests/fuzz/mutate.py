"""Small random changes to good inputs."""

import re

EDGES = [0, 1, 2, 255, 256, 4096, 65535, 65536, 2**24, 2**31, 2**32 - 1, 2**32, 2**63, 2**64, 10**400]
NUMBERS = [b"%d" % number for number in (-1, *EDGES)] + [b"0x", b"0xffff", b"1.5", b"1e999", b"nan", b"9" * 5000]
ODDITIES = [
    *(text.encode() for text in ("", "\0", "\r", "\n", "\ufeff", "²", "٣", "İ", '"', "'", "\\", "=", ",", "%", "#")),
    *(b"\xff", b"null", b"true", b"[]", b"{}", b"[1]", b'""', b'"x"', b'"\\ud800"', b"[" * 2000, b" " * 5000),
]
_NUMBER = re.compile(rb"(?:0x)?[0-9][0-9a-f]*")
_WORD = re.compile(rb'"[^"\n]*"|[\w.]+|[^\w\s]')
_LINE = re.compile(rb"[^\n]*\n|.+")


def _replace(random, data, pattern, choices):
    found = random.choice([*pattern.finditer(data)] or [re.match(b"", data)])
    return data[: found.start()] + random.choice(choices(found[0])) + data[found.end() :]


def _change_text(random, data):
    match random.randrange(10):
        case 0 | 1 | 2:
            return _replace(random, data, _NUMBER, lambda _: NUMBERS)
        case 3:
            return _replace(random, data, _NUMBER, lambda _: _NUMBER.findall(data) or NUMBERS)
        case 4 | 5:
            return _replace(random, data, _WORD, lambda word: [*ODDITIES, *(word + odd for odd in ODDITIES[:15])])
        case 6:
            return _replace(random, data, _WORD, lambda _: _WORD.findall(data) or ODDITIES)
        case 7 | 8:
            return _replace(
                random, data, _LINE, lambda line: [b"", line * 2, random.choice(_LINE.findall(data + b"\n"))]
            )
    return data[: random.randint(0, len(data))]


def text(random, data):
    for _ in range(random.choice((1, 1, 2, 4))):
        data = _change_text(random, data)
    return data


def mad(random, data):
    """Most changes fall on the headers. Three in ten make it a Set."""
    changed = bytearray(data.ljust(256, b"\0"))
    if random.random() < 0.3:
        changed[3] = 2
    for _ in range(random.choice((1, 2, 4, 16))):
        place = random.randrange(random.choice((24, 64, 136, 256)))
        changed[place] = random.choice(
            (0, 1, 0x7F, 0xFF, random.randrange(256), changed[place] ^ 1 << random.randrange(8))
        )
    return bytes(changed)
