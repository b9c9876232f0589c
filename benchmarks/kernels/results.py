"""What a run measured, as it is stored in JSON."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from benchmarks.kernels.cases import Case

OURS, COPY = "kernelserve", "copy"


class Row(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    case: Case
    instance: str
    copy_gb_per_s: float
    """Bytes read plus bytes written, timed in turn with this case."""
    ms: dict[str, float]
    errors: dict[str, float]
    """Each contender's worst error as a share of kernelserve's bound."""
    scratch_share: float

    @property
    def is_right(self) -> bool:
        return self.errors[OURS] <= 1

    @property
    def best_peer(self) -> str | None:
        return min(self.ms.keys() - {OURS}, key=self.ms.__getitem__, default=None)

    def gb_per_s(self, contender: str = OURS) -> float:
        return self.case.moved_bytes / self.ms[contender] / 1e6

    def share(self, contender: str = OURS) -> float:
        return self.gb_per_s(contender) / self.copy_gb_per_s

    def speedup(self, peer: str | None = None) -> float | None:
        """Over a peer, by default the best. None if it did not run the case."""
        peer = peer or self.best_peer
        return self.ms[peer] / self.ms[OURS] if peer is not None and peer in self.ms else None


class Results(BaseModel):
    version: Literal[1] = 1
    command: str
    device: str
    hardware: str
    statistic: str
    peers: dict[str, str] = {}
    """Versions by title."""
    notes: list[str] = []
    rows: list[Row] = []
    first_request_s: dict[str, float] = {}
    compiles: dict[str, int] = {}
