// Uses the wrapped calls from threads, forks and signal handlers, with no descriptor to spare, and checks each answer.
// It reads its own ring, as Python would, and prints how many records it got and how many were lost.
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, ROUNDS = 5000, LOOK = 2, PATH_AT = 56 };
static void *ring;
static pid_t first_process;
static long (*take)(void *, unsigned char *, long);
static _Atomic long made, running = THREADS;

static void look(void) {
    errno = 0;
    assert(access("/absent/counted", F_OK) == -1 && errno == ENOENT);
    made++;
}

static void on_alarm(int number) {
    int saved = errno;
    (void)number;
    // The thread sanitizer holds signals back, and may hand one to a fork.
    if (getpid() == first_process) look();
    errno = saved;
}

static void *work(void *name) {
    for (int round = 0; round < ROUNDS; round++) {
        look();
        errno = EDOM;
        int descriptor = open(name, O_RDWR | O_CREAT, 0600);
        assert(descriptor >= 0 && errno == EDOM && !close(descriptor));
    }
    running--;
    return NULL;
}

static long count_records(void) {
    static unsigned char buffer[1 << 18];
    long count = 0, size;
    while ((size = take(ring, buffer, sizeof buffer)) > 0) {
        for (uint32_t at = 0, length; at < size; at += length) {
            memcpy(&length, buffer + at, sizeof length);
            count += buffer[at + 4] == LOOK && !memcmp(buffer + at + PATH_AT, "/absent/counted", 15);
        }
    }
    assert(size == 0);
    return count;
}

static void in_a_fork(void) {
    int status;
    pid_t child = fork();
    if (!child) {
        look();
        // Under ThreadSanitizer, _exit would count the parent's finished threads as leaked.
        syscall(SYS_exit_group, 7);
    }
    made++;
    while (waitpid(child, &status, 0) < 0) assert(errno == EINTR);
    assert(WEXITSTATUS(status) == 7);
}

static void with_odd_arguments(void) {
    static char long_path[3 * 4096];
    struct stat found;
    glob_t matches;
    memset(long_path, 'x', sizeof long_path - 1);
    assert(stat(long_path, &found) == -1 && errno == ENAMETOOLONG);
    assert(stat("", &found) == -1 && errno == ENOENT);
    assert(openat(12345, "a", O_RDONLY) == -1 && errno == EBADF);
    assert(!opendir("absent") && errno == ENOENT);
    assert(!glob("[ab]", 0, NULL, &matches) && matches.gl_pathc == 2 && !(matches.gl_flags & GLOB_ALTDIRFUNC));
    globfree(&matches);
    assert(execl("/absent", "absent", "word", NULL) == -1 && errno == ENOENT);
    assert(posix_spawn(NULL, "/absent", NULL, NULL, (char *[]){"absent", NULL}, environ) == ENOENT);
}

static void with_no_descriptors(void) {
    struct rlimit limit;
    for (int descriptor = 3; descriptor < 1024; descriptor++) close(descriptor);
    assert(open("a", O_RDONLY) == 3 && !close(3));
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max});
    look();
    assert(open("a", O_RDONLY) == -1 && errno == EMFILE);
    setrlimit(RLIMIT_NOFILE, &limit);
}

int main(void) {
    int descriptor;
    first_process = getpid();
    void *(*open_ring)(const char *, int *) = dlsym(RTLD_DEFAULT, "observer_open_ring");
    uint64_t (*lost)(void *) = dlsym(RTLD_DEFAULT, "observer_lost");
    take = dlsym(RTLD_DEFAULT, "observer_take");
    assert((ring = open_ring("stress", &descriptor)));

    pthread_t threads[THREADS];
    char *names[THREADS] = {"a", "b", "c", "d"};
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    for (int thread = 0; thread < THREADS; thread++) pthread_create(threads + thread, NULL, work, names[thread]);
    long seen = 0;
    do {
        seen += count_records();
        in_a_fork();
    } while (running);
    for (int thread = 0; thread < THREADS; thread++) pthread_join(threads[thread], NULL);
    signal(SIGALRM, SIG_IGN);

    with_odd_arguments();
    with_no_descriptors();
    // More than the ring holds, so that it goes round.
    for (int round = 0; round < 500000; round++) {
        look();
        if (round % 10000 == 0) seen += count_records();
    }
    seen += count_records();
    printf("%ld missing, %lu lost\n", made - seen, lost(ring));
}
