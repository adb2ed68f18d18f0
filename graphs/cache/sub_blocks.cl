// Run `index` of the lane's key in a strip: see key_tiles.cl. This is all that the GPU's fast kernels know of a format.
//   read_run    `whole` is false if only the bound is wanted
//   run_bound   no value is larger
//   run_values  16 of them, from 16 * part on, times `factor`
#define SUB_BLOCKS ((ROW_VALUES + 31) / 32)

#if CODE_BITS
// A value is its code, a signed byte, times `step` plus `offset`, plus its `centre` in a centred type.
typedef struct { uint8 bytes; float step, offset; global const half *centre; } SubBlock;
#define RUN_WORDS ((BLOCK_BYTES + 3) / 4)

// A block with a head starts in the middle of a word every other time. Whole words load fastest, so this takes the
// words around it, which lie within the strip, and shifts them.
INLINE SubBlock read_sub_block(global uchar *rows, Centring frame, int key, int index, const bool whole) {
    const uint in_row = index * BLOCK_BYTES, at = key * ROW_BYTES + in_row;
    const bool late = EXTRA_BYTES && (ROW_BYTES % 4 ? at : in_row) & 2, transposed = whole && SUITS_2D(ROW_BYTES);
    global const uint *own = (global const uint *)(rows + (at & ~3u));
    uint8 eight = 0;
    if (transposed) eight = read_transposed(rows, ROW_BYTES, in_row / 4);
    uint loaded[RUN_WORDS + 1] = {0};
    REPEAT(i, RUN_WORDS, loaded[min(i, RUN_WORDS)] = transposed && i < 8 ? eight[i % 8] : own[i]);

    RegisterBlock block;
    block.extra = late ? loaded[0] >> 16 : loaded[0];
    UNROLL for (int i = 0; i < BLOCK_BYTES / 4; i++)
        block.words[i] = !EXTRA_BYTES ? loaded[i] : late ? loaded[i + 1] : as_uint((ushort2)(as_ushort2(loaded[i]).y, as_ushort2(loaded[i + 1]).x));
    SubBlock run = {0, scale(&block, 0, 0), 0};
    REPEAT(i, 8, run.bytes[i % 8] = codes(&block, 0, i % 8));
#if !SIGNED_CODES
    run.offset = bias(&block, 0, 0);
#endif
    if (CENTRED) run.step = vload_half(key, frame.step), run.offset *= run.step, run.centre = frame.centre + 32 * index;
    if (transposed && key != LANE) run.step = run.offset = 0;  // it has read the lane's own slot, which holds no key
    return run;
}

INLINE float sub_block_bound(SubBlock run) {
    float centre = 0;
    if (CENTRED) UNROLL for (int i = 0; i < 32; i += LANES) centre = fmax(centre, fabs(vload_half(i + LANE, run.centre)));
    const float bound = fma(fabs(run.step), SIGNED_CODES ? 128 : 1 << CODE_BITS, fabs(run.offset));
    return CENTRED ? fma(sub_group_reduce_max(centre), centre_weight(run.step), bound) : bound;
}

// Bytes are converted where they lie, and `steps` makes up for that.
INLINE float4 four_values(uint bytes, float4 steps, float4 offset) {
    if (SIGNED_CODES) bytes ^= 0x80808080u;
    return fma(convert_float4(bytes & (uint4)(0xff, 0xff00, 0xff0000, 0xff000000)), steps, offset);
}

INLINE float16 sub_block_values(SubBlock run, const int part, float factor) {
    const uint4 bytes = part ? run.bytes.hi : run.bytes.lo;
    const float step = run.step * factor, offset = SIGNED_CODES ? -128 * step : run.offset * factor;
    const float4 steps = step * (float4)(1, 0x1p-8f, 0x1p-16f, 0x1p-24f);
#define FOUR(i) four_values(bytes[i], steps, CENTRED ? fma(vload_half4(4 * part + i, run.centre), factor * centre_weight(run.step), offset) : offset)
    return (float16)(FOUR(0), FOUR(1), FOUR(2), FOUR(3));
}
#else
typedef struct { global const uint *words; bool short_run; } SubBlock;

INLINE SubBlock read_sub_block(global uchar *rows, Centring frame, int key, int index, const bool whole) {
    return (SubBlock){(global const uint *)(rows + (uint)(key * ROW_BYTES + index * 32 * BLOCK_BYTES)), ROW_VALUES % 32 && index == SUB_BLOCKS - 1};
}

// If a row ends in the middle of a run, the first part stands for the second too.
INLINE global const uint *sub_block_words(SubBlock run, const int part) { return run.words + (run.short_run ? 0 : part * 4 * BLOCK_BYTES); }

INLINE float16 sub_block_values(SubBlock run, const int part, float factor) {
    const uint16 bits = EXTRA_BYTES ? convert_uint16(as_ushort16(vload8(0, sub_block_words(run, part)))) : vload16(0, sub_block_words(run, part));
    float16 values;
    UNROLL for (int i = 0; i < 16; i++) {
        const RegisterBlock one = {{bits[i]}, bits[i]};
        values[i] = float_value(&one);
    }
    return values * factor;
}

INLINE float sub_block_bound(SubBlock run) { return fmax(max16(fabs(sub_block_values(run, 0, 1))), max16(fabs(sub_block_values(run, 1, 1)))); }
#endif
