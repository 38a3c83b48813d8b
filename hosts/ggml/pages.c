#include "pages.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <gguf.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* A file's tensor is taken for ours if its name, type and size are, and so many bytes of each expert. Comparing all
     * would read the model from the disk a second time. */
    SAMPLE_BYTES = 256
};

struct model_file {
    model_file *next;
    int descriptor;
    struct stat as_loaded;
    struct gguf_context *index; /* these two are made when first needed */
    char *mapping;
};

typedef struct page_range {
    char *start;
    size_t bytes;
} page_range;

static size_t page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

/* The pages that the tensor shares with no other. */
static page_range own_pages(const ggml_tensor *tensor)
{
    const uintptr_t start = GGML_PAD((uintptr_t)tensor->data, page_bytes());
    const uintptr_t end = ((uintptr_t)tensor->data + ggml_nbytes(tensor)) / page_bytes() * page_bytes();
    return (page_range){(char *)start, end > start ? end - start : 0};
}

/* ---- The model's files ---- */

static bool is_listed(const model_file *files, const struct stat *status)
{
    for (; files; files = files->next) {
        if (files->as_loaded.st_dev == status->st_dev && files->as_loaded.st_ino == status->st_ino)
            return true;
    }
    return false;
}

model_file *model_files_open(void)
{
    model_file *files = NULL;
    DIR *folder = opendir("/proc/self/fd");
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        /* Closing a file would drop the process's locks on it, as on a database. So only models are opened. */
        char path[PATH_MAX] = "";
        struct stat status;
        if (readlinkat(dirfd(folder), entry->d_name, path, sizeof path - 1) < 0 ||
            fstatat(dirfd(folder), entry->d_name, &status, 0) != 0 || !S_ISREG(status.st_mode) ||
            is_listed(files, &status) || !(strcasestr(path, ".gguf") || strstr(path, "/blobs/")))
            continue;
        const int descriptor = openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC);
        char magic[sizeof GGUF_MAGIC] = "";
        const bool is_gguf =
            descriptor >= 0 && read(descriptor, magic, sizeof magic - 1) > 0 && strcmp(magic, GGUF_MAGIC) == 0;
        model_file *file = is_gguf ? malloc(sizeof *file) : NULL;
        if (file) {
            *file = (model_file){.next = files, .descriptor = descriptor, .as_loaded = status};
            files = file;
        } else if (descriptor >= 0) {
            close(descriptor);
        }
    }
    if (folder)
        closedir(folder);
    return files;
}

void model_files_close(model_file *files)
{
    while (files) {
        model_file *file = files;
        files = file->next;
        if (file->mapping)
            munmap(file->mapping, (size_t)file->as_loaded.st_size);
        gguf_free(file->index);
        close(file->descriptor);
        free(file);
    }
}

static bool map_file(model_file *file)
{
    struct stat now;
    if (fstat(file->descriptor, &now) != 0 || now.st_size != file->as_loaded.st_size ||
        now.st_mtim.tv_sec != file->as_loaded.st_mtim.tv_sec || now.st_mtim.tv_nsec != file->as_loaded.st_mtim.tv_nsec)
        return false;
    if (!file->index) {
        char path[32];
        (void)snprintf(path, sizeof path, "/proc/self/fd/%d", file->descriptor);
        file->index = gguf_init_from_file(path, (struct gguf_init_params){.no_alloc = true});
    }
    if (file->index && !file->mapping) {
        /* Private and writable, like the memory that it stands for. */
        void *mapping =
            mmap(NULL, (size_t)now.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file->descriptor, 0);
        file->mapping = mapping == MAP_FAILED ? NULL : mapping;
    }
    return file->mapping != NULL;
}

/* Where the file has the tensor, or NULL. */
static char *find_in_file(model_file *file, const ggml_tensor *tensor)
{
    const int64_t id = map_file(file) ? gguf_find_tensor(file->index, tensor->name) : -1;
    if (id < 0 || gguf_get_tensor_type(file->index, id) != tensor->type ||
        gguf_get_tensor_size(file->index, id) != ggml_nbytes(tensor))
        return NULL;
    const size_t offset = gguf_get_data_offset(file->index) + gguf_get_tensor_offset(file->index, id);
    if (offset + ggml_nbytes(tensor) > (size_t)file->as_loaded.st_size)
        return NULL;
    const size_t bytes = MIN(SAMPLE_BYTES, tensor->nb[2]);
    for (size_t at = 0; at < ggml_nbytes(tensor); at += tensor->nb[2]) {
        char sample[SAMPLE_BYTES];
        if (pread(file->descriptor, sample, bytes, (off_t)(offset + at)) != (ssize_t)bytes ||
            memcmp(sample, (const char *)tensor->data + at, bytes) != 0)
            return NULL;
    }
    return file->mapping + offset;
}

