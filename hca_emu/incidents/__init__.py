"""Failures from public reports, reproduced from mechanism."""

from .ehca_port_race import EHCA_PORT_RACE
from .incident import Incident, Knob, Outcome

__all__ = ["INCIDENTS", "Incident", "Knob", "Outcome"]

INCIDENTS = {incident.name: incident for incident in (EHCA_PORT_RACE,)}
