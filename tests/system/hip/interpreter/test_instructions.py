"""The interpreter on written-out instructions. These need no ROCm."""

import re

import numpy as np
import pytest

from kernelserve_api.errors import DeviceError
from tests.system.hip.interpreter.machine import Machine, Program, Region, Resources

POISON = 0x7FFA7FFA
ONES = 0xFFFFFFFF
INF, NAN, SIGNALLING = 0x7F800000, 0x7FC00000, 0x7F800001
LANE = np.arange(64)
ALL = "row_mask:0xf bank_mask:0xf"


def f32(value):
    return int(np.float32(value).view("u4"))


def halves(low, high):
    return int(np.float16([low, high]).view("u4")[0])


@pytest.fixture(scope="module")
def machine(cache_dir):
    return Machine(cache_dir)


@pytest.fixture
def run(machine):
    """Runs instructions, with v2, v3 and so on set to the inputs, and gives v1 of each thread.

    s[0:1] is the address of a buffer of 4,096 bytes, and s[4:5] that of 16 read-only bytes.
    """

    def run(text, *inputs, blocks=1, threads=64, patience=1000, **resources):
        memory, constants = np.zeros((8, 128), "u4"), np.zeros(4, "u4")
        lines = ["v_lshlrev_b32 v9, 2, v0"]
        for n, (word, values) in enumerate(zip(memory[2:], inputs, strict=False), 2):
            word[:threads] = np.array(values) & ONES
            lines += [f"global_load_dword v{n}, v9, s[0:1] offset:{512 * n}"]
        high, low = divmod(constants.ctypes.data, 1 << 32)
        lines += [f"s_mov_b32 s4, {low:#x}", f"s_mov_b32 s5, {high:#x}", "s_mov_b64 s[6:7], exec"]
        lines += text.split("; ")
        lines += ["s_mov_b64 exec, s[6:7]", "global_store_dword v9, v1, s[0:1]", "s_endpgm"]
        listing = {0x100 + 4 * n: line for n, line in enumerate(lines)}
        program = Program(machine, "example.hip", listing, 0x100, Resources(**resources))
        program.patience = patience
        regions = [
            Region(each.ctypes.data, each.nbytes, each is memory) for each in (memory, constants)
        ]
        program.run(blocks, threads, memory.ctypes.data, regions)
        return memory[0, :threads].tolist()

    return run


def scalar(text):
    return f"{text}; v_mov_b32 v1, s8"


def scc(text):
    return scalar(f"{text}; s_cselect_b32 s8, 1, 0")


def flag(text):
    return f"{text}; v_cndmask_b32 v1, 0, 1, vcc"


def flat(space):
    return f"s_mov_b64 s[8:9], src_{space}_base; v_mov_b32 v4, v9; v_mov_b32 v5, s9"


