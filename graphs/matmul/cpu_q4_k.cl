// The products of cpu.cl for Q4_K. The input has one scale for a block, so a run's 6-bit scale is applied in integers,
// by one more product of shorts. For a run's sum to fit a short, codes count from their middle; AVX2 sums in two shorts.
#define MIDDLE (AVX2 ? 0 : 8)
#define SLAB_RUNS (256 / LANES)
// By Winograd's trick (see vectors.cl), words j and j + 4 take one product. A fourth pair would overload the adders.
#define PAIRS (WINOGRAD ? 3 : 0)

typedef struct { vint words[8], scale, start; vfloat bias, block_scale; } Opened;

INLINE vint add_bytes(vint a, vint b) { return AS(vint, AS(vchar, a) + AS(vchar, b)); }

INLINE void open_plainly(block_t block, int run, Opened *opened) {
    const vint scale = AS(vint, six_bits(block, run, 0));
    UNROLL for (int j = 0; j < 8; j++) opened->words[j] = AS(vint, codes(block, run, j));
    opened->scale = AVX2 ? scale | scale << 16 : scale;
    opened->block_scale = low_fp16(read_word(block, 0));
    opened->bias = MIDDLE ? fma(TO_FLOATS(MIDDLE * scale), opened->block_scale, bias(block, run, 0)) : bias(block, run, 0);
}

// Of a pair's two sums with inputs, the first must be an unsigned byte and the second a signed one.
INLINE void open_run(block_t block, int run, Opened *opened) {
    open_plainly(block, run, opened);
#if PAIRS
    vint *words = opened->words, own = 0;
    UNROLL for (int j = 0; j < PAIRS; j++) {
        words[j] += 0x78787878, words[j + 4] = add_bytes(words[j + 4], 0xf8f8f8f8);
        own = dot_bytes(own, words[j], words[j + 4]);
    }
    opened->start = -own;
#endif
}

INLINE void add_run(const int n_tokens, const int n_groups, const int n_pairs, const Opened *w, global const ActivationBlock *x,
                    vint wholes[][GROUPS]) {
#if AVX2
    vshort sums[TOKENS][GROUPS];
    EACH_SUM sums[t][g] = multiply_byte_pairs(w[g].words[0], (vint)x[t].words[0]);
    EACH_WORD(1, 8, sums[t][g] += multiply_byte_pairs(w[g].words[j], (vint)x[t].words[j]));
#else
    vint sums[TOKENS][GROUPS];
    EACH_SUM sums[t][g] = n_pairs ? w[g].start + x[t].paired_start : (vint)x[t].start;
    UNROLL for (int j = 0; j < 4; j++) EACH_SUM {
        const vint a = w[g].words[j], b = w[g].words[j + 4], first = x[t].words[j], second = x[t].words[j + 4];
        sums[t][g] = j < n_pairs ? dot_bytes(sums[t][g], add_bytes(a, second), add_bytes(b, first))
                                 : dot_bytes(dot_bytes(sums[t][g], a, first), b, second);
    }
#endif
    EACH_SUM wholes[t][g] = dot_shorts(wholes[t][g], AS(vint, sums[t][g]), w[g].scale);
}

// Between blocks the totals stay in memory, which leaves the registers to the sums.
INLINE void multiply_slab(const Opened slab[][GROUPS], int count, global const ActivationBlock *x, int to_next, volatile vfloat totals[][GROUPS]) {
    const int n_tokens = TOKENS, n_groups = GROUPS;
    NO_UNROLL for (long block = 0; block < count / 8; block++, slab += 8, x += 8 * TOKENS) {
        vint wholes[TOKENS][GROUPS] = {0};
        vfloat sums[TOKENS][GROUPS];
        EACH_SUM sums[t][g] = totals[t][g];
        NO_UNROLL for (long run = 0; run < 8; run++) {
            add_run(TOKENS, GROUPS, PAIRS, slab[run], x + run * TOKENS, wholes);
            EACH_SUM sums[t][g] = fma(slab[run][g].bias, (vfloat)x[run * TOKENS + t].sum, sums[t][g]);
        }
        EACH_SUM totals[t][g] = fma(TO_FLOATS(wholes[t][g]), slab[0][g].block_scale * x[t].scale, sums[t][g]);
    }
}

typedef struct { vfloat totals[TOKENS][GROUPS]; vint wholes[TOKENS][GROUPS]; } Stream;

INLINE void stream_run(const int n_tokens, block_t block, int run, global const ActivationBlock *x, Stream *stream) {
    const int n_groups = 1;
    Opened opened;
    open_plainly(block, run, &opened);
    add_run(n_tokens, 1, 0, &opened, x, stream->wholes);
    EACH_SUM stream->totals[t][g] = fma(opened.bias, (vfloat)x[t].sum, stream->totals[t][g]);
    if (run < 7) return;
    EACH_SUM stream->totals[t][g] = fma(TO_FLOATS(stream->wholes[t][g]), opened.block_scale * x[t].scale, stream->totals[t][g]);
    EACH_SUM stream->wholes[t][g] = 0;
}
