// The activation functions of feed-forward layers. This is a header of each kernel that prepares a matmul's input.
//
// Constants from Python:
//   GROUPED  1 in a GPU's work-group kernel, where a work-item has 4 values. 0 in a kernel whose tasks have 16
//   IDENTITY, RMS_NORM, SWIGLU, GEGLU, CLAMPED_SWIGLU, SQUARED_RELU, GELU  the members of RowFunction in rowwise.py

#if GROUPED
typedef float4 values_t;

INLINE float4 sigmoid_of(float4 x) {
    // The exponent stops at 126, so that the power of two stays finite.
    return 1 / (1 + native_exp2(fmin(-LOG2_E * x, 126)));
}
#else
typedef float16 values_t;

INLINE float16 sigmoid_of(float16 x) {
    return sigmoid16(x);
}
#endif

// Applies the activation `function`. SQUARED_RELU and GELU have one input, which is `gate`, and ignore `up`.
// All but SQUARED_RELU are written as gate * sigmoid(argument) * up, so that they share one exponential.
INLINE values_t gated(int function, values_t gate, values_t up) {
    if (function == SQUARED_RELU) {
        return (gate < 0 ? (values_t)0 : gate) * gate;
    }
    values_t argument = gate;  // As it is, this gives SwiGLU.
    if (function == GELU) {
        // With this fitted polynomial as the sigmoid's argument, the result is within 4e-6 of GELU's form with erf.
        const values_t square = gate * gate;
        values_t polynomial = fma(square, 2.3458135e-6f, -6.3850087e-5f);
        polynomial = fma(polynomial, square, -2.2874881e-4f);
        polynomial = fma(polynomial, square, 7.2878772e-2f);
        argument *= fma(polynomial, square, 1.595704f);
        up = 1;
    }
    if (function == GEGLU) {
        // This is GELU's usual form with tanh, since (1 + tanh(y)) / 2 is sigmoid(2 * y).
        argument = gate * fma(gate * gate, (values_t)0.0713548163f, (values_t)1.59576912f);
    }
    if (function == CLAMPED_SWIGLU) {
        // gpt-oss clamps both inputs, and adds 1 to `up`.
        gate = MIN(gate, (values_t)7);
        up = MAX(up, (values_t)-7);
        argument = 1.702f * gate;
        up = MIN(up, (values_t)7) + 1;
    }
    return gate * sigmoid_of(argument) * up;
}
