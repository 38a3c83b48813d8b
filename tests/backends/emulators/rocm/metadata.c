#include "metadata.h"

#include "base/numeric.h"

#include <elf.h>
#include <msgpack.h>
#include <stdio.h>

enum {
    NOTE_AMDGPU_METADATA = 32
};

/* A nil object if the key is absent. */
static msgpack_object member(msgpack_object map, const char *key)
{
    for (uint32_t i = 0; map.type == MSGPACK_OBJECT_MAP && i < map.via.map.size; i++) {
        const msgpack_object_str name = map.via.map.ptr[i].key.via.str;
        if (name.size == strlen(key) && memcmp(name.ptr, key, name.size) == 0)
            return map.via.map.ptr[i].val;
    }
    return (msgpack_object){.via.array = {0, NULL}};
}

static uint32_t number(msgpack_object map, const char *key)
{
    return member(map, key).via.u64;
}

static void copy_text(msgpack_object map, const char *key, char *text, size_t size)
{
    const msgpack_object_str value = member(map, key).via.str;
    snprintf(text, size, "%.*s", (int)value.size, value.size ? value.ptr : "");
}

static void read_kernel(msgpack_object map, kernel_metadata *kernel)
{
    *kernel = (kernel_metadata){.lds_bytes = number(map, ".group_segment_fixed_size"),
                                .scratch_bytes = number(map, ".private_segment_fixed_size"),
                                .vector_registers = number(map, ".vgpr_count"),
                                .spills = number(map, ".vgpr_spill_count") + number(map, ".sgpr_spill_count"),
                                .max_threads = number(map, ".max_flat_workgroup_size"),
                                .wave_lanes = number(map, ".wavefront_size")};
    copy_text(map, ".name", kernel->name, sizeof kernel->name);
    const msgpack_object_array arguments = member(map, ".args").via.array;
    for (uint32_t i = 0; i < arguments.size; i++) {
        char kind[64];
        copy_text(arguments.ptr[i], ".value_kind", kind, sizeof kind);
        if (strstr(kind, "hidden_") == kind)
            kernel->hidden_arguments++;
        else
            kernel->argument_bytes = number(arguments.ptr[i], ".offset") + number(arguments.ptr[i], ".size");
    }
}

static bool read_note(const char *data, size_t bytes, code_metadata *metadata)
{
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    const bool parsed = msgpack_unpack_next(&unpacked, data, bytes, NULL) == MSGPACK_UNPACK_SUCCESS;
    const msgpack_object_array kernels = member(unpacked.data, "amdhsa.kernels").via.array;
    const bool fits = parsed && kernels.size <= MOE_COUNT_OF(metadata->kernels);
    copy_text(unpacked.data, "amdhsa.target", metadata->target, sizeof metadata->target);
    metadata->num_kernels = fits ? kernels.size : 0;
    for (uint32_t i = 0; i < metadata->num_kernels; i++)
        read_kernel(kernels.ptr[i], &metadata->kernels[i]);
    msgpack_unpacked_destroy(&unpacked);
    return fits;
}

bool read_code_metadata(const void *image, code_metadata *metadata)
{
    const char *bytes = image;
    const Elf64_Ehdr *header = image;
    if (memcmp(bytes, ELFMAG, SELFMAG) != 0 || header->e_machine != EM_AMDGPU || header->e_type != ET_DYN)
        return false;
    metadata->version = header->e_ident[EI_ABIVERSION] + 2;

    const Elf64_Phdr *segments = (const Elf64_Phdr *)(bytes + header->e_phoff);
    for (int i = 0; i < header->e_phnum; i++) {
        for (uint64_t at = 0; segments[i].p_type == PT_NOTE && at < segments[i].p_filesz;) {
            const Elf64_Nhdr *note = (const Elf64_Nhdr *)(bytes + segments[i].p_offset + at);
            const uint64_t data = sizeof *note + moe_round_up(note->n_namesz, 4);
            if (note->n_type == NOTE_AMDGPU_METADATA)
                return read_note((const char *)note + data, note->n_descsz, metadata);
            at += data + moe_round_up(note->n_descsz, 4);
        }
    }
    return false;
}
