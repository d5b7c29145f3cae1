// Gives compiled code the booked copy of a frozen file that a person has changed.
// The table, which freezing/booked_table.py writes as an attempt starts, holds the view's verdicts of that moment.
#include "observer.h"

#include <time.h>

#define TABLE_VARIABLE "OARNIGHT_BOOKED"
#define FOLDER_MARK "folder"
enum { MOST_LISTINGS = 64 };
// READS_COPY: while it is as it was then. IS_PROMISED: also after a later change that the run did not make.
enum { READS_COPY = 1, IS_PROMISED = 2, IS_ADDED = 4, IS_FOLDER = 8 };

// Texts are offsets into the table. Entries are in the order of their last parts.
struct entry {
    uint32_t folder, last, copy, mark;
    // The position of its folder's entry, or 0.
    uint32_t parent, flags;
    int64_t size, changed;
};

struct table {
    // The first entries, before the ordered ones, repeat those that a person had changed.
    uint32_t changed_count, count;
    struct entry entries[];
};

struct listing {
    DIR *_Atomic folder;
    uint32_t position;
    char path[PATH_MAX];
    struct dirent64 removed;
};

static const struct table *table;
static struct listing listings[MOST_LISTINGS];

static const char *text(uint32_t offset) { return (const char *)table + offset; }

PUBLIC void observer_open_booked_table(void) {
    const char *path = getenv(TABLE_VARIABLE);
    int descriptor = path ? RAW(SYS_openat, AT_FDCWD, path, O_RDONLY) : -1;
    if (descriptor < 0) return;
    int64_t size = state_of(descriptor, NULL).size;
    void *mapped = size > 0 ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : MAP_FAILED;
    if (mapped != MAP_FAILED) table = mapped;
    RAW(SYS_close, descriptor);
}

static bool is_same_file(int directory, const char *path, const char *other) {
    struct stat one, two;
    return !RAW(SYS_newfstatat, directory, path, &one) && !RAW(SYS_newfstatat, AT_FDCWD, other, &two) &&
           one.st_dev == two.st_dev && one.st_ino == two.st_ino;
}

// Drops "." and doubled or final slashes.
static void tidy(char *path) {
    char *end = path;
    for (const char *next = path; *next; next++) {
        bool is_dot = next[0] == '/' && next[1] == '.' && (next[2] == '/' || !next[2]);
        if (is_dot) next++;
        else if (*next != '/' || (next[1] && next[1] != '/')) *end++ = *next;
    }
    *end = '\0';
}

static const struct entry *find_in(const char *folder, const char *last) {
    const struct entry *low = table->entries + table->changed_count, *end = table->entries + table->count;
    for (const struct entry *high = end; low < high;) {
        const struct entry *middle = low + (high - low) / 2;
        if (strcmp(text(middle->last), last) < 0) low = middle + 1;
        else high = middle;
    }
    const struct entry *first = low;
    for (; low < end && !strcmp(text(low->last), last); low++)
        if (!strcmp(text(low->folder), folder)) return low;
    for (; first < low; first++)
        if (is_same_file(AT_FDCWD, folder, text(first->folder))) return first;
    return NULL;
}

static const struct entry *find(int directory, const char *path) {
    char whole[PATH_MAX];
    if (!table || is_quiet || !path || !path[0] || !absolute(directory, path, whole)) return NULL;
    tidy(whole);
    char *slash = strrchr(whole, '/');
    if (!slash) return NULL;
    *slash = '\0';
    return find_in(whole, slash + 1);
}

// A link of any name may lead to it.
static const struct entry *find_by_state(struct state now) {
    for (uint32_t position = 0; now.size >= 0 && position < table->changed_count; position++)
        if (table->entries[position].changed == now.changed && table->entries[position].size == now.size)
            return table->entries + position;
    return NULL;
}

static void write_number(int64_t number, char *buffer) {
    for (int64_t rest = number; rest; rest /= 10) buffer++;
    for (*buffer = '\0'; number; number /= 10) *--buffer = '0' + number % 10;
}

// A mark holds the date that the file had, or another word if that proves nothing.
static bool was_changed_by_the_run(const struct entry *entry, struct state now) {
    char mark[32] = "", date[32];
    write_number(now.changed, date);
    if (RAW(SYS_readlinkat, AT_FDCWD, text(entry->mark), mark, sizeof mark - 1) > 0 && strcmp(mark, date)) return true;
    while (entry->parent) {
        entry = table->entries + entry->parent;
        memset(mark, 0, sizeof mark);
        RAW(SYS_readlinkat, AT_FDCWD, text(entry->mark), mark, sizeof mark - 1);
        if (!strcmp(mark, FOLDER_MARK)) return true;
    }
    return false;
}

