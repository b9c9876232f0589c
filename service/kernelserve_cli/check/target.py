"""The service under test, and what the cases need to know about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kernelserve import Client, KernelServeError, LayernormInstance, RemoteTensor

_LOSSES = {
    "not_found": "its tensors have gone, as they do when the service restarts",
    "wrong_replica": "it stopped answering, and the balancer has taken it out",
}


@dataclass(slots=True)
class Target:
    client: Client
    facts: Mapping[str, Any]
    runs_gpu_kernels: bool
    """Whether its layernorm is made of thread blocks, on real hardware or simulated."""
    shrinks: bool
    """Whether the large cases use their small sizes."""
    witness: RemoteTensor | None = None
    """A tensor that the process holds. It tells that process from one started in its place."""
    loss: str | None = None
    """Why the service is no longer the one that was being tested."""

    @classmethod
    def of(cls, client: Client, *, shrink: bool | None = None) -> Self:
        """Unless `shrink` says otherwise, only a simulated device gets the small sizes."""
        facts = client.device()
        return cls(
            client,
            facts,
            runs_gpu_kernels=any(
                LayernormInstance.model_fields.keys() <= instance.parameters.keys()
                for instance in client.instances("layernorm")
            ),
            shrinks=facts["name"].startswith("sim") if shrink is None else shrink,
        )

    @property
    def name(self) -> str:
        return str(self.facts["name"])

    @property
    def is_on_host(self) -> bool:
        """Whether its kernels run on the host's cores, and in the host's memory."""
        return self.name.startswith(("cpu", "sim"))

    @property
    def tensor_bytes(self) -> int:
        """A size that keeps the device busy: 1 GiB on a large GPU, far more than its cache."""
        per_unit = 256 << 10 if self.name.startswith("sim") else 8 << 20
        return int(
            min(self.facts["compute_units"] * per_unit, self.facts["memory_bytes"] // 64, 1 << 30)
        )

    def watch(self) -> None:
        """Set `loss` if the service is lost. Asking also keeps the witness from expiring."""
        if self.loss is None:
            try:
                self.witness.numpy() if self.witness else self.client.device()
            except KernelServeError as error:
                if error.code != "busy":
                    self.lose(error)

    def lose(self, error: KernelServeError) -> None:
        self.loss = self.loss or _LOSSES.get(error.code, f"it stopped answering: {error}")
