// The matmul for CPUs. A task multiplies GROUPS * LANES weight rows by all tokens, or by all that chose one expert.
//
// Each vector lane has its own weight row and the activations are broadcast, so no horizontal sum is needed. The
// weights come in groups of LANES interleaved rows (see weight_rows_cpu.cl). The activations lie as
// [tile of tokens][sub-block of 32 columns][token], an ActivationBlock each (see ../operand.cl).
//
// There are two ways through the weights, and with quantized weights both give the same bits:
//   - A few tokens stream them straight from memory, so that arithmetic and loads overlap. A sub-block is unpacked
//     in registers, once for up to STREAM_TOKENS tokens. That is what makes a draft cheap to verify.
//   - More tokens unpack a panel of columns into L1 once, and pass over it TOKENS at a time. That takes GROUPS * TOKENS
//     accumulators, which is what AVX2's 16 registers leave room for.
//
// The inner kernel is cpu_generic.cl or cpu_q4_k.cl. It defines `Unpacked`, `unpack`, PANEL_SUBS and `multiply_panel`,
// and for streaming `StreamSums` and `stream_sub_block`. common.cl describes the arguments.
//
// Constants from kernels.py: GROUPS, TOKENS, ROUTED (the weights are MoE experts) and OPERAND (the activations' type).
// With VNNI, a second pass of streaming still beats the panels, which leave memory idle while they multiply.
#define MAX_STREAMED_TOKENS (VNNI ? 2 * STREAM_TOKENS : STREAM_TOKENS)
#define TOKENS_PER_PASS 512  // The weights are unpacked once for this many tokens, whose totals are on the stack.
#define PREFETCH_BYTES 6144  // This reaches past the next block, whose scales may lie at its end.
// These are the bytes of 32 columns, which is one sub-block, in a group of rows.
#define GROUP_SUB_BYTES (BLOCKS_PER_SUB * GROUP_BLOCK_BYTES / SUBS_PER_BLOCK)

// Prefetches one sub-block's share of the bytes from `block` on. The prefetches of a whole K-quant block at once would
// overfill the queue of cache misses and halve the speed, so each turn of a loop that is not unrolled issues its share.
INLINE void prefetch_sub_block(block_t block, int sub) {
    UNROLL
    for (int line = 0; line < GROUP_SUB_BYTES; line += 64) {
        PREFETCH(block + sub * GROUP_SUB_BYTES + line);
    }
}

// Streams the weights past `n_tokens`, of which the first `n_real` are stored. A tile of the operand has `tile` tokens.
INLINE void stream_tokens(const int n_tokens, int n_real, WeightRows rows, int n_subs, global const ActivationBlock *x,
                          int tile, Output output) {
    block_t block = rows.start;
    NO_UNROLL
    for (int group = 0; group < GROUPS; group++) {
        StreamSums sums = {0};
        NO_UNROLL
        for (int first_sub = 0; first_sub < n_subs; first_sub += SUBS_PER_BLOCK) {
#if MAPPED
            Span span;
            block = repack_span(rows, group, first_sub, &span);
#endif
            NO_UNROLL
            for (int sub = 0; sub < SUBS_PER_BLOCK; sub++) {
#if MAPPED
                prefetch_later_group(rows, group, 1, first_sub + sub);
#else
                prefetch_sub_block(block + PREFETCH_BYTES, sub);
#endif
                stream_sub_block(n_tokens, block, sub, x + (first_sub + sub) * tile, n_subs * TOKENS, &sums);
            }
            block = next_block(block, BLOCKS_PER_SUB);
        }
        // A copy lets the stores be a loop, which compiles faster, while the sums stay in registers.
        vfloat totals[STREAM_TOKENS];
        UNROLL
        for (int t = 0; t < n_tokens; t++) {
            totals[t] = sums.totals[t][0];
        }
        NO_UNROLL
        for (int t = 0; t < n_real; t++) {
            store_group(output, t, group, totals[t]);
        }
    }
}

// Streams the weights past up to STREAM_TOKENS tokens. Each size is one more loop to compile, so 5 and 7 are padded.
INLINE void stream_batch(int count, WeightRows rows, int n_subs, global const ActivationBlock *x, Output output) {
    if (count <= 2) {
        stream_tokens(2, count, rows, n_subs, x, TOKENS, output);
    } else if (count == 3) {
        stream_tokens(3, count, rows, n_subs, x, TOKENS, output);
    } else if (count == 4) {
        stream_tokens(4, count, rows, n_subs, x, TOKENS, output);
    } else if (count <= 6) {
        stream_tokens(6, count, rows, n_subs, x, TOKENS, output);
    } else {
        stream_tokens(8, count, rows, n_subs, x, TOKENS, output);
    }
}

