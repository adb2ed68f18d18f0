// Adds a weighted sum of `n_terms` rows of `table`, [rows][width], to each row of `x`. A task is 16 values.
// `indices` and `weights` are [patch][term].
// The kernel needs no constants from Python.
TASK void add_table_rows(int task, global float *x, int stride, int width, global const float *table,
                         global const int *indices, global const float *weights, int n_terms) {
    const int n_vectors = (width + 15) / 16;
    const int patch = task / n_vectors;
    const int column = 16 * (task % n_vectors);
    x += (size_t)patch * stride;
    float16 sum = load_masked(x, column, width);
    NO_UNROLL
    for (int term = patch * n_terms; term < (patch + 1) * n_terms; term++) {
        sum = fma(load_masked(table + (size_t)indices[term] * width, column, width), (float16)weights[term], sum);
    }
    store_masked(sum, x, column, width);
}
