/* Maps the files that the example reads, and checks that they are whole. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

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
