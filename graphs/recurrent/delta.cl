// The recurrence of the gated delta rule and of Mamba-2, for a CPU. It is also a GPU's plain kernel.
// Each value head has a state S, a KEY x VALUE matrix, and each token does this:
//
//   delta rule  S = decay * S + key x beta * (value - decay * key . S)    out = query . S
//   Mamba-2     S = decay * S + key x beta * value                        out = query . S + skip * value
//
// Here `x` is the outer product. Columns of S are independent, so a task is 16 columns (a column tile) of one sequence.
// That tile stays in L1 for all of the sequence's tokens. One pass over it updates it, and takes its products with both
// this token's query and the next token's key. state.cl, which comes before this file, describes the layouts.
//
// Constants from Python:
//   KEY    the key heads' size
//   MAMBA  1 for Mamba-2
//   LANES  the device's vector width

// A single sum would wait for each FMA's latency, so rows add to several sums in turn.
#define CHAINS 4
// The main loop has two kinds of sum, and AVX2 has registers for only two of each.
#define MAIN_CHAINS (LANES == 16 ? 4 : 2)

INLINE float16 sum_chains(const float16 *chains) {
    return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}

INLINE void prefetch_on_cpu(global const void *address) {
#if !GPU_FAMILY
    PREFETCH(address);
#endif
}

TASK void delta(int task, STATE_PARAMETERS, RECURRENCE_PARAMETERS) {
    const StateUpdate update = read_update(updates, task / COLUMN_TILES);
    if (update.target < 0) {
        return;
    }
    const int tile = task % COLUMN_TILES;
    global float16 *state = (global float16 *)(slot_address(slots, update.target) + CONV_STATE_FLOATS) + tile * KEY;
    // The first token reads the source slot, and later tokens read what the one before them wrote.
    global const float16 *previous =
        (global const float16 *)(slot_address(slots, update.source) + CONV_STATE_FLOATS) + tile * KEY;
    if (update.source < 0) {
        NO_UNROLL
        for (int i = 0; i < KEY; i++) {
            state[i] = 0;
        }
        previous = state;
    }
    global const float *row = prepared + (size_t)update.first_row * stride;
    out += (size_t)update.first_row * out_stride;

    // `key_sums` adds up to key . S. The first token needs a pass of its own for it.
    float16 key_sums[CHAINS] = {0};
    if (!MAMBA) {
        NO_UNROLL
        for (int i = 0; i < KEY; i += CHAINS) {
            UNROLL
            for (int chain = 0; chain < CHAINS; chain++) {
                prefetch_on_cpu(previous + KEY + i + chain);  // This is the next task's tile.
                key_sums[chain] = fma(previous[i + chain], (float16)row[key_offset(tile) + i + chain], key_sums[chain]);
            }
        }
    }

    NO_UNROLL
    for (int token = 0; token < update.n_rows; token++) {
        global const float *query = row + query_offset(tile);
        global const float *key = row + key_offset(tile);
        global const float *decay_and_beta = row + decay_offset(value_head_of(tile));
        global const float *next_key = token + 1 < update.n_rows ? key + stride : key;

        // Prefetch what the pass after the next one will use.
        UNROLL
        for (int i = 0; i < KEY; i += 16) {
            prefetch_on_cpu(query + 2 * stride + i);
            prefetch_on_cpu(key + 3 * stride + i);
        }
        prefetch_on_cpu(decay_and_beta + 2 * stride);
        prefetch_on_cpu(row + 2 * stride + FIRST_VALUE_CHANNEL + 16 * tile);
        prefetch_on_cpu(out + 2 * out_stride + 16 * tile);

        const float16 decay = decay_and_beta[0];
        const float16 value = vload16(tile, row + FIRST_VALUE_CHANNEL);
        const float16 change = decay_and_beta[1] * (MAMBA ? value : value - decay * sum_chains(key_sums));
        float16 query_sums[CHAINS] = {MAMBA ? value * skips[value_head_of(tile)] : 0};
        UNROLL
        for (int chain = 0; chain < CHAINS; chain++) {
            key_sums[chain] = 0;
        }
        NO_UNROLL
        for (long i = 0; i < KEY; i += CHAINS) {
            UNROLL
            for (int j = 0; j < CHAINS; j++) {
                const float16 updated = fma(change, (float16)key[i + j], previous[i + j] * decay);
                state[i + j] = updated;
                const int chain = j % MAIN_CHAINS;
                query_sums[chain] = fma(updated, (float16)query[i + j], query_sums[chain]);
                key_sums[chain] = fma(updated, (float16)next_key[i + j], key_sums[chain]);
            }
        }
        vstore16(sum_chains(query_sums), tile, out);

        row += stride;
        out += out_stride;
        previous = state;
    }
}
