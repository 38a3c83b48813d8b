#include "checkpoint/search.h"

#include "base/numeric.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const code_parts[] = {"weight", "weight_packed", "qweight", "blocks", NULL};

typedef struct part {
    const char *text;
    size_t length;
} part;

static part part_at(const char *text)
{
    return (part){text, strcspn(text, ".")};
}

static bool is_last(part one)
{
    return one.text[one.length] == '\0';
}

static part part_after(part one)
{
    return part_at(one.text + one.length + !is_last(one));
}

/* The word of a list that a part is, or NULL. */
static const char *word_of(part one, const char *const *words)
{
    for (; *words; words++)
        if (strncmp(one.text, *words, one.length) == 0 && (*words)[one.length] == '\0')
            return *words;
    return NULL;
}

static bool same_module(moe_found_module one, moe_found_module other)
{
    return one.length == other.length && memcmp(one.tensor, other.tensor, one.length) == 0;
}

static void complain_of_two(const moe_store *store, const char *one, const char *other, moe_fault *fault)
{
    moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: both %s and %s could be the same matrix, and nothing says which counts",
                  moe_store_place(store), one, other);
}

/* ---- The router ---- */

enum {
    NOT_THE_TEXT_MODEL = 100
};

/* A model may have several stacks of layers. The lowest rank is the text model's. */
static int rank_prefix(const moe_family *family, const moe_layer_name *name)
{
    /* transformers 5 saves Kimi K2.5's layers as "blocks". */
    const char *const usual[] = {family->prefixes[0],
                                 family->prefixes[1],
                                 "model.layers.",
                                 "model.language_model.layers.",
                                 "language_model.model.layers.",
                                 "language_model.model.blocks.",
                                 "language_model.layers.",
                                 "layers."};
    static const char *const others[] = {"vision", "visual", "audio", "talker", "mtp", "draft"};
    for (size_t i = 0; i < MOE_COUNT_OF(usual); i++)
        if (strlen(usual[i]) == name->number && memcmp(usual[i], name->name, name->number) == 0)
            return (int)i;
    for (size_t i = 0; i < MOE_COUNT_OF(others); i++)
        if (memmem(name->name, name->number, others[i], strlen(others[i])))
            return NOT_THE_TEXT_MODEL;
    return (int)MOE_COUNT_OF(usual);
}

moe_found_module moe_search_router(const moe_store *store, const moe_family *family, uint32_t layer, moe_place *place,
                                   moe_fault *fault)
{
    static const char *const blocks[] = {"mlp", "block_sparse_moe", "feed_forward", "mixer", "ffn", "moe", NULL};
    static const char *const routers[] = {"gate", "router", NULL};
    *place = moe_usual_place(family, layer, 0);
    moe_found_module best = {0};
    const char *rival = NULL;
    int best_rank = NOT_THE_TEXT_MODEL;
    size_t count = 0;
    const moe_layer_name *names = moe_store_layer_names(store, layer, &count);
    for (const moe_layer_name *name = names; name < names + count; name++) {
        const part first = part_at(name->name + name->rest);
        const char *block = word_of(part_after(first), routers) ? word_of(first, blocks) : NULL;
        if (!family->blocks[0][0] && (!block || !family->blocks[1][0]))
            block = word_of(first, routers) ? "" : NULL;
        const char *last_dot = strrchr(name->name, '.');
        if (!block || !word_of(part_at(last_dot + 1), code_parts) || last_dot - name->name >= MOE_NAME_BYTES)
            continue;
        const moe_found_module found = {name->name, (uint16_t)(last_dot - name->name), 0, false};
        const int rank = rank_prefix(family, name);
        if (rank < best_rank) {
            best = found;
            best_rank = rank;
            rival = NULL;
            place->block = block;
            (void)snprintf(place->prefix, sizeof place->prefix, "%.*s", name->number, name->name);
        } else if (rank == best_rank && best.tensor && !same_module(best, found)) {
            rival = name->name;
        }
    }
    if (rival)
        complain_of_two(store, best.tensor, rival, fault);
    return best;
}

/* ---- Experts ---- */

enum {
    FUSED = MOE_NUM_PROJECTIONS,
    NO_PROJECTION
};

static int projection_of(part one)
{
    static const char *const words[][8] = {
        [MOE_ROLE_GATE] = {"gate_proj", "w1", "linear_gate"},
        [MOE_ROLE_UP] = {"up_proj", "w3", "v1"},
        [MOE_ROLE_DOWN] = {"down_proj", "w2", "output_linear", "fc2", "w2_weight", "shared_w2", "shared_w2_weight"},
        [FUSED] = {"gate_up_proj", "w13", "input_linear", "fc1", "w13_weight", "shared_w13", "shared_w13_weight"},
    };
    int projection = 0;
    while (projection < NO_PROJECTION && !word_of(one, words[projection]))
        projection++;
    return projection;
}

