// What every matmul is told. `weights` is a slab of `n_rows`. A sum may be multiplied by its row's entry in `affine`,
// and get the entry `affine_stride` further on added: a tensor's scale and its bias.
#define PRODUCT_PARAMETERS global const uchar *weights, int n_rows, int columns, global const uchar *operand, int n_tokens, \
    global float *out, int out_stride, int accumulate, global const float *affine, int affine_stride, int expert_rows,     \
    int first_row, global const int *chosen, global const int *owners, global const int *spans
typedef struct { global float *out; global const float *affine; global const int *owners; int stride, affine_stride, accumulate; } Target;
// From `row` of the result, which is `slab_row` of the weights, and from the operand's token `first`.
#define TARGET(row, slab_row, first) ((Target){out + (row) + (ROUTED ? 0 : (size_t)(first) * out_stride), affine + (slab_row), \
                                               owners + (first), out_stride, affine_stride, accumulate})

// With ROUTED the tensor is a stack of experts, of which the slab starts at `first_row`. The operand's tokens are then
// the places of moe.cl, and the result's are the choices. Tasks cover one expert's rows, whichever slab has them.
#if ROUTED
#define TASK_ROWS expert_rows
#define IS_TOKEN(place) (owners[place] >= 0)
#define SLAB_ROW(row, place) (chosen[owners[place]] * expert_rows + (row) - first_row)
#define IN_SLAB(slab_row) ((uint)(slab_row) < n_rows)
#else
#define TASK_ROWS n_rows
#define IS_TOKEN(token) ((token) < n_tokens)
#define SLAB_ROW(row, token) (row)
#define IN_SLAB(slab_row) true
#endif

INLINE global float *result_of(Target target, int token) { return target.out + (size_t)(ROUTED ? target.owners[token] : token) * target.stride; }

INLINE void put_sum(Target target, int token, int row, float sum) {
    global float *result = result_of(target, token) + row;
    if (target.affine_stride) sum = fma(sum, target.affine[row], target.affine[target.affine_stride + row]);
    *result = target.accumulate ? *result + sum : sum;
}

#if !GPU_FAMILY
INLINE void put(Target target, int token, int group, vfloat total) {
    global float *out = result_of(target, token) + group * LANES;
    global const float *factors = target.affine + group * LANES;
    if (target.affine_stride) total = fma(total, load_lanes(factors), load_lanes(factors + target.affine_stride));
    store_lanes(target.accumulate ? total + load_lanes(out) : total, out);
}
#endif
