"""Stands in for the inline PTX, so that the rest of a tensor-core kernel can be checked without an NVIDIA GPU.

The work-items of a warp exchange their registers through local memory, as the PTX manual lays the fragments out.
"""

import re
from dataclasses import replace

_FUNCTIONS = """
#define copy_async(target, source, valid) (*(target) = (valid) ? *(global const uint4 *)(source) : (uint4)(0))
#define copy_async_cached copy_async
#define copy_or_fill(target, source, valid, fill) \\
    (*(target) = (valid) ? *(global const uint4 *)(source) : (uint4)(fill))
#define wait_until_5_batches_are_left()
#define wait_until_3_batches_are_left()
#define wait_until_4_batches_are_left()
#define end_batch_of_copies()
#define wait_until_0_batches_are_left()
#define wait_until_1_batches_are_left()
#define wait_until_2_batches_are_left()
#define load_matrices(row) emulated_load(row, false, exchange)
#define load_matrices_transposed(row) emulated_load(row, true, exchange)
#define multiply_add(a, b, sum) emulated_multiply(a, b, sum, exchange)

uint4 emulated_load(local const uint4 *row, bool transposed, local uint4 *exchange)
{
    const int lane = get_local_id(0) % 32;
    local uint4 *rows = exchange + get_local_id(0) - lane;
    barrier(CLK_LOCAL_MEM_FENCE);
    rows[lane] = *row;
    barrier(CLK_LOCAL_MEM_FENCE);
    uint words[4];
    for (int matrix = 0; matrix < 4; matrix++) {
        local const ushort *values = (local const ushort *)(rows + 8 * matrix);
        const int first = transposed ? lane % 4 * 16 + lane / 4 : lane * 2;
        words[matrix] = values[first] | (uint)values[first + (transposed ? 8 : 1)] << 16;
    }
    return vload4(0, words);
}

Sums emulated_multiply(uint4 a, uint2 b, Sums sum, local uint4 *exchange)
{
    const int lane = get_local_id(0) % 32;
    local uint4 *lefts = exchange + get_local_id(0) - lane, *rights = lefts + 256;
    barrier(CLK_LOCAL_MEM_FENCE);
    lefts[lane] = a;
    rights[lane] = (uint4)(b, 0, 0);
    barrier(CLK_LOCAL_MEM_FENCE);
    Sum added[4] = {0, 0, 0, 0};
    for (int at = 0; at < 4; at++) {
        for (int pair = 0; pair < 4; pair++) {
            local const uint4 *row = lefts + lane / 4 * 4 + pair, *column = rights + (lane % 4 * 2 + at % 2) * 4 + pair;
            added[at] += word_product(row, at / 2, column, 0) + word_product(row, at / 2 + 2, column, 1);
        }
    }
    return sum + vload4(0, added);
}
"""
_REAL = re.compile(r"// Starts copying 16 bytes.*?return \(\w+4\)\(s0, s1, s2, s3\);\n}", re.DOTALL)
_HALF_PRODUCT = """
typedef float Sum;
typedef float4 Sums;

float word_product(local const uint4 *a, int a_word, local const uint4 *b, int b_word)
{
    return dot(vload_half2(a_word, (local const half *)a), vload_half2(b_word, (local const half *)b));
}
"""
_BYTE_PRODUCT = """
typedef int Sum;
typedef int4 Sums;

int word_product(local const uint4 *a, int a_word, local const uint4 *b, int b_word)
{
    const int4 terms = convert_int4(((local const %s4 *)a)[a_word]) * convert_int4(((local const %s4 *)b)[b_word]);
    return terms.x + terms.y + terms.z + terms.w;
}
"""
_BYTES = {"s": "char", "u": "uchar"}
_WARP_GROUP_FUNCTIONS = """
#define copy_async(target, source, valid) copy_or_fill(target, source, valid, 0)
#define copy_async_cached copy_async
#define copy_or_fill(target, source, valid, fill) \\
    (stages[(target) / 16] = (valid) ? *(global const uint4 *)(source) : (uint4)(fill))
#define block_at(address) ((address) >> 4)

// One of the two chunks that an instruction takes from a line. The swizzle is of the address's own bits.
local const uint4 *chunk_at(local const uint4 *stages, uint block, int line, int chunk)
{
    const uint place = block + 8 * line + chunk;
    return stages + (place ^ (place >> 3 & 7));
}

void multiply_lines(Sum *sums, int columns, local const uint4 *stages, uint left, uint right, int keep)
{
    const int lane = get_local_id(0) % 32, warp = get_local_id(0) / 32 % 4;
    for (int at = 0; at < columns / 2; at++) {
        const int row = 16 * warp + lane / 4 + at / 2 % 2 * 8, column = at / 4 * 8 + lane % 4 * 2 + at % 2;
        Sum sum = keep ? sums[at] : 0;
        for (int word = 0; word < 8; word++) {
            local const uint4 *a = chunk_at(stages, left, row, word / 4);
            local const uint4 *b = chunk_at(stages, right, column, word / 4);
            sum += word_product(a, word % 4, b, word % 4);
        }
        sums[at] = sum;
    }
}
"""
#: For operands that lie along the depth, which are all that wgmma takes of bytes.
_WARP_GROUP_STATEMENTS = {
    r'asm volatile\("//sm_90a .shared.*stages\[(\d+)\].*': r"local uint4 stages[\1 / 16];\nmemory = 0;",
    r'asm volatile\(".reg .\w+ sum<(\d+)>;"\);': r"Sum sums[\1];",
    r'(?s)asm volatile\("{ .reg .pred keep.*?m64n(\d+)k.*?"sum(\d+).*?:: "l"\((.*?)\), "l"\((.*?)\), "r"\((.*?)\)\);': (
        r"multiply_lines(sums + \2, \1, stages, \3, \4, \5);"
    ),
    r'asm volatile\("mov.\w+ %0, sum(\d+); mov.\w+ %1, sum(\d+);" : "=."\((\w+)\), "=."\((\w+)\)\);': (
        r"\3 = sums[\1]; \4 = sums[\2];"
    ),
    r'asm volatile\("(//sm_90a|cp.async.\w+_group).*': "",
}
_REAL_WARP_GROUP = re.compile(r"// Starts copying 16 bytes.*?>> 4;\n}", re.DOTALL)
_REAL_DOT = re.compile(r'asm\("dp4a\.(\w)32\.(\w)32.*')
_DOT = """const int4 terms = convert_int4(as_%s4(a)) * convert_int4(as_%s4(b));
sum += terms.x + terms.y + terms.z + terms.w;"""
_SHUFFLE = """
#define from_neighbour(value, bits) emulated_shuffle(value, bits, (local float *)exchange)

float emulated_shuffle(float value, int bits, local float *exchange)
{
    barrier(CLK_LOCAL_MEM_FENCE);
    exchange[get_local_id(0)] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    return exchange[get_local_id(0) ^ bits];
}
"""
_REAL_SHUFFLE = re.compile(r"// The value of the work-item whose number.*?return result;\n}", re.DOTALL)
_HALVES = """{ const float2 x = vload_half2(0, (half *)&a), y = vload_half2(0, (half *)&b);
vstore_half2(%s, 0, (half *)&a); }"""
#: Statements in C, by the instruction that a helper function's inline PTX starts with.
_STATEMENTS = {
    "cvt.rn.f16x2": "vstore_half2(pair, 0, (half *)&word);",
    "add.rn.f32": "volatile float unfused = a; a = unfused + 0x1.8p23f;",
    "cvt.rni.s32": "whole = convert_int_sat_rte(value);",
    "cvt.pack.sat.u8": "word = word << 16 | as_ushort(convert_uchar2_sat((int2)(low, high)));",
    "cvt.pack.sat.s8": "word = word << 16 | as_ushort(convert_char2_sat((int2)(low, high)));",
    "ex2.approx": "a = exp2(a);",
    "rcp.approx": "a = 1 / a;",
    "prmt": "a = as_uint(shuffle(as_uchar8((uint2)(a, b)), convert_uchar4((uint4)(c, c >> 4, c >> 8, c >> 12))));",
    "lop3": "bits = (bits & mask) | others;",
    "max.NaN.f16x2": _HALVES % "x < y ? y : x",
    "min.NaN.f16x2": _HALVES % "x > y ? y : x",
    "sub.f16x2": _HALVES % "x - y",
}
_FLOAT_PRODUCT = """
typedef float Sum;
typedef float4 Sums;

float word_product(local const uint4 *a, int a_word, local const uint4 *b, int b_word)
{
    return as_float(((local const uint *)a)[a_word] & ~8191u) * as_float(((local const uint *)b)[b_word] & ~8191u);
}
"""
_REAL_SHORT_PRODUCT = re.compile(r"// The warp's 16x8 sums, plus a 16x8 matrix of halves.*?\n}", re.DOTALL)
_SHORT_PRODUCT = "#define multiply_add_short(a, b, sum) multiply_add((uint4)(a, 0, 0), (uint2)(b, 0), sum)"
_REMAINDERS = "static inline float4 add_remainders(uint4 a, uint2 b, float4 sum)"
_REMAINDERS_WITH_EXCHANGE = """#define add_remainders(a, b, sum) emulated_remainders(a, b, sum, exchange)
float4 emulated_remainders(uint4 a, uint2 b, float4 sum, local uint4 *exchange)"""
_REAL_HIGH_WORD = re.compile(r'asm\("{ .reg .u32 low;.*\n.*')
_HIGH_WORD = "high = ((ulong)lifted * (2u * multiplier) + addend) >> 32;"
_REAL_PREFETCH = re.compile(r'asm volatile\("prefetch.*')
_KERNEL_START = re.compile(r"^kernel void.*?^{\n", re.DOTALL | re.MULTILINE)


