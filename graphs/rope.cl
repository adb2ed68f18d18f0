// Computes RoPE's cosines and sines for a batch, once for all layers and heads. cache/store.cl applies them.
// A task is one token and one frequency. The kernel needs no constants from Python.
//
// A token's row of `table` is [`dims` cosines][`dims` sines][the factor of its queries]. The sines are signed so that
// each value of a head becomes value * cosine + partner * sine. Partners are neighbours if `interleaved`, and otherwise
// lie dims / 2 apart (NeoX).
//
// For multimodal RoPE (M-RoPE), `grid_offsets` is [token][2], a token's row and column in its image. The pairs take
// turns: the first sees the position alone, the second adds the row to it, the third adds the column, and so on, until
// `n_row_pairs` and `n_column_pairs` are used up. If both are 0, `grid_offsets` may be null.
TASK void rope_table(int task, global const int *positions, global const float *frequencies, int dims, int interleaved,
                     float magnitude, float query_growth, int original_length, global float *table, int stride,
                     global const int *grid_offsets, int n_row_pairs, int n_column_pairs) {
    const int token = task / (dims / 2);
    const int pair = task % (dims / 2);
    const int first = interleaved ? 2 * pair : pair;
    const int second = interleaved ? first + 1 : first + dims / 2;
    int position = positions[token];
    const int axis = pair % 3;
    if (axis && pair / 3 < (axis == 1 ? n_row_pairs : n_column_pairs)) {
        position += grid_offsets[2 * token + axis - 1];
    }
    const float angle = position * frequencies[pair];
    const float cosine = magnitude * cos(angle);
    const float sine = magnitude * sin(angle);

    global float *row = table + (size_t)token * stride;
    row[second] = cosine;
    row[first] = cosine;
    row[dims + first] = -sine;
    row[dims + second] = sine;
    if (pair == 0) {
        // Some models, such as Mistral 3, scale queries up with their position. For the others `query_growth` is 0.
        // The division rounds down, so the factor is 1 within the length that the model was first trained on.
        row[2 * dims] = 1 + query_growth * log(1.0f + positions[token] / original_length);
    }
}
