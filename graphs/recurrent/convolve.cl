// All that comes before the delta rule and can be done for all tokens at once.

// Sixteen channels of the sequence's input `row`. Those before row 0 are in its state.
INLINE float16 input_at(global const float *slots, StateUpdate move, global const float *x, int x_stride, int row, int channel) {
    if (row >= 0) return vload16(0, x + (size_t)(move.first_row + row) * x_stride + channel);
    return move.source < 0 ? 0 : vload16(0, SLOT(move.source) + (TAPS - 1 + row) * CHANNELS + channel);
}

// A causal convolution of each channel, and SiLU. Queries and keys then get length 1, and queries attention's usual
// scale; MAMBA's stay as they are. A task is one head of one token. `taps` is [TAPS][CHANNELS].
// The first `n_journaled` tokens leave their inputs in the journal: channels, betas, alphas.
TASK void convolve(int task, STATE_PARAMETERS, global const float *x, int x_stride, global const float *taps,
                   global const float *betas, global const float *alphas, int rate_stride, global const float *decays,
                   global const float *step_biases, global const float *tap_biases, global float *journal, int n_journaled,
                   global float *prepared, int stride) {
    const int token = task / (2 * KEY_HEADS + VALUE_HEADS), head = task % (2 * KEY_HEADS + VALUE_HEADS) - 2 * KEY_HEADS;
    const int first = VALUES_AT + head * (head < 0 ? KEY : VALUE), end = first + (head < 0 ? KEY : VALUE);
    int index = 0;
    while (token >= MOVE(index).first_row + MOVE(index).n_rows) index++;
    const StateUpdate move = MOVE(index);
    if (move.target < 0) return;
    prepared += (size_t)token * stride, journal += (size_t)token * stride;
    float16 squares = 0;
    NO_UNROLL for (int channel = first; channel < end; channel += 16) {
        float16 sum = MAMBA ? vload16(0, tap_biases + channel) : 0;
        if (token < n_journaled) vstore16(vload16(0, x + (size_t)token * x_stride + channel), 0, journal + channel);
        NO_UNROLL for (int tap = 0; tap < TAPS; tap++)
            sum = fma(input_at(slots, move, x, x_stride, token - move.first_row + tap - (TAPS - 1), channel), vload16(0, taps + tap * CHANNELS + channel), sum);
        sum *= sigmoid16(sum);
        squares = fma(sum, sum, squares);
        vstore16(sum, 0, prepared + channel);
    }
    if (head < 0) {
        if (MAMBA) return;
        const float factor = 1 / sqrt((sum16(squares) + 1e-6f) * (head < -KEY_HEADS ? KEY : 1));
        NO_UNROLL for (int channel = first; channel < end; channel += 16) vstore16(vload16(0, prepared + channel) * factor, 0, prepared + channel);
        return;
    }
    const float beta = betas[(size_t)token * rate_stride + head], alpha = alphas[(size_t)token * rate_stride + head];
    if (token < n_journaled) journal[CHANNELS + head] = beta, journal[CHANNELS + VALUE_HEADS + head] = alpha;
    const float biased = alpha + step_biases[head], step = biased > 20 ? biased : log1p(exp(biased));
    // A state that decays to denormal numbers is as good as forgotten, and slow.
    prepared[RATES_AT(head)] = exp(fmax(decays[head] * step, -40.0f));
    prepared[RATES_AT(head) + 1] = MAMBA ? step : 1 / (1 + exp(-beta));
}

// Keeps each sequence's last inputs. A task is 16 channels; it reads a row before it writes over it.
TASK void save_conv_state(int task, STATE_PARAMETERS, global const float *x, int x_stride) {
    const StateUpdate move = MOVE(task / (CHANNELS / 16));
    if (move.target < 0) return;
    const int channel = task % (CHANNELS / 16) * 16;
    NO_UNROLL for (int i = 0; i < TAPS - 1; i++)
        vstore16(input_at(slots, move, x, x_stride, move.n_rows - (TAPS - 1) + i, channel), 0, SLOT(move.target) + i * CHANNELS + channel);
}
