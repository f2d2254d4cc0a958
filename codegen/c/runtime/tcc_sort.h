/* A stable sort of unsigned keys that carry their positions. */
#ifndef TCC_SORT_H
#define TCC_SORT_H

#include <stdint.h>
#include <string.h>

typedef struct { uint64_t key, position; } tcc_entry;

static inline void tcc_merge_sort(tcc_entry *entries, tcc_entry *spare, int64_t count) {
    if (count <= 12) {
        for (int64_t next = 1, at; next < count; next++) {
            const tcc_entry entry = entries[next];
            for (at = next; at > 0 && entries[at - 1].key > entry.key; at--) entries[at] = entries[at - 1];
            entries[at] = entry;
        }
        return;
    }
    const int64_t half = count / 2;
    tcc_merge_sort(entries, spare, half);
    tcc_merge_sort(entries + half, spare, count - half);
    memcpy(spare, entries, half * sizeof *entries);
    for (int64_t left = 0, right = half; left < half;) {
        const int overtakes = right < count && entries[right].key < spare[left].key;
        entries[left + right - half] = *(overtakes ? entries + right : spare + left);
        right += overtakes, left += !overtakes;
    }
}

/* `memory` holds the entries, then room for as many more. Only the low `key_bytes` bytes of a key count. */
static __attribute__((noinline, unused)) void tcc_sort(void *memory, int64_t count, int key_bytes) {
    tcc_entry *from = memory, *to = from + count;
    if (count < 24 * key_bytes) {
        tcc_merge_sort(from, to, count);
        return;
    }
    for (int shift = 0; shift < 8 * key_bytes; shift += 8) {
        int64_t starts[257] = {0};
        for (int64_t n = 0; n < count; n++) starts[(from[n].key >> shift & 255) + 1]++;
        if (starts[(from->key >> shift & 255) + 1] == count) continue;
        for (int digit = 0; digit < 256; digit++) starts[digit + 1] += starts[digit];
        for (int64_t n = 0; n < count; n++) to[starts[from[n].key >> shift & 255]++] = from[n];
        tcc_entry *const done = to;
        to = from, from = done;
    }
    if (from != memory) memcpy(memory, from, count * sizeof *from);
}

#endif
