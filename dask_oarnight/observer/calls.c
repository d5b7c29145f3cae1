// The functions of the C library that reach a file, a socket or a program. Each calls the real one, and reports.
#include "observer.h"

#include <dlfcn.h>
#include <glob.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ipc.h>
#include <sys/socket.h>
#include <sys/un.h>

// A container may have another C library than glibc.
#pragma weak dlvsym

// Before version 2.36, dlsym gives the oldest of a function's versions.
static void *look_up(const char *name) {
    static const char *const newest[][2] = {
        {"posix_spawn", "GLIBC_2.15"}, {"posix_spawnp", "GLIBC_2.15"}, {"realpath", "GLIBC_2.3"}, {"glob", "GLIBC_2.27"},
        {"glob64", "GLIBC_2.27"},      {"nftw", "GLIBC_2.3.3"},        {"nftw64", "GLIBC_2.3.3"},
    };
    int saved = errno;
    void *found = NULL;
    for (size_t row = 0; row < sizeof newest / sizeof *newest; row++)
        if (dlvsym && !strcmp(name, newest[row][0])) found = dlvsym(RTLD_NEXT, name, newest[row][1]);
    if (!found) found = dlsym(RTLD_NEXT, name);
    dlerror();
    errno = saved;
    return found;
}

// A program may probe for a function that its C library lacks.
static long missing(void) {
    errno = ENOSYS;
    return -1;
}

// Defines the function under a name of its own, so that the headers' declarations do not matter.
// The real one is found at load time, since dlsym is not safe later; another library's constructor may come first.
#define WRAP(type, name, ...)                                                             \
    typedef type name##_function(__VA_ARGS__);                                            \
    static name##_function *real_##name(void) {                                           \
        static void *_Atomic found;                                                       \
        if (!found) found = look_up(#name) ?: (void *)missing;                            \
        return found;                                                                     \
    }                                                                                     \
    __attribute__((constructor(101))) static void find_##name(void) { real_##name(); }    \
    PUBLIC type wrapped_##name(__VA_ARGS__) __asm__(#name);                               \
    type wrapped_##name(__VA_ARGS__)
#define REAL(name) real_##name()

typedef const char *path_t;
typedef char *const *words_t;
static const struct state NOTHING = {ABSENT, 0, 0};

// Only glibc hands a constructor the program's words.
__attribute__((constructor(102))) static void start(int count, char **words) {
    int saved = errno;
    observer_open_booked_table();
    join_rings(dlvsym && count > 0 ? words[count - 1] : NULL);
    errno = saved;
}

// Looking, and changing names.

// Only after the real call, which has told whether the pointer is good.
static void saw(enum kind kind, int directory, path_t path, long result) {
    if (is_reporting() && path && (result >= 0 || errno != EFAULT)) report(kind, directory, path, state_of(directory, path), 0);
}

#define READS(type, name, kind, directory, parameters, arguments) \
    WRAP(type, name, UNPACK parameters) {                         \
        path = to_read(directory, path);                          \
        type result = REAL(name) arguments;                       \
        saw(kind, directory, path, (long)result);                 \
        return result;                                            \
    }
#define UNPACK(...) __VA_ARGS__
#define LOOKS(name, type) READS(int, name, LOOK, AT_FDCWD, (path_t path, type detail), (path, detail))
#define LOOKS_AT(name, type) READS(int, name, LOOK, at, (int at, path_t path, type detail, int flags), (at, path, detail, flags))
#define LISTS(name, kind) READS(int, name, kind, AT_FDCWD, (path_t path, void *a, void *b, void *c), (path, a, b, c))