bool pages_move_to_file(model_file *files, ggml_tensor *tensor)
{
    char *place = NULL;
    for (; files; files = files->next) {
        char *found = find_in_file(files, tensor);
        if (found && place)
            return false; /* the samples cannot tell which of them it came from */
        place = found ? found : place;
    }
    if (!place)
        return false;
    const page_range old = own_pages(tensor);
    tensor->data = place;
    (void)madvise(old.start, old.bytes, MADV_DONTNEED);
    return true;
}

/* ---- Pages ---- */

/* Locking splits a mapping, so the range may span several lines. */
static bool is_shared_mapping(page_range range)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char *line = NULL;
    size_t capacity = 0;
    uintptr_t next = (uintptr_t)range.start;
    while (maps && getline(&line, &capacity, maps) > 0) {
        char *rest; /* "START-END rwxs ..." */
        const uintptr_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);
        if (start <= next && next < end && rest[sizeof "rwx"] == 's')
            next = end;
    }
    free(line);
    if (maps)
        (void)fclose(maps);
    return next >= (uintptr_t)range.start + range.bytes;
}

static bool drop_range(page_range range)
{
    /* They stay in the page cache for the next start, and are the first that the kernel takes when it needs room. */
    (void)madvise(range.start, range.bytes, MADV_COLD);
    return madvise(range.start, range.bytes, MADV_DONTNEED) == 0;
}

bool pages_drop(const ggml_tensor *tensor)
{
    const page_range range = own_pages(tensor);
    return is_shared_mapping(range) && drop_range(range);
}

void pages_drop_again(const ggml_tensor *tensor)
{
    (void)drop_range(own_pages(tensor));
}

bool pages_are_locked(const ggml_tensor *tensor)
{
    /* On Linux this msync does nothing but refuse locked pages. */
    const page_range range = own_pages(tensor);
    return msync(range.start, range.bytes, MS_ASYNC | MS_INVALIDATE) != 0 && errno == EBUSY;
}

void pages_unlock(const ggml_tensor *tensor)
{
    const page_range range = own_pages(tensor);
    (void)munlock(range.start, range.bytes);
}

/* The page before the memory holds the size of the whole. */
void *pages_allocate_locked(void *context, uint64_t bytes)
{
    (void)context;
    const size_t whole = page_bytes() + bytes;
    size_t *start = mmap(NULL, whole, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    (void)madvise(start, whole, MADV_HUGEPAGE);
    if (mlock(start, whole) != 0)
        LOG_WARNING("cannot lock %zu bytes of experts in memory: %s\n", whole, strerror(errno));
    *start = whole;
    return (char *)start + page_bytes();
}

void pages_free_locked(void *context, void *memory)
{
    (void)context;
    size_t *start = (size_t *)((char *)memory - page_bytes());
    munmap(start, *start);
}

/* The number after the first line's start that matches, or UINT64_MAX. */
static uint64_t read_number(const char *path, const char *start)
{
    FILE *file = fopen(path, "re");
    uint64_t number = 0; /* also what a limit of "max" gives */
    for (char line[128]; file && !number && fgets(line, sizeof line, file);)
        number = strncmp(line, start, strlen(start)) == 0 ? strtoull(line + strlen(start), NULL, 10) : 0;
    if (file)
        (void)fclose(file);
    return number ? number : UINT64_MAX;
}

/* The least limit of a group and those above it. It shortens `group`. */
static uint64_t group_limit(const char *root, char *group, const char *name)
{
    uint64_t least = UINT64_MAX;
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        char path[2 * PATH_MAX];
        *end = '\0';
        (void)snprintf(path, sizeof path, "%s%s/%s", root, group, name);
        const uint64_t limit = read_number(path, "");
        least = MIN(least, limit);
    }
    return least;
}

uint64_t pages_memory_bytes(void)
{
    const uint64_t kibibytes = read_number("/proc/meminfo", "MemAvailable:");
    uint64_t least = kibibytes == UINT64_MAX ? (uint64_t)sysconf(_SC_PHYS_PAGES) * page_bytes() : kibibytes << 10;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    for (char line[PATH_MAX]; groups && fgets(line, sizeof line, groups);) {
        char *version1 = strstr(line, ":memory:");
        uint64_t limit = UINT64_MAX;
        if (version1)
            limit = group_limit("/sys/fs/cgroup/memory", version1 + strlen(":memory:"), "memory.limit_in_bytes");
        else if (strncmp(line, "0::", strlen("0::")) == 0)
            limit = group_limit("/sys/fs/cgroup", line + strlen("0::"), "memory.max");
        least = MIN(least, limit);
    }
    if (groups)
        (void)fclose(groups);
    return least;
}
