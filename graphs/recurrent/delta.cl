// The gated delta rule. For each token, S = decay * S + key * rate * (value - decay * key . S), and out = query . S.
// Mamba-2's scan is the same with nothing recalled: S = decay * S + key * rate * value, and out = query . S + skip * value.
// Columns of S do not meet, so a task is a strip of 16, which stays in L1 for all of a sequence's tokens. One pass
// over it updates it, and takes both its product with this query and its product with the next key.
// This is also the plain kernel of a GPU.
#define CHAINS 4  // of sums, since one would wait on each FMA
#define USED_CHAINS (LANES == 16 ? 4 : 2)  // AVX2 has registers for no more
#if GPU_FAMILY
#define AHEAD(address) (void)0
#else
#define AHEAD(address) PREFETCH(address)
#endif

INLINE float16 total_of(const float16 *chains) { return (chains[0] + chains[1]) + (chains[2] + chains[3]); }

TASK void delta(int task, STATE_PARAMETERS, PREPARED_PARAMETERS) {
    const StateUpdate move = MOVE(task / STRIPS);
    if (move.target < 0) return;
    const int strip = task % STRIPS;
    global float16 *state = (global float16 *)(SLOT(move.target) + TAIL_FLOATS) + strip * KEY;
    global const float16 *before = (global const float16 *)(SLOT(move.source) + TAIL_FLOATS) + strip * KEY;
    if (move.source < 0) {
        NO_UNROLL for (int i = 0; i < KEY; i++) state[i] = 0;
        before = state;
    }
    global const float *row = prepared + (size_t)move.first_row * stride;
    out += (size_t)move.first_row * out_stride;
    float16 recalled[CHAINS] = {0};
    NO_UNROLL for (int i = 0; i < KEY && !MAMBA; i += CHAINS)
        UNROLL for (int c = 0; c < CHAINS; c++) {
            AHEAD(before + KEY + i + c);
            recalled[c] = fma(before[i + c], (float16)row[KEY_AT(strip) + i + c], recalled[c]);
        }
    NO_UNROLL for (int token = 0; token < move.n_rows; token++, row += stride, out += out_stride, before = state) {
        global const float *query = row + QUERY_AT(strip), *key = row + KEY_AT(strip), *rates = row + RATES_AT(HEAD_OF(strip));
        global const float *next_key = token + 1 < move.n_rows ? key + stride : key;
        UNROLL for (int i = 0; i < KEY; i += 16) AHEAD(query + 2 * stride + i), AHEAD(key + 3 * stride + i);
        AHEAD(rates + 2 * stride), AHEAD(row + 2 * stride + VALUES_AT + 16 * strip), AHEAD(out + 2 * out_stride + 16 * strip);
        const float16 decay = rates[0], value = vload16(strip, row + VALUES_AT);
        const float16 change = rates[1] * (MAMBA ? value : value - decay * total_of(recalled));
        float16 answer[CHAINS] = {MAMBA ? value * skips[HEAD_OF(strip)] : 0};
        UNROLL for (int c = 0; c < CHAINS; c++) recalled[c] = 0;
        NO_UNROLL for (long i = 0; i < KEY; i += CHAINS)
            UNROLL for (int c = 0; c < CHAINS; c++) {
                const float16 updated = state[i + c] = fma(change, (float16)key[i + c], before[i + c] * decay);
                answer[c % USED_CHAINS] = fma(updated, (float16)query[i + c], answer[c % USED_CHAINS]);
                recalled[c % USED_CHAINS] = fma(updated, (float16)next_key[i + c], recalled[c % USED_CHAINS]);
            }
        vstore16(total_of(answer), strip, out);
    }
}
