// Preloaded into a test process and its servers. Files in a process's working directory control it:
//   clock_step    seconds to add to gettimeofday
//   lookup_delay  seconds for which each lookup of "redis.test" blocks; "lookups" gets a byte for each
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static int read_number(const char *path) {
    char digits[16] = {0};
    int file = open(path, O_RDONLY);
    if (file < 0) return 0;
    int length = read(file, digits, sizeof digits - 1);
    close(file);
    return length > 0 ? atoi(digits) : 0;
}

int gettimeofday(struct timeval *restrict result, void *restrict zone) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    result->tv_sec = now.tv_sec + read_number("clock_step");
    result->tv_usec = now.tv_nsec / 1000;
    return 0;
}

int getaddrinfo(const char *host, const char *port, const struct addrinfo *hints, struct addrinfo **result) {
    if (host && strcmp(host, "redis.test") == 0) {
        int log = open("lookups", O_WRONLY | O_APPEND | O_CREAT, 0600);
        if (write(log, ".", 1) != 1) abort();
        close(log);
        sleep(read_number("lookup_delay"));
        host = "127.0.0.1";
    }
    __typeof__(getaddrinfo) *next = dlsym(RTLD_NEXT, "getaddrinfo");
    return next(host, port, hints, result);
}
