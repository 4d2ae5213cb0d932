"""Reading what ibnetdiscover writes, with ibsim's additions. ibnetdiscover(8) describes the format."""

import os
import re
from collections.abc import Callable
from typing import ClassVar

from ..device import Identity
from ..device.profile import LANE_SPEEDS, LINK_WIDTH_CODES
from ..errors.inputs import read_text, split_lines
from ..subnet.lids import MAX_LMC
from .topology import Topology, TopologyError
from .topology_check import End, Mode, NodeEntry, TopologyChecker

_MAX_BYTES = 64 << 20
_MAX_LINES = 1_000_000
_MAX_FILES = 1000
_MAX_LINE = 4096


def _pattern(text: str) -> re.Pattern[str]:
    """A space stands for any white space, or none."""
    return re.compile(text.replace(" ", r"\s*+"), re.IGNORECASE | re.ASCII)


_PORT = r"\[ (\d+) \] (?:\[ext \d+\])? (?:\( (?:0x)?([0-9a-f]{1,16}) \))? (?:\[ext \d+\])?"
_NODE_LINE = _pattern(r'(switch|hca|ca|rt) (\d+) "([^"]+)" (?:#(.*))?')
_PORT_LINE = _pattern(rf'{_PORT} "([^"]+)" (?:{_PORT})? ((?:\w+ = \w+ )*+)(?:#(.*))?')
_ALIAS_LINE = _pattern(r'@ \[ (\d+) \] "([^"#@]+)" (?:\w+ = \w+ )*+(?:#.*)?')
_MODULE = _pattern(r'module = "([^"#@]*)" (?:#.*)?')
_SETTING = _pattern(r"(\w+) ([=+]) (.*?) (?:#.*)?")
_GUID = _pattern(r"(0x[0-9a-f]{1,16}|\d{1,19}) (?:\( (?:0x)?([0-9a-f]{1,16}) \))?")
_OPTION = _pattern(r"(\w+) = (\w+)")
_OWN_LID = _pattern(r"lid (\d+) lmc (\d+)")
_RATE = _pattern(r"(?<!\w)(\d+|\?\?)x (\w+|\?\?\?)")
_INCLUDE = _pattern(r'include (?:"([^"]+)"|\s*([^\s"#]+)) (?:#.*)?')
_COMMAND = _pattern(r"do\s (\w+) (.*)")
_NODE_AND_PORT = _pattern(r'"([^"]+)" (?:\[ (\d+) \])?')
# The headings of `ibnetdiscover -g`, and its complaints when they were saved with the rest.
_CHATTER = _pattern(r"#|non-chassis\s nodes|chassis \d|hostname:|ibwarn:|\S+\.c:\d+[;:]|DR\s path\s|-[WIE]-\s")
_IDLE_COMMANDS = ("start", "dump", "route", "verbose", "wait", "attached", "help")
_SIMULATING_COMMANDS = {"error": "a `drop` fault", "performanceset": "real traffic"}
_GUID_KINDS = {"switchguid": "switch", "caguid": "ca", "hcaguid": "ca", "hcaguids": "ca", "rtguid": "rt"}
_FIELD_BITS = {"vendid": 24, "devid": 16, "sysimgguid": 64}
_OPTION_NAMES = {"w": "width", "s": "speed", "e": "extspeed"}


def read_topology(path: str) -> Topology:
    reader = _TopologyParser()
    reader.read(path)
    if not reader.checker.records:
        raise TopologyError(
            f'{path} describes no node: no line is like `Switch 36 "name"` or `Ca 2 "name"`.'
            " Give it the output of ibnetdiscover, without --ports or --list"
        )
    return reader.checker.plan()


class _BadLine(Exception):
    """The reader adds the file name and line number."""


def _number(name: str, text: str, bits: int) -> int:
    try:
        value = int(text, 16 if text.lower().startswith("0x") else 10)
    except ValueError:
        raise _BadLine(f"{name} is {text!r}, which is not a number") from None
    if value >> bits:
        raise _BadLine(f"{name} is {text}, which does not fit in {bits} bits")
    return value


def _best(mask: int, choices: dict[int, str]) -> str | None:
    return next((choice for bit, choice in choices.items() if mask & bit), None)


