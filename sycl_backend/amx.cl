// This file wraps AMX, the matrix unit of Xeons, and emulates it so that the AMX kernels can be tested on any CPU.
//
// AMX has eight tile registers, each of 16 rows of 64 bytes. A product c += a * b adds, to 32-bit word n of row m of c,
// the dot product of row m of a with column n of b. Each word of a and b holds two bfloat16 values or four bytes.
//
// A function that uses tiles starts with DECLARE_TILES, and they are valid from configure_tiles() to release_tiles().
// The operations are macros, because the instructions need a tile's number as a literal. Strides are in bytes.
//
// Constants from Python (sycl_backend/program.py):
//   AMX  use the real instructions, and not their emulation
#if AMX
// The pointers must be private ones, or the compiler aborts.
void ldtilecfg(private const void *) __asm("llvm.x86.ldtilecfg");
void tilerelease(void) __asm("llvm.x86.tilerelease");
void tilezero(char) __asm("llvm.x86.tilezero");
void tileloadd(char, private const void *, long) __asm("llvm.x86.tileloadd64");
void tilestored(char, private void *, long) __asm("llvm.x86.tilestored64");
void tdpbf16ps(char, char, char) __asm("llvm.x86.tdpbf16ps");
void tdpbssd(char, char, char) __asm("llvm.x86.tdpbssd");
void tdpbsud(char, char, char) __asm("llvm.x86.tdpbsud");
void tdpbusd(char, char, char) __asm("llvm.x86.tdpbusd");
void tdpbuud(char, char, char) __asm("llvm.x86.tdpbuud");

INLINE void configure_tiles(void) {
    uchar config[64] ALIGNED = {1};  // The first byte selects palette 1.
    UNROLL
    for (int tile = 0; tile < 8; tile++) {
        config[16 + 2 * tile] = 64;  // bytes in a row
        config[48 + tile] = 16;      // rows
    }
    ldtilecfg(config);
}

#define release_tiles() tilerelease()
#define DECLARE_TILES
#define ZERO_TILE(tile) tilezero(tile)
#define LOAD_TILE(tile, from, stride) tileloadd(tile, (private const void *)(ulong)(from), stride)
#define STORE_TILE(tile, to, stride) tilestored(tile, to, stride)
#define MULTIPLY_BFLOATS(c, a, b) tdpbf16ps(c, a, b)
// Each sign is the letter s for signed bytes, or u for unsigned ones.
#define MULTIPLY_BYTES(c, a, a_sign, b, b_sign) tdpb##a_sign##b_sign##d(c, a, b)
#else
NOINLINE void emulate_tile_copy(char *to, long to_stride, const char *from, long from_stride) {
    NO_UNROLL
    for (int row = 0; row < 16; row++) {
        const int16 words = vload16(0, (const int *)(from + row * from_stride));
        vstore16(words, 0, (int *)(to + row * to_stride));
    }
}

// A bfloat16 is the high half of a float, so a shift or a mask widens it.
NOINLINE void emulate_bfloat_product(int16 *c, const int16 *a, const int16 *b) {
    NO_UNROLL
    for (int m = 0; m < 16; m++) {
        NO_UNROLL
        for (int k = 0; k < 16; k++) {
            const int pair = ((const int *)(a + m))[k];
            const float16 even = fma((float16)as_float(pair << 16), as_float16(b[k] << 16), as_float16(c[m]));
            c[m] = as_int16(fma((float16)as_float(pair & -65536), as_float16(b[k] & -65536), even));
        }
    }
}

// A mask of -1 keeps a byte's sign, and a mask of 255 makes the byte unsigned.
NOINLINE void emulate_byte_product(int16 *c, const int16 *a, int a_mask, const int16 *b, int b_mask) {
    NO_UNROLL
    for (int m = 0; m < 16; m++) {
        NO_UNROLL
        for (int k = 0; k < 16; k++) {
            UNROLL
            for (int byte = 0; byte < 4; byte++) {
                const int a_value = ((const char *)(a + m))[4 * k + byte] & a_mask;
                const int16 b_values = b[k] << (24 - 8 * byte) >> 24 & b_mask;
                c[m] += a_value * b_values;
            }
        }
    }
}

// The emulated tiles are a local array, which DECLARE_TILES declares and the other macros use as hidden state.
#define configure_tiles()
#define release_tiles()
#define DECLARE_TILES int16 registers[8][16]
#define ZERO_TILE(tile) __builtin_memset(registers[tile], 0, 1024)
#define LOAD_TILE(tile, from, stride) \
    emulate_tile_copy((char *)registers[tile], 64, (const char *)(ulong)(from), stride)
#define STORE_TILE(tile, to, stride) emulate_tile_copy((char *)(to), stride, (const char *)registers[tile], 64)
#define MULTIPLY_BFLOATS(c, a, b) emulate_bfloat_product(registers[c], registers[a], registers[b])
#define MASK_FOR_SIGN(sign) (*#sign == 's' ? -1 : 255)
#define MULTIPLY_BYTES(c, a, a_sign, b, b_sign) \
    emulate_byte_product(registers[c], registers[a], MASK_FOR_SIGN(a_sign), registers[b], MASK_FOR_SIGN(b_sign))
#endif
