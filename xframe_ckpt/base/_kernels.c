/* The loops that numpy is slow at. Each function checks its buffers, then runs without the GIL.
 *
 * tensors/kernels.py and frames.py have the same operations in numpy, with the same bits. Floats are computed in float32,
 * a chunk at a time: a new dtype needs a case in `widen` and `narrow`, and a new operation one in `compute_chunks`.
 */
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifndef _WIN32
#include <unistd.h>
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#include <cpuid.h>
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,f16c")))
#endif
/* Inlined into a portable and an AVX2 caller, so that the compiler vectorizes each for its own processor. */
#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#else
#define INLINE static __forceinline
#define UNROLLED
#endif

typedef Py_ssize_t Size;
typedef enum { FLOAT32, FLOAT16, BFLOAT16, DTYPES } DType;
typedef enum { CAST, ADD, SUBTRACT, OPERATIONS } Operation;
typedef struct { char *data; DType dtype; } Floats;
typedef struct { char *data; Size stride; } Rows;

enum { CHUNK = 512, TILE = 128, TILE_ROW_BYTES = 256 };
static int use_avx2;

/* ---- Floats. memcpy is how C reads memory that may be unaligned. ---- */

INLINE Size width(DType dtype) { return dtype == FLOAT32 ? 4 : 2; }
INLINE uint32_t bits_of(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
INLINE float float_of(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t get16(const char *data, Size at) { uint16_t bits; memcpy(&bits, data + 2 * at, 2); return bits; }
INLINE void put16(char *data, Size at, uint32_t bits) { uint16_t low = (uint16_t)bits; memcpy(data + 2 * at, &low, 2); }

INLINE float from_float16(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16, size = half & 0x7FFF;
    if (size < 0x400) return float_of(sign | bits_of((float)size * 0x1p-24f)); /* subnormal */
    if (size < 0x7C00) return float_of(sign | ((size << 13) + 0x38000000));
    return float_of(sign | 0x7F800000 | size << 13 | (size > 0x7C00 ? 0x400000 : 0));
}

INLINE uint32_t to_float16(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, size = bits_of(value) & 0x7FFFFFFF;
    if (size > 0x7F800000) return sign | 0x7E00 | (size >> 13 & 0x3FF);
    if (size >= 0x47800000) return sign | 0x7C00;
    if (size < 0x38800000) return sign | (bits_of(float_of(size) + 0.5f) - 0x3F000000); /* the addition rounds */
    return sign | (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
}

INLINE uint32_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    return (value != value ? (bits & 0x80000000) | 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#ifdef AVX2
/* These two return how many values they did, and leave the rest to the portable loops. */
AVX2 static Size from_float16_f16c(float *out, const char *data, Size count) {
    Size at = 0;
    for (; at + 8 <= count; at += 8)
        _mm256_storeu_ps(out + at, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)(data + 2 * at))));
    return at;
}

AVX2 static Size to_float16_f16c(char *out, const float *values, Size count) {
    Size at = 0;
    for (; at + 8 <= count; at += 8)
        _mm_storeu_si128((__m128i_u *)(out + 2 * at), _mm256_cvtps_ph(_mm256_loadu_ps(values + at), 0));
    return at;
}
#else
#define from_float16_f16c(...) 0
#define to_float16_f16c(...) 0
#endif

INLINE void widen(float *out, Floats from, Size start, Size count) {
    const char *data = from.data + start * width(from.dtype);
    if (from.dtype == FLOAT32)
        memcpy(out, data, 4 * count);
    else if (from.dtype == BFLOAT16)
        for (Size at = 0; at < count; at++) out[at] = float_of(get16(data, at) << 16);
    else
        for (Size at = use_avx2 ? from_float16_f16c(out, data, count) : 0; at < count; at++)
            out[at] = from_float16(get16(data, at));
}

INLINE void narrow(Floats to, Size start, const float *values, Size count) {
    char *data = to.data + start * width(to.dtype);
    if (to.dtype == FLOAT32)
        memcpy(data, values, 4 * count);
    else if (to.dtype == BFLOAT16)
        for (Size at = 0; at < count; at++) put16(data, at, to_bfloat16(values[at]));
    else
        for (Size at = use_avx2 ? to_float16_f16c(data, values, count) : 0; at < count; at++)
            put16(data, at, to_float16(values[at]));
}

INLINE int count_beyond(const float *values, Size count, float largest) {
    int beyond = 0;
    for (Size at = 0; at < count; at++) beyond += (fabsf(values[at]) > largest) & (fabsf(values[at]) < INFINITY);
    return beyond;
}

/* Returns how many finite values of a cast are beyond `largest`. `out` may be `a` or `b`. */
INLINE Size compute_chunks(Operation operation, Floats out, Floats a, Floats b, Size total, float largest) {
    float left[CHUNK], right[CHUNK];
    Size overflows = 0;
    for (Size start = 0; start < total; start += CHUNK) {
        Size count = Py_MIN(CHUNK, total - start);
        widen(left, a, start, count);
        if (operation == CAST) {
            overflows += count_beyond(left, count, largest);
        } else {
            widen(right, b, start, count);
            for (Size at = 0; at < count; at++) {
                float result = operation == ADD ? left[at] + right[at] : left[at] - right[at];
                left[at] = result != result ? float_of(0x7FC00000) : result; /* processors differ on a NaN's bits */
            }
        }
        narrow(out, start, left, count);
    }
    return overflows;
}

#ifdef AVX2
AVX2
#endif
static Size compute_avx2(Operation operation, Floats out, Floats a, Floats b, Size total, float largest) {
    return compute_chunks(operation, out, a, b, total, largest);
}

/* ---- Transposes: out[i][j] = source[j][i], for `rows` by `columns` of out. ---- */

INLINE Rows part(Rows whole, Size row, Size column, Size size) {
    return (Rows){whole.data + row * whole.stride + column * size, whole.stride};
}

INLINE void transpose_elements(Rows out, Rows source, Size rows, Size columns, Size size) {
    for (Size j = 0; j < columns; j++)
        for (Size i = 0; i < rows; i++) memcpy(part(out, i, j, size).data, part(source, j, i, size).data, size);
}

#ifdef AVX2
#define UNPACK(half, a, b)                        \
    (size == 1   ? _mm256_unpack##half##_epi8(a, b)  \
     : size == 2 ? _mm256_unpack##half##_epi16(a, b) \
     : size == 4 ? _mm256_unpack##half##_epi32(a, b) \
                 : _mm256_unpack##half##_epi64(a, b))

/* Interleaving the first half of n rows with the second, log2(n) times, transposes them. Each lane has one square. */
AVX2 INLINE void transpose_two_squares(Rows out, Rows source, Size size) {
    const int n = 16 / (int)size;
    __m256i now[16], next[16];
    for (int i = 0; i < n; i++) {
        __m128i low = _mm_loadu_si128((const __m128i_u *)part(source, i, 0, size).data);
        __m128i high = _mm_loadu_si128((const __m128i_u *)part(source, n + i, 0, size).data);
        now[i] = _mm256_set_m128i(high, low);
    }
    for (int round = 1; round < n; round *= 2) {
        for (int i = 0; i < n / 2; i++) {
            next[2 * i] = UNPACK(lo, now[i], now[i + n / 2]);
            next[2 * i + 1] = UNPACK(hi, now[i], now[i + n / 2]);
        }
        for (int i = 0; i < n; i++) now[i] = next[i];
    }
    for (int i = 0; i < n; i++) _mm256_storeu_si256((__m256i_u *)part(out, i, 0, size).data, now[i]);
}

AVX2 INLINE void transpose_squares(Rows out, Rows source, Size rows, Size columns, Size size) {
    Size n = 16 / size, whole_rows = rows - rows % n, whole_columns = columns - columns % (2 * n);
    for (Size j = 0; j < whole_columns; j += 2 * n)
        for (Size i = 0; i < whole_rows; i += n) transpose_two_squares(part(out, i, j, size), part(source, j, i, size), size);
    transpose_elements(part(out, whole_rows, 0, size), part(source, 0, whole_rows, size), rows - whole_rows, columns, size);
    transpose_elements(part(out, 0, whole_columns, size), part(source, whole_columns, 0, size), whole_rows,
                 columns - whole_columns, size);
}
#else
#define AVX2
#define transpose_squares transpose_elements
#endif

/* A constant size lets the compiler unroll each case. */
#define FOR_SIZE(function)                                  \
    size == 1   ? function(out, source, rows, columns, 1)   \
    : size == 2 ? function(out, source, rows, columns, 2)   \
    : size == 4 ? function(out, source, rows, columns, 4)   \
                : function(out, source, rows, columns, 8)

static void transpose_portable(Rows out, Rows source, Size rows, Size columns, Size size) { FOR_SIZE(transpose_elements); }
AVX2 static void transpose_avx2(Rows out, Rows source, Size rows, Size columns, Size size) { FOR_SIZE(transpose_squares); }

/* With `bypass_cache`, whole cache lines use non-temporal stores, which saves fetching them first. */
INLINE void put_row(char *out, const char *row, Size bytes, int bypass_cache) {
#ifdef bit_SSE2
    if (bypass_cache && ((uintptr_t)out | bytes) % 64 == 0) {
        for (Size at = 0; at < bytes; at += 16)
            _mm_stream_si128((__m128i *)(out + at), _mm_loadu_si128((const __m128i_u *)(row + at)));
        return;
    }
#endif
    memcpy(out, row, bytes);
}

/* Rows that are a power of two apart evict each other from the cache. Those of the two padded tiles do not. */
static void transpose_tiles(Rows out, Rows source, Size rows, Size columns, Size size) {
    enum { STRIDE = TILE_ROW_BYTES + 32 };
    char before[TILE * STRIDE], after[TILE * STRIDE];
    Size step = Py_MIN(TILE, TILE_ROW_BYTES / size);
    int bypass_cache = out.stride > columns * size; /* a band of a wider matrix, which nothing will read soon */
    for (Size i = 0; i < rows; i += step)
        for (Size j = 0; j < columns; j += step) {
            Size height = Py_MIN(step, rows - i), length = Py_MIN(step, columns - j);
            for (Size k = 0; k < length; k++) memcpy(before + k * STRIDE, part(source, j + k, i, size).data, height * size);
            (use_avx2 ? transpose_avx2 : transpose_portable)((Rows){after, STRIDE}, (Rows){before, STRIDE}, height, length, size);
            for (Size k = 0; k < height; k++)
                put_row(part(out, i + k, j, size).data, after + k * STRIDE, length * size, bypass_cache);
        }
#ifdef bit_SSE2
    _mm_sfence();
#endif
}

/* ---- Quantized weights: (table[code] - zero) * scale, with a scale and a zero for each group of a row. ---- */

typedef struct {
    const uint8_t *codes;
    const float *table, *scales, *zeros;
    const int32_t *groups; /* each column's group; or NULL, and then it is (skipped + column) / block */
    Size rows, columns, groups_in_row, block, skipped;
} Quantized;

/* Look-ups in memory are slow, and the usual tables need none. */
typedef enum { INTEGERS = 1, NIBBLES = 2, E4M3 = 4 } TableKind;

static int kinds_of(const float *table) {
    int kinds = INTEGERS | NIBBLES | E4M3;
    for (uint32_t code = 0; code < 256; code++) {
        uint32_t bits = bits_of(table[code]), sign = (code & 0x80) << 8, size = code & 0x7F;
        if (bits != bits_of(table[0] + code)) kinds &= ~INTEGERS;
        if (bits != bits_of(table[code & 15])) kinds &= ~NIBBLES;
        if (bits != bits_of(from_float16(sign | (size == 0x7F ? 0x7E00 : size << 7)) * 256)) kinds &= ~E4M3;
    }
    return kinds;
}

#ifdef AVX2
#define AVX2_INLINE AVX2 INLINE

AVX2_INLINE __m256 look_up_avx2(const uint8_t *codes, __m256 low, __m256 high, TableKind kind) {
    __m128i bytes = _mm_loadl_epi64((const __m128i_u *)codes);
    if (kind == E4M3) { /* a float16 with fewer bits, over 256. Its NaN comes out as 480. */
        __m128i halves = _mm_and_si128(_mm_slli_epi16(_mm_cvtepi8_epi16(bytes), 7), _mm_set1_epi16((short)0xBFFF));
        return _mm256_cvtph_ps(halves) * 256;
    }
    __m256i words = _mm256_cvtepu8_epi32(bytes);
    if (kind == INTEGERS) return _mm256_cvtepi32_ps(words) + low;
    __m256 is_high = _mm256_castsi256_ps(_mm256_slli_epi32(words, 28));
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, words), _mm256_permutevar8x32_ps(high, words), is_high);
}