// Multiplies the task's `rows` by up to TOKENS_PER_PASS tokens, one panel of columns after another.
INLINE void multiply_by_panels(WeightRows rows, int n_subs, global const ActivationBlock *x, int n_tokens,
                               Output output) {
    Unpacked panel[PANEL_SUBS][GROUPS];
    vfloat totals[TOKENS_PER_PASS][GROUPS];
    Span span;
    NO_UNROLL
    for (int token = 0; token < ROUND_UP(n_tokens, TOKENS); token++) {
        UNROLL
        for (int g = 0; g < GROUPS; g++) {
            totals[token][g] = 0;
        }
    }
    NO_UNROLL
    for (int first_sub = 0; first_sub < n_subs; first_sub += PANEL_SUBS) {
        const int panel_subs = min(PANEL_SUBS, n_subs - first_sub);
        NO_UNROLL
        for (int group = 0; group < GROUPS; group++) {
            NO_UNROLL
            for (uint sub = first_sub; sub < first_sub + panel_subs; sub++) {
                const block_t block = span_for_panel(rows, group, sub, first_sub, &span);
                if (!MAPPED) {
                    prefetch_sub_block(block, PANEL_SUBS + sub % SUBS_PER_BLOCK);
                }
                unpack(block, sub % SUBS_PER_BLOCK, &panel[sub - first_sub][group]);
            }
        }
        NO_UNROLL
        for (int token = 0; token < n_tokens; token += TOKENS) {
            global const ActivationBlock *x_tile = x + (size_t)token * n_subs + first_sub * TOKENS;
            multiply_panel(panel, panel_subs, x_tile, n_subs * TOKENS, totals + token);
        }
    }
    NO_UNROLL
    for (int token = 0; token < n_tokens; token++) {
        UNROLL
        for (int g = 0; g < GROUPS; g++) {
            store_group(output, token, g, totals[token][g]);
        }
    }
}

// `tile` is the number of tokens in a tile of the operand: 1 or TOKENS. If the batch `is_padded`, `real_count` says how
// many of its tokens are real.
TASK void matmul(int task, MATMUL_PARAMETERS, int tile, int is_padded, global const int *real_count,
                 global ulong *damage) {
    n_tokens = is_padded ? *real_count : n_tokens;
    const Matmul op = {MATMUL_ARGUMENTS};
    const int n_subs = columns / 32;
    const int row_tiles = rows_per_token(&op) / (GROUPS * LANES);
    const int row = task % row_tiles * GROUPS * LANES;
    // `expert_ranges` has two ints for each expert in use: its first token in the operand, and its number of tokens.
    const int first_token = ROUTED ? expert_ranges[task / row_tiles * 2] : 0;
    const int count = ROUTED ? expert_ranges[task / row_tiles * 2 + 1] : n_tokens;
    if (count == 0) {
        return;
    }
    // `weights` is one slab, that is, one allocation of the matrix. An expert in another slab is left to that launch.
    const int slab_row = slab_row_of(&op, row, first_token);
    if (!in_slab(&op, slab_row)) {
        return;
    }
    const WeightRows rows = weight_rows(weights, slab_row, columns, damage);
    global const ActivationBlock *x = (global const ActivationBlock *)operand + (size_t)first_token * n_subs;

    if (count == 1) {
        stream_tokens(1, 1, rows, n_subs, x, tile, tile_output(&op, row, slab_row, first_token));
        return;
    }
    // The limit stands in the loop's condition, because with an `if` around the loop the compiler allocates registers
    // differently.
    NO_UNROLL
    for (int done = 0; done < count && count <= MAX_STREAMED_TOKENS; done += STREAM_TOKENS) {
        const Output output = tile_output(&op, row, slab_row, first_token + done);
        stream_batch(min(STREAM_TOKENS, count - done), rows, n_subs, x + (size_t)done * n_subs, output);
    }
    if (count <= MAX_STREAMED_TOKENS) {
        return;
    }
    NO_UNROLL
    for (int done = 0; done < count; done += TOKENS_PER_PASS) {
        const Output output = tile_output(&op, row, slab_row, first_token + done);
        multiply_by_panels(rows, n_subs, x + (size_t)done * n_subs, min(TOKENS_PER_PASS, count - done), output);
    }
}