LOOKS(stat, void *) LOOKS(stat64, void *) LOOKS(lstat, void *) LOOKS(lstat64, void *)
LOOKS(access, int) LOOKS(eaccess, int) LOOKS(euidaccess, int)
LOOKS_AT(fstatat, void *) LOOKS_AT(fstatat64, void *) LOOKS_AT(faccessat, int)
READS(int, statx, LOOK, at, (int at, path_t path, int flags, unsigned mask, void *found), (at, path, flags, mask, found))
READS(long, getxattr, LOOK, AT_FDCWD, (path_t path, path_t name, void *value, size_t size), (path, name, value, size))
READS(long, lgetxattr, LOOK, AT_FDCWD, (path_t path, path_t name, void *value, size_t size), (path, name, value, size))
LISTS(scandir, LIST) LISTS(scandir64, LIST)
READS(int, scandirat, LIST, at, (int at, path_t path, void *a, void *b, void *c), (at, path, a, b, c))

// Wheels that were built for an old C library call these, which dlsym does not find in a new one.
static int old_stat(int at, path_t path, void *found, int flags) {
    path = to_read(at, path);
    int result = RAW(SYS_newfstatat, at, path, found, flags);
    saw(LOOK, at, path, result);
    return result;
}
#define OLD_STAT(name, flags) \
    WRAP(int, name, int version __attribute__((unused)), path_t path, void *found) { return old_stat(AT_FDCWD, path, found, flags); }
#define OLD_STAT_AT(name) \
    WRAP(int, name, int version __attribute__((unused)), int at, path_t path, void *found, int flags) { return old_stat(at, path, found, flags); }
OLD_STAT(__xstat, 0) OLD_STAT(__xstat64, 0) OLD_STAT(__lxstat, AT_SYMLINK_NOFOLLOW) OLD_STAT(__lxstat64, AT_SYMLINK_NOFOLLOW)
OLD_STAT_AT(__fxstatat) OLD_STAT_AT(__fxstatat64)

#define RESOLVES(type, name, directory, parameters, arguments) \
    WRAP(type, name, UNPACK parameters) {                      \
        type result = REAL(name) arguments;                    \
        saw(RESOLVE, directory, path, (long)result);           \
        return result;                                         \
    }
RESOLVES(long, readlink, AT_FDCWD, (path_t path, char *to, size_t size), (path, to, size))
RESOLVES(long, __readlink_chk, AT_FDCWD, (path_t path, char *to, size_t size, size_t room), (path, to, size, room))
RESOLVES(long, readlinkat, at, (int at, path_t path, char *to, size_t size), (at, path, to, size))
RESOLVES(char *, realpath, AT_FDCWD, (path_t path, char *to), (path, to))
RESOLVES(char *, __realpath_chk, AT_FDCWD, (path_t path, char *to, size_t room), (path, to, room))
RESOLVES(char *, canonicalize_file_name, AT_FDCWD, (path_t path), (path))

WRAP(int, chdir, path_t path) {
    if (is_reporting() && path) report(LOOK, AT_FDCWD, path, state_of(AT_FDCWD, path), 0);
    return REAL(chdir)(path);
}

static struct state state_for_report(int directory, path_t path) {
    return is_reporting() && path ? state_of(directory, path) : NOTHING;
}

static struct state before_change(int directory, path_t path) {
    mark_change(directory, path);
    return state_for_report(directory, path);
}

// A change that fails has still looked.
static void changed(enum kind kind, int directory, path_t path, struct state before, long result, int number) {
    if (result >= 0 || errno != EFAULT) report(result < 0 ? LOOK : kind, directory, path, before, number);
}

#define CHANGES(name, kind, directory, parameters, arguments) AFFECTS(name, kind, true, directory, parameters, arguments)
#define TOUCHES(name, directory, parameters, arguments) AFFECTS(name, UPDATE, false, directory, parameters, arguments)
#define AFFECTS(name, kind, changes_content, directory, parameters, arguments) \
    WRAP(int, name, UNPACK parameters) {                      \
        struct state before = changes_content ? before_change(directory, path) : state_for_report(directory, path); \
        int result = REAL(name) arguments;                    \
        changed(kind, directory, path, before, result, 0);    \
        return result;                                        \
    }