AVX2_INLINE __m256i round_to_bfloat16_avx2(__m256 values) {
    __v8su bits = (__v8su)values;
    return (__m256i)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* A whole row without leaving the registers. It fails if it meets a NaN or a value that is too large. */
AVX2_INLINE int row_of_kind_avx2(Floats out, Quantized from, Size row, const float *table, float largest, TableKind kind) {
    const uint8_t *codes = from.codes + row * from.columns;
    char *to = out.data + row * from.columns * width(out.dtype);
    __m256 low = kind == INTEGERS ? _mm256_set1_ps(table[0]) : _mm256_loadu_ps(table), high = _mm256_loadu_ps(table + 8);
    __m256i most = _mm256_setzero_si256(), size = _mm256_set1_epi32(0x7FFFFFFF);
    int has_nan = 0;
    for (Size at = 0; kind == E4M3 && at < from.columns; at++) has_nan |= (codes[at] & 0x7F) == 0x7F;
    for (Size at = 0, end = from.block - from.skipped, group = row * from.groups_in_row; at < from.columns; end += from.block) {
        __m256 zero = _mm256_set1_ps(from.zeros[group]), scale = _mm256_set1_ps(from.scales[group++]);
        for (Size stop = Py_MIN(end, from.columns); at < stop; at += 16) {
            __m256 a = (look_up_avx2(codes + at, low, high, kind) - zero) * scale;
            __m256 b = (look_up_avx2(codes + at + 8, low, high, kind) - zero) * scale;
            most = _mm256_max_epi32(most, _mm256_max_epi32((__m256i)a & size, (__m256i)b & size));
            __m256i_u *next = (__m256i_u *)(to + at * width(out.dtype));
            if (out.dtype == BFLOAT16)
                *next = _mm256_permute4x64_epi64(_mm256_packus_epi32(round_to_bfloat16_avx2(a), round_to_bfloat16_avx2(b)), 0xD8);
            else if (out.dtype == FLOAT16)
                *next = _mm256_set_m128i(_mm256_cvtps_ph(b, 0), _mm256_cvtps_ph(a, 0));
            else
                next[0] = (__m256i)a, next[1] = (__m256i)b;
        }
    }
    return !has_nan && !_mm256_movemask_epi8(_mm256_cmpgt_epi32(most, _mm256_set1_epi32(bits_of(largest))));
}

AVX2 static int row_avx2(Floats out, Quantized from, Size row, const float *table, float largest, int kinds) {
    if (from.groups || (from.columns | from.block | from.skipped) % 16) return 0;
    if (kinds & INTEGERS) return row_of_kind_avx2(out, from, row, table, largest, INTEGERS);
    if (kinds & NIBBLES) return row_of_kind_avx2(out, from, row, table, largest, NIBBLES);
    return kinds & E4M3 && row_of_kind_avx2(out, from, row, table, largest, E4M3);
}
#else
#define row_avx2(...) 0
#endif

INLINE Size dequantize_rows(Floats out, Quantized from, float largest) {
    float values[CHUNK], table[256];
    Size overflows = 0;
    memcpy(table, from.table, sizeof table);
    int kinds = kinds_of(table);
    for (Size row = 0; row < from.rows; row++) {
        if (use_avx2 && row_avx2(out, from, row, table, largest, kinds)) continue;
        for (Size start = 0; start < from.columns; start += CHUNK) {
            Size count = Py_MIN(CHUNK, from.columns - start);
            const uint8_t *codes = from.codes + row * from.columns + start;
            const float *scales = from.scales + row * from.groups_in_row, *zeros = from.zeros + row * from.groups_in_row;
            for (Size at = 0; at < count; at++) values[at] = table[codes[at]];
            for (Size at = 0; from.groups && at < count; at++)
                values[at] = (values[at] - zeros[from.groups[start + at]]) * scales[from.groups[start + at]];
            for (Size at = 0, group = (from.skipped + start) / from.block; !from.groups && at < count; group++) {
                float zero = zeros[group], scale = scales[group];
                Size stop = Py_MIN(count, (group + 1) * from.block - from.skipped - start);
                for (; at < stop; at++) values[at] = (values[at] - zero) * scale;
            }
            overflows += count_beyond(values, count, largest);
            narrow(out, row * from.columns + start, values, count);
        }
    }
    return overflows;
}

AVX2 static Size dequantize_avx2(Floats out, Quantized from, float largest) { return dequantize_rows(out, from, largest); }

typedef enum { LOW_FIRST, HIGH_FIRST, EVENS_FIRST, NIBBLE_ORDERS } NibbleOrder;

INLINE uint32_t spread(uint32_t half) { return half = (half | half << 8) & 0x00FF00FF, (half | half << 4) & 0x0F0F0F0F; }

/* In EVENS_FIRST, the low half of each 32-bit word has the values 0, 2, 4 and 6. */
INLINE void unpack_nibbles(char *out, const uint8_t *packed, Size total, NibbleOrder order) {
    uint8_t bytes[CHUNK];
    for (Size start = 0; start < total; start += CHUNK) {
        Size count = Py_MIN(CHUNK, total - start);
        memcpy(bytes, packed + start, count);
        for (Size at = 0; order == EVENS_FIRST && at < count / 4; at++) {
            uint32_t word;
            memcpy(&word, bytes + 4 * at, 4);
            word = spread(word & 0xFFFF) | spread(word >> 16) << 4;
            memcpy(bytes + 4 * at, &word, 4);
        }
        if (order == HIGH_FIRST)
            for (Size at = 0; at < count; at++) put16(out, start + at, bytes[at] >> 4 | (bytes[at] & 15) << 8);
        else
            for (Size at = 0; at < count; at++) put16(out, start + at, (bytes[at] & 15) | bytes[at] >> 4 << 8);
    }
}

AVX2 static void unpack_avx2(char *out, const uint8_t *packed, Size total, NibbleOrder order) {
    unpack_nibbles(out, packed, total, order);
}

/* ---- Compact diffs: how many values apart two floats are, in byte planes, sorted by the base's exponent. ---- */

/* Within a group they are sorted by lane, which is the index modulo 4, so that neighbours never wait for one counter. */
enum { GROUPS = 256, LANES = 4 };

/* `restoring` adds the differences to `values`, which are then the base too. Otherwise they are taken.
 * `sorted` is working memory for the differences as whole words, which are quicker to pick than a byte of each plane. */
#define DIFFERENCES(Word) \
    INLINE Word ordered_##Word(Word bits) { return bits ^ (Word)((Word)-(bits >> (8 * sizeof bits - 1)) >> 1); } \
    INLINE void slots_##Word(uint16_t *slots, Word *words, const char *base, int count, int mantissa) { \
        memcpy(words, base, count * sizeof(Word)); \
        for (int at = 0; at < count; at++) \
            slots[at] = (uint8_t)((Word)(words[at] & (Word)-1 >> 1) >> mantissa) * LANES + (at & (LANES - 1)); \
    } \
    INLINE void differences_##Word(uint8_t *planes, Word *sorted, char *values, const char *base, Size total, \
                                   int mantissa, int restoring, int64_t *counts) { \
        uint32_t next[GROUPS * LANES] = {0}, start = 0; \
        uint16_t slots[CHUNK]; \
        Word old[CHUNK], codes[CHUNK]; \
        for (Size done = 0; done < total; done += CHUNK) { \
            int count = (int)Py_MIN(CHUNK, total - done); \
            slots_##Word(slots, old, base + done * sizeof(Word), count, mantissa); \
            UNROLLED for (int at = 0; at < count; at++) next[slots[at]]++; \
        } \
        for (int slot = 0; slot < GROUPS * LANES; slot++) { \
            start += next[slot], next[slot] = start - next[slot]; \
            counts[slot / LANES] = start - next[slot - slot % LANES]; \
        } \
        for (Size at = 0; restoring && at < total; at++) { \
            Word code = 0; \
            for (size_t byte = 0; byte < sizeof code; byte++) code |= (Word)planes[byte * total + at] << 8 * byte; \
            sorted[at] = code; \
        } \
        for (Size done = 0; done < total; done += CHUNK) { \
            int count = (int)Py_MIN(CHUNK, total - done); \
            slots_##Word(slots, old, base + done * sizeof(Word), count, mantissa); \
            if (!restoring) memcpy(codes, values + done * sizeof(Word), count * sizeof(Word)); \
            for (int at = 0; !restoring && at < count; at++) { \
                Word steps = ordered_##Word(codes[at]) - ordered_##Word(old[at]); \
                codes[at] = (Word)(steps << 1) ^ (Word)-(steps >> (8 * sizeof steps - 1)); \
            } \
            UNROLLED for (int at = 0; at < count; at++) { \
                Size place = next[slots[at]]++; \
                if (place >= total) return; /* only if another thread changed the base meanwhile */ \
                if (restoring) codes[at] = sorted[place]; \
                else sorted[place] = codes[at]; \
            } \
            for (int at = 0; restoring && at < count; at++) \
                codes[at] = ordered_##Word(ordered_##Word(old[at]) + (Word)(codes[at] >> 1 ^ -(codes[at] & 1))); \
            if (restoring) memcpy(values + done * sizeof(Word), codes, count * sizeof(Word)); \
        } \
        for (Size at = 0; !restoring && at < total; at++) { \
            Word code = sorted[at]; \
            for (size_t byte = 0; byte < sizeof code; byte++) planes[byte * total + at] = (uint8_t)(code >> 8 * byte); \
        } \
    }
