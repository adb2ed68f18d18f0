// Says which tokens and weights each tile of a oneDNN matmul call stands for, and moves the call's results into place.
//
// A call is a batch of equal products, here called tiles. Each multiplies `tile_size` slots of input by some weight
// rows. In a dense layer there is one tile, and slot i holds token i. In an MoE layer each tile belongs to one expert,
// and a slot holds a choice, that is, one token's use of that expert (see ../moe.cl).

// These are the weight rows of one call. They come from a slab: the rows of a matrix that one allocation holds.
typedef struct {
    int slab_rows;                   // The rows in the slab.
    int first_row;                   // The call's first row in the slab, if the tile's expert is 0 or there is none.
    int n_rows;                      // The rows that each tile takes.
    int expert_rows;                 // The rows of one expert, or 0 in a dense layer.
    global const int *tile_experts;  // The expert of each tile, or -1 for a tile with no choices.
} CallRows;

// Python passes the fields one by one. A kernel declares them with the first macro, and collects them with the second.
#define CALL_ROWS_PARAMETERS int slab_rows, int first_row, int n_rows, int expert_rows, global const int *tile_experts
#define CALL_ROWS_ARGUMENTS slab_rows, first_row, n_rows, expert_rows, tile_experts

// Returns where in the slab a tile's `row` is. An expert's row may lie outside the slab.
INLINE int slab_row_of(CallRows call, int tile, int row) {
    if (!call.expert_rows) {
        return call.first_row + row;
    }
    const int expert = call.tile_experts[tile];
    return expert < 0 ? -1 : expert * call.expert_rows + call.first_row + row;
}

INLINE bool in_slab(CallRows call, int slab_row) {
    return (uint)slab_row < (uint)call.slab_rows;
}

// Deals the choices out to tiles: each expert in turn fills as many as it needs. A task is a tile.
// `expert_ranges` has each expert's start and length in `sorted_choices`. `tile_size` is a power of two.
TASK void fill_tiles(int tile, int tile_size, int n_ranges, global const int *expert_ranges,
                     global const int *sorted_choices, global const int *expert_ids, global int *tile_experts,
                     global int *slot_choices) {
    int first = 0;
    int count = 0;
    int slots_before = tile * tile_size;  // This counts from the first slot of the current range.
    NO_UNROLL
    for (int range = 0; range < n_ranges && slots_before >= 0; range++) {
        const int length = expert_ranges[2 * range + 1];
        if (slots_before < length) {
            first = expert_ranges[2 * range] + slots_before;
            count = length - slots_before;
        }
        const int padded_length = (length + tile_size - 1) & -tile_size;
        slots_before -= padded_length;
    }
    tile_experts[tile] = count ? expert_ids[sorted_choices[first]] : -1;
    NO_UNROLL
    for (int i = 0; i < tile_size; i++) {
        slot_choices[tile * tile_size + i] = i < count ? sorted_choices[first + i] : -1;
    }
}

// Multiplies a call's [slot][row] `results` by their slots' `factors`, and stores them in their tokens' or choices'
// rows of `out`. A task is 16 results. If `affine_stride` is not 0, `affine` has a factor for each weight row, and that
// far further on a bias.
TASK void place_results(int task, global const float *results, global const float *factors, CALL_ROWS_PARAMETERS,
                        int tile_size, global const int *slot_choices, global const float *affine, int affine_stride,
                        global float *out, int out_stride, int accumulate) {
    const CallRows call = {CALL_ROWS_ARGUMENTS};
    const int slot = task / (n_rows / 16);
    const int row = task % (n_rows / 16) * 16;
    const int out_row = expert_rows ? slot_choices[slot] : slot;
    const int slab_row = slab_row_of(call, slot / tile_size, row);
    if (out_row < 0 || !in_slab(call, slab_row)) {
        return;
    }
    float16 values = vload16(task, results) * factors[slot];
    if (affine_stride) {
        values = fma(values, vload16(0, affine + slab_row), vload16(0, affine + affine_stride + slab_row));
    }
    out += (size_t)out_row * out_stride + row;
    vstore16(accumulate ? values + vload16(0, out) : values, 0, out);
}
