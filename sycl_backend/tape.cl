// This is the CPU's entry point. It runs a whole list of kernel launches, the "tape", in one OpenCL launch, because a
// launch costs 15 us and one token needs hundreds of them. sycl_backend/tape.py writes the tables that it reads.
//
// There is one work-item, a worker, for each core. Each step of the tape is cut into tickets, which are ranges of its
// tasks. Workers draw the tickets in order, and start one when all tickets that it depends on are done. Those were
// drawn earlier, by workers that are running, so this cannot deadlock however few threads the runtime gives us.
// Counting the finished tickets is enough: `wait_for` never falls along the tape, so no later ticket can finish first.
//
// Constants from Python (sycl_backend/program.py):
//   YIELD_FUNCTION  the name of the operating system's function that gives up the core for a moment
typedef struct {
    int step;  // This is the step's offset in `words`, which has the number of its kernel and then its arguments.
    int first_task;
    int end_task;
    int wait_for;  // The ticket may start when this many tickets are done.
} Ticket;

// These are the offsets of three counters. Each has a cache line to itself, and is zero between launches.
enum { TICKETS_DRAWN = 0, TICKETS_DONE = 32, WORKERS_FINISHED = 64 };
enum { SPIN_CYCLES = 150000, SLEEP_MICROSECONDS = 20 };

void pause(void) __asm("llvm.x86.sse2.pause");
ulong rdtsc(void) __asm("llvm.x86.rdtsc");
int yield_core(uint microseconds) __asm(YIELD_FUNCTION);
// Python generates this function. It is a switch that runs a range of tasks of the kernel with that number.
static void dispatch(int number, int first_task, int end_task, global const ulong *arguments);

// Spins for a while, and then sleeps. The worker that the others wait for may have lost its core to another program.
// Spinning on would keep it out, and sched_yield would hand that program a whole time slice, while a sleeper gets its
// core back as it wakes.
INLINE void wait_for_tickets(volatile global int *counters, int count) {
    if (counters[TICKETS_DONE] >= count) {
        return;
    }
    const ulong since = rdtsc();
    while (counters[TICKETS_DONE] < count) {
        if (rdtsc() - since < SPIN_CYCLES) {
            pause();
        } else {
            yield_core(SLEEP_MICROSECONDS);
        }
    }
}

// The tables are host arrays, so they are passed as plain addresses. `cycles_address` is 0 unless a profile is being
// taken. That array then gets the cycles of each ticket, and after those the cycles of the whole launch.
__attribute__((intel_vec_len_hint(1))) kernel void run_tape(ulong counters_address, ulong tickets_address,
                                                            ulong words_address, ulong cycles_address, int n_tickets) {
    volatile global int *counters = (volatile global int *)counters_address;
    global const Ticket *tickets = (global const Ticket *)tickets_address;
    global ulong *cycles = (global ulong *)cycles_address;
    const ulong launch_start = rdtsc();
    int last_run = -1;
    while (true) {
        const int drawn = atomic_inc(counters + TICKETS_DRAWN);
        if (drawn >= n_tickets) {
            break;
        }
        last_run = drawn;
        const Ticket ticket = tickets[drawn];
        global const ulong *words = (global const ulong *)words_address + ticket.step;
        const int kernel_number = words[0];
        wait_for_tickets(counters, ticket.wait_for);
        __sync_synchronize();
        const ulong ticket_start = cycles_address ? rdtsc() : 0;
        dispatch(kernel_number, ticket.first_task, ticket.end_task, words + 1);
        if (cycles_address) {
            cycles[drawn] = rdtsc() - ticket_start;
        }
        __sync_fetch_and_add(counters + TICKETS_DONE, 1);
    }
    if (cycles_address && last_run == n_tickets - 1) {
        cycles[n_tickets] = rdtsc() - launch_start;
    }
    // The last worker to finish resets the counters for the next launch.
    if (atomic_inc(counters + WORKERS_FINISHED) == get_global_size(0) - 1) {
        counters[WORKERS_FINISHED] = 0;
        counters[TICKETS_DONE] = 0;
        counters[TICKETS_DRAWN] = 0;
    }
}
