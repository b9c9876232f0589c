"""Pinned instances: Composable Kernel's, unusual valid ones, and all that the service lists."""

from typing import Any

import numpy as np

from kernelserve import InvalidRequest, LayernormInstance
from kernelserve_api.dtypes import DType
from kernelserve_cli.check import data
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.cases.layernorm import hard_data
from kernelserve_cli.check.cases.norms import masks_and_ranges
from kernelserve_cli.check.probe import Probe, Skip

cases = Group("instances")

ALONG_M, ALONG_K = 0, 1
LISTED_PARTS = 4
"""The listed instances are dealt out to this many cases, whose compiles can then overlap."""


def instance(
    cluster: tuple[int, int],
    tile: tuple[int, int],
    x: tuple[int, int] = (ALONG_K, 4),
    gamma: tuple[int, int] | None = None,
    beta: tuple[int, int] | None = None,
    y: int | None = None,
) -> LayernormInstance:
    """`cluster` and `tile` are (M, K). A vector is (dim, size), and x's unless it is given."""
    gamma, beta = gamma or x, beta or x
    return LayernormInstance(
        block_size=cluster[0] * cluster[1],
        m_thread_cluster_size=cluster[0],
        k_thread_cluster_size=cluster[1],
        m_thread_slice_size=tile[0],
        k_thread_slice_size=tile[1],
        xy_src_vector_dim=x[0],
        x_src_vector_size=x[1],
        gamma_src_vector_dim=gamma[0],
        gamma_src_vector_size=gamma[1],
        beta_src_vector_dim=beta[0],
        beta_src_vector_size=beta[1],
        y_dst_vector_size=y or x[1],
    )


REFERENCE_INSTANCES = [
    instance(cluster, (m_slice, 8))
    for cluster in [(8, 32), (4, 64), (2, 128), (1, 256)]
    for m_slice in (1, 2)
]
REFERENCE_SHAPES = [(4, 256), (8, 511), (9, 1032), (4, 2048), (1, 8192), (4000, 2000)]

UNUSUAL_INSTANCES = {
    "vectors-along-m": instance((32, 8), (4, 4), (ALONG_M, 4)),
    "mixed-vectors": instance((4, 16), (2, 8), (ALONG_K, 8), (ALONG_M, 2), (ALONG_K, 1), y=2),
    "block-192": instance((3, 64), (3, 6), (ALONG_K, 2)),
    "block-1024": instance((1, 1024), (1, 1), (ALONG_K, 1)),
    "k-cluster-1": instance((64, 1), (8, 8), (ALONG_M, 8), (ALONG_K, 4), y=1),
}


def require_gpu_kernels(probe: Probe) -> None:
    if not probe.target.runs_gpu_kernels:
        raise Skip("this device has instances of its own")


def reference(probe: Probe, shape: tuple[int, int]) -> None:
    rows, length = shape
    rows = probe.size(rows, small=min(rows, 37))
    x = probe.put(probe.rng.random((rows, length), np.float32))
    gamma, beta = probe.rng.random((2, length), np.float32)
    fields: dict[str, Any] = {"x": x, "gamma": gamma, "beta": beta, "epsilon": 1e-4}
    probe.check("layernorm", **fields)
    if probe.target.runs_gpu_kernels:
        probe.check_instances("layernorm", REFERENCE_INSTANCES, **fields)
    else:
        probe.check_refusal("layernorm", "sim:64", instance=REFERENCE_INSTANCES[0], **fields)


def unusual(probe: Probe, pinned: LayernormInstance) -> None:
    require_gpu_kernels(probe)
    for shape, axis in [((70, 24), 1), ((13, 1031), 1), ((150, 72), 0)]:
        slicing = data.Slicing(shape, (axis,))
        gamma, beta = (data.normal(probe.rng, slicing.slice_shape) for _ in range(2))
        fields: dict[str, Any] = {"gamma": gamma, "beta": beta, "axes": slicing.axes, "stats": True}
        for kind, rows in data.for_norms(probe.rng, slicing.rows, DType.FLOAT32):
            x = slicing.arrange(rows, DType.FLOAT32)
            probe.check("layernorm", kind, x=x, instance=pinned, **fields)


def listed(probe: Probe, operation: str, part: int, **fields: Any) -> None:
    """An instance may be made for rows or for columns alone, but must take one of the two."""
    names = [listing.name for listing in probe.client.instances(operation)]
    probe.require(bool(names), f"no instance of {operation} is listed")
    x = probe.rng.integers(-500, 500, (67, 1031)).astype(np.float32)
    for name in names[part::LISTED_PARTS]:
        refusals = []
        for tensor, axis in [(x, 1), (x.T, 0)]:
            try:
                ran = probe.check(operation, x=tensor, axes=axis, instance=name, **fields).run
            except InvalidRequest as error:
                refusals.append(str(error))
            else:
                probe.require(ran.instance == name, f"{name}: {ran.instance} ran in its place")
        probe.require(len(refusals) < 2, f"{name} is listed, but refused: {refusals}")


@cases.case
def reference_are_listed(probe: Probe) -> None:
    require_gpu_kernels(probe)
    listings = [listing.parameters for listing in probe.client.instances("layernorm")]
    for wanted in REFERENCE_INSTANCES:
        is_listed = any(wanted.model_dump().items() <= found.items() for found in listings)
        probe.require(is_listed, f"{wanted!r} is not listed")


@cases.case
def blocks_share_a_row(probe: Probe) -> None:
    """A small tile makes a short row take the path of a very long one."""
    require_gpu_kernels(probe)
    slicing, pinned = data.Slicing((5, 1800), (1,)), instance((1, 64), (1, 4))
    hard_data(probe, "layernorm", slicing, DType.FLOAT32, instance=pinned)
    hard_data(probe, "rmsnorm", slicing, DType.FLOAT64, instance=pinned)
    masks_and_ranges(probe, slicing, DType.BFLOAT16, instance=pinned)


for shape in REFERENCE_SHAPES:
    cases.add(f"reference-{shape[0]}x{shape[1]}", reference, shape)
for name, pinned in UNUSUAL_INSTANCES.items():
    cases.add(name, unusual, pinned)
for part in range(LISTED_PARTS):
    cases.add(f"listed-layernorm-{part + 1}", listed, "layernorm", part)
    cases.add(f"listed-reduce-{part + 1}", listed, "reduce", part, op="max", indices=1)