DIFFERENCES(uint8_t) DIFFERENCES(uint16_t) DIFFERENCES(uint32_t) DIFFERENCES(uint64_t)

INLINE void differences_of(Size size, uint8_t *planes, void *sorted, char *values, const char *base, Size bytes,
                           int mantissa, int restoring, int64_t *counts) {
    if (size == 1) differences_uint8_t(planes, sorted, values, base, bytes, mantissa, restoring, counts);
    if (size == 2) differences_uint16_t(planes, sorted, values, base, bytes / 2, mantissa & 15, restoring, counts);
    if (size == 4) differences_uint32_t(planes, sorted, values, base, bytes / 4, mantissa, restoring, counts);
    if (size == 8) differences_uint64_t(planes, sorted, values, base, bytes / 8, mantissa, restoring, counts);
}

AVX2 static void add_differences_avx2(Size size, uint8_t *planes, void *sorted, char *values, Size bytes, int mantissa,
                                      int64_t *counts) {
    differences_of(size, planes, sorted, values, values, bytes, mantissa, 1, counts);
}

/* ---- What Python calls. ---- */

static PyObject *refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return NULL;
}

static PyObject *compute(PyObject *module, PyObject *arguments) {
    Py_buffer out, a, b;
    unsigned int operation, out_dtype, a_dtype, b_dtype;
    float largest;
    if (!PyArg_ParseTuple(arguments, "Iw*Iy*Iy*If", &operation, &out, &out_dtype, &a, &a_dtype, &b, &b_dtype, &largest))
        return NULL;
    int is_known = operation < OPERATIONS && out_dtype < DTYPES && a_dtype < DTYPES && b_dtype < DTYPES;
    Size total = out.len / width(out_dtype), overflows = -1;
    if (is_known && out.len == total * width(out_dtype) && a.len == total * width(a_dtype) &&
        b.len == total * width(b_dtype)) {
        Floats to = {out.buf, out_dtype}, left = {a.buf, a_dtype}, right = {b.buf, b_dtype};
        Py_BEGIN_ALLOW_THREADS
        overflows = use_avx2 ? compute_avx2(operation, to, left, right, total, largest)
                             : compute_chunks(operation, to, left, right, total, largest);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out), PyBuffer_Release(&a), PyBuffer_Release(&b);
    return overflows < 0 ? refuse("compute needs known codes, and buffers of one length") : PyLong_FromSsize_t(overflows);
}