#define TRUNCATES(name) CHANGES(name, UPDATE, AT_FDCWD, (path_t path, off_t size), (path, size))
#define REMOVES(name) CHANGES(name, REMOVE, AT_FDCWD, (path_t path), (path))

REMOVES(unlink) REMOVES(rmdir) REMOVES(remove)
CHANGES(unlinkat, REMOVE, at, (int at, path_t path, int flags), (at, path, flags))
TRUNCATES(truncate) TRUNCATES(truncate64)
TOUCHES(chmod, AT_FDCWD, (path_t path, mode_t mode), (path, mode))
TOUCHES(utime, AT_FDCWD, (path_t path, void *times), (path, times))
TOUCHES(utimes, AT_FDCWD, (path_t path, void *times), (path, times))
TOUCHES(fchmodat, at, (int at, path_t path, mode_t mode, int flags), (at, path, mode, flags))
TOUCHES(utimensat, at, (int at, path_t path, void *times, int flags), (at, path, times, flags))
TOUCHES(chown, AT_FDCWD, (path_t path, uid_t user, gid_t group), (path, user, group))
CHANGES(mkfifo, REPLACE, AT_FDCWD, (path_t path, mode_t mode), (path, mode))
CHANGES(symlink, REPLACE, AT_FDCWD, (path_t target, path_t path), (target, path))
CHANGES(symlinkat, REPLACE, at, (path_t target, int at, path_t path), (target, at, path))

// The source of a rename is gone; that of a link has been read.
#define PUTS(name, source_kind, from, to, parameters, arguments)                              \
    WRAP(int, name, UNPACK parameters) {                                                      \
        if (source_kind == MOVE) mark_change(from, source);                                   \
        struct state moved = state_for_report(from, source);                                  \
        struct state before = before_change(to, path);                                        \
        int result = REAL(name) arguments;                                                    \
        if (source_kind == MOVE && !result) mark_moved_folder(from, source);                  \
        if (source_kind == MOVE && !result) mark_moved_folder(to, path);                      \
        changed(source_kind, from, source, moved, result, 0);                                 \
        changed(REPLACE, to, path, before, result, moved.size == FOLDER);                     \
        return result;                                                                        \
    }
#define PUTS_AT(name, kind) \
    PUTS(name, kind, from, to, (int from, path_t source, int to, path_t path, int flags), (from, source, to, path, flags))
PUTS(rename, MOVE, AT_FDCWD, AT_FDCWD, (path_t source, path_t path), (source, path))
PUTS(renameat, MOVE, from, to, (int from, path_t source, int to, path_t path), (from, source, to, path))
PUTS(link, READ, AT_FDCWD, AT_FDCWD, (path_t source, path_t path), (source, path))
PUTS_AT(renameat2, MOVE) PUTS_AT(linkat, READ)

static int made_folder(int at, path_t path, mode_t mode, int result) {
    if (is_reporting() && !result) report(MAKE_FOLDER, at, path, NOTHING, mode == 0700);
    else saw(errno == EEXIST ? MAKE_FOLDER : LOOK, at, path, result);
    return result;
}
WRAP(int, mkdir, path_t path, mode_t mode) { return made_folder(AT_FDCWD, path, mode, REAL(mkdir)(path, mode)); }
WRAP(int, mkdirat, int at, path_t path, mode_t mode) { return made_folder(at, path, mode, REAL(mkdirat)(at, path, mode)); }

WRAP(char *, mkdtemp, char *path) {
    char *result = REAL(mkdtemp)(path);
    report(MAKE_FOLDER, AT_FDCWD, result, NOTHING, true);
    return result;
}

#define MAKES_TEMPORARY(name)                                  \
    WRAP(int, name, char *path, int detail, int flags) {       \
        int result = REAL(name)(path, detail, flags);          \
        if (result >= 0) report(CREATE, AT_FDCWD, path, NOTHING, true); \
        return result;                                         \
    }
