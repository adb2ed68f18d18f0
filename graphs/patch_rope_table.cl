// Writes a table like rope.cl's, for pairs that lie dims / 2 apart. A task is one patch and one pair.
// The first half of the pairs turns with a patch's row, or with its column if `columns_first`, and the rest with the
// other. Both halves have the same dims / 4 `frequencies`.
// `coordinates` has two ints for each patch: its row and its column, counted in patches.
// The kernel needs no constants from Python.
TASK void patch_rope_table(int task, global const int *coordinates, global const float *frequencies, int dims,
                           int columns_first, global float *table, int stride) {
    const int patch = task / (dims / 2);
    const int pair = task % (dims / 2);
    const int axis = (pair / (dims / 4)) ^ columns_first;
    const float angle = coordinates[2 * patch + axis] * frequencies[pair % (dims / 4)];
    const float cosine = cos(angle);
    const float sine = sin(angle);

    global float *row = table + (size_t)patch * stride;
    row[pair] = cosine;
    row[pair + dims / 2] = cosine;
    row[dims + pair] = -sine;
    row[dims + pair + dims / 2] = sine;
    if (pair == 0) {
        row[2 * dims] = 1;  // This is the factor of the queries.
    }
}