static int has_every_group(Quantized from) {
    if (!from.groups) return from.block > 0 && from.skipped >= 0 && from.skipped < from.block &&
                             from.columns - 1 <= PY_SSIZE_T_MAX / 4 - from.block &&
                             (from.skipped + from.columns - 1) / from.block < from.groups_in_row;
    for (Size at = 0; at < from.columns; at++)
        if (from.groups[at] < 0 || from.groups[at] >= from.groups_in_row) return 0;
    return from.block == 1;
}

static PyObject *dequantize(PyObject *module, PyObject *arguments) {
    Py_buffer out, codes, table, scales, zeros, groups;
    unsigned int dtype;
    Size columns, block, skipped, overflows = -1;
    float largest;
    if (!PyArg_ParseTuple(arguments, "w*Iy*y*y*y*y*nnnf", &out, &dtype, &codes, &table, &scales, &zeros, &groups, &columns,
                          &block, &skipped, &largest))
        return NULL;
    Size rows = columns > 0 ? codes.len / columns : 0, groups_in_row = rows ? scales.len / 4 / rows : 0;
    Quantized from = {codes.buf, table.buf, scales.buf, zeros.buf, groups.len ? groups.buf : NULL,
                      rows,      columns,   groups_in_row, block,  skipped};
    int is_aligned = ((uintptr_t)scales.buf | (uintptr_t)zeros.buf | (uintptr_t)from.groups) % 4 == 0;
    if (dtype < DTYPES && rows && out.len == rows * columns * width(dtype) && table.len == 1024 && is_aligned &&
        zeros.len == scales.len && (!groups.len || groups.len == 4 * columns) && has_every_group(from)) {
        Floats to = {out.buf, dtype};
        Py_BEGIN_ALLOW_THREADS
        overflows = use_avx2 ? dequantize_avx2(to, from, largest) : dequantize_rows(to, from, largest);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out), PyBuffer_Release(&codes), PyBuffer_Release(&table);
    PyBuffer_Release(&scales), PyBuffer_Release(&zeros), PyBuffer_Release(&groups);
    return overflows < 0 ? refuse("dequantize needs a scale and a zero for every code") : PyLong_FromSsize_t(overflows);
}

