// Which tokens and weights the tiles of oneDNN's calls stand for, and putting their results where they belong.
// A call takes `n_rows` for each of its tiles. They start at `first_row` of a slab of `slab_rows`, or that far into
// the tile's expert where `expert_rows` is not 0. A tile with no choices has expert -1.
#define CHUNK_PARAMETERS int slab_rows, int first_row, int n_rows, int expert_rows, global const int *experts
#define SLAB_ROW(tile, row) (!expert_rows ? first_row + (row) : experts[tile] < 0 ? -1 : experts[tile] * expert_rows + first_row + (row))
#define IN_SLAB(slab_row) ((uint)(slab_row) < (uint)slab_rows)

// Each of moe.cl's stretches fills tiles of `size` places in turn. A task is a tile.
TASK void fill_tiles(int tile, int size, int n_spans, global const int *spans, global const int *owners, global const int *chosen,
                     global int *experts, global int *sources) {
    int first = 0, count = 0;
    NO_UNROLL for (int span = 0, skipped = tile * size; span < n_spans && skipped >= 0; span++) {
        const int length = spans[2 * span + 1];
        if (skipped < length) first = spans[2 * span] + skipped, count = length - skipped;
        skipped -= (length + size - 1) & -size;
    }
    experts[tile] = count ? chosen[owners[first]] : -1;
    NO_UNROLL for (int i = 0; i < size; i++) sources[tile * size + i] = i < count ? owners[first + i] : -1;
}

// A task is 16 results of one place. `affine` is as in product.cl.
TASK void place_results(int task, global const float *results, global const float *factors, CHUNK_PARAMETERS, int size, global const int *sources,
                        global const float *affine, int affine_stride, global float *out, int out_stride, int accumulate) {
    const int place = task / (n_rows / 16), row = task % (n_rows / 16) * 16;
    const int token = expert_rows ? sources[place] : place, slab_row = SLAB_ROW(place / size, row);
    if (token < 0 || !IN_SLAB(slab_row)) return;
    float16 values = vload16(task, results) * factors[place];
    if (affine_stride) values = fma(values, vload16(0, affine + slab_row), vload16(0, affine + affine_stride + slab_row));
    out += (size_t)token * out_stride + row;
    vstore16(accumulate ? values + vload16(0, out) : values, 0, out);
}