# Corners that the product's kernels seldom reach, as (instructions, inputs, result).
EXAMPLES = [
    # Operands
    ("v_add_f32 v1, -|v2|, neg(0.5)", [f32(2)], f32(-2.5)),
    ("v_add_f16 v1, 1.0, v2", [halves(2, 7)], halves(3, 0)),
    ("v_mov_b64 v[2:3], -2; v_mov_b32 v1, v3", [], ONES),
    ("v_mov_b64 v[2:3], 0x80000000; v_mov_b32 v1, v3", [], 0),
    ("v_add_f64 v[2:3], 0x40080000, 1.0; v_cvt_f32_f64 v1, v[2:3]", [], f32(4)),
    ("v_accvgpr_write_b32 a2, 5; v_mov_b32 v2, 6; v_accvgpr_read_b32 v1, a2", [], 5),
    ("v_add_u32_sdwa v1, sext(v2), v2 src0_sel:BYTE_2 src1_sel:BYTE_2", [0xFE0000], 252),
    ("v_mov_b32_sdwa v1, v2 dst_sel:BYTE_1 dst_unused:UNUSED_PAD", [0x1234], 0x3400),
    ("v_mov_b32_sdwa v1, v2 dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE", [0x1234], 0x12347FFA),
    ("v_max3_i16 v1, v2, 3, -4", [0xFFFF], 0x7FFA0003),
    ("v_pk_add_f16 v1, v2, v2 op_sel:[1,0] neg_hi:[0,1]", [halves(1, 4)], halves(5, 0)),
    ("v_pk_mul_f32 v[2:3], v[2:3], 2.0 op_sel_hi:[0,0]; v_mov_b32 v1, v3", [f32(3), 0], f32(6)),
    ("v_pk_mov_b32 v[2:3], v[2:3], v[2:3] op_sel:[1,0]; v_sub_u32 v1, v2, v3", [1, 9], 8),
    ("v_fma_mix_f32 v1, v2, v2, 1.0 op_sel:[1,0,0] op_sel_hi:[1,1,0]", [halves(2, 3)], f32(7)),
    ("v_fma_mixhi_f16 v1, v2, v2, 0", [f32(3)], halves(0, 9) | 0x7FFA),
    # Integers
    ("v_perm_b32 v1, v2, v3, v4", [0x84838281, 0x04030201, 0x0D0C0702], 0xFF008403),
    ("v_perm_b32 v1, v2, v3, v4", [0x80000000, 0x00008000, 0x0B0A0908], 0xFF0000FF),
    ("v_bitop3_b32 v1, v2, v3, v4 bitop3:0x6a", [0xF0, 0xCC, 0xAA], 0x6A),
    ("v_bfe_i32 v1, v2, 4, 4", [0x1E0], -2),
    ("v_bfe_u32 v1, v2, 4, 32", [0x1E0], 0),
    ("v_alignbit_b32 v1, v2, v3, 36", [0xA, 0x10], 0xA0000001),
    ("v_lshlrev_b16 v1, 17, v2", [0x1C001], 0x8002),
    ("v_mul_i32_i24 v1, v2, 3", [0x01FFFFFF], -3),
    ("v_med3_i32 v1, 9, -1, 4", [], 4),
    ("v_ffbh_i32 v1, v2", [0xFFFF0000], 16),
    ("v_bcnt_u32_b32 v1, v2, 3", [0xF0000001], 8),
    ("v_ffbl_b32 v1, 0", [], -1),
    (flag("v_sub_co_u32 v1, vcc, 1, 2"), [], 1),
    (flag("s_mov_b64 vcc, -1; v_addc_co_u32 v1, vcc, -1, 0, vcc"), [], 1),
    ("v_mad_i64_i32 v[2:3], vcc, -1, 2, 1; v_mov_b32 v1, v3", [], -1),
    # Floats
    ("v_max_f32 v1, v2, 1.0", [NAN], f32(1)),
    ("v_max_f32 v1, v2, 1.0", [SIGNALLING], NAN | 1),
    ("v_min_f32 v1, 0, v2", [f32(-0.0)], f32(-0.0)),
    ("v_max_f32 v1, v2, 0", [f32(-0.0)], 0),
    (flag("v_cmp_lg_f32 vcc, v2, 0"), [NAN], 0),
    (flag("v_cmp_neq_f32 vcc, v2, 0"), [NAN], 1),
    (flag("v_cmp_class_f32 vcc, v2, 16"), [0x80000001], 1),
    (flag("v_cmp_class_f32 vcc, v2, 2"), [SIGNALLING], 0),
    ("v_cvt_i32_f32 v1, v2", [INF], 0x7FFFFFFF),
    ("v_cvt_u32_f32 v1, -1.0", [], 0),
    ("v_cvt_i32_f32 v1, v2", [NAN], 0),
    ("v_cvt_pk_bf16_f32 v1, v2, v3", [0x3F808000, 0x3F818000], 0x3F823F80),
    ("v_cvt_pk_bf16_f32 v1, v2, v3", [SIGNALLING, 0x7F7FFFFF], 0x7F807FC0),
    ("v_cvt_pk_fp8_f32 v1, v2, v3", [f32(17), f32(-19)], 0x7FFAE260),
    ("v_cvt_pk_fp8_f32 v1, v2, v3 op_sel:[0,0,1]", [f32(-1e-6), f32(248)], 0x80007FFA),
    ("v_cvt_f32_bf8_sdwa v1, v2 src0_sel:BYTE_1", [0xFF00], f32(-57344)),
    ("v_med3_f32 v1, v2, 4.0, -4.0", [INF], f32(4)),
    ("v_med3_f32 v1, v2, 4.0, -4.0", [NAN], f32(-4)),
    ("v_rndne_f32 v1, v2", [f32(2.5)], f32(2)),
    ("v_fract_f32 v1, v2", [f32(-1e-20)], 0x3F7FFFFF),
    ("v_frexp_exp_i32_f32 v1, v2", [1], -148),
    ("v_mul_f32 v1, 0.5, v2", [2], 1),
    ("v_exp_f32 v1, v2", [f32(-130)], 0),
    ("v_log_f32 v1, v2", [1], f32(-np.inf)),
    ("v_sin_f32 v1, v2", [f32(0.25)], f32(1)),
    # The scalar unit
    (scc("s_add_u32 s8, -1, 1"), [], 1),
    (scc("s_add_i32 s8, -1, 1"), [], 0),
    (scc("s_sub_i32 s8, 0x80000000, 1"), [], 1),
    (scc("s_max_i32 s8, 3, 3"), [], 1),
    (scc("s_min_u32 s8, 3, 3"), [], 0),
    (scc("s_mov_b32 s8, -1; s_cmpk_eq_i32 s8, 0xffff"), [], 1),
    (scc("s_mov_b32 s8, -1; s_cmpk_eq_u32 s8, 0xffff"), [], 0),
    (scalar("s_movk_i32 s8, 0xfff0; s_addk_i32 s8, 0xffff; s_mulk_i32 s8, 0xfffe"), [], 34),
    (scalar("s_bfe_i32 s8, 0xf00, 0x40008"), [], -1),
    (scalar("s_mov_b32 s8, 1; s_bitset1_b32 s8, 33"), [], 3),
    (scalar("s_lshl4_add_u32 s8, 3, 5"), [], 53),
    (scc("s_lshl1_add_u32 s8, 0x80000000, 0"), [], 1),
    (scalar("s_bfm_b32 s8, 35, 4"), [], 0x70),
    # Memory
    ("global_store_short_d16_hi v9, v2, s[0:1]; global_load_sshort v1, v9, s[0:1]", [-2 << 16], -2),
    ("global_store_byte v9, v2, s[0:1]; global_load_sbyte v1, v9, s[0:1] nt", [0x180], -128),
    ("ds_write2st64_b32 v9, v2, v3 offset1:1; ds_read_b32 v1, v9 offset:256", [1, 2], 2),
    ("ds_write_b32 v9, v2; v_add_u32 v3, -8, v9; ds_read_u8 v1, v3 offset:9", [0x8100], 0x81),
    ("ds_write_b32 v9, v2; ds_or_b32 v9, v3; ds_read_b32 v1, v9", [3, 6], 7),
    ("ds_write_b32 v2, v3; ds_add_u32 v2, v3; ds_read_b32 v1, v2", [8, 3], 65 * 3),
    (
        "global_atomic_add_x2 v4, v[2:3], s[0:1]; global_load_dword v1, v4, s[0:1] offset:4",
        [1 << 31, 1, 512],
        32 + 64,
    ),
    (f"{flat('shared')}; flat_store_dword v[4:5], v2; ds_read_b32 v1, v9", [5], 5),
    (f"{flat('private')}; flat_store_dword v[4:5], v2; scratch_load_dword v1, v9, off", [5], 5),
    # What was never written
    ("s_nop 0", [], POISON),
    (scalar("s_nop 0"), [], POISON),
    ("ds_read_b32 v1, v9", [], POISON),
    ("scratch_load_dword v1, off, off offset:4", [], POISON),
]


