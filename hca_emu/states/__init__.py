"""State diagrams, drawn from the engine's table and from what an emulated device is seen to do."""

from typing import NamedTuple

from .._engine.enums import QPType
from ..errors import InputError
from ..errors.causes import listed
from ..render.states import Machine, to_dot, to_mermaid, to_svg, to_text
from .ports import observe_port
from .qps import observe_qp

_QP_TYPES = {"rc": [QPType.RC], "uc": [QPType.UC], "ud": [QPType.UD], "xrc": [QPType.XRC_SEND, QPType.XRC_RECV]}
SUBJECTS = (*_QP_TYPES, "port")


class StateDiagram(NamedTuple):
    """What `state_diagram` returns. It prints as text, and shows as a picture in Jupyter."""

    machines: tuple[Machine, ...]

    def text(self) -> str:
        """Draw it for a terminal."""
        return to_text(self.machines)

    def svg(self) -> str:
        """Draw it as SVG, with the attributes that each transition needs, and the optional ones in tooltips."""
        return to_svg(self.machines)

    def dot(self) -> str:
        """Return its source for Graphviz."""
        return to_dot(self.machines)

    def mermaid(self) -> str:
        """Return its source for Mermaid."""
        return to_mermaid(self.machines)

    def __repr__(self) -> str:
        return self.text()

    def _repr_svg_(self) -> str:
        return self.svg()


def state_diagram(subject: str = "rc", profile: str = "generic") -> StateDiagram:
    """Make the state diagram of "rc", "uc", "ud", "xrc" or "port", for a device of this profile.

    A QP's transitions come from the engine's table. The rest is found by putting a QP or a port into each state and
    trying it, so the diagram cannot disagree with the device.

    Raises:
        InputError: There is no such subject.
    """
    if subject.lower() not in SUBJECTS:
        raise InputError(f"there is no state diagram of {subject!r}; there are {listed(SUBJECTS)}")
    if subject.lower() == "port":
        return StateDiagram((observe_port(profile),))
    return StateDiagram(tuple(observe_qp(qp_type, profile) for qp_type in _QP_TYPES[subject.lower()]))