def emulated(plan):
    def without_ptx(source):
        source = _REAL_SHUFFLE.sub(_SHUFFLE, _REAL_SHORT_PRODUCT.sub(_SHORT_PRODUCT, source))
        source = _REAL_HIGH_WORD.sub(_HIGH_WORD, source)
        for instruction, statement in _STATEMENTS.items():
            source = re.sub(rf'asm\("{re.escape(instruction)}.*', statement, source)
        source = _REAL_DOT.sub(lambda found: _DOT % tuple(map(_BYTES.get, found.groups())), source)
        types = re.search(r"s32\.(\w)8\.(\w)8", source)
        product = _BYTE_PRODUCT % tuple(map(_BYTES.get, types.groups())) if types else _HALF_PRODUCT
        if "tf32" in source:
            source, product = source.replace(_REMAINDERS, _REMAINDERS_WITH_EXCHANGE), _FLOAT_PRODUCT
        if "wgmma" in source:
            source = _REAL_WARP_GROUP.sub(lambda _: product + _WARP_GROUP_FUNCTIONS, source)
            for pattern, statement in _WARP_GROUP_STATEMENTS.items():
                source = re.sub(pattern, statement, source)
        source = _REAL.sub(
            lambda _: product + _FUNCTIONS, _REAL_PREFETCH.sub("*(global const volatile char *)address;", source)
        )
        return _KERNEL_START.sub(r"\g<0>local uint4 exchange[512];\n", source) if "emulated_" in source else source

    return replace(plan, launches=tuple(replace(launch, source=without_ptx(launch.source)) for launch in plan.launches))