static PyObject *unpack(PyObject *module, PyObject *arguments) {
    Py_buffer out, packed;
    unsigned int order;
    if (!PyArg_ParseTuple(arguments, "w*y*I", &out, &packed, &order)) return NULL;
    int fits = order < NIBBLE_ORDERS && out.len == 2 * packed.len;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        use_avx2 ? unpack_avx2(out.buf, packed.buf, packed.len, order) : unpack_nibbles(out.buf, packed.buf, packed.len, order);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out), PyBuffer_Release(&packed);
    return fits ? Py_NewRef(Py_None) : refuse("unpack needs a known order, and a byte for each nibble");
}

static PyObject *xor_bytes(PyObject *module, PyObject *arguments) {
    Py_buffer out, a, b;
    if (!PyArg_ParseTuple(arguments, "w*y*y*", &out, &a, &b)) return NULL;
    Size total = out.len;
    int fits = a.len == total && b.len == total;
    if (fits) {
        char *to = out.buf;
        const char *left = a.buf, *right = b.buf;
        Py_BEGIN_ALLOW_THREADS
        for (Size at = 0; at < total; at++) to[at] = left[at] ^ right[at];
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out), PyBuffer_Release(&a), PyBuffer_Release(&b);
    return fits ? Py_NewRef(Py_None) : refuse("xor needs buffers of one length");
}