def _mode_from_masks(masks: dict[str, int]) -> Mode:
    """ibsim's width, speed and extspeed are PortInfo's sets of bits, though its examples write w=4 for four lanes."""
    mask = masks.get("width", 0)
    widths = (lanes for lanes in sorted(LINK_WIDTH_CODES, reverse=True) if mask & LINK_WIDTH_CODES[lanes])
    extended = _best(masks.get("extspeed", 0), {8: "NDR", 4: "HDR", 2: "EDR", 1: "FDR"})
    speed = extended or _best(masks.get("speed", 0), {4: "QDR", 2: "DDR", 1: "SDR"})
    return Mode(4 if mask == 4 else next(widths, None), speed)


def _mask(name: str, text: str) -> int:
    return _number(name, text, {"width": 5, "speed": 3, "extspeed": 4}[name])


def _mode_from_comment(remarks: str) -> Mode | None:
    """ibnetdiscover writes ?? for what it does not know."""
    if not (rate := _RATE.search(remarks)):
        return None
    width, speed = rate[1], rate[2].upper()
    if width != "??" and int(width) not in LINK_WIDTH_CODES:
        raise _BadLine(f"a link has 1, 2, 4, 8 or 12 lanes, not {width}")
    if speed != "???" and speed not in LANE_SPEEDS:
        raise _BadLine(f"the speed {rate[2]!r} is none of {', '.join(LANE_SPEEDS)}")
    return Mode(None if width == "??" else int(width), None if speed == "???" else speed)


def _end(node_id: str, port: int | None) -> End:
    return node_id, 1 if port is None else port


def _note_lid(record: NodeEntry, port: int, remarks: str) -> None:
    if found := _OWN_LID.search(remarks):
        if int(found[2]) > MAX_LMC:
            raise _BadLine(f"an LMC is at most {MAX_LMC}, not {found[2]}")
        record.lids[port] = int(found[1]), int(found[2])


