"""The service under test, and what the cases need to know about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kernelserve import Client, KernelServeError, LayernormInstance


@dataclass(frozen=True, slots=True)
class Target:
    client: Client
    facts: Mapping[str, Any]
    runs_gpu_kernels: bool
    """Whether its layernorm is made of thread blocks, on real hardware or simulated."""
    shrinks: bool
    """Whether the large cases use their small sizes."""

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

    def answers(self) -> bool:
        try:
            self.client.device()
        except KernelServeError:
            return False
        return True