static int are_words(const Py_buffer *work, Size bytes, Size size, int mantissa) {
    return (size == 1 || size == 2 || size == 4 || size == 8) && bytes % size == 0 && bytes < 1 << 30 && 0 <= mantissa &&
           mantissa < 8 * size && work->len == bytes && (uintptr_t)work->buf % size == 0;
}

static PyObject *differences(PyObject *module, PyObject *arguments) {
    Py_buffer planes, work, tuned, base, out;
    Size size;
    int mantissa;
    int64_t counts[GROUPS];
    if (!PyArg_ParseTuple(arguments, "w*w*y*y*niw*", &planes, &work, &tuned, &base, &size, &mantissa, &out)) return NULL;
    int fits = are_words(&work, base.len, size, mantissa) && planes.len == base.len && tuned.len == base.len &&
               out.len == sizeof counts;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        differences_of(size, planes.buf, work.buf, tuned.buf, base.buf, base.len, mantissa, 0, counts);
        Py_END_ALLOW_THREADS
        memcpy(out.buf, counts, sizeof counts);
    }
    PyBuffer_Release(&planes), PyBuffer_Release(&work);
    PyBuffer_Release(&tuned), PyBuffer_Release(&base), PyBuffer_Release(&out);
    return fits ? Py_NewRef(Py_None) : refuse("differences needs four buffers of as many words, and 256 counts");
}

