// The cosines and sines of a batch, computed once for all layers and heads. A task is one token and frequency.
// A token's row holds `dims` cosines and then `dims` sines, signed so that x * cosine + partner * sine turns x.
// Its query's factor comes last.
TASK void rope_table(int task, global const int *positions, global const float *frequencies, int dims, int interleaved,
                     float magnitude, float query_growth, int original_length, global float *table, int stride) {
    int token = task / (dims / 2), pair = task % (dims / 2);
    int first = interleaved ? 2 * pair : pair, second = interleaved ? first + 1 : first + dims / 2;
    float angle = positions[token] * frequencies[pair], cosine = magnitude * cos(angle), sine = magnitude * sin(angle);
    global float *row = table + (size_t)token * stride;
    row[first] = row[second] = cosine;
    row[dims + first] = -sine, row[dims + second] = sine;
    if (!pair) row[2 * dims] = 1 + query_growth * log(1.0f + positions[token] / original_length);
}
