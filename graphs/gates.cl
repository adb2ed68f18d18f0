// The gated activations. Each is `gate`, times a sigmoid of something like it, times `up`.
// GELU's usual form, with tanh, is one too. gpt-oss clamps both sides, and adds 1 to `up`.
#define GATED(type, sigmoid)                                                                               \
    INLINE type gated(int function, type gate, type up) {                                                  \
        type steep = gate;                                                                                 \
        if (function == GEGLU) steep = gate * fma(gate * gate, (type)0.0713548163f, (type)1.59576912f);    \
        if (function == CLAMPED_SWIGLU) {                                                                  \
            gate = SMALLER(gate, (type)7);                                                                 \
            up = LARGER(up, (type)-7);                                                                     \
            steep = 1.702f * gate, up = SMALLER(up, (type)7) + 1;                                          \
        }                                                                                                  \
        return gate * sigmoid(steep) * up;                                                                 \
    }

// Row `task / repeats` of the input becomes row `task` of the operand, or for experts the row that `places` names.
#define PLACING_PARAMETERS int repeats, int routed, global const int *places
#define PLACE_OF(task) (routed ? places[task] : (task))
