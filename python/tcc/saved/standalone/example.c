/* Runs the model on the sample and compares the results with the original model's. Start from `main` for your own
   program; sample.h describes the inputs and outputs. */
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tcc.h"

enum format { EXACT, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

/* A result is a window onto an input or an output. Strides and offsets count bytes. */
typedef struct result {
    const char *name;
    int of_input, source;
    enum format format;
    int item_bytes, rank;
    const int64_t *shape, *strides;
    int64_t offset, count;
    int64_t expected; /* where its elements are in sample.bin, row-major */
    double tolerance;
} result;

#include "sample.h"

static void fail(const char *subject, const char *fault) {
    fprintf(stderr, "error: %s: %s\n", subject, fault);
    exit(1);
}

/* The CRC-32 of zlib, eight bytes at a time. */
static uint32_t checksum(const unsigned char *data, int64_t bytes) {
    uint32_t table[8][256], crc = ~0u;
    for (int row = 0; row < 8; row++)
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t entry = row ? table[row - 1][byte] : byte;
            for (int bit = 0; bit < 8; bit++) entry = entry >> 1 ^ (entry & 1 ? 0xedb88320u : 0);
            table[row][byte] = entry;
        }
    for (; bytes >= 8; bytes -= 8, data += 8)
        crc = table[7][data[0] ^ (crc & 255)] ^ table[6][data[1] ^ (crc >> 8 & 255)] ^
              table[5][data[2] ^ (crc >> 16 & 255)] ^ table[4][data[3] ^ crc >> 24] ^ table[3][data[4]] ^
              table[2][data[5]] ^ table[1][data[6]] ^ table[0][data[7]];
    for (; bytes; bytes--) crc = crc >> 8 ^ table[0][*data++ ^ (crc & 255)];
    return ~crc;
}

static char *map_file(const char *name, int64_t bytes, uint32_t crc, int protection) {
    struct stat status;
    int file = open(name, O_RDONLY);
    if (file < 0 || fstat(file, &status)) fail(name, "cannot be read. Run this in the module's folder.");
    if (status.st_size != bytes) fail(name, "has the wrong size. Copy the folder again.");
    char *memory = (char *)mmap(NULL, bytes ? (size_t)bytes : 1, protection, MAP_PRIVATE, file, 0);
    if (memory == MAP_FAILED) fail(name, "cannot be mapped into memory.");
    close(file);
    if (checksum((unsigned char *)memory, bytes) != crc) fail(name, "is damaged. Copy the folder again.");
    return memory;
}

static double read_float(const char *item, enum format format) {
    if (format == FLOAT64) return *(const double *)item;
    if (format == FLOAT32) return *(const float *)item;
    int bits = *(const uint16_t *)item, width = format == FLOAT16 ? 10 : 7, top = 0x7fff >> width;
    int exponent = bits >> width & top, fraction = bits & ((1 << width) - 1);
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                  : exponent      ? ldexp(fraction + (1 << width), exponent - top / 2 - width)
                                  : ldexp(fraction, 1 - top / 2 - width);
    return bits >> 15 ? -size : size;
}

static int agrees(const result *self, const char *base, const char *sample) {
    int64_t wrong = 0;
    for (int64_t element = 0; element < self->count; element++) {
        const char *actual = base + self->offset, *expected = sample + self->expected + element * self->item_bytes;
        int64_t rest = element;
        for (int axis = self->rank - 1; axis >= 0; rest /= self->shape[axis--])
            actual += rest % self->shape[axis] * self->strides[axis];
        if (self->format == EXACT) {
            wrong += memcmp(actual, expected, (size_t)self->item_bytes) != 0;
        } else {
            double a = read_float(actual, self->format), b = read_float(expected, self->format);
            wrong += !(a == b || (isnan(a) && isnan(b)) || fabs(a - b) <= self->tolerance);
        }
    }
    printf("%s: %lld of %lld elements differ by more than %.3g\n", self->name, (long long)wrong,
           (long long)self->count, self->tolerance);
    return !wrong;
}

int main(void) {
    char *weights = map_file("weights.bin", WEIGHTS_BYTES, WEIGHTS_CRC32, PROT_READ);
    char *sample = map_file("sample.bin", SAMPLE_BYTES, SAMPLE_CRC32, PROT_READ | PROT_WRITE);
    void *inputs[INPUTS + 1], *outputs[OUTPUTS + 1];
    for (int i = 0; i < INPUTS; i++) inputs[i] = sample + input_offsets[i];
    for (int i = 0; i < OUTPUTS; i++)
        if (!(outputs[i] = malloc((size_t)output_bytes[i] + 1))) fail("outputs", "there is not enough memory.");

    tcc_context *context;
    int error = tcc_create(&context, weights, 0);
    if (!error) error = tcc_run(context, sizes, inputs, outputs);
    if (error) fail("the model", tcc_error_text(error));

    int right = 1;
    for (const result *each = results; each->name; each++)
        right &= agrees(each, (const char *)(each->of_input ? inputs : outputs)[each->source], sample);
    puts(right ? "the results match the original model's" : "the results are WRONG");

    tcc_destroy(context);
    for (int i = 0; i < OUTPUTS; i++) free(outputs[i]);
    return !right;
}
