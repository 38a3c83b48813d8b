#include "runtime/library.h"

#include "base/error.h"
#include "base/fork_gate.h"
#include "base/numeric.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#define OPEN_MODE (RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE)

/* ---- Half a copy ----
 *
 * dlopen checks neither a library's length nor its contents. A copy that is cut short raises SIGBUS. One that was given
 * its full length first, and so ends in zeros, makes the dynamic linker follow null pointers. */

static int read_at(int file, void *to, size_t bytes, uint64_t offset)
{
    return offset <= INT64_MAX && pread(file, to, bytes, (off_t)offset) == (ssize_t)bytes;
}

/* Where the zeros at the end of a file start. */
static uint64_t end_of_contents(int file, uint64_t size)
{
    unsigned char piece[4096];
    while (size) {
        size_t count = MOE_MIN(size, sizeof piece);
        if (!read_at(file, piece, count, size - count))
            return 0;
        for (; count; count--, size--) {
            if (piece[count - 1])
                return size;
        }
    }
    return 0;
}

static int dynamic_table_has(int file, const ElfW(Phdr) * dynamic, uint64_t address)
{
    ElfW(Dyn) entry;
    for (uint64_t at = 0; at < dynamic->p_filesz && read_at(file, &entry, sizeof entry, dynamic->p_offset + at);
         at += sizeof entry) {
        if (entry.d_un.d_ptr == address)
            return 1;
    }
    return 0;
}

/* For a section that is loaded. A whole table of strings ends in one zero. A whole dynamic table may end in many, but
 * points to the tables of symbols and their versions, which are among its last entries. */
static int is_unfinished(int file, const ElfW(Shdr) * section, const ElfW(Phdr) * dynamic, uint64_t end)
{
    const uint32_t type = section->sh_type;
    if (type == SHT_STRTAB)
        return section->sh_offset + section->sh_size - 1 > end;
    if (type != SHT_DYNSYM && type != SHT_GNU_HASH && type != SHT_GNU_versym && type != SHT_GNU_verneed)
        return 0;
    return section->sh_offset >= end ||
           (dynamic->p_offset + dynamic->p_filesz > end && !dynamic_table_has(file, dynamic, section->sh_addr));
}

/* Linkers write the table of sections last. But patchelf, which repairs wheels, moves other tables behind it. */
static int sections_end_in_zeros(int file, const ElfW(Ehdr) * header, const ElfW(Phdr) * dynamic, uint64_t end)
{
    for (uint64_t i = 1; header->e_shentsize == sizeof(ElfW(Shdr)) && i < header->e_shnum; i++) {
        ElfW(Shdr) section;
        const uint64_t offset = header->e_shoff + i * sizeof section;
        if (offset >= end || !read_at(file, &section, sizeof section, offset) ||
            (section.sh_flags & SHF_ALLOC && is_unfinished(file, &section, dynamic, end)))
            return 1;
    }
    return 0;
}

/* NULL if it cannot be read. A zero follows it. */
static void *read_section(int file, const ElfW(Shdr) * section, uint64_t size)
{
    void *contents = section->sh_size <= size ? calloc(1, section->sh_size + 1) : NULL;
    if (contents && read_at(file, contents, section->sh_size, section->sh_offset))
        return contents;
    free(contents);
    return NULL;
}

/* Another library is best not loaded: its constructors would run, and a copy over it could then crash the host. False
 * if the file has no table of sections to tell by. */
static int lacks_entry_point(int file, const ElfW(Ehdr) * header, uint64_t size)
{
    ElfW(Shdr) table = {0}, strings;
    for (uint64_t i = 1; i < header->e_shnum && table.sh_type != SHT_DYNSYM; i++) {
        if (!read_at(file, &table, sizeof table, header->e_shoff + i * sizeof table))
            return 0;
    }
    if (table.sh_type != SHT_DYNSYM ||
        !read_at(file, &strings, sizeof strings, header->e_shoff + table.sh_link * sizeof strings))
        return 0;
    ElfW(Sym) *symbols = read_section(file, &table, size);
    char *names = read_section(file, &strings, size);
    int lacks = symbols && names;
    for (size_t i = 0; lacks && i < table.sh_size / sizeof *symbols; i++)
        lacks = symbols[i].st_shndx == SHN_UNDEF || symbols[i].st_name >= strings.sh_size ||
                strcmp(names + symbols[i].st_name, MOE_ENTRY_POINT) != 0;
    free(symbols);
    free(names);
    return lacks;
}

