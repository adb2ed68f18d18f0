// Dequantizes the rows of a table that the host has copied, one after another and in GGUF's layout. A token's rows
// make one row of `width` values, which takes `token_bytes`. A task is 16 values of `out`, and its padding gets zeros.
//
// The last task of a token may read up to 15 values past its end. fetched_rows.py includes the format's `dequantize16`.
TASK void dequantize_fetched(int task, global const uchar *fetched, int token_bytes, int width, float factor,
                             global float *out, int stride) {
    const size_t token = task / (stride / 16);
    const int vector = task % (stride / 16);
    float16 values = 0;
    if (16 * vector < width) {
        values = dequantize16(fetched + token * token_bytes, vector) * factor;
    }
    vstore16(IOTA16 < width - 16 * vector ? values : 0, task, out);
}
