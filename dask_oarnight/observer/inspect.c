// Reads a file on which the process may hold a lock, as SQLite does.
// Closing any descriptor of a file drops the locks of all threads that share the table, so this thread has its own.
#include "observer.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

struct inspection {
    const char *path;
    char *content;
    long room, size;
};

static void *inspect(void *argument) {
    struct inspection *own = argument;
    int descriptor = unshare(CLONE_FILES) ? -1 : RAW(SYS_openat, AT_FDCWD, own->path, O_RDONLY | O_NONBLOCK);
    if (descriptor < 0) return NULL;
    long got = 1;
    for (own->size = 0; own->size < own->room && got > 0; own->size += got > 0 ? got : 0)
        got = read(descriptor, own->content + own->size, own->room - own->size);
    RAW(SYS_close, descriptor);
    return NULL;
}

// Gives its first bytes. Returns their number, or -1.
PUBLIC long observer_inspect(const char *path, char *content, long room) {
    struct inspection own = {path, content, room, -1};
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = !pthread_create(&thread, NULL, inspect, &own);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (has_started) pthread_join(thread, NULL);
    return own.size;
}
