// AMX's eight tile registers, each of 16 rows of 64 bytes, and their plain twin. A tile's number must be a literal.
// A product adds to word n of row m of `c` the dot product of row m of `a` with column n of `b`, a word at a time.
#if AMX
// Pointers must be private ones, or the compiler aborts.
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
    uchar config[64] ALIGNED = {1};
    UNROLL for (int tile = 0; tile < 8; tile++) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
    ldtilecfg(config);
}
#define release_tiles() tilerelease()
#define DECLARE_TILES
#define ZERO_TILE(tile) tilezero(tile)
#define LOAD_TILE(tile, from, stride) tileloadd(tile, (private const void *)(ulong)(from), stride)
#define STORE_TILE(tile, to, stride) tilestored(tile, to, stride)
#define MULTIPLY_BFLOATS(c, a, b) tdpbf16ps(c, a, b)
// The signs of a's and b's bytes are each `s` or `u`.
#define MULTIPLY_BYTES(c, a, a_sign, b, b_sign) tdpb##a_sign##b_sign##d(c, a, b)
#else
NOINLINE void copy_rows(char *to, long to_stride, const char *from, long from_stride) {
    NO_UNROLL for (int row = 0; row < 16; row++) vstore16(vload16(0, (const int *)(from + row * from_stride)), 0, (int *)(to + row * to_stride));
}

NOINLINE void multiply_bfloats(int16 *c, const int16 *a, const int16 *b) {
    NO_UNROLL for (int m = 0; m < 16; m++) NO_UNROLL for (int k = 0; k < 16; k++) {
        const int pair = ((const int *)(a + m))[k];
        const float16 even = fma((float16)as_float(pair << 16), as_float16(b[k] << 16), as_float16(c[m]));
        c[m] = as_int16(fma((float16)as_float(pair & -65536), as_float16(b[k] & -65536), even));
    }
}

// A mask of -1 keeps a byte's sign, and 255 drops it.
NOINLINE void multiply_bytes(int16 *c, const int16 *a, int a_mask, const int16 *b, int b_mask) {
    NO_UNROLL for (int m = 0; m < 16; m++) NO_UNROLL for (int k = 0; k < 16; k++) UNROLL for (int byte = 0; byte < 4; byte++)
        c[m] += (((const char *)(a + m))[4 * k + byte] & a_mask) * (b[k] << (24 - 8 * byte) >> 24 & b_mask);
}

#define configure_tiles()
#define release_tiles()
#define DECLARE_TILES int16 registers[8][16]
#define ZERO_TILE(tile) __builtin_memset(registers[tile], 0, 1024)
#define LOAD_TILE(tile, from, stride) copy_rows((char *)registers[tile], 64, (const char *)(ulong)(from), stride)
#define STORE_TILE(tile, to, stride) copy_rows((char *)(to), stride, (const char *)registers[tile], 64)
#define MULTIPLY_BFLOATS(c, a, b) multiply_bfloats(registers[c], registers[a], registers[b])
#define MULTIPLY_BYTES(c, a, a_sign, b, b_sign) \
    multiply_bytes(registers[c], registers[a], *#a_sign == 's' ? -1 : 255, registers[b], *#b_sign == 's' ? -1 : 255)
#endif