MAKES_TEMPORARY(mkstemp) MAKES_TEMPORARY(mkstemp64) MAKES_TEMPORARY(mkostemp) MAKES_TEMPORARY(mkostemp64)
MAKES_TEMPORARY(mkstemps) MAKES_TEMPORARY(mkstemps64) MAKES_TEMPORARY(mkostemps) MAKES_TEMPORARY(mkostemps64)

// Opening.

struct opening {
    int directory, flags;
    path_t path;
    struct state before;
};

static bool writes(int flags) { return (flags & O_ACCMODE) != O_RDONLY || flags & (O_CREAT | O_TRUNC); }

// Fortran opens its input for writing too, and asks again for reading alone if that is refused.
extern void _gfortran_st_open(void) __attribute__((weak));

// False if the call is refused.
static bool begin_open(struct opening *own) {
    if (!writes(own->flags)) {
        // Through a folder's descriptor, the copies in it could be removed.
        if (!(own->flags & O_DIRECTORY)) own->path = to_read(own->directory, own->path);
        return true;
    }
    bool may_only_read = (own->flags & O_ACCMODE) == O_RDWR && !(own->flags & (O_TRUNC | O_EXCL));
    if (may_only_read && _gfortran_st_open && to_read(own->directory, own->path) != own->path) {
        errno = EACCES;
        return false;
    }
    own->before = before_change(own->directory, own->path);
    return true;
}

static int end_open(struct opening *own, int result) {
    int flags = own->flags;
    if (!is_reporting() || (flags & O_TMPFILE) == O_TMPFILE) return result;
    if (result < 0 || flags & O_PATH) {
        saw(LOOK, own->directory, own->path, result);
    } else if (!writes(flags)) {
        report(READ, own->directory, own->path, state_of(result, NULL), 0);
    } else if (flags & (O_TRUNC | O_EXCL)) {
        report(CREATE, own->directory, own->path, own->before, !!(flags & O_EXCL));
    } else {
        bool only_appends = flags & O_APPEND && (flags & O_ACCMODE) == O_WRONLY;
        // The server's answer to the open is fresher than what a stat had from NFS's memory.
        struct state before = own->before.size == ABSENT ? NOTHING : state_of(result, NULL);
        report(only_appends ? APPEND : UPDATE, own->directory, own->path, before, 0);
    }
    return result;
}

#define OPEN(directory, flags, call) \
    struct opening own = {directory, flags, path, NOTHING}; \
    return begin_open(&own) ? end_open(&own, call) : -1
#define WITH_MODE(flags)                                                                       \
    va_list more;                                                                              \
    va_start(more, flags);                                                                     \
    int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(more, int) : 0;    \
    va_end(more)
#define OPENS(name, checked)                                                                                        \
    WRAP(int, name, path_t path, int flags, ...) { WITH_MODE(flags); OPEN(AT_FDCWD, flags, REAL(name)(own.path, flags, mode)); } \
    WRAP(int, checked, path_t path, int flags) { OPEN(AT_FDCWD, flags, REAL(checked)(own.path, flags)); }
#define OPENS_AT(name, checked)                                                                                       \
    WRAP(int, name, int at, path_t path, int flags, ...) { WITH_MODE(flags); OPEN(at, flags, REAL(name)(at, own.path, flags, mode)); } \
    WRAP(int, checked, int at, path_t path, int flags) { OPEN(at, flags, REAL(checked)(at, own.path, flags)); }
#define CREATES(name) WRAP(int, name, path_t path, mode_t mode) { OPEN(AT_FDCWD, O_WRONLY | O_CREAT | O_TRUNC, REAL(name)(path, mode)); }

OPENS(open, __open_2) OPENS(open64, __open64_2) OPENS_AT(openat, __openat_2) OPENS_AT(openat64, __openat64_2)
CREATES(creat) CREATES(creat64)

static int flags_of(path_t mode) {
    size_t length = strcspn(mode, ",");
    int access = memchr(mode, '+', length) ? O_RDWR : mode[0] == 'r' ? O_RDONLY : O_WRONLY;
    return access | (mode[0] == 'w' ? O_CREAT | O_TRUNC : mode[0] == 'a' ? O_CREAT | O_APPEND : 0);
}

