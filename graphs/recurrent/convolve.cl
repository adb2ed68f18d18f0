// The part of a recurrent layer that comes before the recurrence, and so can run for all tokens at once: a short causal
// convolution of each channel, and each value head's decay and beta. It follows state.cl, which describes the layouts.
//
// Constants from Python:
//   KEY_HEADS, VALUE_HEADS, KEY, VALUE  the numbers of heads, and their sizes
//   TAPS   the width of the convolution
//   MAMBA  1 for Mamba-2, and 0 for the gated delta rule

// A token has a query and a key for each key head, and then a value for each value head.
#define HEADS_PER_TOKEN (2 * KEY_HEADS + VALUE_HEADS)

// `taps` is [TAPS][CHANNELS], and `betas` and `alphas` are [token][value head].
#define CONVOLVE_PARAMETERS                                                                                       \
    global const float *x, int x_stride, global const float *taps, global const float *betas,                     \
        global const float *alphas, int rate_stride, global const float *decays, global const float *step_biases, \
        global const float *tap_biases, global float *journal, int n_journaled, global float *prepared, int stride

// Loads 16 channels of a sequence's input.
INLINE float16 load_input(global float *slots, StateUpdate update, global const float *x, int x_stride, int row,
                          int channel) {
    return has_input(update, row) ? vload16(0, input_row(slots, update, x, x_stride, row) + channel) : 0;
}

INLINE float softplus(float x) {
    return x > 20 ? x : log1p(exp(x));
}

// Writes a value head's decay and beta to a token's `prepared` row, and what they come from to its `journal` row.
INLINE void write_rates(int head, float beta, float alpha, global const float *decays, global const float *step_biases,
                        bool is_journaled, global float *journal, global float *prepared) {
    if (is_journaled) {
        journal[CHANNELS + head] = beta;
        journal[CHANNELS + VALUE_HEADS + head] = alpha;
    }
    const float time_step = softplus(alpha + step_biases[head]);
    // The floor keeps the state from decaying to denormal numbers, which are slow, and as good as zero.
    prepared[decay_offset(head)] = exp(fmax(decays[head] * time_step, -40.0f));
    prepared[decay_offset(head) + 1] = MAMBA ? time_step : 1 / (1 + exp(-beta));
}

// A task is one head of one token, and writes that head's part of the token's `prepared` row:
//   Each channel gets the convolution with `taps`, and then SiLU.
//   A query or key is then scaled to length 1, and a query also by 1 / sqrt(KEY). Mamba's stay as they are.
//   A value head gets its decay and beta, from the token's `alphas` and `betas`.
// The first `n_journaled` tokens also copy their inputs to `journal`, as [channels][betas][alphas], so that they can be
// run again when a speculative draft is only partly accepted. Its rows are `stride` apart, as the prepared ones are.
TASK void convolve(int task, STATE_PARAMETERS, CONVOLVE_PARAMETERS) {
    const int token = task / HEADS_PER_TOKEN;
    // Value heads are numbered from 0. Key heads come before them, and query heads before those.
    const int head = task % HEADS_PER_TOKEN - 2 * KEY_HEADS;
    const bool is_value = head >= 0;
    const int head_size = is_value ? VALUE : KEY;
    const int first_channel = FIRST_VALUE_CHANNEL + head * head_size;
    const int end_channel = first_channel + head_size;
    const StateUpdate update = find_update(updates, token);
    if (update.target < 0) {
        return;
    }
    prepared += (size_t)token * stride;
    journal += (size_t)token * stride;

    float16 squares = 0;
    NO_UNROLL
    for (int channel = first_channel; channel < end_channel; channel += 16) {
        float16 sum = MAMBA ? vload16(0, tap_biases + channel) : 0;
        if (token < n_journaled) {
            vstore16(vload16(0, x + (size_t)token * x_stride + channel), 0, journal + channel);
        }
        NO_UNROLL
        for (int tap = 0; tap < TAPS; tap++) {
            const int row = token - update.first_row + tap - (TAPS - 1);
            const float16 input = load_input(slots, update, x, x_stride, row, channel);
            sum = fma(input, vload16(0, taps + tap * CHANNELS + channel), sum);
        }
        sum *= sigmoid16(sum);
        squares = fma(sum, sum, squares);
        vstore16(sum, 0, prepared + channel);
    }

    if (!is_value) {
        if (MAMBA) {
            return;
        }
        const bool is_query = head < -KEY_HEADS;
        const float factor = 1 / sqrt((sum16(squares) + 1e-6f) * (is_query ? KEY : 1));
        NO_UNROLL
        for (int channel = first_channel; channel < end_channel; channel += 16) {
            vstore16(vload16(0, prepared + channel) * factor, 0, prepared + channel);
        }
        return;
    }

    const size_t rate = (size_t)token * rate_stride + head;
    write_rates(head, betas[rate], alphas[rate], decays, step_biases, token < n_journaled, journal, prepared);
}

// Saves each sequence's last TAPS - 1 inputs in its target slot. A task is 16 channels of one sequence.
// The source slot may be the same. That is safe, because each row is read before it is overwritten.
TASK void save_conv_state(int task, STATE_PARAMETERS, global const float *x, int x_stride) {
    const StateUpdate update = read_update(updates, task / (CHANNELS / 16));
    if (update.target < 0) {
        return;
    }
    const int channel = task % (CHANNELS / 16) * 16;
    NO_UNROLL
    for (int i = 0; i < TAPS - 1; i++) {
        const float16 input = load_input(slots, update, x, x_stride, update.n_rows - (TAPS - 1) + i, channel);
        vstore16(input, 0, slot_address(slots, update.target) + i * CHANNELS + channel);
    }
}
