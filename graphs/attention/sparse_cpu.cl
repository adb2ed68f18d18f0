// Attention over chosen blocks for CPUs, in prefill and in decode. The kernel is `attention_sparse`, at the end.
//
// A row is one query and one head. A task is one query's rows that share a KV head, over one split of its blocks. That
// is the shape of decode, so the products and the softmax are those of split_cpu.cl. They want BLOCK_N rows side by
// side, and a block may have only a few. So a task lists its keys BLOCK_N at a time, and for each such list it:
//   1. copies the rows of K, still quantized, into a tile that stays in L1, and scores them
//   2. takes a step of online softmax
//   3. copies the rows of V into the same tile, and accumulates them
// The products prefetch the next list's rows, so the copies find them in L2.
//
// Constants from Python: those of split_cpu.cl, and
//   TILE_BYTES   the size of each worker's tile in `tiles`

// Up to BLOCK_N keys, and where they are.
typedef struct {
    int count;
    int keys[BLOCK_N];
    global const uchar *k[BLOCK_N];
    global const uchar *v[BLOCK_N];
    global uchar *heads[BLOCK_N];  // The start of the KV head in each key's page. Only centred types need it.
} KeyList;

// How far a task has come in its query's blocks.
typedef struct {
    global const int *next_block;
    global const int *end;
    int block_size;
    KeyRange visible;
    KeyRange left;  // The keys of the latest block that are not listed yet.
} Cursor;

// Lists the next keys, and moves the cursor past them.
NOINLINE void list_keys(Cursor *cursor, Pool pool, global const int *pages, int kv_head, KeyList *list) {
    KeyRange left = cursor->left;
    global const int *next_block = cursor->next_block;
    int count = 0;
    NO_UNROLL
    while (count < BLOCK_N) {
        if (left.first >= left.end) {
            if (next_block >= cursor->end) {
                break;
            }
            left = keys_of_chosen_block(*next_block++, cursor->block_size, cursor->visible);
            continue;
        }
        const int page = left.first >> pool.page_shift;
        global uchar *head = head_in_page(pool, pages[page], kv_head);
        const KeyRows rows = rows_in_head(head, pool.page_shift, left.first);
        const int n_in_page = min(left.end, (page + 1) << pool.page_shift) - left.first;
        const int n_taken = min(n_in_page, BLOCK_N - count);
        NO_UNROLL
        for (long i = 0; i < n_taken; i++) {
            list->keys[count + i] = left.first + i;
            list->k[count + i] = rows.k + i * K_ROW_BYTES;
            list->v[count + i] = rows.v + i * V_ROW_BYTES;
            if (k_CENTRED || v_CENTRED) {
                list->heads[count + i] = head;
            }
        }
        count += n_taken;
        left.first += n_taken;
    }
    // The empty slots are prefetched too.
    NO_UNROLL
    for (int j = count; j < BLOCK_N; j++) {
        list->k[j] = pool.first_slab;
        list->v[j] = pool.first_slab;
    }
    list->count = count;
    cursor->left = left;
    cursor->next_block = next_block;
}

// This goes a vector at a time, because one long copy would become a call of memcpy.
INLINE void copy_bytes(global uchar *target, global const uchar *source, const int n_bytes) {
    UNROLL
    for (int at = 0; at < n_bytes; at += 4 * LANES) {
        __builtin_memcpy(target + at, source + at, MIN(4 * LANES, n_bytes - at));
    }
}

// Four neighbouring rows are copied as one, so that fewer vectors straddle two cache lines.
INLINE void copy_rows(global uchar *tile, global const uchar *const *rows, int count, const int row_bytes) {
    NO_UNROLL
    for (long j = 0; j < count;) {
        global const uchar *row = rows[j];
        const bool starts_four = j + 4 <= count && rows[j + 1] == row + row_bytes &&
                                 rows[j + 2] == row + 2 * row_bytes && rows[j + 3] == row + 3 * row_bytes;
        if (starts_four) {
            copy_bytes(tile + j * row_bytes, row, 4 * row_bytes);
            j += 4;
        } else {
            copy_bytes(tile + j * row_bytes, row, row_bytes);
            j++;
        }
    }
}

#if k_CENTRED || v_CENTRED
// A centred type (kv4, kv3, kv2) stores a row as levels, times the row's step, plus the mean of its page: the centre.
// The products multiply only the levels. These functions account for the rest, once for each run of keys in one page.