static PyObject *add_differences(PyObject *module, PyObject *arguments) {
    Py_buffer values, work, planes;
    Size size;
    int mantissa;
    int64_t counts[GROUPS];
    if (!PyArg_ParseTuple(arguments, "w*w*y*ni", &values, &work, &planes, &size, &mantissa)) return NULL;
    int fits = are_words(&work, values.len, size, mantissa) && planes.len == values.len;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        if (use_avx2) add_differences_avx2(size, planes.buf, work.buf, values.buf, values.len, mantissa, counts);
        else differences_of(size, planes.buf, work.buf, values.buf, values.buf, values.len, mantissa, 1, counts);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&values), PyBuffer_Release(&work), PyBuffer_Release(&planes);
    return fits ? Py_NewRef(Py_None) : refuse("add_differences needs three buffers of as many words");
}

static int has_dense_rows(const Py_buffer *view) {
    return view->ndim == 2 && (view->strides[1] == view->itemsize || view->shape[1] < 2);
}

static PyObject *transpose(PyObject *module, PyObject *arguments) {
    PyObject *out_object, *source_object;
    Py_buffer out, source;
    if (!PyArg_ParseTuple(arguments, "OO", &out_object, &source_object)) return NULL;
    if (PyObject_GetBuffer(out_object, &out, PyBUF_STRIDED) < 0) return NULL;
    if (PyObject_GetBuffer(source_object, &source, PyBUF_STRIDED_RO) < 0) return PyBuffer_Release(&out), NULL;
    Size size = out.itemsize;
    int fits = has_dense_rows(&out) && has_dense_rows(&source) && source.itemsize == size &&
               (size == 1 || size == 2 || size == 4 || size == 8) && out.shape[0] == source.shape[1] &&
               out.shape[1] == source.shape[0];
    if (fits) {
        Rows to = {out.buf, out.strides[0]}, from = {source.buf, source.strides[0]};
        Py_BEGIN_ALLOW_THREADS
        transpose_tiles(to, from, out.shape[0], out.shape[1], size);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out), PyBuffer_Release(&source);
    return fits ? Py_NewRef(Py_None) : refuse("transpose needs matrices of opposite shapes, with dense rows");
}

