// The products of cpu.cl for any weight format, a run of 32 values at a time.
#define PARTS (32 / VALUES_PER_SCALE)
// A byte product takes unsigned weights, so signed codes get LIFT added.
#define LIFT (1 << CODE_BITS >> 1)
// The code that stands for zero, if one does. A sum then starts from what it adds, which saves multiplying by a bias.
#define ZERO (SIGNED_CODES ? (OPERAND == BYTES) * LIFT : TWICE_ZERO_POINT / 2)
#define BIASED (!SIGNED_CODES && !ZERO)

#if OPERAND == FLOATS
typedef struct { vfloat words[WORDS]; } Opened;
#else
typedef struct { vint words[WORDS]; vfloat scale[PARTS], bias[PARTS]; } Opened;
#endif
#define SLAB_RUNS (int)(20480 / (GROUPS * sizeof(Opened)))

INLINE void open_run(block_t block, int run, Opened *opened) {
#if OPERAND == FLOATS
    UNROLL for (int j = 0; j < WORDS; j++) opened->words[j] = float_value(next_block(block, j));
#else
    code_t words[8];
    sub_block_codes(block, run, words);
    UNROLL for (int j = 0; j < 8; j++) {
        const code_t four = words[j];
#if OPERAND == SHORTS
        opened->words[2 * j] = AS(vint, AS(vshort, four) << (short)8 >> (short)8);
        opened->words[2 * j + 1] = AS(vint, AS(vshort, four) >> (short)8);
#else
        opened->words[j] = AS(vint, AS(vchar, four) + (char)(SIGNED_CODES ? LIFT : 0));
#endif
    }
    UNROLL for (int part = 0; part < PARTS; part++) {
        opened->scale[part] = scale(block, run, part);
#if BIASED
        opened->bias[part] = bias(block, run, part);
#endif
    }
#endif
}

// Adds one run's products to `totals`.
INLINE void multiply_run(const int n_tokens, const int n_groups, const Opened *w, global const ActivationBlock *x,
                         vfloat totals[][GROUPS]) {
#if OPERAND == FLOATS
    if (n_tokens == 1) {  // four chains, since one would wait on each FMA
        vfloat chains[4] = {totals[0][0], 0, 0, 0};
        UNROLL for (int j = 0; j < WORDS; j++) chains[j % 4] = fma(w->words[j], (vfloat)x->words[j], chains[j % 4]);
        totals[0][0] = (chains[0] + chains[1]) + (chains[2] + chains[3]);
        return;
    }
    UNROLL for (int j = 0; j < WORDS; j++) EACH_SUM totals[t][g] = fma(w[g].words[j], (vfloat)x[t].words[j], totals[t][g]);
#else
    vfloat scaled[TOKENS][GROUPS];
    UNROLL for (int part = 0; part < PARTS; part++) {
        const int first = part * WORDS / PARTS, end = first + WORDS / PARTS;
        vint sums[TOKENS][GROUPS];
        EACH_SUM sums[t][g] = -ZERO * (PARTS == 1 ? x[t].code_sums[0] + x[t].code_sums[1] : x[t].code_sums[part]);
#if OPERAND == SHORTS
        EACH_WORD(first, end, sums[t][g] = dot_shorts(sums[t][g], w[g].words[j], (vint)x[t].words[j]));
#elif AVX2
        // As many words as can be summed in shorts: 16 products of a 4-bit code and 127 stay below 2^15.
        const int span = MIN(128 >> CODE_BITS, WORDS / PARTS);
        UNROLL for (int at = first; at < end; at += span) {
            vshort pairs[TOKENS][GROUPS];
            EACH_SUM pairs[t][g] = multiply_byte_pairs(w[g].words[at], (vint)x[t].words[at]);
            EACH_WORD(at + 1, at + span, pairs[t][g] += multiply_byte_pairs(w[g].words[j], (vint)x[t].words[j]));
            EACH_SUM sums[t][g] += widen_byte_pairs(pairs[t][g]);
        }
#else
        UNROLL for (int j = first; j < end; j++) EACH_SUM sums[t][g] = dot_bytes(sums[t][g], w[g].words[j], (vint)x[t].words[j]);
#endif
        EACH_SUM {
            const vfloat sum = TO_FLOATS(sums[t][g]);
            scaled[t][g] = part ? fma(sum, w[g].scale[part], scaled[t][g]) : sum * w[g].scale[part];
            if (BIASED && PARTS > 1) scaled[t][g] = fma(w[g].bias[part], (vfloat)x[t].code_sums[part], scaled[t][g]);
        }
    }
    EACH_SUM {
        const vfloat total = fma(scaled[t][g], (vfloat)x[t].scale, totals[t][g]);
        totals[t][g] = BIASED && PARTS == 1 ? fma(w[g].bias[0], (vfloat)x[t].sum, total) : total;
    }
#endif
}

INLINE void multiply_slab(const Opened slab[][GROUPS], int count, global const ActivationBlock *x, int to_next, vfloat totals[][GROUPS]) {
    NO_UNROLL for (long at = 0; at < count; at++) {
#if OPERAND == FLOATS  // whose inputs are too many for L2, and whose slabs are too short for the CPU to look ahead itself
        UNROLL for (int line = 0; line < TOKENS * sizeof(ActivationBlock); line += 64) PREFETCH((global const uchar *)(x + to_next + at * TOKENS) + line);
#endif
        multiply_run(TOKENS, GROUPS, slab[at], x + at * TOKENS, totals);
    }
}

typedef struct { vfloat totals[TOKENS][GROUPS]; } Stream;

INLINE void stream_run(const int n_tokens, block_t block, int run, global const ActivationBlock *x, Stream *stream) {
    Opened opened;
    open_run(block, run, &opened);
    multiply_run(n_tokens, 1, &opened, x, stream->totals);
}