/* NULL if the file is a whole plugin, or if dlopen has its own words for what is wrong. */
static const char *find_flaw(int file, uint64_t size)
{
    static const char truncated[] = "the file is truncated";
    static const char unfinished[] = "the file ends in zeros, as an unfinished copy does";
    ElfW(Ehdr) header;
    if (!read_at(file, &header, sizeof header, 0) || memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
        header.e_phentsize != sizeof(ElfW(Phdr)) || header.e_phoff > size)
        return NULL;
    ElfW(Phdr) dynamic = {0};
    for (uint64_t i = 0; i < header.e_phnum; i++) {
        ElfW(Phdr) segment;
        if (!read_at(file, &segment, sizeof segment, header.e_phoff + i * sizeof segment) ||
            (segment.p_type == PT_LOAD && (segment.p_offset > size || segment.p_filesz > size - segment.p_offset)))
            return truncated;
        if (segment.p_type == PT_DYNAMIC)
            dynamic = segment;
    }
    if (header.e_shnum && header.e_shoff + (uint64_t)header.e_shnum * header.e_shentsize > size)
        return truncated;
    const uint64_t end = end_of_contents(file, size);
    if (dynamic.p_offset >= end || sections_end_in_zeros(file, &header, &dynamic, end))
        return unfinished;
    return lacks_entry_point(file, &header, size) ? MOE_NO_ENTRY_POINT : NULL;
}

/* ---- A later copy ----
 *
 * `cp` truncates its target, which takes away every page that is mapped from it, even those that the process has
 * written to. So a library's pages are exchanged for anonymous ones with the same contents. It keeps its path that way,
 * which $ORIGIN, dladdr, debuggers and profilers go by, and which one that was loaded from a copy would lose. */

/* Not memcpy, in which a sanitizer would see the gaps that it keeps between a library's globals. */
__attribute__((no_sanitize("address", "thread"))) static void copy_words(uint64_t *to, const volatile uint64_t *from,
                                                                         size_t count)
{
    for (size_t i = 0; i < count; i++)
        to[i] = from[i];
}

/* The pages stay as they are where a security policy forbids executable memory that no file backs. */
static void detach_pages(char *start, size_t bytes, int protection)
{
    void *copy = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (copy == MAP_FAILED)
        return;
    copy_words(copy, (const uint64_t *)start, bytes / sizeof(uint64_t));
    if (mprotect(copy, bytes, protection) != 0 ||
        mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED)
        munmap(copy, bytes);
}

static int detach_segments(struct dl_phdr_info *library, size_t size, void *wanted)
{
    (void)size;
    const struct link_map *map = wanted;
    if (library->dlpi_name != map->l_name)
        return 0;
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    /* The segments to load come before the part that is made read-only after relocation. */
    for (const ElfW(Phdr) *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum;
         segment++) {
        const uintptr_t address = library->dlpi_addr + segment->p_vaddr, first = address / page * page;
        char *start = (char *)first; /* NOLINT(performance-no-int-to-ptr) */
        if (segment->p_type == PT_LOAD && segment->p_filesz && segment->p_flags & PF_R)
            detach_pages(start, moe_round_up(address + segment->p_filesz, page) - first,
                         PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) |
                             (segment->p_flags & PF_X ? PROT_EXEC : 0));
        else if (segment->p_type == PT_GNU_RELRO)
            (void)mprotect(start, (address + segment->p_memsz) / page * page - first, PROT_READ);
    }
    return 1;
}

static void detach(void *handle, int file)
{
    /* The dynamic linker knows a library by its inode too. This mapping, which is never read, keeps that number from
     * going to another file, which would then be taken for this one. */
    struct link_map *map = NULL;
    if (dlinfo(handle, RTLD_DI_LINKMAP, (void *)&map) == 0 &&
        mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, file, 0) != MAP_FAILED)
        dl_iterate_phdr(detach_segments, map);
}

static int has_started_since(const struct dirent *thread, struct dirent *const *before, int count)
{
    while (count && strcmp(before[count - 1]->d_name, thread->d_name) != 0)
        count--;
    return !count;
}

static int list_threads(struct dirent ***threads)
{
    *threads = NULL;
    return scandir("/proc/self/task", threads, NULL, NULL);
}

static void free_threads(struct dirent **threads, int count)
{
    for (int i = 0; i < count; i++)
        free(threads[i]);
    free((void *)threads);
}

