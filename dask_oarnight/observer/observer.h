// The preloaded library. calls.c wraps the C library, ring.c reports each call, booked.c finds frozen copies.
//
// A wrapper may run in a signal handler, or between vfork and exec. So nothing below it takes a lock,
// allocates, or keeps a descriptor, and nothing changes errno.
#pragma once
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(sizeof(long) == 8, "only 64-bit systems are supported");

#define PUBLIC __attribute__((visibility("default")))
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))

// As in records.py.
enum kind {
    READ = 1, LOOK, LIST, RESOLVE, LIBRARY,
    CREATE, UPDATE, APPEND, REPLACE, REMOVE, MOVE, MAKE_FOLDER,
    CONNECT, UNKNOWN,
    FORK, EXEC, EXEC_FAILED, SPAWNING, SPAWNED, HELLO, PYTHON_READY,
};
enum { ABSENT = -1, FOLDER = -2, SPECIAL = -3 };

struct state {
    // One of the three above, or the size of a regular file.
    int64_t size;
    int64_t modified, changed;
};

// While it is set, nothing that this thread does is redirected. Unless it is a multiple of AS_GIVEN, nor is it reported.
extern PER_THREAD int is_quiet;
enum { AS_GIVEN = 1 << 16 };

// The C library's own syscall.
long raw(long number, long a, long b, long c, long d, long e, long f);
#define RAW(...) RAW_(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define RAW_(n, a, b, c, d, e, f, ...) raw(n, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

void join_rings(const char *last_word);
// Tells the shell of one command line from that of another.
int checksum(const char *line);
bool is_reporting(void);
// With no path, of the descriptor itself.
struct state state_of(int directory, const char *path);
// Fills a buffer of PATH_MAX. False if it is too long, or its folder has no name.
bool absolute(int directory, const char *path, char *buffer);
void report(enum kind kind, int directory, const char *path, struct state state, int number);
void report_event(enum kind kind, const char *words, int number);
void report_connection(int descriptor, const char *name);

void observer_open_booked_table(void);
// The path to read in its place, which is mostly the same.
const char *to_read(int directory, const char *path);
// Tells the run's other processes that the run itself changes this file, if it is a frozen one.
void mark_change(int directory, const char *path);
void mark_moved_folder(int directory, const char *path);
void begin_listing(DIR *folder, const char *path);
void end_listing(DIR *folder);
// Skips what a person has added to a frozen folder, and ends with what they removed.
struct dirent64 *next_entry(DIR *folder, struct dirent64 *(*read)(DIR *));
