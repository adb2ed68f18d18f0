// The cpu family's vectors, and its integer dot products: x86 intrinsics, each with a plain twin.
// An intrinsic's operand types must be exactly those of the runtime's LLVM, or the compiler aborts the process.
typedef CONCAT(float, LANES) vfloat;
typedef CONCAT(int, LANES) vint;
typedef CONCAT(uint, LANES) vuint;
typedef long vlong __attribute__((ext_vector_type(LANES / 2)));
typedef short vshort __attribute__((ext_vector_type(2 * LANES)));
typedef char vchar __attribute__((ext_vector_type(4 * LANES)));

#define AS(type, value) __builtin_astype(value, type)
#define TO_FLOATS(integers) __builtin_convertvector(integers, vfloat)
#define exp2_lanes CONCAT(exp2_, LANES)
#define sum_lanes CONCAT(sum, LANES)
#define max_lanes CONCAT(max, LANES)
#define load_lanes(pointer) CONCAT(vload, LANES)(0, pointer)
#define store_lanes(values, pointer) CONCAT(vstore, LANES)(values, 0, pointer)
#define PREFETCH(address) __builtin_prefetch(address)
// Prefetches into L1 are dropped when they come in bursts; these are not.
#define PREFETCH_L2(address) __builtin_prefetch(address, 0, 2)

// A crew shares one row of a TASK kernel. On a CPU it is a single task: see subgroups.cl.
#define THREADS_PER_ROW 1
#define THREAD_IN_ROW 0
#define row_reduce_sum(x) (x)
#define row_reduce_max(x) (x)

// Shuffles that stay inside each 128 bits, as x86's cheap ones do: `pick` lists the sources for the part at `at`.
#if LANES == 16
#define IOTA_LANES IOTA16
#define SHUFFLE_EACH_128(a, b, pick, size) __builtin_shufflevector(a, b, pick(0), pick(size), pick(2 * size), pick(3 * size))
#define PARTS_OF(part) (vuint)(part(0), part(1), part(2), part(3))
#else
#define IOTA_LANES IOTA16.lo
#define SHUFFLE_EACH_128(a, b, pick, size) __builtin_shufflevector(a, b, pick(0), pick(size))
#define PARTS_OF(part) (vuint)(part(0), part(1))
#endif
#define LOW_WORDS(at) at, LANES + at, at + 1, LANES + at + 1
#define HIGH_WORDS(at) LOW_WORDS(at + 2)
#define EVEN_WORDS(at) at, at + 2, LANES + at, LANES + at + 2
#define ODD_WORDS(at) EVEN_WORDS(at + 1)
#define SHORT_PAIR(at) at, 2 * LANES + at
#define LOW_SHORTS(at) SHORT_PAIR(at), SHORT_PAIR(at + 1), SHORT_PAIR(at + 2), SHORT_PAIR(at + 3)
#define HIGH_SHORTS(at) LOW_SHORTS(at + 4)

// Lane l of words[i] becomes word i of the 16 bytes at `first + l * stride`.
INLINE void transpose_words(global const uchar *first, const int stride, vuint *words) {
    vuint rows[4], mixed[4];
#define ROW_PART(part) as_uint4(vload16(0, first + (4 * part + i) * stride))
    UNROLL for (int i = 0; i < 4; i++) rows[i] = PARTS_OF(ROW_PART);
    UNROLL for (int i = 0; i < 2; i++) {
        mixed[i] = SHUFFLE_EACH_128(rows[i], rows[i + 2], LOW_WORDS, 4);
        mixed[i + 2] = SHUFFLE_EACH_128(rows[i], rows[i + 2], HIGH_WORDS, 4);
    }
    UNROLL for (int i = 0; i < 4; i += 2) {
        words[i] = SHUFFLE_EACH_128(mixed[i], mixed[i + 1], LOW_WORDS, 4);
        words[i + 1] = SHUFFLE_EACH_128(mixed[i], mixed[i + 1], HIGH_WORDS, 4);
    }
}

// Byte shuffles, as lookups in a table of 16 bytes. Their plain twin is `look_up` in dequant/codes.cl.
#if X86
char16 look_up16(char16 table, char16 indices) __asm("llvm.x86.ssse3.pshuf.b.128");
#if LANES == 8
vchar vpshufb(vchar, vchar) __asm("llvm.x86.avx2.pshuf.b");
#define REPEATED(table) (vuint)(table, table)
#else
vshort vpermi2w(vshort, vshort, vshort) __asm("llvm.x86.avx512.vpermi2var.hi.512");
vchar vpshufb(vchar, vchar) __asm("llvm.x86.avx512.pshuf.b.512");
#define REPEATED(table) (vuint)(table, table, table, table)
#endif
INLINE vuint look_up_lanes(uint4 table, vuint indices) {
    return AS(vuint, vpshufb(AS(vchar, REPEATED(table)), AS(vchar, indices)));
}
#endif

// dot_shorts adds two products of signed shorts to each lane. dot_bytes adds four of unsigned by signed bytes.
// Winograd's trick takes a * x + b * y as (a + y) * (b + x) - a * b - x * y. The last two terms each belong to one side
// of a matrix product and are computed once, so two additions replace one multiplication, and integers stay exact. That
// pays where WINOGRAD: AMD's cores have four vector adders and two multipliers, and Intel's two ports do both.
#if VNNI
#if LANES == 16
vint vpdpwssd(vint, vshort, vshort) __asm("llvm.x86.avx512.vpdpwssd.512");
vint vpdpbusd(vint, vchar, vchar) __asm("llvm.x86.avx512.vpdpbusd.512");
#else  // AVX-VNNI goes by the same names
vint vpdpwssd(vint, vshort, vshort) __asm("llvm.x86.avx512.vpdpwssd.256");
vint vpdpbusd(vint, vchar, vchar) __asm("llvm.x86.avx512.vpdpbusd.256");
#endif
INLINE vint dot_shorts(vint sum, vint a, vint b) { return vpdpwssd(sum, AS(vshort, a), AS(vshort, b)); }
INLINE vint dot_bytes(vint sum, vint u, vint s) { return vpdpbusd(sum, AS(vchar, u), AS(vchar, s)); }
#elif AVX2
#if LANES == 16  // the first AVX-512 has the same products, twice as wide
vint vpmaddwd(vshort, vshort) __asm("llvm.x86.avx512.pmaddw.d.512");
vshort vpmaddubsw(vchar, vchar) __asm("llvm.x86.avx512.pmaddubs.w.512");
#else
vint vpmaddwd(vshort, vshort) __asm("llvm.x86.avx2.pmadd.wd");
vshort vpmaddubsw(vchar, vchar) __asm("llvm.x86.avx2.pmadd.ub.sw");
#endif
INLINE vint dot_shorts(vint sum, vint a, vint b) { return sum + vpmaddwd(AS(vshort, a), AS(vshort, b)); }
// AVX2 has no dot_bytes: it sums pairs of byte products in shorts, and the caller widens them before they overflow.
INLINE vshort multiply_byte_pairs(vint u, vint s) { return vpmaddubsw(AS(vchar, u), AS(vchar, s)); }
INLINE vint widen_byte_pairs(vshort sum) { return vpmaddwd(sum, (vshort)(short)1); }
#else
INLINE vint dot_shorts(vint sum, vint a, vint b) {
    return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}
INLINE vint dot_bytes(vint sum, vint u, vint s) {
    UNROLL for (int shift = 0; shift < 32; shift += 8) sum += (u >> shift & 255) * (s << (24 - shift) >> 24);
    return sum;
}
#endif