/* Their number would not tell, as another may have ended. True also if it is not known. */
static int has_new_threads(struct dirent *const *before, int count)
{
    struct dirent **now;
    const int count_now = list_threads(&now);
    int found = count < 0 || count_now < 0;
    for (int i = 0; !found && i < count_now; i++)
        found = has_started_since(now[i], before, count);
    free_threads(now, count_now);
    return found;
}

/* ---- Opening ---- */

static void *fail_with_errno(const char *path, moe_error *reason)
{
    char text[128];
    moe_set_message(reason, "%s: %s", path, strerror_r(errno, text, sizeof text));
    return NULL;
}

/* `name` is what dlopen is given, and `path` what people know the file by. */
static void *open_named(const char *name, const char *path, moe_error *reason)
{
    void *handle = dlopen(name, OPEN_MODE);
    if (handle)
        return handle;
    const char *cause = dlerror(); /* NOLINT(concurrency-mt-unsafe): its state is per thread */
    const int names_file = cause && strncmp(cause, name, strlen(name)) == 0;
    moe_set_message(reason, "%s does not load%s%s", path, names_file ? "" : ": ",
                    names_file ? cause + strlen(name) : cause);
    return NULL;
}

/* What a constructor's thread wrote between the copying of a page and its exchange would be lost. So such a library
 * stays on its file, all of it: its code would be of no use after a copy had taken its data. */
static void *open_and_detach(int file, const char *path, moe_error *reason)
{
    struct dirent **threads;
    const int count = list_threads(&threads);
    void *handle = open_named(path, path, reason);
    if (handle && dlsym(handle, MOE_ENTRY_POINT) && !has_new_threads(threads, count))
        detach(handle, file);
    free_threads(threads, count);
    return handle;
}

/* For a file that has changed since it was loaded, of which dlopen would give the old contents. The copy stays open, so
 * that no other gets its name. That has the process's number, since "self" would be another process to a debugger. */
static void *open_copy(int file, off_t size, const char *path, moe_error *reason)
{
    char folder[PATH_MAX], name[PATH_MAX + 16];
    const int copy = memfd_create("moe-plugin", MFD_CLOEXEC);
    if (copy < 0)
        return fail_with_errno(path, reason);
    void *handle = NULL;
    if (sendfile(copy, file, &(off_t){0}, (size_t)size) < 0 || !realpath("/proc/self/fd", folder)) {
        fail_with_errno(path, reason);
    } else {
        (void)snprintf(name, sizeof name, "%s/%d", folder, copy);
        handle = open_named(name, path, reason);
    }
    if (!handle)
        close(copy);
    return handle;
}

/* A file as it was when it was loaded. */
typedef struct loaded {
    struct loaded *next;
    struct stat file;
    void *handle;
} loaded;

static loaded *all_loaded;
static moe_gated_lock loaded_lock;

static int is_unchanged(const struct stat *then, const struct stat *now)
{
    return then->st_dev == now->st_dev && then->st_ino == now->st_ino && then->st_size == now->st_size &&
           then->st_ctim.tv_sec == now->st_ctim.tv_sec && then->st_ctim.tv_nsec == now->st_ctim.tv_nsec;
}

static void *open_file(int file, const struct stat *status, const char *path, moe_error *reason)
{
    for (const loaded *each = all_loaded; each; each = each->next) {
        if (is_unchanged(&each->file, status))
            return each->handle;
    }
    const char *flaw =
        S_ISREG(status->st_mode) ? find_flaw(file, (uint64_t)status->st_size) : "it is not a regular file";
    if (flaw) {
        moe_set_message(reason, "%s is not a plugin: %s", path, flaw);
        return NULL;
    }

    void *handle = dlopen(path, OPEN_MODE | RTLD_NOLOAD);
    const loaded *earlier = all_loaded;
    while (earlier && earlier->handle != handle)
        earlier = earlier->next;
    loaded *added = malloc(sizeof *added);
    if (!added)
        return fail_with_errno(path, reason);
    /* A library that the host has loaded itself may be running, so its pages are left alone. */
    if (earlier)
        handle = open_copy(file, status->st_size, path, reason);
    else if (!handle)
        handle = open_and_detach(file, path, reason);
    *added = (loaded){all_loaded, *status, handle};
    if (handle)
        all_loaded = added;
    else
        free(added);
    return handle;
}

void *moe_library_open(const char *path, moe_error *reason)
{
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return fail_with_errno(path, reason);
    struct stat status;
    moe_lock_around_foreign_code(&loaded_lock);
    void *handle = fstat(file, &status) == 0 ? open_file(file, &status, path, reason) : fail_with_errno(path, reason);
    moe_unlock(&loaded_lock);
    close(file);
    return handle;
}
