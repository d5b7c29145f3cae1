// Records go to rings in shared memory, one for each Python process above this one that is watching.
// Writing to one needs no descriptor and no disk. What does not fit is counted as lost.
#include "observer.h"

#include <link.h>
#include <time.h>

#define RINGS_VARIABLE "OARNIGHT_RINGS"
enum { CAPACITY = 1 << 25, BLOCK = 1 << 20, MOST_RINGS = 8, PATIENCE_MS = 2000 };

struct ring {
    _Atomic uint64_t written, taken, lost;
    _Alignas(1 << 16) unsigned char bytes[CAPACITY];
};

// Its path follows. The length is stored last, and says that the record is whole.
struct record {
    uint32_t length;
    uint8_t kind, is_relative;
    uint16_t path_length;
    int32_t pid, parent;
    int64_t number;
    uint64_t tag;
    struct state state;
};

PER_THREAD int is_quiet;
static PER_THREAD uint64_t tag;
static struct ring *_Atomic rings[MOST_RINGS];
static _Atomic int ring_count;

bool is_reporting(void) { return ring_count && is_quiet % AS_GIVEN == 0; }

static int64_t nanoseconds(struct timespec time) { return time.tv_sec * 1000000000LL + time.tv_nsec; }

// A folder's other dates move whenever a file is put in it.
static int64_t birth(int directory, const char *path, int64_t otherwise) {
#if defined SYS_statx && defined STATX_BTIME
    struct statx found;
    if (!RAW(SYS_statx, directory, path ?: "", AT_EMPTY_PATH, STATX_BTIME, &found) && found.stx_mask & STATX_BTIME)
        return found.stx_btime.tv_sec * 1000000000LL + found.stx_btime.tv_nsec;
#endif
    (void)directory, (void)path;
    return otherwise;
}

struct state state_of(int directory, const char *path) {
    int saved = errno;
    struct stat found;
    struct state state = {ABSENT, 0, 0};
    if (!(path ? RAW(SYS_newfstatat, directory, path, &found) : RAW(SYS_fstat, directory, &found))) {
        state = (struct state){SPECIAL, nanoseconds(found.st_mtim), nanoseconds(found.st_ctim)};
        if (S_ISREG(found.st_mode)) state.size = found.st_size;
        if (S_ISDIR(found.st_mode)) state = (struct state){FOLDER, state.modified, birth(directory, path, state.changed)};
    }
    errno = saved;
    return state;
}

bool absolute(int directory, const char *path, char *buffer) {
    int saved = errno;
    long used = 0;
    if (path[0] != '/' && directory == AT_FDCWD) {
        used = RAW(SYS_getcwd, buffer, PATH_MAX) - 1;
    } else if (path[0] != '/') {
        char link[32] = "/proc/self/fd/", *end = link + strlen(link);
        for (int rest = directory; rest > 9; rest /= 10) end++;
        for (int rest = directory; rest >= 0; rest = rest > 9 ? rest / 10 : -1) *end-- = '0' + rest % 10;
        used = RAW(SYS_readlinkat, AT_FDCWD, link, buffer, PATH_MAX);
    }
    errno = saved;
    size_t length = strlen(path);
    if (used < 0 || used + length + 2 > PATH_MAX) return false;
    if (used > 1 && length) buffer[used++] = '/';
    memcpy(buffer + used, path, length + 1);
    return buffer[0] == '/';
}

static void put(struct ring *ring, uint64_t at, const void *content, size_t size) {
    size_t start = at % CAPACITY, first = size < CAPACITY - start ? size : CAPACITY - start;
    memcpy(ring->bytes + start, content, first);
    memcpy(ring->bytes, (const char *)content + first, size - first);
}

static _Atomic uint32_t *length_at(struct ring *ring, uint64_t at) { return (void *)(ring->bytes + at % CAPACITY); }

static void append(struct ring *ring, const struct record *record, const char *path) {
    uint64_t at = ring->written;
    do {
        // The spare block lets the reader give back the memory of the one that it has just left.
        if (at + record->length > ring->taken + CAPACITY - BLOCK) {
            ring->lost++;
            return;
        }
    } while (!atomic_compare_exchange_weak(&ring->written, &at, at + record->length));
    put(ring, at + sizeof record->length, &record->kind, sizeof *record - sizeof record->length);
    put(ring, at + sizeof *record, path, record->path_length);
    *length_at(ring, at) = record->length;
}

static void broadcast(enum kind kind, const char *path, bool is_relative, struct state state, int number) {
    size_t path_length = strnlen(path, PATH_MAX);
    struct record record = {
        (sizeof record + path_length + 7) / 8 * 8, kind, is_relative, path_length, getpid(), getppid(), number, tag, state,
    };
    for (int position = 0; position < ring_count; position++) append(rings[position], &record, path);
}

void report_event(enum kind kind, const char *words, int number) {
    if (is_reporting()) broadcast(kind, words ?: "", false, (struct state){ABSENT, 0, 0}, number);
}

// The socket's inode stands in the place of a date.
void report_connection(int descriptor, const char *name) {
    int saved = errno;
    struct stat found;
    if (is_reporting() && !RAW(SYS_fstat, descriptor, &found))
        broadcast(CONNECT, name, false, (struct state){SPECIAL, found.st_ino, 0}, 0);
    errno = saved;
}

