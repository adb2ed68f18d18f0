// Asks Linux to read the mapped experts that a batch has chosen, all at once, unless they are in the page cache. Page
// faults would read one piece at a time, and much of each expert's neighbours with it.
//
// A task is one expert in use. The tables are those of common.cl. The kernel needs no constants from Python.
#define PAGE_BYTES 4096
#define MADV_WILLNEED 3
// Linux cuts a request down to the disk's read-ahead size, which is this by default.
#define REQUEST_BYTES (128 << 10)

int find_cached_pages(ulong address, ulong nbytes, uchar *is_cached) __asm("mincore");
int advise(ulong address, ulong nbytes, int advice) __asm("madvise");

TASK void read_ahead(int task, global const uchar *weights, long expert_bytes, global const int *expert_ids,
                     global const int *sorted_choices, global const int *expert_ranges) {
    if (expert_ranges[2 * task + 1] == 0) {
        return;
    }
    const ulong start = (ulong)weights + expert_ids[sorted_choices[expert_ranges[2 * task]]] * expert_bytes;
    const ulong end = start + expert_bytes;
    // Asking for cached pages takes about as long as multiplying them. So one page stands for the whole expert.
    uchar is_cached = 1;
    find_cached_pages((start + expert_bytes / 2) & -PAGE_BYTES, PAGE_BYTES, &is_cached);
    if (is_cached & 1) {
        return;
    }
    NO_UNROLL
    for (ulong at = start & -PAGE_BYTES; at < end; at += REQUEST_BYTES) {
        advise(at, min((ulong)REQUEST_BYTES, end - at), MADV_WILLNEED);
    }
}
