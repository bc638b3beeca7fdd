"""What a GPU and its tenants have been doing, as its node serves it to the page and to `show`."""

from pydantic import Field

from floorplan_core.api.model import Model

FIGURES_PATH = "/figures"
PROBER_PORT = 8080
PROBER_LABELS = "app.kubernetes.io/name=floorplan,app.kubernetes.io/component=prober"


class TenantFigures(Model):
    """Totals that never go down. A figure that is not known is absent."""

    seconds: float | None = None
    """How long the tenant has been watched."""
    busy_seconds: float | None = None
    borrowed_sm_seconds: float | None = Field(default=None, alias="borrowedSMSeconds")
    """Absent for a tenant that does not borrow."""
    lent_sm_seconds: float | None = Field(default=None, alias="lentSMSeconds")
    """Absent for a tenant that does not lend."""

    def cells(self) -> list[str]:
        """Busy, borrowed and lent, each empty if it is not known."""
        busy = "" if self.busy_seconds is None else f"{self.busy_seconds:,.0f} s of {self.seconds or 0:,.0f}"
        loans = (self.borrowed_sm_seconds, self.lent_sm_seconds)
        return [busy, *("" if amount is None else f"{amount:,.0f} SM-s" for amount in loans)]


class GpuFigures(Model):
    utilization: float | None = None
    """The part of the time in which any kernel ran."""
    power_watts: float | None = None
    tenants: dict[str, TenantFigures] = Field(default_factory=dict)
    """By ledger entry id."""

    def load(self) -> str:
        """Empty if neither figure is known."""
        parts = [] if self.utilization is None else [f"{self.utilization:.0%} utilisation"]
        return ", ".join(parts if self.power_watts is None else [*parts, f"{self.power_watts:.0f} W"])


class NodeFigures(Model):
    gpus: dict[str, GpuFigures] = Field(default_factory=dict)
    """By GPUTopology name. Recorded chips may share a UUID."""