INLINE Centring centring_of(const KeyList *list, int j, int page_shift, const bool of_k) {
    const KeyRows rows = rows_in_head(list->heads[j], page_shift, list->keys[j]);
    return of_k ? rows.k_centring : rows.v_centring;
}

// Returns the slot at which the run that starts at `first` ends.
INLINE int end_of_run(const KeyList *list, int first) {
    int end = first + 1;
    NO_UNROLL
    while (end < list->count && list->heads[end] == list->heads[first]) {
        end++;
    }
    return end;
}

// Empty slots get a step of 0.
INLINE void read_steps(const KeyList *list, int page_shift, const bool of_k, float *steps) {
    NO_UNROLL
    for (int j = 0; j < BLOCK_N; j++) {
        steps[j] = j < list->count ? vload_half(0, centring_of(list, j, page_shift, of_k).step) : 0;
    }
}

INLINE void prefetch_centring(const KeyList *list, int page_shift, const bool of_k, const int n_channels) {
    NO_UNROLL
    for (int first = 0; first < list->count; first = end_of_run(list, first)) {
        global const half *centre = centring_of(list, first, page_shift, of_k).centre;
        UNROLL
        for (int line = -CENTRED_PAGE_SIZE; line < n_channels; line += 32) {
            PREFETCH_L2(centre + line);
        }
    }
}
#endif

#if k_CENTRED
// Turns the scores of the levels into those of the keys.
NOINLINE void centre_scores(const Query *q, int n_rows, const KeyList *list, const KeyList *next, int page_shift,
                            float scores[][BLOCK_N]) {
    prefetch_centring(next, page_shift, true, PADDED_K);
    float steps[BLOCK_N] ALIGNED;
    read_steps(list, page_shift, true, steps);
    // A run writes whole vectors, whose ends the next run overwrites.
    float centres[MAX_ROWS][BLOCK_N + 16] ALIGNED;
    NO_UNROLL
    for (int first = 0, end; first < list->count; first = end) {
        end = end_of_run(list, first);
        global const half *centre = centring_of(list, first, page_shift, true).centre;
        NO_UNROLL
        for (int r = 0; r < n_rows; r++) {
            float16 products = 0;
#pragma unroll 16
            for (int i = 0; i < PADDED_K / 16; i++) {
                products = fma(q[r].floats[i], vload_half16(i, centre), products);
            }
            const float16 centre_score = sum16(products);
            NO_UNROLL
            for (int j = first; j < end; j += 16) {
                vstore16(centre_score, 0, centres[r] + j);
            }
        }
    }
    NO_UNROLL
    for (int r = 0; r < n_rows; r++) {
        NO_UNROLL
        for (int i = 0; 16 * i < list->count; i++) {
            const float16 step = vload16(i, steps);
            vstore16(fma(vload16(i, scores[r]), step, centre_weights(step) * vload16(i, centres[r])), i, scores[r]);
        }
    }
}
#endif

#if v_CENTRED
// Accumulates the centres, and multiplies the weights by the steps.
NOINLINE void accumulate_centres(Accumulator *acc, int n_rows, const KeyList *list, const KeyList *next, int page_shift,
                                 float weights[][BLOCK_N], const float *rescale) {
    prefetch_centring(next, page_shift, false, PADDED_V);
    float steps[BLOCK_N] ALIGNED;
    read_steps(list, page_shift, false, steps);
    NO_UNROLL
    for (int first = 0, end; first < list->count; first = end) {
        end = end_of_run(list, first);
        global const half *centre = centring_of(list, first, page_shift, false).centre;
        NO_UNROLL
        for (int r = 0; r < n_rows; r++) {
            float weight = 0;
            NO_UNROLL
            for (int j = first; j < end; j++) {
                weight = fma(weights[r][j], centre_weight(steps[j]), weight);
            }
            const float factor = first == 0 ? rescale[r] : 1;
#pragma unroll 16
            for (int i = 0; i < PADDED_V / 16; i++) {
                acc[r].centres[i] = fma(vload_half16(i, centre), (float16)weight, acc[r].centres[i] * factor);
            }
        }
    }
    NO_UNROLL
    for (int r = 0; r < n_rows; r++) {
        UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            vstore16(vload16(i, weights[r]) * vload16(i, steps), i, weights[r]);
        }
    }
}
#endif

