// Attention at its plainest, for any device. A task is one query, head and split, and walks its keys one by one.
TASK void attention_plain(int task, POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, ROUND_PARAMETERS) {
    int head = task % n_heads, token = task / n_heads % n_tokens, split = task / n_heads / n_tokens, index = 0;
    while (token >= SEGMENT(index).first_row + SEGMENT(index).n_rows) index++;
    Segment segment = OWN_SEGMENT(index);
    int query = token - segment.first_row;
    global const float *q = queries + ((size_t)token * n_heads + head) * PADDED_K;
    Span keys = OWN_SHARE(visible_keys(THE_RULES, segment, query), 4);

    float top = NO_SCORE, total = 0;
    float16 sums[PADDED_V / 16] = {0};
    for (int key = keys.first; key < keys.end; key++) {
        KeyRows rows = rows_at(THE_POOL, pages + segment.pages_offset, head / (n_heads / n_kv_heads), key);
        float16 products = 0;
        for (int i = 0; i < PADDED_K / 16; i++) products = fma(vload16(i, q), read_k(rows, i), products);
        float score = sum16(products) * score_scale;
        if (softcap != 0) score = softcap * tanh(score / softcap);
        score += score_offset(THE_RULES, segment, query, head, key);
        float new_top = MAX(top, score), fade = exp(top - new_top), weight = exp(score - new_top);
        for (int i = 0; i < PADDED_V / 16; i++) sums[i] = fma(read_v(rows, i), (float16)weight, sums[i] * fade);
        top = new_top, total = fma(total, fade, weight);
    }
    const Joined joined = join_rounds(top * LOG2_E, total, EARLIER_LSE(token, head));
    global float *result = RESULT_ROW(split, token, head);
    for (int i = 0; i < PADDED_V / 16; i++)
        store_masked(sums[i] * joined.gain + (round ? load_masked(result, 16 * i, HEAD_V) * joined.kept : 0), result, 16 * i, HEAD_V);
    RESULT_LSE(split, token, head) = joined.lse;
}
