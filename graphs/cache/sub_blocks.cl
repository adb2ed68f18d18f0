// How a GPU lane reads and dequantizes 32 values (a sub-block) of its own key's K or V. This is all that the fast
// attention kernels know of a cache type. A sub-group reads 16 consecutive keys (a key tile), one for each lane.
//
// Python includes this header twice, with k_tile_ and then v_tile_ before every name that it defines. Both halves
// below, for quantized and for floating-point types, define:
//   read_sub_block(rows, centring, key, index, needs_values)
//       loads sub-block `index` of row `key` of the tile at `rows`. `needs_values` is false if only the bound is used.
//   sub_block_bound(sub_block)
//       returns a number that none of its magnitudes exceeds, with which the caller scales it into FP16's range.
//   sub_block_values(sub_block, part, factor)
//       returns its first (`part` 0) or last (`part` 1) 16 values, times `factor`.
//
// Constants from Python:
//   ROW_VALUES, ROW_BYTES  the values in a row, and the distance from one row to the next
//   CODE_BITS              the bits of a quantized code, or 0 for a floating-point type
//   SIGNED_CODES           1 if codes are signed bytes, which have no offset
//   BLOCK_BYTES            the size of a GGUF block: 32 values if quantized, and otherwise one
//   EXTRA_BYTES            BLOCK_BYTES % 4. A cache type has these bytes at the start of its block
//   CENTRED                1 for kv4, kv3 and kv2, which have a step for each row and a centre (the page's mean) for
//                          each channel, in place of a scale in each block
// RegisterBlock, codes, scale, bias and float_value come from the format's reader, in dequant/.

#define SUB_BLOCKS ((ROW_VALUES + 31) / 32)

#if CODE_BITS
// A value is `code * step + offset`, plus its channel's centre in a centred type.
typedef struct {
    uint8 bytes;  // These are the 32 codes, one in each byte.
    float step;
    float offset;
    global const half *centre;
} SubBlock;

#define LOADED_WORDS ((BLOCK_BYTES + 3) / 4)

// Makes a block of the aligned words that cover it. With `starts_mid_word`, it starts two bytes into the first word.
INLINE RegisterBlock realign_block(const uint *loaded, bool starts_mid_word) {
    RegisterBlock block;
    block.extra = starts_mid_word ? loaded[0] >> 16 : loaded[0];
    UNROLL
    for (int i = 0; i < BLOCK_BYTES / 4; i++) {
        if (!EXTRA_BYTES) {
            block.words[i] = loaded[i];
        } else {
            const ushort2 straddling = (ushort2)(as_ushort2(loaded[i]).y, as_ushort2(loaded[i + 1]).x);
            block.words[i] = starts_mid_word ? loaded[i + 1] : as_uint(straddling);
        }
    }
    return block;
}

// Every other block with two extra bytes starts in the middle of a word. Whole words load fastest, so this loads the
// words around the block, which still lie within the tile, and shifts them.
INLINE SubBlock read_sub_block(global uchar *rows, Centring centring, int key, int index, const bool needs_values) {
    const uint offset_in_row = index * BLOCK_BYTES;
    const uint offset_in_tile = key * ROW_BYTES + offset_in_row;
    // If rows are whole words, all lanes have the same alignment, and the compiler should see that.
    const uint alignment = ROW_BYTES % 4 ? offset_in_tile : offset_in_row;
    const bool starts_mid_word = EXTRA_BYTES && (alignment & 2);
    const bool transposed = needs_values && can_read_transposed(ROW_BYTES);
    global const uint *words = (global const uint *)(rows + (offset_in_tile & ~3u));

    uint8 first_eight = 0;
    if (transposed) {
        first_eight = read_transposed(rows, ROW_BYTES, offset_in_row / 4);
    }
    // REPEAT also compiles the steps that it skips, so min and % keep their indexes in range.
    uint loaded[LOADED_WORDS + 1] = {0};
    REPEAT(i, LOADED_WORDS, loaded[min(i, LOADED_WORDS)] = transposed && i < 8 ? first_eight[i % 8] : words[i]);
    const RegisterBlock block = realign_block(loaded, starts_mid_word);

    SubBlock sub_block = {0, scale(&block, 0, 0), 0};
    REPEAT(i, 8, sub_block.bytes[i % 8] = codes(&block, 0, i % 8));
#if !SIGNED_CODES
    sub_block.offset = bias(&block, 0, 0);
#endif
    if (CENTRED) {
        sub_block.step = vload_half(key, centring.step);
        sub_block.offset *= sub_block.step;
        sub_block.centre = centring.centre + 32 * index;
    }
    // A transposed load gives a lane the row of its own number. If it asked for another, that row holds no key.
    if (transposed && key != LANE) {
        sub_block.offset = 0;
        sub_block.step = 0;
    }
    return sub_block;
}

// In Q8_0, Q4_0 and IQ4_NL, the codes of every even block start in the middle of a word. Shifting them all would take
// two instructions for each word. So `gather_block` only moves the first two bytes to the end, which rotates the codes.
#define ROTATES_CODES (EXTRA_BYTES == 2 && CODE_BITS % 4 == 0 && ROW_BYTES % 4 == 0)

// Returns by how many places `gather_block` rotates the codes of a row's block `index`.
INLINE int code_rotation(int index) {
    return ROTATES_CODES && !(index & 1) ? 2 : 0;
}

// Returns the place in a sub-block that lies `distance` after `place`. The low and the high nibbles rotate separately.
INLINE int rotate_place(int place, int distance) {
    const int last = ROTATES_CODES ? BLOCK_BYTES - 3 : 31;
    return (place & ~last) | ((place + distance) & last);
}

