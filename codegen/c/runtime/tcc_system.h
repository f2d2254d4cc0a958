/* All that the runtime asks of the machine. Only the part for Linux goes beyond POSIX. */
#ifndef TCC_SYSTEM_H
#define TCC_SYSTEM_H

#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifdef __linux__

static void advise_huge_pages(void *memory, size_t bytes) { madvise(memory, bytes, MADV_HUGEPAGE); }

static int read_numbers(const char *root, const char *group, const char *name, long *first, long *second) {
    char path[1024];
    snprintf(path, sizeof path, "%s%s/%s", root, group, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = fscanf(file, "%ld %ld", first, second);
    fclose(file);
    return count;
}

/* Lowers `cores` to the quota of a control group and of each of its ancestors, in either version's layout. */
static long within_quota(long cores, const char *root, char *group) {
    for (;;) {
        long quota = 0, period = 0, unused;
        if (read_numbers(root, group, "cpu.max", &quota, &period) != 2) {
            read_numbers(root, group, "cpu.cfs_quota_us", &quota, &unused);
            read_numbers(root, group, "cpu.cfs_period_us", &period, &unused);
        }
        if (quota > 0 && period > 0 && (quota + period - 1) / period < cores) cores = (quota + period - 1) / period;
        char *slash = strrchr(group, '/');
        if (!slash) return cores;
        *slash = 0;
    }
}

static long usable_cores(void) {
    cpu_set_t mask;
    long cores = sched_getaffinity(0, sizeof mask, &mask) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&mask);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups) return cores;
    for (char line[512]; fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = 0;
        char *group = strchr(line, '/');
        if (group && !strncmp(line, "0::", 3))
            cores = within_quota(cores, "/sys/fs/cgroup", group);
        else if (group && (strstr(line, ":cpu:") || strstr(line, ":cpu,") || strstr(line, ",cpu:")))
            cores = within_quota(cores, "/sys/fs/cgroup/cpu", group);
    }
    fclose(groups);
    return cores;
}

/* Tells threads that may run on different cores apart. */
static inline uint64_t affinity_digest(void) {
    cpu_set_t mask;
    uint64_t digest = 0;
    if (sched_getaffinity(0, sizeof mask, &mask)) return 0;
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &mask)) digest = digest * 1000003 + (uint64_t)core + 1;
    return digest;
}

static inline int current_core(void) { return sched_getcpu(); }

typedef cpu_set_t core_set;

/* Keeps a thread off one core, until it returns to the `usual` ones. Gives 0 if it cannot. */
static inline int keep_off(pthread_t thread, int core, core_set *usual) {
    if (core < 0 || pthread_getaffinity_np(thread, sizeof *usual, usual)) return 0;
    core_set others = *usual;
    CPU_CLR(core, &others);
    return !pthread_setaffinity_np(thread, sizeof others, &others);
}

static inline void return_to(const core_set *usual) { sched_setaffinity(0, sizeof *usual, usual); }

#else

typedef int core_set;

static inline uint64_t affinity_digest(void) { return 0; }
static inline int current_core(void) { return -1; }
static inline int keep_off(pthread_t thread, int core, core_set *usual) { return (void)thread, (void)core, *usual = 0; }
static inline void return_to(const core_set *usual) { (void)usual; }
static void advise_huge_pages(void *memory, size_t bytes) { (void)memory, (void)bytes; }
static long usable_cores(void) { return sysconf(_SC_NPROCESSORS_ONLN); }

#endif

/* Aligned to 64 bytes, and released with `free`. Huge pages save misses in the TLB and conflicts in the caches. */
static void *allocate(int64_t bytes) {
    const size_t huge = 2 << 20;
    if (bytes < 0) return NULL;
    size_t alignment = (size_t)bytes >= huge / 4 ? huge : 64;
    size_t rounded = bytes ? ((size_t)bytes + alignment - 1) / alignment * alignment : alignment;
    void *memory;
    if (posix_memalign(&memory, alignment, rounded)) return NULL;
    if (alignment == huge) advise_huge_pages(memory, rounded);
    return memory;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* One turn of a loop that waits for another thread. */
static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

#endif