/* A stack is a parameter, so its name may end in the projection, or join the rest to that with '_'. */
static part without_code_part(part last)
{
    for (const char *const *ending = code_parts; *ending; ending++) {
        const size_t length = strlen(*ending) + 1;
        const char *joint = last.text + last.length - MOE_MIN(length, last.length);
        if (joint[0] == '_' && strcmp(joint + 1, *ending) == 0)
            return (part){last.text, last.length - length};
    }
    return last;
}

/* Where the digits of "7" or "expert_7" begin; NULL for any other part. */
static const char *expert_number(part one)
{
    static const char word[] = "expert_";
    const size_t skipped = strncmp(one.text, word, sizeof word - 1) == 0 ? sizeof word - 1 : 0;
    const size_t digits = strspn(one.text + skipped, "0123456789");
    return digits > 0 && skipped + digits == one.length ? one.text + skipped : NULL;
}

typedef struct parsed_name {
    moe_found_module module;
    int projection; /* a moe_role, FUSED or NO_PROJECTION */
    bool is_shared;
} parsed_name;

static parsed_name parse_name(const moe_layer_name *name, const char *block)
{
    static const char *const shared[] = {"shared_experts", "shared_expert", "shared_mlp", "share_expert", NULL};
    const parsed_name nothing = {.projection = NO_PROJECTION};
    parsed_name parsed = nothing;
    const char *last_dot = strrchr(name->name, '.');
    const part last = part_at(last_dot + 1);
    const char *end = last_dot;
    if (!word_of(last, code_parts)) {
        const part stack = without_code_part(last);
        parsed.projection = projection_of(stack);
        end = stack.text + stack.length;
        if (parsed.projection == NO_PROJECTION)
            return nothing;
    }
    part one = part_at(name->name + name->rest);
    if (end - name->name >= MOE_NAME_BYTES ||
        (!word_of(one, (const char *const[]){block[0] ? block : "experts", NULL}) && !word_of(one, shared)))
        return nothing;
    for (; !is_last(one); one = part_after(one)) {
        const char *number = expert_number(one);
        if (number && !parsed.module.number)
            parsed.module.number = (uint16_t)(number - name->name);
        if (parsed.projection == NO_PROJECTION)
            parsed.projection = projection_of(one);
        parsed.is_shared = parsed.is_shared || word_of(one, shared);
    }
    parsed.module = (moe_found_module){name->name, (uint16_t)(end - name->name),
                                       parsed.is_shared ? 0 : parsed.module.number, parsed.projection == FUSED};
    return parsed;
}

static void note(const moe_store *store, moe_found_module *noted, moe_found_module found, moe_fault *fault)
{
    if (noted->tensor && !same_module(*noted, found))
        complain_of_two(store, noted->tensor, found.tensor, fault);
    *noted = found;
}

void moe_search_experts(const moe_store *store, const moe_place *place, const moe_architecture *architecture,
                        moe_found_module *modules, moe_fault *fault)
{
    const uint32_t experts = moe_first_fixed(architecture);
    const size_t prefix_length = strlen(place->prefix);
    moe_found_module stacks[MOE_NUM_PROJECTIONS] = {0};
    size_t count = 0;
    const moe_layer_name *names = moe_store_layer_names(store, place->layer, &count);
    for (const moe_layer_name *name = names; name < names + count && !fault->status; name++) {
        if (name->number != prefix_length || memcmp(name->name, place->prefix, prefix_length) != 0)
            continue;
        const parsed_name parsed = parse_name(name, place->block);
        const bool is_fused = parsed.module.is_fused;
        const unsigned long expert = parsed.module.number ? strtoul(name->name + parsed.module.number, NULL, 10) : 0;
        if (parsed.projection == NO_PROJECTION || expert >= experts ||
            (is_fused && moe_first_projection(architecture) != MOE_ROLE_GATE))
            continue;
        const moe_role last = is_fused ? MOE_ROLE_UP : (moe_role)parsed.projection;
        for (moe_role role = is_fused ? MOE_ROLE_GATE : last; role <= last; role++) {
            const size_t index =
                parsed.is_shared ? MOE_ROLE_SHARED_GATE + role : moe_matrix_index(role, (uint32_t)expert);
            note(store, parsed.is_shared || parsed.module.number ? &modules[index] : &stacks[role], parsed.module,
                 fault);
        }
    }
    for (moe_role role = MOE_ROLE_GATE; role <= MOE_ROLE_DOWN; role++)
        for (uint32_t expert = 0; stacks[role].tensor && expert < experts; expert++)
            note(store, &modules[moe_matrix_index(role, expert)], stacks[role], fault);
}