// Loads the block that lies `common + offset` bytes into a tile, and leaves it packed. Loads with the same `common`
// and constant offsets share one address. If rows are whole words, `common` must be whole words too.
// Code number n of the result is that of channel `rotate_place(n, code_rotation(index))`.
INLINE RegisterBlock gather_block(global uchar *rows, uint common, uint offset) {
    if (ROW_BYTES % 4) {
        offset += common;
    } else {
        rows += common;
    }
    global const uint *words = (global const uint *)(rows + (EXTRA_BYTES ? offset & ~3u : offset));
    uint loaded[LOADED_WORDS + 1] = {0};
    REPEAT(i, LOADED_WORDS, loaded[min(i, LOADED_WORDS)] = words[i]);
    const bool starts_mid_word = EXTRA_BYTES && (offset & 2);
    if (!ROTATES_CODES) {
        return realign_block(loaded, starts_mid_word);
    }
    RegisterBlock block = realign_block(loaded, true);
    const int last = BLOCK_BYTES / 4 - 1;
    block.extra = loaded[0] >> (starts_mid_word ? 16 : 0);
    block.words[last] = bitselect(block.words[last], loaded[0], starts_mid_word ? 0 : 0xffff0000u);
    return block;
}

// Returns one of four words in which a block's codes, or IQ4's indices, lie as the nibbles of Q4_0 do. A code of three
// bits is at the top of its nibble.
#if CODE_BITS == 3
INLINE uint packed_codes(const RegisterBlock *block, const int word) {
    return codes_in_nibbles(block, word);
}
#elif CODE_BITS == 4 || IQ4
INLINE uint packed_codes(const RegisterBlock *block, const int word) {
    return block->words[BLOCK_BYTES / 4 - 4 + word];
}
#endif

// In a centred type, all lanes of the sub-group must call this together.
INLINE float sub_block_bound(SubBlock sub_block) {
    float max_centre = 0;
    if (CENTRED) {
        UNROLL
        for (int i = 0; i < 32; i += LANES) {
            max_centre = fmax(max_centre, fabs(vload_half(i + LANE, sub_block.centre)));
        }
    }
    const float max_code = SIGNED_CODES ? 128 : 1 << CODE_BITS;
    const float bound = fma(fabs(sub_block.step), max_code, fabs(sub_block.offset));
    return CENTRED ? fma(sub_group_reduce_max(max_centre), centre_weight(sub_block.step), bound) : bound;
}

// Dequantizes the four codes in `bytes`. Each is converted where it lies, with no shift, and `steps` makes up for that.
INLINE float4 dequantize_word(uint bytes, float4 steps, float4 offsets) {
    if (SIGNED_CODES) {
        bytes ^= 0x80808080u;  // This adds 128 to each code, which the offset takes back.
    }
    return fma(convert_float4(bytes & (uint4)(0xff, 0xff00, 0xff0000, 0xff000000)), steps, offsets);
}

// Returns `offset` for each of the four channels from 4 * word on. A centred type adds their centres times `factor`.
INLINE float4 word_offsets(SubBlock sub_block, const int word, float offset, float factor) {
    if (!CENTRED) {
        return offset;
    }
    return fma(vload_half4(word, sub_block.centre), factor * centre_weight(sub_block.step), offset);
}

INLINE float16 sub_block_values(SubBlock sub_block, const int part, float factor) {
    const uint4 bytes = part ? sub_block.bytes.hi : sub_block.bytes.lo;
    const float step = sub_block.step * factor;
    const float offset = SIGNED_CODES ? -128 * step : sub_block.offset * factor;
    const float4 steps = step * (float4)(1, 0x1p-8f, 0x1p-16f, 0x1p-24f);
    return (float16)(dequantize_word(bytes.s0, steps, word_offsets(sub_block, 4 * part, offset, factor)),
                     dequantize_word(bytes.s1, steps, word_offsets(sub_block, 4 * part + 1, offset, factor)),
                     dequantize_word(bytes.s2, steps, word_offsets(sub_block, 4 * part + 2, offset, factor)),
                     dequantize_word(bytes.s3, steps, word_offsets(sub_block, 4 * part + 3, offset, factor)));
}

#else
// A floating-point sub-block is only an address. Its values are loaded when they are used.
typedef struct {
    global const uint *words;
    bool is_short;  // The row ends after the sub-block's first 16 values.
} SubBlock;

INLINE SubBlock read_sub_block(global uchar *rows, Centring centring, int key, int index, const bool needs_values) {
    const uint offset_in_tile = key * ROW_BYTES + index * 32 * BLOCK_BYTES;
    const bool is_short = ROW_VALUES % 32 && index == SUB_BLOCKS - 1;
    return (SubBlock){(global const uint *)(rows + offset_in_tile), is_short};
}

// Returns the address of 16 values. A short sub-block gives its first part for the second too, to stay in the row.
INLINE global const uint *sub_block_words(SubBlock sub_block, const int part) {
    return sub_block.words + (sub_block.is_short ? 0 : part * 4 * BLOCK_BYTES);
}

INLINE float16 sub_block_values(SubBlock sub_block, const int part, float factor) {
    global const uint *words = sub_block_words(sub_block, part);
    // A 16-bit float is its block's extra bytes, and a 32-bit float is its block's only word.
    const uint16 bits = EXTRA_BYTES ? convert_uint16(as_ushort16(vload8(0, words))) : vload16(0, words);
    float16 values;
    UNROLL
    for (int i = 0; i < 16; i++) {
        const RegisterBlock block = {{bits[i]}, bits[i]};
        values[i] = float_value(&block);
    }
    return values * factor;
}

INLINE float sub_block_bound(SubBlock sub_block) {
    return fmax(max16(fabs(sub_block_values(sub_block, 0, 1))), max16(fabs(sub_block_values(sub_block, 1, 1))));
}
#endif
