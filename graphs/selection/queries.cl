// Writes the indexer's queries as the QueryTile array of tiles.cl. THREADS_PER_ROW tasks take one head of one query,
// and quantize it as a block's key is quantized. `queries` is [row][head][INDEX_DIM], with rows `stride` floats apart.
TASK void index_queries(int task, global const float *queries, int stride, global uchar *tiles) {
    const int number = task / THREADS_PER_ROW;
    const int head = number % PADDED_HEADS;
    global const float *values = queries + (size_t)(number / PADDED_HEADS) * stride + head * INDEX_DIM;
    global QueryTile *tile = (global QueryTile *)tiles + number / 8;
    const int place = number % 8;

    float16 parts[INDEX_PARTS];
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        const int start = index_part_start(part);
        parts[part] = 0;
        if (head < HEADS && start < INDEX_DIM) {
            parts[part] = INDEX_DIM % 16 ? load_masked(values, start, INDEX_DIM) : vload16(0, values + start);
        }
    }
#if INDEX_QUANTIZED
    const float scale = index_quantize(parts);
#else
    const float scale = 1;
#endif

    float16 sums = 0;
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        const int start = index_part_start(part);
        if (start < INDEX_PADDED) {
#if INDEX_QUANTIZED
            sums += parts[part];
            vstore4(as_int4(index_pack_codes(parts[part])), start / 16 % 2, tile->words[start / 32][place]);
#else
            vstore8(as_int8(parts[part].lo), 0, tile->words[start / 8][place]);
            vstore8(as_int8(parts[part].hi), 0, tile->words[start / 8 + 1][place]);
#endif
        }
    }
    const int sum = row_reduce_sum(sum16(sums));
    if (THREAD_IN_ROW == 0) {
        tile->scales[place] = scale;
        tile->starts[place] = -128 * sum;
    }
}
