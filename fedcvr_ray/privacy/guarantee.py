"""What a run promises."""

from dataclasses import dataclass
from typing import Any

from fedcvr_ray.arrays import Doubles
from fedcvr_ray.privacy.ledger import Ledger


@dataclass(frozen=True, eq=False)
class Guarantee:
    """What a run's weights reveal. An ε that does not hold is infinite, and `note` says why."""

    sigma: float
    """The largest, where clients differ."""
    delta: float
    epsilon: float
    epsilon_patient: float
    unit: str
    note: str
    epsilon_by_round: Doubles
    ledger: Ledger | None = None
    """What was accounted, if a guarantee holds."""
    accounting: str = ""
    """How ε was computed, in words."""

    def columns(self) -> dict[str, Any]:
        """Its part of a run's row."""
        return {
            "sigma": self.sigma,
            "epsilon": self.epsilon,
            "epsilon_patient": self.epsilon_patient,
            "delta": self.delta,
            "privacy_unit": self.unit,
            "privacy_note": self.note,
            "privacy_accounting": self.accounting,
            "privacy_mu": self.ledger and self.ledger.patient_separation(),
        }
