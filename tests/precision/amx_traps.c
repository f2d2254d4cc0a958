/* Preloaded, this runs real AMX code on a CPU without it: it decodes each instruction that traps, by Intel's encodings,
   and carries it out. It also plays another library, which has its own configuration and counts on keeping it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <ucontext.h>

#include "tcc_tiles.h"

static int permitted, products;

long syscall(long number, ...) {
    __builtin_va_list list;
    long x[6];
    __builtin_va_start(list, number);
    for (int n = 0; n < 6; n++) x[n] = __builtin_va_arg(list, long);
    const int asks = number == 158 && x[0] == 0x1023 && x[1] == 18;
    if (asks && getenv("REFUSE_AMX")) return errno = EPERM, -1;
    const long result = ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(number, x[0], x[1], x[2], x[3], x[4], x[5]);
    return asks ? !(permitted = 1) : result;
}

int pthread_sigmask(int how, const sigset_t *set, sigset_t *old) {
    sigset_t mask;
    if (set) mask = *set, sigdelset(&mask, SIGILL);
    return sigprocmask(how, set ? &mask : NULL, old);
}

static void emulate(int signal, siginfo_t *info, void *context) {
    static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    enum { NONE, X66, XF3, XF2 };
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
    tcc_tiles_require(code[0] == 0xC4 && (code[1] & 31) == 2 && !(code[2] & 0x84), "VEX.128.0F38.W0");
    const int prefix = code[2] & 3, third = ~code[2] >> 3 & 15, mode = code[4] >> 6, first = code[4] >> 3 & 7;
    int base = code[4] & 7;
    int64_t address = 0, index = 0;
    if (mode != 3) {
        const int has_index = base == 4, number = (*next >> 3 & 7) | (~code[1] >> 3 & 8);
        if (has_index) index = number == 4 ? 0 : registers[names[number]] << (*next >> 6), base = *next++ & 7;
        const int has_base = mode || base != 5;
        if (has_base) address = registers[names[base | (~code[1] >> 2 & 8)]];
        if (mode == 1) address += (int8_t)*next++;
        if (mode == 2 || !has_base) address += *(const int32_t *)next, next += 4;
        if (!has_base && !has_index) address += (int64_t)next;
    }
    tcc_tiles_require(permitted || (code[3] == 0x49 && prefix != XF2), "the process has asked for the tiles");
    switch (code[3] << 8 | prefix) {
    case 0x4900 | NONE: mode == 3 ? tcc_release_tiles() : tcc_load_tile_config((void *)(address + index)); break;
    case 0x4900 | X66: tcc_store_tile_config((void *)(address + index)); break;
    case 0x4900 | XF2: tcc_tile_zero(first); break;
    case 0x4B00 | XF2:
    case 0x4B00 | X66: tcc_tile_load(first, address, index); break;
    case 0x4B00 | XF3: tcc_tile_store(first, address, index); break;
    case 0x5C00 | XF3:
    case 0x5E00 | X66: tcc_multiply_tiles(first, base, third, code[3] == 0x5C), products = 1; break;
    default: tcc_tiles_require(0, "the instruction is known");
    }
    registers[REG_RIP] = (greg_t)next;
}

static const tcc_tile_config own = {.palette = 1, .row_bytes = {8, 12}, .rows = {3, 2}};

__attribute__((constructor)) static void begin(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
    __asm__ volatile("ldtilecfg %0" : : "m"(own));
}

__attribute__((destructor)) static void end(void) {
    tcc_tile_config found;
    __asm__ volatile("sttilecfg %0" : "=m"(found) : : "memory");
    tcc_tiles_require(!memcmp(&found, &own, sizeof own), "another library keeps its configuration");
    if (products) puts("emulated products");
}