class _TopologyParser:
    def __init__(self) -> None:
        self.checker = TopologyChecker()
        self._open_files: list[str] = []
        self._files_read = self._lines_read = self._characters_read = 0
        self._location = ""
        self._record: NodeEntry | None = None  # the one that port lines belong to
        self._fields: dict[str, int] = {}  # for the next node
        self._masks: dict[str, int] = {}  # for all later links
        self._next_guids: dict[str, int] = {}  # by kind of node
        self._base_guids: dict[str, int] = {}
        self._switch_port_guid = 0
        self._module = ""  # goes before later names, so that one file can be included several times
        self._aliases: dict[str, End] = {}

    def read(self, path: str) -> None:
        self._open_files.append(path)
        text = read_text(path, _MAX_BYTES, TopologyError, errors="replace")
        self._count_file(path, text)
        for number, line in enumerate(split_lines(text), 1):
            self._location = f"{path}:{number}"
            try:
                self._take(" ".join(line.split()) if not line.isascii() else line.strip())
            except _BadLine as fault:
                shown = "".join(c if c.isprintable() else " " for c in line.strip()[:200])
                raise TopologyError(f"{path}:{number}: {fault}\n  {shown}") from None
        self._open_files.pop()

    def _count_file(self, path: str, text: str) -> None:
        self._files_read += 1
        self._lines_read += text.count("\n") + text.count("\r") - text.count("\r\n")
        self._characters_read += len(text)
        if self._lines_read > _MAX_LINES or self._characters_read > _MAX_BYTES:
            limit = f"{_MAX_LINES:,} lines and {_MAX_BYTES >> 20} MiB"
            raise TopologyError(f"{path} is too long: a topology has at most {limit}, with the files that it includes")

    def _take(self, line: str) -> None:
        if not line or line[0] == "#":
            return
        if len(line) > _MAX_LINE:
            raise _BadLine(f"the line is longer than {_MAX_LINE} characters")
        for pattern, handle in self._LINES:
            if found := pattern.fullmatch(line):
                handle(self, found)
                return
        if not _CHATTER.match(line):
            self._reject(line)

    def _reject(self, line: str) -> None:
        if re.match(r"\[\s*\d+\s*\]", line):
            raise _BadLine('a port line is `[PORT] "PEER"[PORT]`, with straight double quotes')
        if re.match(r"(switch|hca|ca|rt)\s+(\d+\s*$|\d*\s*[\"'\u201c])", line, re.IGNORECASE):
            raise _BadLine('a node line is `Switch|Ca|Hca|Rt PORTS "NAME"`, with straight double quotes')
        if line.startswith("@"):
            raise _BadLine('an alias line is `@[PORT] "NAME"`, with no # or @ in the name')
        if kind := re.fullmatch(r'(\w+)\s+\d+\s+"[^"]+"\s*(#.*)?', line):
            raise _BadLine(f"a node is a Switch, Ca, Hca or Rt, not a {kind[1]}")
        if self.checker.records:  # Above the first node, it is a title or the command that made the file.
            raise _BadLine("this is not a node, a port or a setting. If it is a remark, put # before it")

    def _node(self, line: re.Match[str]) -> None:
        kind, ports, node_id, comment = line[1].lower().replace("hca", "ca"), int(line[2]), line[3], line[4] or ""
        if not 1 <= ports <= 255:
            raise _BadLine(f"a node has 1 to 255 ports, not {ports}")
        ports = min(ports, 254)  # 255 means "no route", so it cannot be a port's number.
        description, remarks = _split_comment(comment)
        if "\ufffd" in node_id + description:  # In a mere comment, such a byte does no harm.
            raise _BadLine("the node's name or description is not UTF-8: save the file again as UTF-8")
        named_guid = re.fullmatch(r"[SHR]-([0-9a-f]{16})", node_id, re.IGNORECASE)
        guid = int(named_guid[1], 16) if named_guid else self._next_guids.get(kind, 0)
        if kind in self._next_guids:
            self._next_guids[kind] = guid + (1 if kind == "switch" else ports + 1)
        if guid + ports >> 64:
            raise _BadLine("its GUIDs do not fit in 64 bits")
        fields = self._fields
        identity = Identity(guid, fields.get("sysimgguid", 0), fields.get("vendid", 0), fields.get("devid", 0))
        self._record = record = NodeEntry(self._qualified(node_id), kind, ports, description, identity, self._location)
        if kind == "switch":
            _note_lid(record, 0, remarks)
            record.port_guids = {0: self._switch_port_guid} if self._switch_port_guid else {}
        self._fields, self._switch_port_guid = {}, 0
        self.checker.add_node(record)

    def _qualified(self, name: str) -> str:
        return f"{self._module}#{name}" if self._module and "#" not in name else name

    def _find(self, name: str, port: str) -> tuple[str, int | None]:
        """A node and perhaps its port, from its name or from MODULE@ALIAS."""
        if end := self._aliases.get(self._module + name if name[0] == "@" else name):
            return end
        if "@" in name and not port:
            raise _BadLine(f'no earlier line defines the alias "{name}"')
        return self._qualified(name), int(port) if port else None

    def _set_module(self, line: re.Match[str]) -> None:
        self._module, self._record = line[1], None

    def _alias(self, line: re.Match[str]) -> None:
        name = f"{self._module}@{line[2]}"
        if self._record is None:
            raise _BadLine("an alias line must follow a node line")
        if name in self._aliases:
            raise _BadLine(f'the alias "{name}" is defined twice')
        self._aliases[name] = self._record.id, int(line[1])

    def _port(self, line: re.Match[str]) -> None:
        number, guid, peer, peer_port, _, options, comment = line.groups("")
        if self._record is None:
            raise _BadLine('a port line must follow a node line, such as `Switch 36 "name"` or `Ca 2 "name"`')
        record, masks = self._record, dict(self._masks)
        for letter, value in _OPTION.findall(options):
            if (name := _OPTION_NAMES.get(letter.lower())) is None:
                raise _BadLine(f"the options of a link are w, s and e, not {letter}")
            masks[name] = _mask(name, value)
        mode = _mode_from_comment(comment.rpartition('"')[2]) or _mode_from_masks(masks)
        self.checker.add_cable((record.id, int(number)), _end(*self._find(peer, peer_port)), mode, self._location)
        if record.kind != "switch":
            _note_lid(record, int(number), comment.partition('"')[0])
            if guid:
                record.port_guids[int(number)] = int(guid, 16)

    def _setting(self, line: re.Match[str]) -> None:
        name, value = line[1].lower(), line[3]
        if name in _GUID_KINDS:
            self._set_guid(_GUID_KINDS[name], value, is_offset=line[2] == "+")
        elif name in _FIELD_BITS:
            self._fields[name] = _number(name, value, _FIELD_BITS[name])
        elif name in _OPTION_NAMES.values():
            self._masks[name] = _mask(name, value)
        elif name == "module":
            raise _BadLine('a module line is `module="NAME"`, with no # or @ in the name')
        elif name != "pdebug":
            raise _BadLine(f"there is no setting {line[1]!r}")
        self._record = None

    def _set_guid(self, kind: str, value: str, *, is_offset: bool) -> None:
        if not (found := _GUID.fullmatch(value)):
            raise _BadLine(f"{value!r} is not a GUID, which is 0x and up to 16 hex digits")
        guid = _number("the GUID", found[1], 64)
        if not is_offset:
            self._base_guids[kind] = guid
        self._next_guids[kind] = self._base_guids.get(kind, 0) + guid * is_offset
        self._switch_port_guid = int(found[2] or "0", 16)

    def _include(self, line: re.Match[str]) -> None:
        """ibsim looks in its working directory. Beside the including file is where people mean."""
        name = line[1] or line[2]
        beside = os.path.join(os.path.dirname(self._open_files[-1]), name)
        path = beside if os.path.exists(beside) else name
        if os.path.realpath(path) in map(os.path.realpath, self._open_files):
            raise _BadLine(f"{name} includes itself")
        if self._files_read >= _MAX_FILES or len(self._open_files) > 32:
            raise _BadLine(f"a topology has at most {_MAX_FILES} files, nested 32 deep")
        if not os.path.isfile(path):
            raise _BadLine(f"there is no file {beside}")
        self.read(path)
        self._record = None

    def _command(self, line: re.Match[str]) -> None:
        command = line[1].lower()
        targets = [self._find(name, port) for name, port in _NODE_AND_PORT.findall(line[2])]
        values = _NODE_AND_PORT.sub("", line[2]).partition("#")[0].split()
        match command, targets, values:
            case "link", [one, other], _:
                self.checker.add_cable(_end(*one), _end(*other), _mode_from_masks(self._masks), self._location)
            case "unlink" | "clear" | "relink", [target], _:
                self.checker.set_plugged(*target, command == "relink", self._location)
            case "guid", [target], [guid]:
                self.checker.set_guid(*target, _number("the GUID", guid, 64), self._location)
            case "baselid", [(name, int() as port)], [lid, *lmc] if len(lmc) < 2:
                numbers = _number("the LID", lid, 16), _number("the LMC", lmc[0], MAX_LMC.bit_length()) if lmc else None
                self.checker.set_lid((name, port), *numbers, self._location)
            case _ if instead := _SIMULATING_COMMANDS.get(command):
                raise _BadLine(f"{line[1]} acts on a running ibsim. Remove the line, and use {instead}")
            case _ if command not in _IDLE_COMMANDS:
                raise _BadLine(
                    '`do` takes Link "A"[1] "B"[1], Guid "A" GUID, Baselid "A"[1] LID [LMC], '
                    'and Unlink, Clear or ReLink "A"'
                )

    _LINES: ClassVar[tuple[tuple[re.Pattern[str], Callable[["_TopologyParser", re.Match[str]], None]], ...]] = (
        (_PORT_LINE, _port),
        (_NODE_LINE, _node),
        (_ALIAS_LINE, _alias),
        (_MODULE, _set_module),
        (_SETTING, _setting),
        (_INCLUDE, _include),
        (_COMMAND, _command),
    )


def _split_comment(comment: str) -> tuple[str, str]:
    """A node's description, which old versions did not quote, and what follows it."""
    comment = comment.strip()
    if comment.startswith('"'):
        description, _, remarks = comment[1:].rpartition('"')
        return description.strip(), remarks
    found = re.search(r"\s(?:enhanced|base) port 0 ", comment, re.IGNORECASE)
    return (comment[: found.start()], comment[found.end() :]) if found else ("", comment)
