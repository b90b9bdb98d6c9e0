// Preloaded into a server. Adds an offset to its wall clock: the microseconds in the file
// "clock_offset" of its working directory, as a native 64-bit integer.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *offset_us;

__attribute__((constructor)) static void map_offset(void) {
    int file = open("clock_offset", O_RDONLY);
    offset_us = mmap(NULL, sizeof *offset_us, PROT_READ, MAP_SHARED, file, 0);
    if (offset_us == MAP_FAILED) abort();
    close(file);
}

static int64_t get_time_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000 + (offset_us ? *offset_us : 0);
}

int gettimeofday(struct timeval *restrict result, void *restrict zone) {
    int64_t time_us = get_time_us();
    result->tv_sec = time_us / 1000000;
    result->tv_usec = time_us % 1000000;
    return 0;
}

// Redis computes its uptime from both functions.
time_t time(time_t *result) {
    time_t seconds = get_time_us() / 1000000;
    if (result) *result = seconds;
    return seconds;
}