@pytest.mark.parametrize(("text", "inputs", "result"), EXAMPLES)
def test_example(run, text, inputs, result):
    assert run(text, *inputs, lds_bytes=512, scratch_bytes=256) == [result & ONES] * 64


def rows(change, size=16):
    """What the lanes' numbers become if each row's list of them is changed in this way."""
    return [value for row in LANE.reshape(-1, size).tolist() for value in change(row)]


def dpp(control):
    return f"v_mov_b32_dpp v1, v0 {control}"


def swizzle(pattern):
    return f"ds_swizzle_b32 v1, v0 offset:swizzle({pattern})"


SHUFFLES = {
    dpp(f"quad_perm:[3,0,0,2] {ALL}"): rows(lambda q: [q[3], q[0], q[0], q[2]], 4),
    dpp(f"row_shl:3 {ALL}"): rows(lambda row: row[3:] + [POISON] * 3),
    dpp(f"row_shr:3 {ALL} bound_ctrl:1"): rows(lambda row: [0] * 3 + row[:-3]),
    dpp(f"row_ror:3 {ALL}"): rows(lambda row: row[-3:] + row[:-3]),
    dpp(f"row_mirror {ALL}"): rows(reversed),
    dpp(f"row_half_mirror {ALL}"): rows(reversed, 8),
    dpp(f"row_newbcast:5 {ALL}"): rows(lambda row: [row[5]] * 16),
    dpp(f"wave_shl:1 {ALL} bound_ctrl:1"): [*range(1, 64), 0],
    dpp(f"wave_shr:1 {ALL}"): [POISON, *range(63)],
    dpp(f"wave_rol:1 {ALL}"): [*range(1, 64), 0],
    dpp(f"wave_ror:1 {ALL}"): [63, *range(63)],
    dpp(f"row_bcast:15 {ALL} bound_ctrl:1"): np.repeat([POISON, 15, 31, 47], 16),
    dpp("row_bcast:31 row_mask:0x4 bank_mask:0x2"): [POISON] * 36 + [31] * 4 + [POISON] * 24,
    f"v_sub_u32_dpp v1, v0, v0 row_ror:15 {ALL}": ([1] * 15 + [ONES - 14]) * 4,
    swizzle("SWAP,16"): rows(lambda half: half[16:] + half[:16], 32),
    swizzle("REVERSE,8"): rows(reversed, 8),
    swizzle("BROADCAST,8,2"): rows(lambda group: [group[2]] * 8, 8),
    swizzle("QUAD_PERM,1,1,0,3"): rows(lambda q: [q[1], q[1], q[0], q[3]], 4),
    swizzle('BITMASK_PERM,"01pip"'): LANE & 0b100111 ^ 0b001010,
    "ds_bpermute_b32 v1, v9, v0 offset:8": np.roll(LANE, -2),
    "v_mbcnt_lo_u32_b32 v1, -1, 0; v_mbcnt_hi_u32_b32 v1, -1, v1": LANE,
    scalar("v_readlane_b32 s8, v0, 37"): [37] * 64,
    "v_writelane_b32 v1, 9, 63": [POISON] * 63 + [9],
    "v_mov_b32 v1, 0; v_permlane16_swap_b32 v1, v0": rows(lambda h: [0] * 16 + h[:16], 32),
    "v_mov_b32 v1, 0; v_permlane32_swap_b32 v0, v1": [*range(32, 64)] + [0] * 32,
    # With lane 0 inactive
    f"s_mov_b64 exec, -2; {dpp(f'wave_shr:1 {ALL}')}": [POISON, POISON, *range(1, 63)],
    "s_mov_b64 exec, -2; v_mov_b32 v2, 0; ds_bpermute_b32 v1, v2, v1": [POISON] + [0] * 63,
    scalar("s_mov_b64 exec, -2; v_readfirstlane_b32 s8, v0"): [POISON] + [1] * 63,
    flag("s_mov_b64 exec, -2; v_cmp_eq_u32 vcc, 0, 0; s_mov_b64 exec, -1"): [0] + [1] * 63,
}


