"""Failures from public reports, reproduced from mechanism."""

from .ehca_port_race import EHCA_PORT_RACE
from .incident import Incident, Knob, Outcome
from .lustre_qp_enomem import LUSTRE_QP_ENOMEM
from .mthca_xen_oom import MTHCA_XEN_OOM
from .rds_refill_fmr import RDS_REFILL_FMR
from .srp_order4_qp import SRP_ORDER4_QP

__all__ = ["INCIDENTS", "Incident", "Knob", "Outcome"]

INCIDENTS = {
    incident.name: incident
    for incident in (EHCA_PORT_RACE, SRP_ORDER4_QP, LUSTRE_QP_ENOMEM, RDS_REFILL_FMR, MTHCA_XEN_OOM)
}
