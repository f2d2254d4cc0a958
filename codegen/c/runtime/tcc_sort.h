/* A stable sort of unsigned keys that carry their positions. */
#ifndef TCC_SORT_H
#define TCC_SORT_H

#include <stdint.h>
#include <string.h>

typedef struct { uint64_t key, position; } tcc_entry;

enum { TCC_FEW_ENTRIES = 20, TCC_DIGIT_BITS = 11 };

/* By the leading bits of the range that the keys span. A level takes at least 4 bits, so there are at most 16. */
static __attribute__((unused)) void tcc_radix_sort(tcc_entry *entries, tcc_entry *spare, int64_t count) {
    if (count > TCC_FEW_ENTRIES) {
        uint64_t least = -1, most = 0;
        for (int64_t n = 0; n < count; n++) {
            least = entries[n].key < least ? entries[n].key : least;
            most = entries[n].key > most ? entries[n].key : most;
        }
        if (least == most) return;
        const int bits = count >> (TCC_DIGIT_BITS - 1) ? TCC_DIGIT_BITS : 64 - __builtin_clzll(count);
        const int span = 64 - __builtin_clzll(most - least), shift = span > bits ? span - bits : 0;
        const int digits = ((most - least) >> shift) + 1;
        int64_t ends[digits + 1];
        memset(ends, 0, sizeof ends);
        for (int64_t n = 0; n < count; n++) ends[((entries[n].key - least) >> shift) + 1]++;
        for (int digit = 0; digit < digits; digit++) ends[digit + 1] += ends[digit];
        memcpy(spare, entries, count * sizeof *entries);
        for (int64_t n = 0; n < count; n++) entries[ends[(spare[n].key - least) >> shift]++] = spare[n];
        for (int64_t digit = 0, start = 0; digit < digits; start = ends[digit++])
            if (ends[digit] - start > TCC_FEW_ENTRIES) tcc_radix_sort(entries + start, spare, ends[digit] - start);
    }
    for (int64_t next = 1, at; next < count; next++) {
        const tcc_entry entry = entries[next];
        for (at = next; at > 0 && entries[at - 1].key > entry.key; at--) entries[at] = entries[at - 1];
        entries[at] = entry;
    }
}

/* Leaves the `wanted` least keys in order at the start of `memory`, which has room for twice `count` entries.
   Where few are wanted, most keys are only compared with the worst of the best so far. */
static __attribute__((noinline, unused)) void tcc_sort(void *memory, const uint64_t *keys, int64_t count, int64_t wanted) {
    tcc_entry *const entries = memory;
    if (!wanted) return;
    int64_t held = 0, room = wanted < count / 8 ? 2 * wanted + 8 : count + 1;
    uint64_t worst = -1;
    for (int64_t n = 0; n < count; n++) {
        if (keys[n] > worst) continue;
        entries[held++] = (tcc_entry){keys[n], n};
        if (held == room) {
            tcc_radix_sort(entries, entries + count, held);
            held = wanted, worst = entries[wanted - 1].key;
        }
    }
    tcc_radix_sort(entries, entries + count, held);
}

#endif