#define OPENS_STREAM(name, parameters, arguments)                        \
    WRAP(FILE *, name, UNPACK parameters) {                              \
        struct opening own = {AT_FDCWD, flags_of(mode), path, NOTHING};  \
        if (!begin_open(&own)) return NULL;                              \
        FILE *result = REAL(name) arguments;                             \
        end_open(&own, result ? fileno_unlocked(result) : -1);           \
        return result;                                                   \
    }
OPENS_STREAM(fopen, (path_t path, path_t mode), (own.path, mode))
OPENS_STREAM(fopen64, (path_t path, path_t mode), (own.path, mode))
OPENS_STREAM(freopen, (path_t path, path_t mode, FILE *stream), (own.path, mode, stream))
OPENS_STREAM(freopen64, (path_t path, path_t mode, FILE *stream), (own.path, mode, stream))

// A child opens these between posix_spawn and its program's start.
WRAP(int, posix_spawn_file_actions_addopen, void *actions, int descriptor, path_t path, int flags, mode_t mode) {
    if (!writes(flags)) path = to_read(AT_FDCWD, path);
    enum kind kind = !writes(flags) ? READ : flags & O_TRUNC ? CREATE : UPDATE;
    report(kind, AT_FDCWD, path, writes(flags) ? before_change(AT_FDCWD, path) : state_of(AT_FDCWD, path), 0);
    return REAL(posix_spawn_file_actions_addopen)(actions, descriptor, path, flags, mode);
}

#define IN_SHARED_MEMORY(name)                                   \
    char path[NAME_MAX + 16] = "/dev/shm/";                      \
    strncat(path, name + (name[0] == '/'), NAME_MAX)
WRAP(int, shm_open, path_t name, int flags, mode_t mode) {
    IN_SHARED_MEMORY(name);
    OPEN(AT_FDCWD, flags, REAL(shm_open)(name, flags, mode));
}

WRAP(int, shm_unlink, path_t name) {
    IN_SHARED_MEMORY(name);
    struct state before = before_change(AT_FDCWD, path);
    int result = REAL(shm_unlink)(name);
    changed(REMOVE, AT_FDCWD, path, before, result, 0);
    return result;
}

// Listing.

WRAP(DIR *, opendir, path_t path) {
    path = to_read(AT_FDCWD, path);
    DIR *result = REAL(opendir)(path);
    if (result) report(LIST, AT_FDCWD, path, is_reporting() ? state_of(dirfd(result), NULL) : NOTHING, 0);
    else saw(LOOK, AT_FDCWD, path, -1);
    begin_listing(result, path);
    return result;
}

WRAP(DIR *, fdopendir, int descriptor) {
    saw(LIST, descriptor, ".", 0);
    return REAL(fdopendir)(descriptor);
}

WRAP(long, getdents64, int descriptor, void *buffer, size_t size) {
    saw(LIST, descriptor, ".", 0);
    return REAL(getdents64)(descriptor, buffer, size);
}

WRAP(int, closedir, DIR *folder) {
    end_listing(folder);
    return REAL(closedir)(folder);
}

WRAP(struct dirent64 *, readdir, DIR *folder) { return next_entry(folder, REAL(readdir)); }
WRAP(struct dirent64 *, readdir64, DIR *folder) { return next_entry(folder, REAL(readdir64)); }

