// Plays a whole recording in one launch, with one work-item a core: a launch costs 15 us, and a token has hundreds
// of steps. The steps are cut into tickets, which workers draw in order. A ticket starts when all tickets that it
// depends on are done. Those were drawn earlier, by workers that are running, so this cannot deadlock however few
// threads the runtime gives us.
typedef struct { int step, first_task, end_task, after; } Ticket;
// `words` holds, for each step, the number of its kernel and then its arguments.
// The counters have a cache line each, and are zero between launches.
enum { DRAWN = 0, DONE = 32, LEFT = 64 };

void pause(void) __asm("llvm.x86.sse2.pause");
// The worker that the others wait for may have lost its core to another program. Spinning on would keep it out, and
// yielding hands that program a whole time slice, while a sleeper gets its core back as it wakes.
int give_way(uint) __asm(GIVE_WAY);
enum { SPIN_CYCLES = 150000, NAP = 20 };
ulong rdtsc(void) __asm("llvm.x86.rdtsc");
static void dispatch(int number, int first_task, int end_task, global const ulong *arguments);

__attribute__((intel_vec_len_hint(1)))
kernel void play(ulong counters_at, ulong tickets_at, ulong words_at, ulong cycles_at, int n_tickets) {
    volatile global int *counters = (volatile global int *)counters_at;
    global const Ticket *tickets = (global const Ticket *)tickets_at;
    ulong start = rdtsc();
    int last = -1;
    for (int drawn; (drawn = atomic_inc(counters + DRAWN)) < n_tickets;) {
        Ticket ticket = tickets[last = drawn];
        global const ulong *words = (global const ulong *)words_at + ticket.step;
        int number = words[0];
        if (counters[DONE] < ticket.after)
            for (ulong since = rdtsc(); counters[DONE] < ticket.after;) rdtsc() - since < SPIN_CYCLES ? pause() : (void)give_way(NAP);
        __sync_synchronize();
        ulong began = cycles_at ? rdtsc() : 0;
        dispatch(number, ticket.first_task, ticket.end_task, words + 1);
        if (cycles_at) ((global ulong *)cycles_at)[drawn] = rdtsc() - began;
        __sync_fetch_and_add(counters + DONE, 1);
    }
    // A profile gets each ticket's cycles, and after those the launch's own.
    if (cycles_at && last == n_tickets - 1) ((global ulong *)cycles_at)[n_tickets] = rdtsc() - start;
    if (atomic_inc(counters + LEFT) == get_global_size(0) - 1) counters[DRAWN] = counters[DONE] = counters[LEFT] = 0;
}
