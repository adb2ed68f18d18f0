// Writes the indexer's key of one block, in the layout that block_key.py describes. This file has no kernel.
//
// The THREADS_PER_ROW tasks of a row-wise kernel share a key, and all of them must call these functions together. Each
// holds INDEX_PARTS vectors of 16 values. Its vector `part` starts at value `index_part_start(part)`, and must be zero
// from value INDEX_DIM on.
//
// A quantized key has one scale. The rotation spreads large channels over all others, so that they do not set that
// scale. The queries are rotated likewise, which leaves the dot products as they were, but for a common factor.
//
// Constants from Python:
//   INDEX_DIM, INDEX_PADDED             the values in a key, and that rounded up to 32
//   INDEX_QUANTIZED, INDEX_ROTATION     whether it is stored as bytes, and the order of their Hadamard matrix
//   INDEX_VALUE_BYTES, INDEX_KEY_BYTES  its size without and with the scale
#define INDEX_PARTS ((INDEX_PADDED / 16 + THREADS_PER_ROW - 1) / THREADS_PER_ROW)

INLINE int index_part_start(int part) {
    return 16 * (part * THREADS_PER_ROW + THREAD_IN_ROW);
}

#if INDEX_QUANTIZED
// Multiplies by the Hadamard matrix of order 16. Four equal steps do that, if each also sorts its results.
INLINE float16 index_rotate16(float16 x) {
    UNROLL
    for (int step = 0; step < 4; step++) {
        x = (float16)(x.even + x.odd, x.even - x.odd);
    }
    return x;
}

// Multiplies by a Hadamard matrix of ones and minus ones.
INLINE void index_rotate(float16 *parts) {
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        parts[part] = index_rotate16(parts[part]);
#if GPU_FAMILY
        UNROLL
        for (int span = 1; span < MIN(THREADS_PER_ROW, INDEX_ROTATION / 16); span *= 2) {
            const float sign = THREAD_IN_ROW & span ? -1.0f : 1.0f;
            parts[part] = fma(parts[part], sign, intel_sub_group_shuffle_xor(parts[part], span));
        }
#endif
    }
    UNROLL
    for (int span = 1; span < INDEX_ROTATION / 16 / THREADS_PER_ROW; span *= 2) {
        UNROLL
        for (int part = 0; part < INDEX_PARTS; part++) {
            if (!(part & span)) {
                const float16 first = parts[part];
                parts[part] = first + parts[part + span];
                parts[part + span] = first - parts[part + span];
            }
        }
    }
}

// Replaces the values by their codes, which are whole numbers from -127 to 127. Returns their scale.
INLINE float index_quantize(float16 *parts) {
    index_rotate(parts);
    float16 peaks = 0;
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        const float16 magnitudes = fabs(parts[part]);
        peaks = MAX(peaks, magnitudes);
    }
    const float peak = row_reduce_max(max16(peaks));
    const float factor = peak > 1e-30f ? 127 / peak : 0;
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        parts[part] = (parts[part] * factor + ROUNDING_MAGIC) - ROUNDING_MAGIC;
    }
    return peak / 127;
}

INLINE uint4 index_pack_codes(float16 codes) {
    return as_uint4(convert_char16(convert_int16(codes)));
}
#endif

// Writes a key to its row of INDEX_KEY_BYTES. This overwrites `parts`.
INLINE void write_block_key(float16 *parts, global uchar *row) {
#if INDEX_QUANTIZED
    const float scale = index_quantize(parts);
    if (THREAD_IN_ROW == 0) {
        *(global float *)(row + INDEX_VALUE_BYTES) = scale;
    }
#endif
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        const int start = index_part_start(part);
        if (start < INDEX_PADDED) {
#if INDEX_QUANTIZED
            vstore4(index_pack_codes(parts[part]), 0, (global uint *)(row + start));
#else
            vstore16(parts[part], 0, (global float *)row + start);
#endif
        }
    }
}
