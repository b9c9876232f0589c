"""The path that a wave takes through a kernel on ordinary data, read from the branches alone.

A kernel's slow paths, for a rescaled row or the end of a tensor, are loops that store. So the wave
avoids such a loop where a branch lets it. It does all other optional work, as in a full tile, and
goes through a loop once. That does not suit a kernel that does its main work in many turns.
"""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise

from kernelserve_kernels.jit.compilers.disassembly import Instruction

_BRANCHES = ("s_branch", "s_cbranch")
# Which way these go when no lane is active: to their target, or straight on.
_WITH_NO_LANES = {"s_cbranch_execz": 0, "s_cbranch_execnz": 1}
_LOAD_WAIT = re.compile(r"vmcnt\((\d+)\)")


def usual_path(listing: list[Instruction]) -> list[Instruction]:
    blocks = _basic_blocks(listing)
    successors = {start: [_target(block[-1])] for start, block in blocks.items()}
    for start, following in pairwise(blocks):
        if blocks[start][-1].name not in ("s_branch", "s_endpgm"):
            successors[start].append(following)

    def reachable(starts: Collection[int | None], avoided: Collection[int] = ()) -> set[int]:
        found, pending = set(), list(starts)
        while pending:
            if (at := pending.pop()) is not None and at not in found and at not in avoided:
                found.add(at)
                pending += successors[at]
        return found

    def having(prefix: str) -> set[int]:
        return {at for at in blocks if any(each.name.startswith(prefix) for each in blocks[at])}

    ends = having("s_endpgm")
    slow = {at for at in having("global_store") if at in reachable(successors[at])}
    taken = [0]
    while taken[-1] not in ends:
        choices = {at: reachable([at], taken) for at in successors[taken[-1]] if at is not None}
        branch = blocks[taken[-1]][-1].name
        idle = successors[taken[-1]][_WITH_NO_LANES[branch]] if branch in _WITH_NO_LANES else None
        costs = {
            at: (len(ahead & slow), at == idle, -sum(len(blocks[each]) for each in ahead))
            for at, ahead in choices.items()
            if ahead & ends
        }
        taken.append(min(costs, key=costs.__getitem__))
    return [instruction for start in taken for instruction in blocks[start]]


def trips_to_memory(path: list[Instruction], architecture: str) -> int:
    """The longest chain of loads in which each is issued after a wait for the one before."""
    trips, in_flight = 0, []
    for _, name, operands in path:
        if name.startswith("global_load"):
            in_flight.append(trips + 1)
        elif name.startswith("global_store") and architecture.startswith("gfx9"):
            in_flight.append(0)  # it has a place in the same counter
        for allowed in _waits(name, operands):
            while len(in_flight) > allowed:
                trips = max(trips, in_flight.pop(0))
    return trips


def _waits(name: str, operands: str) -> Iterator[int]:
    """How many accesses an instruction leaves in flight, if it waits for any."""
    if name == "s_waitcnt":
        yield from map(int, _LOAD_WAIT.findall(operands))
    elif name.startswith("s_wait_loadcnt"):
        yield int(operands, 0) >> (8 if name.endswith("dscnt") else 0)


def _target(instruction: Instruction) -> int | None:
    """Where a branch goes. Its operand is a signed 16-bit count of words, from its own end."""
    if not instruction.name.startswith(_BRANCHES):
        return None
    return instruction.address + 4 + 4 * ((int(instruction.operands) ^ 0x8000) - 0x8000)


def _basic_blocks(listing: list[Instruction]) -> dict[int, list[Instruction]]:
    targets = set(map(_target, listing))
    blocks = {0: (block := listing[:1])}
    for previous, instruction in pairwise(listing):
        if instruction.address in targets or previous.name.startswith((*_BRANCHES, "s_endpgm")):
            blocks[instruction.address] = block = []
        block.append(instruction)
    return blocks
