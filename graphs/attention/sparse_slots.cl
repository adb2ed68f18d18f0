// How a GPU's work-group finds the keys that a query has chosen. This file has no kernel, and follows sparse.cl.
//
// The sparse GPU kernels are the decode kernels, compiled with SPARSE. A work-group takes one query, with heads that
// share a KV head. It lays the query's blocks end to end, and numbers their keys from 0: those numbers are "slots". It
// then goes through a range of slots as a decode kernel goes through a range of keys.
//
// A slot is hidden if its block is none, or if the query may not see its key. Such a slot gets the weight 0, which
// would not hide a NaN in unused memory. So it reads a stand-in instead: the lowest key that is not hidden.

// A query's heads take `n_row_blocks` neighbouring work-groups. The watchdog may call for several launches that each
// take a share of the work-groups, and this is number `task_share`.
#define QUERY_TASK_PARAMETERS int n_row_blocks, int task_share

INLINE uint query_task(int task_share) {
    return task_share * get_num_groups(0) + get_group_id(0);
}

// Here a unit is a token. All tokens of a KV head come before the next one's, so that L2 need hold only one head. The
// last share may reach past the last KV head.
INLINE Work find_query_work(int task, int n_splits, int has_first_split, int n_tokens) {
    const uint all_splits = n_splits + has_first_split;
    const uint unit = task / all_splits;
    const uint kv_head = unit / n_tokens;
    return (Work){task - unit * all_splits, kv_head, unit - kv_head * n_tokens};
}

// Returns the segment of a sequence whose only query is the work's token.
INLINE Segment segment_of_query(global const uchar *segments, int n_segments, Work work, int n_splits) {
    const int sequence = sequence_of_token(segments, n_segments, work.unit);
    Segment segment = segment_of_split(segments, n_segments, sequence, work.split, n_splits);
    const int query = work.unit - segment.first_row;
    segment.first_row = work.unit;
    segment.n_rows = 1;
    segment.period = 1;  // One device has all keys of a sparse layer. Saying so saves the divisions by this.
    segment.position += query;
    segment.bias_origin += query * segment.bias_row_stride;
    segment.first_two_way -= query;
    segment.last_two_way -= query;
    return segment;
}

typedef struct {
    global const int *blocks;  // This is the query's row of the table.
    int block_size;
    uint reciprocal;  // This is UINT_MAX / block_size. A division in the main loop would take 35 instructions.
    KeyRange visible;
    KeyRange slots;  // All slots outside this range are hidden.
    int stand_in;
} ChosenKeys;

// Returns the key of a slot, which may be hidden. Any slot past the last gives the last one's key.
INLINE int key_of_slot(ChosenKeys chosen, int slot) {
    const uint real_slot = min(slot, chosen.slots.end - 1);
    uint column = mul_hi(real_slot, chosen.reciprocal);
    if (real_slot - column * chosen.block_size >= chosen.block_size) {
        column++;
    }
    return real_slot + (max(chosen.blocks[column], -1) - (int)column) * chosen.block_size;
}

// Says whether all of the `count` keys from `key` on are hidden.
INLINE bool are_hidden(ChosenKeys chosen, int key, const int count) {
    return key + count <= chosen.visible.first || key >= chosen.visible.end;
}

// Returns a slot's key, or the stand-in if that is hidden.
INLINE int key_to_read(ChosenKeys chosen, int slot) {
    const int key = key_of_slot(chosen, slot);
    return are_hidden(chosen, key, 1) ? chosen.stand_in : key;
}

// What is not hidden: the range of its slots, and its lowest key.
typedef struct {
    KeyRange slots;
    int first_key;
} ChosenEnds;

// The whole work-group looks through a query's `blocks`, and joins what it finds in `shared`. A launch over the exact
// ends then skips all but the few blocks that lie there.
INLINE ChosenKeys find_chosen_keys(BLOCK_PARAMETERS, KeyRange visible, local ChosenEnds *shared) {
    ChosenEnds own = {{INT_MAX, 0}, INT_MAX};
    if (LOCAL_ID == 0) {
        *shared = own;
    }
    NO_UNROLL
    for (int column = LOCAL_ID; column < n_blocks; column += get_local_size(0)) {
        const int block = max(blocks[column], -1);
        const KeyRange keys = keys_of_chosen_block(block, block_size, visible);
        const int key_to_slot = (column - block) * block_size;
        if (keys.first < keys.end) {
            own.slots.first = min(own.slots.first, keys.first + key_to_slot);
            own.slots.end = keys.end + key_to_slot;
            own.first_key = min(own.first_key, keys.first);
        }
    }
    BARRIER;
    atomic_min(&shared->slots.first, own.slots.first);
    atomic_max(&shared->slots.end, own.slots.end);
    atomic_min(&shared->first_key, own.first_key);
    BARRIER;
    const KeyRange slots = {min(shared->slots.first, shared->slots.end), shared->slots.end};
    return (ChosenKeys){blocks, block_size, UINT_MAX / block_size, visible, slots, shared->first_key};
}

// Returns a split's share of the slots that fall to this launch. The extra split, of the first keys, takes them all.
INLINE KeyRange slots_of_launch(ChosenKeys chosen, int launch, int n_launches, int split, int n_splits, int step) {
    const bool is_extra = split == n_splits;
    return keys_of_launch(chosen.slots, launch, n_launches, is_extra ? 0 : split, is_extra ? 1 : n_splits, step);
}
