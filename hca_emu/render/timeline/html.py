"""Put the chart, the state diagrams, the script and the styles into one file that can load nothing else."""

import base64
import gzip
import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from importlib import resources
from xml.etree import ElementTree

import jinja2

from ..._engine.enums import PortState, QPType
from ...trace.events import TraceEvent
from ..states import ANY, DiagramState, Machine, Move, qp_machine, to_svg
from .reading import read_chart

_SCRIPTS = ("dom", "data", "rows", "columns", "drawing", "panel", "pools", "main")  # in order, as one module
_STYLES = ("frame", "chart", "panel")


def _source(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _allowed(texts: Iterable[str]) -> str:
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in texts)
    return " ".join(f"'sha256-{digest}'" for digest in dict.fromkeys(digests))


def _diagrams() -> dict[str, str]:
    way_up = [state.name for state in PortState]
    moves = (*itertools.starmap(Move, itertools.pairwise(way_up)), Move(ANY, way_up[0]))
    machines = {kind.name: qp_machine(kind) for kind in QPType}
    machines["port"] = Machine("Port", tuple(map(DiagramState, way_up)), moves, len(way_up))
    return {name: to_svg([machine], bare=True) for name, machine in machines.items()}


def render(events: Sequence[TraceEvent], title: str, story: str | Sequence[str]) -> str:
    # Packed, the data is small, and no user's text in it can be taken for markup.
    chart = json.dumps(read_chart(events).for_script(), separators=(",", ":"), check_circular=False)
    packed = base64.b64encode(gzip.compress(chart.encode(), compresslevel=3, mtime=0)).decode()
    script = "\n".join(_source(f"{name}.js") for name in _SCRIPTS)
    style = "\n".join(_source(f"{name}.css") for name in _STYLES)
    diagrams = _diagrams()
    styles = [style, *(ElementTree.fromstring(svg).findtext("{*}style", "") for svg in diagrams.values())]
    policy = (
        f"default-src 'none'; script-src {_allowed([script])}; style-src {_allowed(styles)}; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(_source("page.html")).render(
        title=title, story=story, policy=policy, script=script, style=style, diagrams=diagrams, packed=packed
    )
