// The device's physical limits. Each task writes what it computed, so that none of it can be optimized away.
#if CPU_FAMILY
typedef vfloat chain_t;
#else
typedef float chain_t;
#endif

// CHAINS independent chains of multiply-adds, enough to hide their latency.
TASK void multiply_add(int task, int rounds, float factor, global float *out) {
    chain_t chains[CHAINS];
    UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = task + c;
    _Pragma("unroll 4") for (int round = 0; round < rounds; round++)
        UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = fma(chains[c], (chain_t)factor, (chain_t)factor);
    UNROLL for (int c = 1; c < CHAINS; c++) chains[0] += chains[c];
    ((global chain_t *)out)[task] = chains[0];
}

// A core reads a run of memory; a GPU's work-items read side by side.
TASK void stream(int task, int n_tasks_in_all, int count, global const uint *data, global uint *out) {
    uint16 total = 0;
    _Pragma("unroll 4") for (int i = 0; i < count; i++) {
#if CPU_FAMILY
        PREFETCH(data + 16 * ((size_t)task * count + i + 32));
        total += vload16((size_t)task * count + i, data);
#else
        total += vload16((size_t)i * n_tasks_in_all + task, data);
#endif
    }
    vstore16(total, task, out);
}

#if WITH_XMX
// The same for the matrix unit. The tasks of a sub-group work together.
TASK void multiply_matrices(int task, int rounds, global float *out) {
    float8 chains[CHAINS];
    UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = task + c;
    NO_UNROLL for (int round = 0; round < rounds; round++)
        UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = matrix_mad((xmx_a_t)(xmx_a_word_t)task, (int8)task, chains[c]);
    UNROLL for (int c = 1; c < CHAINS; c++) chains[0] += chains[c];
    out[task] = sum8(chains[0]);
}
#endif