// The C library's own calls go past the wrappers, unless it is handed them.
static int glob_stat(path_t path, void *found) { return old_stat(AT_FDCWD, path, found, 0); }
static int glob_lstat(path_t path, void *found) { return old_stat(AT_FDCWD, path, found, AT_SYMLINK_NOFOLLOW); }
#define GLOBS(name)                                                                   \
    WRAP(int, name, path_t pattern, int flags, void *on_error, glob_t *found) {       \
        if (flags & GLOB_ALTDIRFUNC || !found) return REAL(name)(pattern, flags, on_error, found); \
        found->gl_opendir = (void *)wrapped_opendir;                                  \
        found->gl_readdir = (void *)wrapped_readdir;                                  \
        found->gl_closedir = (void *)wrapped_closedir;                                \
        found->gl_stat = (void *)glob_stat;                                           \
        found->gl_lstat = (void *)glob_lstat;                                         \
        int result = REAL(name)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);   \
        found->gl_flags &= ~GLOB_ALTDIRFUNC;                                          \
        return result;                                                                \
    }
GLOBS(glob) GLOBS(glob64)

#define CANNOT_BE_FOLLOWED(name)                       \
    WRAP(long, name, long a, long b, long c, long d) { \
        report_event(UNKNOWN, #name, 0);               \
        return REAL(name)(a, b, c, d);                 \
    }
CANNOT_BE_FOLLOWED(ftw) CANNOT_BE_FOLLOWED(ftw64) CANNOT_BE_FOLLOWED(nftw) CANNOT_BE_FOLLOWED(nftw64)
CANNOT_BE_FOLLOWED(fts_open) CANNOT_BE_FOLLOWED(fts64_open) CANNOT_BE_FOLLOWED(wordexp) CANNOT_BE_FOLLOWED(mq_open)
CANNOT_BE_FOLLOWED(msgget) CANNOT_BE_FOLLOWED(setxattr) CANNOT_BE_FOLLOWED(open_by_handle_at)

WRAP(int, shmget, key_t key, size_t size, int flags) {
    if (key != IPC_PRIVATE) report_event(UNKNOWN, "shared memory", 0);
    return REAL(shmget)(key, size, flags);
}

// Sockets.

static void reached(int descriptor, const struct sockaddr *address, socklen_t size, long result) {
    if (!address || size < sizeof address->sa_family || (result < 0 && errno == EFAULT)) return;
    if (address->sa_family == AF_NETLINK || address->sa_family == AF_UNSPEC) return;
    char name[sizeof(struct sockaddr_un)] = "";
    if (address->sa_family == AF_UNIX && size > sizeof address->sa_family && size <= sizeof name) {
        memcpy(name, ((const struct sockaddr_un *)address)->sun_path, size - sizeof address->sa_family);
        if (!name[0]) name[0] = '@';
    }
    report_connection(descriptor, name);
}

WRAP(int, connect, int descriptor, const struct sockaddr *address, socklen_t size) {
    int result = REAL(connect)(descriptor, address, size);
    reached(descriptor, address, size, result);
    return result;
}

WRAP(long, sendto, int descriptor, void *content, size_t length, int flags, const struct sockaddr *address, socklen_t size) {
    long result = REAL(sendto)(descriptor, content, length, flags, address, size);
    reached(descriptor, address, size, result);
    return result;
}

WRAP(long, sendmsg, int descriptor, const struct msghdr *message, int flags) {
    long result = REAL(sendmsg)(descriptor, message, flags);
    if (result >= 0) reached(descriptor, message->msg_name, message->msg_namelen, result);
    return result;
}

// Programs. Each start must be answered by a HELLO, or the program went unseen.

static path_t program_to_run(path_t path) {
    if (!path || !strchr(path, '/')) return path;
    path = to_read(AT_FDCWD, path);
    saw(LOOK, AT_FDCWD, path, 0);
    return path;
}

#define EXECUTE(words, call)                 \
    report_event(EXEC, words, 0);            \
    int result = call;                       \
    report_event(EXEC_FAILED, words, 0);     \
    return result
#define EXECUTES(name, parameters, arguments)    \
    WRAP(int, name, UNPACK parameters) {         \
        path = program_to_run(path);             \
        EXECUTE(path, REAL(name) arguments);     \
    }
EXECUTES(execve, (path_t path, words_t words, words_t variables), (path, words, variables))
EXECUTES(execvpe, (path_t path, words_t words, words_t variables), (path, words, variables))
EXECUTES(execv, (path_t path, words_t words), (path, words))
EXECUTES(execvp, (path_t path, words_t words), (path, words))
WRAP(int, fexecve, int descriptor, words_t words, words_t variables) { EXECUTE("", REAL(fexecve)(descriptor, words, variables)); }
WRAP(int, execveat, int at, path_t path, words_t words, words_t variables, int flags) {
    EXECUTE(path, REAL(execveat)(at, path, words, variables, flags));
}

#define EXECUTES_LIST(name, call, variables)                                    \
    WRAP(int, name, path_t path, char *first, ...) {                            \
        va_list more;                                                           \
        size_t count = 1;                                                       \
        va_start(more, first);                                                  \
        for (char *word = first; word; word = va_arg(more, char *)) count++;    \
        va_end(more);                                                           \
        char *words[count];                                                     \
        words[0] = first;                                                       \
        va_start(more, first);                                                  \
        for (size_t at = 1; at < count; at++) words[at] = va_arg(more, char *); \
        words_t given = variables;                                              \
        va_end(more);                                                           \
        return call(path, words, given);                                        \
    }
EXECUTES_LIST(execl, wrapped_execve, environ)
EXECUTES_LIST(execlp, wrapped_execvpe, environ)
EXECUTES_LIST(execle, wrapped_execve, va_arg(more, words_t))

#define SPAWNS(name)                                                                                          \
    WRAP(int, name, pid_t *pid, path_t path, void *actions, void *attributes, words_t words, words_t variables) { \
        pid_t child = 0;                                                                                      \
        path = program_to_run(path);                                                                          \
        report_event(SPAWNING, path, 0);                                                                      \
        int result = REAL(name)(&child, path, actions, attributes, words, variables);                         \
        if (pid && !result) *pid = child;                                                                     \
        report_event(SPAWNED, path, result ? 0 : child);                                                      \
        return result;                                                                                        \
    }
SPAWNS(posix_spawn) SPAWNS(posix_spawnp)

// These two do not tell their child's id.
WRAP(int, system, path_t line) {
    report_event(SPAWNING, "sh", checksum(line));
    return REAL(system)(line);
}

WRAP(FILE *, popen, path_t line, path_t mode) {
    report_event(SPAWNING, "sh", checksum(line));
    return REAL(popen)(line, mode);
}

// Calls by number, as Rust's and libuv's.

static void saw_by_number(long number, long first, long second, long third, long result) {
    switch (number) {
#ifdef SYS_statx
    case SYS_statx:
#endif
    case SYS_newfstatat:
    case SYS_faccessat: return saw(LOOK, first, (path_t)second, result);
    case SYS_getdents64: return saw(LIST, first, ".", 0);
    case SYS_openat:
        if (!writes(third)) return saw(READ, first, (path_t)second, result);
        return report_event(UNKNOWN, "a system call by number", 0);
#ifdef SYS_open
    case SYS_open:
        if (!writes(second)) return saw(READ, AT_FDCWD, (path_t)first, result);
        return report_event(UNKNOWN, "a system call by number", 0);
    case SYS_stat: case SYS_rename: case SYS_unlink: case SYS_mkdir: case SYS_fork:
#endif
#ifdef SYS_openat2
    case SYS_openat2:
#endif
#ifdef SYS_io_uring_setup
    case SYS_io_uring_setup:
#endif
    case SYS_renameat2: case SYS_unlinkat: case SYS_mkdirat: case SYS_linkat: case SYS_symlinkat:
    case SYS_connect: case SYS_execve: case SYS_execveat:
        if (result >= 0) report_event(UNKNOWN, "a system call by number", 0);
    }
}

WRAP(long, syscall, long number, long a, long b, long c, long d, long e, long f) {
    long result = raw(number, a, b, c, d, e, f);
    saw_by_number(number, a, b, c, result);
    return result;
}

long raw(long number, long a, long b, long c, long d, long e, long f) { return REAL(syscall)(number, a, b, c, d, e, f); }