static PyObject *read_ranges(PyObject *module, PyObject *arguments) {
    Py_buffer out, offsets;
    int descriptor;
    if (!PyArg_ParseTuple(arguments, "iw*y*", &descriptor, &out, &offsets)) return NULL;
    Size count = offsets.len / 8, done = 0;
#ifndef _WIN32
    Py_BEGIN_ALLOW_THREADS
    for (; done < count; done++) {
        int64_t offset;
        Size length = out.len / count;
        memcpy(&offset, (char *)offsets.buf + 8 * done, 8);
        if (pread(descriptor, (char *)out.buf + done * length, length, offset) != length) break;
    }
    Py_END_ALLOW_THREADS
#endif
    PyBuffer_Release(&out), PyBuffer_Release(&offsets);
    return PyLong_FromSsize_t(done);
}

static int has_avx2(void) {
#ifdef bit_F16C
    unsigned int a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#else
    return 0;
#endif
}

static PyObject *avx2(PyObject *module, PyObject *arguments) {
    int wanted = use_avx2;
    if (!PyArg_ParseTuple(arguments, "|p", &wanted)) return NULL;
    return PyBool_FromLong(use_avx2 = wanted && has_avx2());
}

static PyMethodDef functions[] = {
    {"compute", compute, METH_VARARGS, "compute(operation, out, dtype, a, dtype, b, dtype, largest) -> overflows"},
    {"dequantize", dequantize, METH_VARARGS,
     "dequantize(out, dtype, codes, table, scales, zeros, groups, columns, block, skipped, largest) -> overflows"},
    {"unpack", unpack, METH_VARARGS, "unpack(out, packed, order)"},
    {"xor", xor_bytes, METH_VARARGS, "xor(out, a, b)"},
    {"differences", differences, METH_VARARGS, "differences(planes, work, tuned, base, itemsize, mantissa bits, int64 counts)"},
    {"add_differences", add_differences, METH_VARARGS, "add_differences(values, work, planes, itemsize, mantissa bits)"},
    {"transpose", transpose, METH_VARARGS, "transpose(out, source)"},
    {"read_ranges", read_ranges, METH_VARARGS, "read_ranges(descriptor, out, int64 offsets) -> how many were read whole"},
    {"avx2", avx2, METH_VARARGS, "avx2([wanted]) -> whether AVX2 and F16C are in use"},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    use_avx2 = has_avx2();
    return PyModule_Create(&definition);
}
