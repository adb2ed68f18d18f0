// Logit soft-capping in place: x = cap * tanh(x / cap). A task is 16 values. It needs no constants from Python.
TASK void softcap(int task, global float *x, float cap) {
    vstore16(softcap16(vload16(task, x), cap), task, x);
}
