// This kernel keeps running, and so keeps its event open, until the host sets the flag.
TASK void hold(int task, global const int *flag, global int *scratch) {
    while (!*(volatile global const int *)flag) {
    }
    *scratch = 1;
}