static bool starts(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

// These tell of the machine, or name a descriptor that was reported as it was opened.
static bool is_kernels(const char *path) {
    return starts(path, "/proc/") || starts(path, "/sys/") || (starts(path, "/dev/") && !starts(path, "/dev/shm/"));
}

void report(enum kind kind, int directory, const char *path, struct state state, int number) {
    if (!is_reporting() || !path || !path[0]) return;
    char whole[PATH_MAX];
    if (!absolute(directory, path, whole)) report_event(UNKNOWN, "a path that cannot be resolved", 0);
    else if (!is_kernels(whole)) broadcast(kind, whole, path[0] != '/', state, number);
}

// The loader opens them by its own means.
static int report_library(struct dl_phdr_info *library, size_t size, void *is_first) {
    static _Atomic unsigned long long loaded;
    (void)size;
    if (*(bool *)is_first && atomic_exchange(&loaded, library->dlpi_adds) == library->dlpi_adds) return 1;
    *(bool *)is_first = false;
    if (strchr(library->dlpi_name, '/'))
        report(LIBRARY, AT_FDCWD, library->dlpi_name, state_of(AT_FDCWD, library->dlpi_name), 0);
    return 0;
}

PUBLIC void observer_report_libraries(void) {
    if (is_reporting()) dl_iterate_phdr(report_library, &(bool){true});
}

static struct ring *attach(int descriptor) {
    if (ring_count == MOST_RINGS) return NULL;
    struct ring *ring = mmap(NULL, sizeof *ring, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (ring == MAP_FAILED) return NULL;
    rings[ring_count] = ring;
    ring_count++;
    return ring;
}

// An address is "NAME=/proc/PID/fd/N". On another host, that path is some other file, which is left alone.
static void join(const char *address, size_t length) {
    char name[128] = "", target[128] = "";
    memcpy(name, address, length < sizeof name ? length : 0);
    char *path = strchr(name, '=');
    if (!path) return;
    *path++ = '\0';
    RAW(SYS_readlinkat, AT_FDCWD, path, target, sizeof target - 1);
    int descriptor = starts(target, "/memfd:") && strstr(target, name) ? RAW(SYS_openat, AT_FDCWD, path, O_RDWR) : -1;
    if (descriptor < 0) return;
    attach(descriptor);
    RAW(SYS_close, descriptor);
}

// What pthread_atfork calls. That one is not in the shared C library.
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));
static _Atomic bool is_fork;

static void after_fork(void) {
    is_fork = true;
    report_event(FORK, NULL, 0);
}

int checksum(const char *line) {
    uint32_t sum = 2166136261;
    for (; line && *line; line++) sum = (sum ^ (unsigned char)*line) * 16777619;
    return sum >> 1 | 1;
}

void join_rings(const char *last_word) {
    for (const char *rest = getenv(RINGS_VARIABLE) ?: ""; *rest; rest += *rest == ' ') {
        size_t length = strcspn(rest, " ");
        join(rest, length);
        rest += length;
    }
    if (__register_atfork) __register_atfork(NULL, NULL, after_fork, NULL);
    if (!is_reporting()) return;
    char program[PATH_MAX] = "";
    RAW(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", program, sizeof program - 1);
    broadcast(HELLO, program, false, state_of(AT_FDCWD, "/proc/self/exe"), checksum(last_word));
    observer_report_libraries();
}

// In a fork, a thread that is gone may hold the loader's lock.
__attribute__((destructor)) static void leave(void) {
    if (!is_fork) observer_report_libraries();
}

// The rest is for Python.

PUBLIC uint64_t observer_tag(uint64_t value) {
    uint64_t before = tag;
    tag = value;
    return before;
}

PUBLIC void observer_quiet(int change) { is_quiet += change; }

PUBLIC void observer_python_is_ready(void) { report_event(PYTHON_READY, NULL, 0); }

PUBLIC struct ring *observer_open_ring(const char *name, int *descriptor) {
    enum { CLOSE_ON_EXEC = 1 };
    *descriptor = RAW(SYS_memfd_create, name, CLOSE_ON_EXEC);
    return RAW(SYS_ftruncate, *descriptor, sizeof(struct ring)) ? NULL : attach(*descriptor);
}

PUBLIC uint64_t observer_written(struct ring *ring) { return ring->written; }

PUBLIC uint64_t observer_lost(struct ring *ring) { return ring->lost; }

// Moves whole records into the buffer, and returns their size; or -1 if a writer has died within one.
PUBLIC long observer_take(struct ring *ring, unsigned char *buffer, long room) {
    uint64_t start = ring->taken, at = start, end = ring->written;
    for (int waited = 0; at < end;) {
        uint32_t length = *length_at(ring, at);
        if (!length) {
            if (waited++ == PATIENCE_MS) return -1;
            nanosleep(&(struct timespec){0, 1000000}, NULL);
        } else if (at + length - start > (uint64_t)room) {
            break;
        }
        for (; length; length -= 8, at += 8) {
            memcpy(buffer + (at - start), ring->bytes + at % CAPACITY, 8);
            memset(ring->bytes + at % CAPACITY, 0, 8);
        }
    }
    for (uint64_t block = start / BLOCK; block < at / BLOCK; block++)
        madvise(ring->bytes + block * BLOCK % CAPACITY, BLOCK, MADV_REMOVE);
    ring->taken = at;
    return at - start;
}