// Turns the scores of a row into weights, in place. Returns the factor by which its accumulator must be rescaled.
INLINE float softmax_step(Row *row, ScoreRules rules, Segment segment, const KeyList *list, float *scores) {
    const KeyRange slots = {0, list->count};
    row->row_sum += nan_unless_finite(scores, slots);
    apply_softcap(rules, scores);
    if (rules.has_bias || rules.has_alibi) {
        NO_UNROLL
        for (int j = 0; j < list->count; j++) {
            scores[j] += LOG2_E * score_bias(rules, segment, row->query, row->head, list->keys[j]);
        }
    }
    apply_mask(slots, scores);
    return update_softmax(row, scores);
}

TASK void attention_sparse(int task, POOL_PARAMETERS, CALL_PARAMETERS, BLOCK_PARAMETERS, RESULT_PARAMETERS,
                           global uchar *tiles) {
    const ScoreRules rules = {causal, window, has_bias, has_alibi, softcap, biases, slopes};
    const Results results = {out, out_stride, lse, n_tokens, n_heads};
    global uchar *tile = tiles + WORKER * TILE_BYTES;
    // Neighbouring queries choose many of the same blocks, so their tasks follow each other.
    const int token = task % n_tokens;
    const Work work = find_work(task / n_tokens, n_splits, has_first_split, n_kv_heads);
    const int gqa_ratio = n_heads / n_kv_heads;
    // A KV head with more than MAX_ROWS query heads has several units.
    const int first_head = work.kv_head * gqa_ratio + work.unit * MAX_ROWS;
    const int n_rows = min(gqa_ratio - work.unit * MAX_ROWS, MAX_ROWS);
    const int n_tiled_rows = n_rows == DECODE_ROWS ? n_rows : ROUND_UP(n_rows, TILE_ROWS);
    const int sequence = sequence_of_token(segments, n_segments, token);
    const Segment segment = segment_of_split(segments, n_segments, sequence, work.split, n_splits);
    const int query = token - segment.first_row;
    const KeyRange visible = visible_keys(rules, segment, query);

    global const int *chosen = blocks + (size_t)token * n_blocks;
    const KeyRange columns = columns_of_split(n_blocks, work.split, n_splits, max(BLOCK_N / block_size, 1));
    Cursor cursor = {chosen + columns.first, chosen + columns.end, block_size, visible, {0, 0}};
    KeyList lists[2];
    list_keys(&cursor, THE_POOL, pages + segment.pages_offset, work.kv_head, lists);

    Row rows[MAX_ROWS];
    Query q[MAX_ROWS];
    Accumulator acc[MAX_ROWS];
    float scores[MAX_ROWS][BLOCK_N] ALIGNED;
    float rescale[MAX_ROWS];
    NO_UNROLL
    for (int r = 0; r < n_tiled_rows; r++) {
        // The spare rows of the last tile repeat the last head. They skip softmax, and nobody reads their results.
        const int head = first_head + min(r, n_rows - 1);
        rows[r] = (Row){(float16)0, NO_SCORE, query, head, visible};
        if (lists[0].count) {
            load_query(q + r, query_row(queries, n_heads, token, head), score_scale * LOG2_E);
        }
        clear_accumulator(acc + r);
        rescale[r] = 0;
    }

    NO_UNROLL
    for (int turn = 0; lists[turn].count; turn = 1 - turn) {
        const KeyList *list = lists + turn;
        KeyList *next = lists + 1 - turn;
        list_keys(&cursor, THE_POOL, pages + segment.pages_offset, work.kv_head, next);
        const KeyRange slots = {0, list->count};

        copy_rows(tile, list->k, list->count, K_ROW_BYTES);
        compute_scores(q, n_rows, tile, next->k, slots, scores);
#if k_CENTRED
        centre_scores(q, n_rows, list, next, page_shift, scores);
#endif
        NO_UNROLL
        for (int r = 0; r < n_rows; r++) {
            rescale[r] = softmax_step(rows + r, rules, segment, list, scores[r]);
        }
#if v_CENTRED
        accumulate_centres(acc, n_rows, list, next, page_shift, scores, rescale);
#endif
        // In latent attention, V is the start of K.
        if (!LATENT) {
            copy_rows(tile, list->v, list->count, V_ROW_BYTES);
        }
        accumulate_values(acc, n_rows, tile, next->v, slots, scores, rescale);
    }

    NO_UNROLL
    for (int r = 0; r < n_rows; r++) {
        write_row(rows + r, acc + r, results, work.split, token);
    }
}
