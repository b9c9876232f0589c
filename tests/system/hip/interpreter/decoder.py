"""From an instruction's text to an opcode and operands, in the form that `wave.h` takes.

Every modifier becomes a part of an operand, or one more operand. A rule takes the modifiers that
it understands out of the instruction, so any that are left at the end are unknown.
"""

import ctypes
import re
import struct
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tests.system.hip.interpreter.shuffles import DPP, LANES, SWIZZLES, writers

SCALAR, VECTOR, INTEGER, LITERAL, REAL = range(5)

_MOST_OPERANDS = 7
_NAMED = {
    "off": "0",
    "vcc": "s[106:107]",
    "vcc_lo": "s106",
    "vcc_hi": "s107",
    "exec": "s[126:127]",
    "exec_lo": "s126",
    "exec_hi": "s127",
    "src_shared_base": str(1 << 48),  # as in `memory.h`
    "src_private_base": str(2 << 48),
}
_PARTS = {  # as (shift, width)
    "DWORD": (0, 0),
    **{f"WORD_{n}": (16 * n, 16) for n in range(2)},
    **{f"BYTE_{n}": (8 * n, 8) for n in range(4)},
}


class Unknown(Exception):
    pass


class Operand(NamedTuple):
    kind: int
    number: int
    words: int = 0
    shift: int = 0
    width: int = 0
    is_signed: bool = False
    keeps_rest: bool = False
    absolute: bool = False
    negated: bool = False

    def pack(self):
        return struct.pack("8Bq", self.kind, *self[2:], self.number)

    def half(self, which, bits):
        """The low or the high one of two values that lie side by side."""
        if self.kind not in (SCALAR, VECTOR):
            if which and self.number:
                raise Unknown("the high half of a constant")
            return self
        if bits == 16:
            return self._replace(shift=16 * which, width=16)
        return self._replace(number=self.number + which * bits // 32, words=bits // 32)


@dataclass
class Instruction:
    name: str
    operands: list[Operand]
    modifiers: dict
    shuffle: ctypes.Array | None = None

    def pack(self, opcode):
        shuffle = ctypes.addressof(self.shuffle) if self.shuffle else 0
        operands = b"".join(operand.pack() for operand in self.operands)
        return struct.pack(
            f"IIP{16 * _MOST_OPERANDS}s", opcode, len(self.operands), shuffle, operands
        )

    def take(self, modifier, *default):
        """A modifier's arguments."""
        return self.modifiers.pop(modifier, default)

    def change(self, n, **fields):
        self.operands[n] = self.operands[n]._replace(**fields)

    @property
    def first_source(self):
        return 2 if "_co_" in self.name else 1


def decode(text, first_accumulator, architecture):
    """The registers a0, a1 and so on are the vector registers from `first_accumulator` up."""
    mnemonic, *words = text.replace(", ", " ").split()
    instruction = Instruction(re.sub("_(e32|e64|sdwa|dpp)$", "", mnemonic), [], {})
    for word in words:
        if operand := _operand(word, first_accumulator):
            instruction.operands.append(operand)
        else:
            name, *arguments = re.findall(r'[-\w"]+', word)
            instruction.modifiers[name] = [_number(each) for each in arguments]
    for rule in _rules_for(mnemonic):
        rule(instruction)
    if instruction.modifiers:
        raise Unknown(f"unknown operand or modifier {', '.join(instruction.modifiers)}")
    if re.search("_(fp|bf)8", mnemonic):  # each architecture has 8-bit floats of its own
        instruction.name += f"_{architecture}"
    return instruction


def _number(word):
    return int(word, 0) if word[0] in "-0123456789" else word


@cache
def _operand(word, first_accumulator):
    word = _NAMED.get(word, word)
    if found := re.fullmatch(r"([sva])\[?(\d+)(?::(\d+)\])?", word):
        bank, first, last = found[1], int(found[2]), int(found[3] or found[2])
        number = first + first_accumulator * (bank == "a")
        return Operand(SCALAR if bank == "s" else VECTOR, number, words=last - first + 1)
    if found := re.fullmatch(r"(?:lit\()?(0x[0-9a-f]{1,8})\)?", word):
        return Operand(LITERAL, int(found[1], 0))
    if re.fullmatch(r"-?(\d+|0x[0-9a-f]+)", word):
        return Operand(INTEGER, int(word, 0))
    if re.fullmatch(r"-?\d\.\d+", word):
        return Operand(REAL, *struct.unpack("q", struct.pack("d", float(word))))
    for pattern, field in (
        (r"-(.+)|neg\((.+)\)", "negated"),
        (r"\|(.+)\|", "absolute"),
        (r"sext\((.+)\)", "is_signed"),
    ):
        found = re.fullmatch(pattern, word)
        if inner := found and _operand(found[found.lastindex], first_accumulator):
            return inner._replace(**{field: True})
    return None


_RULES = []


def rule(mnemonics):
    """Rules apply in this file's order, to each instruction whose mnemonic starts this way."""
    return lambda function: _RULES.append((mnemonics, function))


@cache
def _rules_for(mnemonic):
    return [function for mnemonics, function in _RULES if re.match(mnemonics, mnemonic)]


@rule("s_waitcnt$")
def _counters(instruction):
    for counter in ("vmcnt", "lgkmcnt", "expcnt"):
        instruction.take(counter)


@rule("s_(addk|mulk|bitset)")
def _result_is_the_first_source(instruction):
    instruction.operands.insert(1, instruction.operands[0])


@rule("v_fmac_")
def _result_is_the_last_source(instruction):
    instruction.operands.append(instruction.operands[0])


@rule("v_div_fmas_")
def _vcc_is_the_last_source(instruction):
    instruction.operands.append(_operand("vcc", 0))


@rule(r"v_\w+_sdwa$")
def _parts_of_registers(instruction):
    source = instruction.first_source
    for modifier, n in (("dst_sel", 0), ("src0_sel", source), ("src1_sel", source + 1)):
        for part in instruction.take(modifier):
            instruction.change(n, shift=_PARTS[part][0], width=_PARTS[part][1])
    (rest,) = instruction.take("dst_unused", "UNUSED_PAD")
    if rest not in ("UNUSED_PAD", "UNUSED_PRESERVE"):
        raise Unknown(f"unknown modifier {rest}")
    instruction.change(0, keeps_rest=rest == "UNUSED_PRESERVE")


@rule(r"v_\w+_dpp$")
def _dpp(instruction):
    control = next((name for name in DPP if name in instruction.modifiers), None)
    if control is None:
        raise Unknown("unknown DPP control")
    lanes = writers(*instruction.take("row_mask"), *instruction.take("bank_mask"))
    reads_zero = bool(instruction.take("bound_ctrl"))
    pattern = (DPP[control], *instruction.take(control))
    instruction.shuffle = _shuffle(pattern, lanes, instruction.first_source, reads_zero)


@rule("ds_swizzle_b32$")
def _swizzle(instruction):
    match instruction.take("offset"):
        case ["swizzle", kind, *arguments] if kind in SWIZZLES:
            instruction.name = "v_mov_b32"
            instruction.shuffle = _shuffle((SWIZZLES[kind], *arguments), writers(15, 15), 1, True)
        case _:
            raise Unknown("unknown swizzle")


@cache  # which also keeps it where the instructions point
def _shuffle(pattern, lanes, operand, reads_zero):
    source_of, *arguments = pattern
    sources = (source_of(lane, *arguments) for lane in LANES)
    return ctypes.create_string_buffer(struct.pack("64bQII", *sources, lanes, operand, reads_zero))


@rule("v_pk_(?!mov)")
def _packed(instruction):
    result, *sources = instruction.operands
    instruction.operands = [result]
    for picks, negations in (
        (instruction.take("op_sel", 0, 0, 0), instruction.take("neg_lo", 0, 0, 0)),
        (instruction.take("op_sel_hi", 1, 1, 1), instruction.take("neg_hi", 0, 0, 0)),
    ):
        for source, pick, negated in zip(sources, picks, negations, strict=False):
            half = source.half(pick, int(instruction.name[-2:]))
            instruction.operands.append(half._replace(negated=negated))


@rule("v_(pk_mov_b32|pack_b32_f16)")
def _chosen_halves(instruction):
    for n, pick in enumerate(instruction.take("op_sel", 0, 0)[:2], 1):
        instruction.operands[n] = instruction.operands[n].half(pick, int(instruction.name[-2:]))


@rule("v_fma_mix")
def _mixed_precision(instruction):
    picks, are_halves = instruction.take("op_sel", 0, 0, 0), instruction.take("op_sel_hi", 0, 0, 0)
    for n, (pick, is_half) in enumerate(zip(picks, are_halves, strict=True), 1):
        if is_half:
            instruction.operands[n] = instruction.operands[n].half(pick, 16)._replace(width=16)


# Other 16-bit instructions clear the high half.
@rule(r"v_(fma_mix(lo|hi)|min3|max3|med3|bitop3)_\w16")
def _half_of_the_result(instruction):
    instruction.change(0, shift=16 * ("mixhi" in instruction.name), width=16, keeps_rest=True)


@rule("v_cvt_pk_(fp|bf)8_f32")
def _chosen_half_of_the_result(instruction):
    half = instruction.take("op_sel", 0, 0, 0)[2]
    instruction.change(0, shift=16 * half, width=16, keeps_rest=True)


@rule("v_bitop3_")
def _truth_table(instruction):
    instruction.operands.append(Operand(INTEGER, *instruction.take("bitop3", 0)))


@rule("(global|flat|scratch)_")
def _cache_hints(instruction):
    for hint in ("nt", "sc0", "sc1"):
        instruction.take(hint)


@rule("(global|flat|scratch)_(store|atomic)|ds_(write|or|add)")
def _data_comes_first(instruction):
    operands, count = instruction.operands, 2 if "write2" in instruction.name else 1
    operands.insert(count, operands.pop(0))
    if instruction.name.endswith("_d16_hi"):
        instruction.name = instruction.name.removesuffix("_d16_hi")
        instruction.change(0, shift=16)


@rule("ds_(read|write)2")
def _two_places(instruction):
    *data, base = instruction.operands
    bits = int(instruction.name[-2:])
    step = bits // 8 * (64 if "st64" in instruction.name else 1)
    if len(data) == 1:
        data = [data[0].half(which, bits) for which in (0, 1)]
    first, second = (Operand(INTEGER, instruction.take(f"offset{n}", 0)[0] * step) for n in (0, 1))
    instruction.name = instruction.name.replace("st64", "")
    instruction.operands = [*data, first, base, second]


@rule("(global|flat|scratch|s_load)_|ds_(?!read2|write2|swizzle)")
def _offset(instruction):
    instruction.operands.append(Operand(INTEGER, *instruction.take("offset", 0)))
