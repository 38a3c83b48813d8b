#include "recipe.h"

#include <stdlib.h>
#include <string.h>

typedef struct flawed_array {
    struct flawed_array *next;
    char data[];
} flawed_array;

recipe pantry_open(pantry *self, const moe_layer_config *config, synthetic_options options)
{
    /* The gains change even a scale that serves a whole matrix. */
    synthetic_options second = {.seed = ~options.seed, .flags = options.flags, .inner_gain = 1.4F, .down_gain = 0.6F};
    *self = (pantry){config, {synthetic_open(config, options), synthetic_open(config, second)}, NULL};
    recipe first = {.from = self};
    for (uint32_t expert = 0; expert < RECIPE_MAX_EXPERTS; expert++)
        first.experts[expert].expert = expert;
    return first;
}

void pantry_close(pantry *self)
{
    synthetic_close(&self->draws[0]);
    synthetic_close(&self->draws[1]);
    while (self->flawed) {
        flawed_array *first = self->flawed;
        self->flawed = first->next;
        free(first);
    }
}

/* Input scales go by an expert's number. A step of two keeps the format, where odd experts have another. */
void recipe_replace_expert(recipe *self, uint32_t expert)
{
    origin *replaced = &self->experts[expert];
    replaced->draw ^= 1;
    replaced->expert += 2;
    if (replaced->expert >= self->from->config->num_experts)
        replaced->expert %= 2;
}

void recipe_replace_all(recipe *self)
{
    for (uint32_t expert = 0; expert < self->from->config->num_experts; expert++)
        recipe_replace_expert(self, expert);
    self->router_draw ^= 1;
    self->other_draw ^= 1;
}

const char *flaw_name(flaw kind, const moe_format *format)
{
    static const char *const names[NUM_FLAWS] = {[FLAW_SHAPE] = "a wrong shape",
                                                 [FLAW_FORMAT] = "a wrong format",
                                                 [FLAW_ABSENT] = "a matrix that the host cannot give",
                                                 [FLAW_NAN_SCALE] = "a NaN scale",
                                                 [FLAW_GROUP_MAP] = "a group map out of range"};
    if ((kind == FLAW_NAN_SCALE && !format->scale_type) ||
        (kind == FLAW_GROUP_MAP && !(format->flags & MOE_FORMAT_GROUP_MAP)))
        return NULL;
    return names[kind];
}

static void *new_array(pantry *self, size_t count, size_t size)
{
    flawed_array *made = allocate(1, sizeof *made + count * size);
    made->next = self->flawed;
    self->flawed = made;
    return made->data;
}

/* Every group of the row has it, so that each rank of tensor parallelism meets one. */
static void spoil_scales(pantry *self, moe_matrix *matrix)
{
    size_t rows = moe_ceil_div(matrix->rows, matrix->format.block_rows);
    size_t groups = moe_format_groups(&matrix->format, matrix->cols);
    float *scales = new_array(self, rows * groups, sizeof *scales);
    for (size_t row = 0; row < rows; row++) {
        const char *from = (const char *)matrix->scales.data + (int64_t)row * matrix->scales.row_stride_bytes;
        for (size_t group = 0; group < groups; group++)
            scales[row * groups + group] = row == rows - 1 ? NAN : moe_load_float(MOE_F32, from, group);
    }
    matrix->scales.data = scales;
    matrix->scales.row_stride_bytes = (int64_t)(groups * sizeof *scales);
}

static moe_status spoil(pantry *self, flaw kind, moe_matrix *matrix, moe_error *error)
{
    static const float zero = 0;
    matrix->name = FLAWED_NAME;
    if (kind == FLAW_ABSENT)
        return report(error, MOE_ERROR_IO, FLAWED_NAME " is absent");
    if (kind == FLAW_SHAPE) {
        matrix->rows--;
    } else if (kind == FLAW_FORMAT) {
        matrix->format = (moe_format){.element = matrix->format.element == MOE_F16 ? MOE_BF16 : MOE_F16};
        matrix->codes = (moe_array){.data = &zero, .type = matrix->format.element};
        matrix->scales = matrix->zeros = (moe_array){0};
        matrix->group_map = NULL;
    } else if (kind == FLAW_NAN_SCALE) {
        spoil_scales(self, matrix);
    } else {
        int32_t *map = new_array(self, matrix->cols, sizeof *map);
        matrix->group_map = memcpy(map, matrix->group_map, matrix->cols * sizeof *map);
        map[matrix->cols - 1] = INT32_MAX;
    }
    return MOE_OK;
}

static moe_status get_by_recipe(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    const recipe *self = context;
    bool routed = role <= MOE_ROLE_DOWN;
    bool routes = role == MOE_ROLE_ROUTER || role == MOE_ROLE_CHOICE_BIAS || role == MOE_ROLE_SHARED_WEIGHT ||
                  role >= MOE_ROLE_ROUTER_SCALES;
    origin source = routed ? self->experts[expert] : (origin){routes ? self->router_draw : self->other_draw, 0};
    const moe_weights *draw = &self->from->draws[source.draw];
    MOE_TRY(draw->get(draw->context, role, source.expert, matrix, error));
    if (self->flaw && role == self->flawed_role && (!routed || expert == self->from->config->num_experts - 1))
        return spoil(self->from, self->flaw, matrix, error);
    return MOE_OK;
}

moe_weights recipe_weights(const recipe *self)
{
    return MOE_INIT(moe_weights, .context = (void *)self, .get = get_by_recipe);
}
