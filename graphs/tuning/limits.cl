// These microbenchmarks measure a device's peak arithmetic and its memory bandwidth.
//
// A task is one work-item on a GPU, and one turn of a core's loop on a CPU. Each task writes what it computed, so that
// none of its work can be optimized away.
//
// Constants from Python (limits.py):
//   CPU_FAMILY  the kernels use a CPU's vectors
//   CHAINS      the number of independent accumulators, which must be enough to hide the instruction's latency
//   WITH_XMX    matrix_mad, the multiply-add of a GPU's XMX matrix unit, is available
#if CPU_FAMILY
typedef vfloat chain_t;
#else
typedef float chain_t;
#endif

// Each task does rounds * CHAINS fused multiply-adds on a chain_t.
TASK void multiply_add(int task, int rounds, float factor, global float *out) {
    chain_t chains[CHAINS];
    UNROLL
    for (int chain = 0; chain < CHAINS; chain++) {
        chains[chain] = task + chain;
    }
#pragma unroll 4
    for (int round = 0; round < rounds; round++) {
        UNROLL
        for (int chain = 0; chain < CHAINS; chain++) {
            chains[chain] = fma(chains[chain], (chain_t)factor, (chain_t)factor);
        }
    }
    UNROLL
    for (int chain = 1; chain < CHAINS; chain++) {
        chains[0] += chains[chain];
    }
    ((global chain_t *)out)[task] = chains[0];
}

// Each task sums `count` lines of 64 bytes. A core reads consecutive lines, and prefetches 32 lines ahead.
// On a GPU, neighbouring work-items read neighbouring lines, so that their loads coalesce.
TASK void stream(int task, int task_count, int count, global const uint *data, global uint *out) {
    uint16 sum = 0;
#pragma unroll 4
    for (int i = 0; i < count; i++) {
#if CPU_FAMILY
        PREFETCH(data + 16 * ((size_t)task * count + i + 32));
        sum += vload16((size_t)task * count + i, data);
#else
        sum += vload16((size_t)i * task_count + task, data);
#endif
    }
    vstore16(sum, task, out);
}

#if WITH_XMX
// The tasks of a sub-group together do rounds * CHAINS matrix multiply-adds, each of 8 x 16 by 16 x LANES.
TASK void multiply_matrices(int task, int rounds, global float *out) {
    float8 chains[CHAINS];
    UNROLL
    for (int chain = 0; chain < CHAINS; chain++) {
        chains[chain] = task + chain;
    }
    NO_UNROLL
    for (int round = 0; round < rounds; round++) {
        UNROLL
        for (int chain = 0; chain < CHAINS; chain++) {
            chains[chain] = matrix_mad((xmx_a_t)(xmx_a_word_t)task, (int8)task, chains[chain]);
        }
    }
    UNROLL
    for (int chain = 1; chain < CHAINS; chain++) {
        chains[0] += chains[chain];
    }
    out[task] = sum8(chains[0]);
}
#endif
