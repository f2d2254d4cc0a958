/* Intel's AMX: eight registers, the tiles, of up to 16 rows of 64 bytes each.

   A build without AMX gets tcc_portable_tiles.h in its place. The instructions are written in assembly, since GCC's
   intrinsics do not say what memory they read, and it then drops the stores before them. */
#ifndef TCC_TILES_H
#define TCC_TILES_H

#include <string.h>

#include "tcc.h"
#include "tcc_dots.h"

/* Older versions of Clang spell it the second way. */
#if defined(__AMX_TILE__) || defined(__AMXTILE__)
#define TCC_AMX 1
#else
#define TCC_AMX 0
#endif

/* What ldtilecfg reads. Palette 0 stands for no tiles. */
typedef struct tcc_tile_config {
    _Alignas(64) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tcc_tile_config;

_Static_assert(sizeof(tcc_tile_config) == 64, "the layout is the processor's");

#if TCC_AMX

#define TCC_TILE_ROWS(instruction, tile, address, pitch) \
    __asm__ volatile(instruction " (%0,%1,1), %%tmm" #tile : : "r"(address), "r"((int64_t)(pitch)) : "memory")
#define tcc_tile_load(tile, address, pitch) TCC_TILE_ROWS("tileloadd", tile, address, pitch)
/* For what is read once, and so should not crowd the rest out of L1. */
#define tcc_tile_stream(tile, address, pitch) TCC_TILE_ROWS("tileloaddt1", tile, address, pitch)
#define tcc_tile_store(tile, address, pitch) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(address), "r"((int64_t)(pitch)) : "memory")
#define tcc_tile_zero(tile) __asm__ volatile("tilezero %%tmm" #tile : :)

TCC_INLINE void tcc_load_tile_config(const tcc_tile_config *from) { __asm__ volatile("ldtilecfg %0" : : "m"(*from)); }
TCC_INLINE void tcc_store_tile_config(tcc_tile_config *to) { __asm__ volatile("sttilecfg %0" : "=m"(*to)); }
TCC_INLINE void tcc_release_tiles(void) { __asm__ volatile("tilerelease"); }

#else
#include "tcc_portable_tiles.h"
#endif

#if TCC_AMX && defined(__linux__)
long syscall(long, ...);

/* Linux must be asked once. Its leave holds for all threads of the process, and in a child of `fork`. */
TCC_INLINE int tcc_may_use_tiles(void) {
    enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    static int granted;
    if (__atomic_load_n(&granted, __ATOMIC_ACQUIRE)) return 1;
    if (syscall(ARCH_PRCTL, (long)REQUEST_PERMISSION, (long)TILE_DATA)) return 0;
    __atomic_store_n(&granted, 1, __ATOMIC_RELEASE);
    return 1;
}
#else
TCC_INLINE int tcc_may_use_tiles(void) { return 1; }
#endif

static const tcc_tile_config tcc_whole_tiles = {.palette = 1, .row_bytes = {[0 ... 7] = 64}, .rows = {[0 ... 7] = 16}};

/* Each call of a kernel stands between these two. It takes nothing for granted of its thread, where another library may
   have run since, and it leaves the configuration as it was, since some libraries do take theirs for granted. */
#define TCC_TAKE_TILES()                                              \
    if (!tcc_may_use_tiles()) return tcc_fail(call, TCC_ERROR_TILES); \
    tcc_tile_config others_;                                          \
    tcc_store_tile_config(&others_);                                  \
    tcc_load_tile_config(&tcc_whole_tiles)
#define TCC_LEAVE_TILES() (others_.palette ? tcc_load_tile_config(&others_) : tcc_release_tiles())

#endif
