// Adds learned position embeddings to an image's patches, in place: x += by_column[column] + by_row[row].
//
// `x` has `width` floats for each patch, in reading order, and they start `stride` floats apart. An image has `n_rows`
// by `n_columns` patches, and several images may follow each other. Both tables have `width` floats for each position.
// A task is 16 values. The kernel needs no constants from Python.
TASK void add_axis_positions(int task, global float *x, int stride, int width, int n_rows, int n_columns,
                             global const float *by_column, global const float *by_row) {
    const int tasks_per_patch = (width + 15) / 16;
    const int patch = task / tasks_per_patch;
    const int channel = 16 * (task % tasks_per_patch);
    const int row = patch / n_columns % n_rows;
    const int column = patch % n_columns;
    x += (size_t)patch * stride;

    float16 values = load_masked(by_column + column * width, channel, width);
    values += load_masked(by_row + row * width, channel, width);
    store_masked(values + load_masked(x, channel, width), x, channel, width);
}