@pytest.mark.parametrize("text", SHUFFLES)
def test_lanes(run, text):
    assert run(text) == list(SHUFFLES[text])


def test_waves_meet_at_a_barrier_and_the_last_may_be_partial(run):
    mirror = "ds_write_b32 v9, v0; s_barrier; v_sub_u32 v2, 0x18c, v9; ds_read_b32 v1, v2"
    assert run(mirror, threads=100, lds_bytes=400) == list(range(99, -1, -1))


def test_each_block_has_its_number_and_fresh_lds(run):
    text = "ds_read_b32 v1, v9; ds_write_b32 v9, v0; v_add_u32 v1, s2, v1"
    assert run(text, blocks=3, lds_bytes=256) == [POISON + 2] * 64


def test_each_lane_has_its_own_scratch(run):
    text = "scratch_store_dword off, v0, off; scratch_load_dword v1, off, off"
    assert run(text, scratch_bytes=4) == list(LANE)


FAULTS = {
    "v_dot2_f32_f16 v1, v2, v3, v4": "unknown instruction",
    "v_add_f32_e64 v1, v2, v3 clamp": "unknown operand or modifier clamp",
    "v_add_f32_e64 v1, v2, v3 offset:4": "unknown operand or modifier offset",
    "v_mov_b32 v1, ttmp0": "unknown operand or modifier ttmp0",
    "v_mov_b32_sdwa v1, v2 dst_unused:UNUSED_SEXT": "unknown modifier UNUSED_SEXT",
    dpp(f"row_xmask:1 {ALL}"): "unknown DPP control",
    swizzle("FFT,1"): "unknown swizzle",
    "v_pk_add_f32 v[2:3], v[2:3], 1.0": "the high half of a constant",
    "v_mov_b32 v16, 0": "a register that the kernel's descriptor does not ask for",
    "v_add_u32 v1, -v2, v3": "a sign modifier on an integer",
    "v_add_f64 v[2:3], v2, v3": "an operand of the wrong size",
    "v_add_u32 v1, v2": "too few operands",
    "global_load_dword v1, v9, s[0:1] offset:3844": "lane 63 loads 4 bytes at .* outside the arg",
    "global_store_byte v9, v1, s[0:1] offset:-1": "lane 0 stores 1 bytes at .* outside the arg",
    "flat_load_dword v1, v[2:3] offset:2": "at 0x7ffa7ffa7ffa7ffc, which is outside the arg",
    "s_load_dwordx4 s[8:11], s[4:5], 0x4": "loads 16 bytes at .* outside the arguments",
    "global_store_dword v9, v1, s[4:5]": "read-only",
    "ds_read_b32 v1, v9 offset:4": "lane 63 loads 4 bytes at 0x100, which is outside the block's",
    "ds_write2_b32 v9, v1, v1 offset1:1": "lane 63 stores .* outside the block's LDS",
    "scratch_store_dwordx2 off, v[2:3], off offset:4": "outside the lane's scratch",
    "global_load_dwordx4 v[2:5], v9, s[0:1] offset:2": "misaligned",
    "global_store_short v9, v1, s[0:1] offset:1": "misaligned",
    "s_load_dword s8, s[0:1], 0x2": "misaligned",
    "ds_read_b32 v1, v0": "lane 1 loads 4 bytes at 0x1, which is misaligned",
    "scratch_load_ushort v1, off, off offset:1": "misaligned",
    "s_branch 100": "a jump to where no instruction starts",
    "s_branch 65535": "the wave does not end",
}


@pytest.mark.parametrize("text", FAULTS)
def test_a_fault_names_the_kernel_and_the_instruction(run, text):
    where = re.escape(f"example.hip: `{text}` at kernel+0x10: ")
    with pytest.raises(DeviceError, match=f"{where}.*{FAULTS[text]}"):
        run(text, vector_registers=16, lds_bytes=256, scratch_bytes=8)


def test_a_fault_names_the_block_and_the_wave(run):
    text = "v_lshl_add_u32 v2, s2, 9, v9; ds_read_b32 v1, v2"
    with pytest.raises(DeviceError, match="in wave 1 of block 2, lane 6 loads"):
        run(text, blocks=4, threads=128, lds_bytes=4 * (256 + 70))


def test_an_inactive_lane_touches_no_memory(run):
    assert run("s_mov_b64 exec, 1; ds_read_b32 v2, v9; v_mov_b32 v1, 0", lds_bytes=4)[0] == 0


def test_code_must_end(machine):
    program = Program(machine, "example.hip", {0: "s_nop 0"}, 0, Resources())
    with pytest.raises(DeviceError, match="runs off the end of the code"):
        program.run(1, 1, 0, [])
