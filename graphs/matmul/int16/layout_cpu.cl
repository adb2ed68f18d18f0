// How the int16 matmul rounds and lays out its operands. tokens_cpu.cl and matmul_cpu.cl follow this file.
//
// A row's columns are cut into panels of PANEL_COLUMNS. In a panel, each token and each weight row is scaled to a
// Euclidean length of MAX_LENGTH, so no dot product can pass 2^31. Of each 32 columns, word j holds j and j + 16.
// The tokens' words lie as [panel][tile of COLUMNS tokens][32 columns][token], and their scales as [panel][token].
//
// Constants from Python: PANEL_COLUMNS, and COLUMNS, which is attention/tiled_simd.cl's name for the tokens of a tile.
#define TILE_TOKENS COLUMNS
#define PANEL_SUBS (PANEL_COLUMNS / 32)
#define SUB_WORDS 16
#define MAX_LENGTH 46000.0f
#define MAX_CODE 16383.0f  // For Winograd's trick, a short must hold the sum of two codes.
#define TINY 1e-30f        // It keeps the inverse of a scale finite.

typedef struct {
    float scale;
    int correction;  // Winograd's trick starts a sum from this.
} TokenScale;

// Returns the value of a code of 1, for floats or vectors of them. A NaN in `squares` reaches the result.
#define CODE_STEP(squares, max_abs) (MAX((max_abs) * (1 / MAX_CODE), sqrt(squares) * (1 / MAX_LENGTH)) + TINY)

// Joins two values, to which ROUNDING_MAGIC has been added, into a word of two shorts.
#define PAIR_OF(type, low, high) ((AS(type, low) & 0xffff) | AS(type, high) << 16)

// Returns the index of the first word of the tile that starts with `first_token`.
INLINE size_t tile_start(int panel, int first_token, int padded_tokens) {
    return ((size_t)panel * padded_tokens + first_token) * (PANEL_SUBS * SUB_WORDS);
}
