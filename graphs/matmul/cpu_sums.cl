// What the products of cpu.cl share. A register tile is `n_tokens` by `n_groups`, which are constants at each call.
#define RUNS_IN_BLOCK (CODE_BITS ? BLOCK_SIZE / 32 : 1)
#define BLOCKS_IN_RUN (CODE_BITS ? 1 : 32)
#define EACH_SUM UNROLL for (int t = 0; t < n_tokens; t++) UNROLL for (int g = 0; g < n_groups; g++)

// Unrolled, a tile's sums are regrouped by the compiler into chains that spill AVX2's registers, at half the speed.
#define EACH_WORD(first, end, statement)                                       \
    if (n_groups == 1) UNROLL for (int j = first; j < end; j++) EACH_SUM statement; \
    else NO_UNROLL for (long j = first; j < end; j++) EACH_SUM statement
