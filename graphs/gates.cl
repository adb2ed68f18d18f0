// What rowwise.cl, rowwise_gpu.cl and the decode matmul share.
#if GROUPED
typedef float4 values_t;
INLINE float4 sigmoid_of(float4 x) { return 1 / (1 + native_exp2(fmin(-LOG2_E * x, 126))); }
#else
typedef float16 values_t;
INLINE float16 sigmoid_of(float16 x) { return sigmoid16(x); }
#endif

// Each gated activation is `gate`, times a sigmoid of something like it, times `up`. GELU's usual form, with tanh, is
// one too. gpt-oss clamps both sides, and adds 1 to `up`. GELU's form with erf has no `up`, and is met to 4e-6 by a
// longer polynomial.
INLINE values_t gated(int function, values_t gate, values_t up) {
    if (function == SQUARED_RELU) return (gate < 0 ? (values_t)0 : gate) * gate;
    values_t steep = gate;
    if (function == GELU) {
        const values_t s = gate * gate;
        steep *= fma(fma(fma(fma(s, 2.3458135e-6f, -6.3850087e-5f), s, -2.2874881e-4f), s, 7.2878772e-2f), s, 1.595704f), up = 1;
    }
    if (function == GEGLU) steep = gate * fma(gate * gate, (values_t)0.0713548163f, (values_t)1.59576912f);
    if (function == CLAMPED_SWIGLU) {
        gate = MIN(gate, (values_t)7), up = MAX(up, (values_t)-7);
        steep = 1.702f * gate, up = MIN(up, (values_t)7) + 1;
    }
    return gate * sigmoid_of(steep) * up;
}

// Row `task / repeats` of the input becomes row `task` of the operand, or for experts the row that `places` names.
#define PLACING_PARAMETERS int repeats, int routed, global const int *places
#define PLACE_OF(task) (routed ? places[task] : (task))
