// What the attention kernels need beside xmx.cl: writing its A operands, and its product of bytes.

// What to take from scores so that the largest weight is 2^14, which keeps small ones clear of FP16's denormals.
// From a huge score, rounding may take more than FP16 has room for.
INLINE float weight_base(float peak) { return peak - (peak - 14) > 15 ? peak : peak - 14; }

// Column `column` of an A in local memory. A sub-group writes LANES neighbouring columns.
#if ON_GPU && LANES == 16
void __attribute__((overloadable)) intel_sub_group_block_write_us8(local ushort *at, ushort8 values);
INLINE void write_column(local ushort *a, int column, ushort8 values) { intel_sub_group_block_write_us8(a, values); }
#else
INLINE void write_column(local ushort *a, int column, ushort8 values) { REPEAT(i, 8, a[16 * i + column] = values[i % 8]); }
#endif

// Each lane's floats, in local memory as [value][lane]. They are written four or eight at a time, and read likewise.
#if ON_GPU
void __attribute__((overloadable)) intel_sub_group_block_write4(local uint *at, uint4 values);
void __attribute__((overloadable)) intel_sub_group_block_write8(local uint *at, uint8 values);
uint4 __attribute__((overloadable)) intel_sub_group_block_read4(local const uint *at);
INLINE void write_floats(local uint *at, float8 values, const int count) {
    if (count == 8) intel_sub_group_block_write8(at, as_uint8(values));
    else intel_sub_group_block_write4(at, as_uint4(values.lo));
}
INLINE float8 read_floats(local const uint *at, const int count) {
    return as_float8(count == 8 ? intel_sub_group_block_read8(at) : (uint8)(intel_sub_group_block_read4(at), (uint4)0));
}
#else
INLINE void write_floats(local uint *at, float8 values, const int count) { REPEAT(i, count, at[i * LANES + LANE] = as_uint(values[i % 8])); }
INLINE float8 read_floats(local const uint *at, const int count) {
    float8 values = 0;
    REPEAT(i, count, values[i % 8] = as_float(at[i * LANES + LANE]));
    return values;
}
#endif

// As matrix_mad, for signed bytes: A is 8 x 32, and B is 32 x LANES.
#if ON_GPU && XMX
int8 __attribute__((overloadable)) intel_sub_group_i8_i8_matrix_mad_k32(xmx_a_t a, int8 b, int8 sums);
INLINE int8 byte_matrix_mad(xmx_a_t a, int8 b, int8 sums) { return intel_sub_group_i8_i8_matrix_mad_k32(a, b, sums); }
#else
INLINE int byte_row_times(int own, int16 even, int16 odd, int sum) {
    REPEAT(k, 16, const int pair = sub_group_broadcast(own, k * LANES / 16) >> (k % (16 / LANES) * 16);
           sum += (char)pair * even[k] + (char)(pair >> 8) * odd[k]);
    return sum;
}

NOINLINE int8 byte_matrix_mad(xmx_a_t a, int8 b, int8 sums) {
    const int16 pairs = convert_int16(as_short16(b));
    REPEAT(m, 8, sums[m % 8] = byte_row_times(a[m % 8], pairs << 24 >> 24, pairs >> 8, sums[m % 8]));
    return sums;
}
#endif
