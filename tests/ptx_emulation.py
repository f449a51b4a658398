"""Stands in for the inline PTX, so that the rest of a tensor-core kernel can be checked without an NVIDIA GPU.

The work-items of a warp exchange their registers through local memory, as the PTX manual lays the fragments out.
"""

import re
from dataclasses import replace

_FUNCTIONS = """
#define copy_async(target, source, valid) (*(target) = (valid) ? *(global const uint4 *)(source) : (uint4)(0))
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

float pair_product(local const uint4 *a, int a_word, local const uint4 *b, int b_word)
{
    return dot(vload_half2(a_word, (local const half *)a), vload_half2(b_word, (local const half *)b));
}

float4 emulated_multiply(uint4 a, uint2 b, float4 sum, local uint4 *exchange)
{
    const int lane = get_local_id(0) % 32;
    local uint4 *lefts = exchange + get_local_id(0) - lane, *rights = lefts + 256;
    barrier(CLK_LOCAL_MEM_FENCE);
    lefts[lane] = a;
    rights[lane] = (uint4)(b, 0, 0);
    barrier(CLK_LOCAL_MEM_FENCE);
    float added[4] = {0, 0, 0, 0};
    for (int at = 0; at < 4; at++) {
        for (int pair = 0; pair < 4; pair++) {
            local const uint4 *row = lefts + lane / 4 * 4 + pair, *column = rights + (lane % 4 * 2 + at % 2) * 4 + pair;
            added[at] += pair_product(row, at / 2, column, 0) + pair_product(row, at / 2 + 2, column, 1);
        }
    }
    return sum + vload4(0, added);
}
"""
_REAL = re.compile(r"// Starts copying 16 bytes.*?return \(float4\)\(s0, s1, s2, s3\);\n}", re.DOTALL)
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
_WEIGHT_FUNCTIONS = """
#define power_of_two(x) exp2(x)

uint pack_halves(float2 pair)
{
    uint word;
    vstore_half2(pair, 0, (half *)&word);
    return word;
}
"""
_REAL_WEIGHT_FUNCTIONS = re.compile(r"static inline float power_of_two.*?return word;\n}", re.DOTALL)
_REAL_PREFETCH = re.compile(r'asm volatile\("prefetch.*')
_KERNEL_START = re.compile(r"^kernel void.*?^{\n", re.DOTALL | re.MULTILINE)


def emulated(plan):
    def without_ptx(source):
        source = _REAL_SHUFFLE.sub(_SHUFFLE, _REAL_WEIGHT_FUNCTIONS.sub(_WEIGHT_FUNCTIONS, source))
        source = _REAL.sub(_FUNCTIONS, _REAL_PREFETCH.sub("*(global const volatile char *)address;", source))
        return _KERNEL_START.sub(r"\g<0>local uint4 exchange[512];\n", source) if "emulated_" in source else source

    return replace(plan, launches=tuple(replace(launch, source=without_ptx(launch.source)) for launch in plan.launches))