static bool reads_copy(const struct entry *entry, struct state now) {
    bool is_as_it_was = now.size == entry->size && now.changed == entry->changed;
    if (now.size == FOLDER) return false;
    if (is_as_it_was && now.size != ABSENT) return entry->flags & READS_COPY;
    return entry->flags & (is_as_it_was ? READS_COPY : IS_PROMISED) && !was_changed_by_the_run(entry, now);
}

static bool has_name(const struct entry *entry, int directory, const char *path) {
    int folder = RAW(SYS_openat, AT_FDCWD, text(entry->folder), O_PATH | O_CLOEXEC);
    struct stat one, two;
    bool is_same = !RAW(SYS_newfstatat, folder, text(entry->last), &one) && !RAW(SYS_newfstatat, directory, path, &two) &&
                   one.st_dev == two.st_dev && one.st_ino == two.st_ino;
    RAW(SYS_close, folder);
    return is_same;
}

const char *to_read(int directory, const char *path) {
    if (!table || is_quiet || !path) return path;
    int saved = errno;
    const struct entry *entry = find(directory, path);
    if (entry || table->changed_count) {
        struct state now = state_of(directory, path);
        if (!entry && (entry = find_by_state(now)) && !has_name(entry, directory, path)) entry = NULL;
        if (entry && reads_copy(entry, now)) path = text(entry->copy);
    }
    errno = saved;
    return path;
}

void mark_change(int directory, const char *path) {
    int saved = errno;
    const struct entry *entry = find(directory, path);
    if (entry && !(entry->flags & IS_FOLDER)) {
        struct state now = state_of(directory, path);
        char content[32] = "young";
        if (now.size >= 0 && now.changed / 1000000000 < time(NULL) - 2) write_number(now.changed, content);
        RAW(SYS_symlinkat, content, AT_FDCWD, text(entry->mark));
    }
    errno = saved;
}

void mark_moved_folder(int directory, const char *path) {
    int saved = errno;
    const struct entry *entry = find(directory, path);
    if (entry && entry->flags & IS_FOLDER) RAW(SYS_symlinkat, FOLDER_MARK, AT_FDCWD, text(entry->mark));
    errno = saved;
}

void begin_listing(DIR *folder, const char *path) {
    for (int slot = 0; table && table->changed_count && folder && !is_quiet && slot < MOST_LISTINGS; slot++) {
        struct listing *listing = listings + slot;
        if (atomic_compare_exchange_strong(&listing->folder, &(DIR *){NULL}, folder)) {
            listing->position = 0;
            if (absolute(AT_FDCWD, path, listing->path)) tidy(listing->path);
            else listing->folder = NULL;
            return;
        }
    }
}

static struct listing *listing_of(DIR *folder) {
    for (int slot = 0; table && table->changed_count && slot < MOST_LISTINGS; slot++)
        if (listings[slot].folder == folder) return listings + slot;
    return NULL;
}

void end_listing(DIR *folder) {
    struct listing *listing = listing_of(folder);
    if (listing) listing->folder = NULL;
}

static struct dirent64 *next_removed(struct listing *listing, DIR *folder) {
    while (listing->position < table->changed_count) {
        const struct entry *entry = table->entries + listing->position++;
        const char *last = text(entry->last);
        if (entry->size != ABSENT || strlen(last) >= sizeof listing->removed.d_name) continue;
        if (!is_same_file(AT_FDCWD, listing->path, text(entry->folder))) continue;
        struct state now = state_of(dirfd(folder), last);
        if (now.size != ABSENT || !reads_copy(entry, now)) continue;
        listing->removed = (struct dirent64){.d_ino = 1, .d_reclen = sizeof listing->removed};
        listing->removed.d_type = entry->flags & IS_FOLDER ? DT_DIR : DT_REG;
        strcpy(listing->removed.d_name, last);
        return &listing->removed;
    }
    return NULL;
}

static bool is_hidden(struct listing *listing, DIR *folder, const char *last) {
    const struct entry *entry = find_in(listing->path, last);
    if (!entry || !(entry->flags & IS_ADDED)) return false;
    struct state now = state_of(dirfd(folder), last);
    return now.size == FOLDER ? entry->size == FOLDER : reads_copy(entry, now);
}

struct dirent64 *next_entry(DIR *folder, struct dirent64 *(*read)(DIR *)) {
    struct listing *listing = listing_of(folder);
    struct dirent64 *found = read(folder);
    if (!listing) return found;
    int saved = errno;
    while (found && is_hidden(listing, folder, found->d_name)) found = read(folder);
    if (!found) found = next_removed(listing, folder);
    errno = saved;
    return found;
}
