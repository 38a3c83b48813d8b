#include "stage.h"

#include "base/numeric.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- The folder ---- */

static char root[] = "/dev/shm/moe-fuzz-XXXXXX";

static void remove_files(const char *path)
{
    DIR *folder = opendir(path);
    require(folder);
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (entry->d_name[0] != '.')
            unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
}

static void remove_stage(void)
{
    remove_files(".");
    remove_files("..");
    rmdir("../model");
    rmdir(root);
}

void stage_clear(void)
{
    static bool exists;
    if (!exists)
        require(mkdtemp(root) && chdir(root) == 0 && mkdir("model", 0700) == 0 && chdir("model") == 0 &&
                atexit(remove_stage) == 0);
    exists = true;
    remove_files(".");
}

bool stage_fixture(const input *parts)
{
    const char *name = parts->sections[0].name;
    char path[PATH_MAX];
    require(getenv("MOE_FUZZ_FIXTURES"));
    const int length = snprintf(path, sizeof path, "%s/%s", getenv("MOE_FUZZ_FIXTURES"), name);
    DIR *folder = parts->count && name[0] && name[0] != '.' && !strchr(name, '/') ? opendir(path) : NULL;
    if (!folder)
        return false;
    stage_clear();
    for (const struct dirent *entry; (entry = readdir(folder));) {
        snprintf(path + length, sizeof path - (size_t)length, "/%s", entry->d_name);
        require(entry->d_name[0] == '.' || symlink(path, entry->d_name) == 0);
    }
    closedir(folder);
    return true;
}

void stage_write(const char *name, const void *data, size_t bytes)
{
    unlink(name);
    FILE *file = fopen(name, "wbx");
    require(file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0);
}

/* ---- Reading ---- */

bool succeeds(moe_status status, const moe_error *error)
{
    if (status == MOE_OK)
        return true;
    const bool names_a_file = strstr(error->message, root) != NULL;
    if (!names_a_file)
        fprintf(stderr, "%s\n", error->message);
    require(names_a_file);
    for (const unsigned char *letter = (const unsigned char *)error->message; *letter; letter++)
        require(*letter >= ' ' && *letter != 0x7f && *letter < 0xf5);
    return false;
}

void touch(const void *data, uint64_t bytes)
{
    if (bytes) {
        (void)((const volatile char *)data)[0];
        (void)((const volatile char *)data)[bytes - 1];
    }
}

/* Works out from moe/matrix.h alone where an array's last element lies. */
static void touch_array(const moe_array *array, uint32_t last_row, uint32_t last_col)
{
    const moe_packing packing = array->packing;
    const uint32_t block_cols = moe_dtype_block_cols(array->type);
    const uint32_t bits = block_cols ? 8 * moe_dtype_block_bytes(array->type) : moe_dtype_bits(array->type);
    require(array->data && bits && array->row_stride_bytes >= 0 && array->col_stride_bytes >= 0);
    const uint32_t word_bits = packing == MOE_PACK_NONE ? bits : packing == MOE_PACK_COLS_8 ? 8 : 32;
    const bool by_rows = packing == MOE_PACK_ROWS_32 || packing == MOE_PACK_ROWS_32_AWQ ||
                         packing == MOE_PACK_ROWS_32_DENSE || packing == MOE_PACK_ROWS_32_PLANES;
    uint32_t *last = by_rows ? &last_row : &last_col;
    if (packing >= MOE_PACK_COLS_32_PLANES)
        *last = (*last / 32 + 1) * bits - 1;
    else if (packing >= MOE_PACK_COLS_32_DENSE)
        *last = ((*last + 1) * bits - 1) / 32;
    else
        *last /= block_cols ? block_cols : word_bits / bits;
    touch(array->data,
          (uint64_t)(last_row * array->row_stride_bytes + last_col * array->col_stride_bytes) + word_bits / 8);
}

static void touch_matrix(const moe_matrix *matrix)
{
    const moe_format *format = &matrix->format;
    const uint32_t last_row = matrix->first_row + (matrix->rows - 1) * MOE_MAX(matrix->row_step, 1);
    const uint32_t last_col = matrix->cols - 1;
    touch_array(&matrix->codes, last_row, last_col);
    if (format->scale_type)
        touch_array(&matrix->scales, last_row / format->block_rows, last_col / format->block_cols);
    if (format->flags & MOE_FORMAT_ZERO_POINTS)
        touch_array(&matrix->zeros, last_row / format->block_rows, last_col / format->block_cols);
    if (matrix->bias.data)
        touch_array(&matrix->bias, last_row, 0);
    if (matrix->group_map)
        touch(matrix->group_map, matrix->cols * sizeof(int32_t));
}

static void touch_weights(const moe_layer_config *config, const moe_weights *weights)
{
    for (moe_role role = 0; role <= MOE_ROLE_SUM_NORM; role++) {
        for (uint32_t expert = 0; expert < (role <= MOE_ROLE_DOWN ? config->num_experts : 1); expert++) {
            moe_matrix matrix = {.struct_size = sizeof matrix};
            if (weights->get(weights->context, role, expert, &matrix, NULL) == MOE_OK)
                touch_matrix(&matrix);
            else
                require(role != MOE_ROLE_UP && role != MOE_ROLE_DOWN && role != MOE_ROLE_ROUTER);
        }
    }
}

/* What the reader lets through, the runtime must find valid: only the reader can say which field is at fault. */
static void plan(moe_layer_config config)
{
    static moe_runtime *runtime;
    static moe_device *target;
    const moe_runtime_options options = MOE_INIT(moe_runtime_options, .flags = MOE_RUNTIME_NO_ENVIRONMENT);
    if (!runtime)
        require(moe_runtime_open(&options, &runtime, NULL) == MOE_OK &&
                moe_device_open_target(runtime, "cpu", &target, NULL) == MOE_OK);
    moe_plan *made = NULL;
    moe_error error;
    require(succeeds(moe_plan_create(target, &config, NULL, &made, &error), &error));
    moe_plan_free(made);
}

static void read_layer(moe_checkpoint *checkpoint, uint32_t layer)
{
    moe_error error;
    moe_layer_config config = {.struct_size = sizeof config};
    moe_weights weights = {.struct_size = sizeof weights};
    if (!succeeds(moe_checkpoint_config(checkpoint, layer, &config, &error), &error))
        return;
    plan(config);
    if (!succeeds(moe_checkpoint_load(checkpoint, layer, &config, &weights, &error), &error))
        return;
    plan(config);
    touch_weights(&config, &weights);
}

void stage_read_model(const char *path)
{
    moe_error error;
    moe_checkpoint *checkpoint = NULL;
    if (!succeeds(moe_checkpoint_open(path, &checkpoint, &error), &error))
        return;
    const moe_checkpoint_info *info = moe_checkpoint_get_info(checkpoint);
    read_layer(checkpoint, info->moe_layers[0]);
    if (info->num_moe_layers > 1)
        read_layer(checkpoint, info->moe_layers[info->num_moe_layers - 1]);
    moe_checkpoint_close(checkpoint);
}
