#include "subgraph.h"

enum {
    /* A view and a sum for each pair; five nodes for each projection; halves, the activation and the weighting. */
    MOST_MEMBERS = 2 * MOE_MAX_TOP_K + 5 * NUM_PROJECTIONS + 16,
    /* Indices into op_params, which ggml sets through its functions and does not name. */
    PARAM_GLU_SWAPPED = 1,
    PARAM_GLU_ALPHA = 2,
    PARAM_GLU_LIMIT = 3,
    PARAM_INPUT_PRECISION = 3,
    PRECISION_Q8 = 30 /* GGML_PREC_Q8, which older releases lack; lower values are finer */
};

/* The state of a walk from the output back to the input. */
typedef struct walk {
    expert_subgraph *found;
    const ggml_tensor *members[MOST_MEMBERS];
    int num_members;
} walk;

static bool is_view(const ggml_tensor *node)
{
    return node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE ||
           node->op == GGML_OP_TRANSPOSE || node->op == GGML_OP_NONE;
}

bool node_is_idle(const ggml_tensor *node)
{
    return is_view(node) || ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE);
}

/* A part of the model, which a layer may copy once. */
static bool is_constant(const ggml_tensor *tensor)
{
    return tensor->op == GGML_OP_NONE && !(tensor->flags & (GGML_TENSOR_FLAG_PARAM | GGML_TENSOR_FLAG_INPUT)) &&
           tensor->buffer && tensor->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
           ggml_backend_buffer_is_host(tensor->buffer) && ggml_is_contiguous(tensor);
}

/* The vector that REPEAT(RESHAPE(scales)) gives each token a copy of, or NULL. */
static const ggml_tensor *repeated_scales(const ggml_tensor *node)
{
    if (node->op != GGML_OP_REPEAT || node->src[0]->op != GGML_OP_RESHAPE)
        return NULL;
    const ggml_tensor *scales = node->src[0]->src[0];
    const bool fits = scales->type == GGML_TYPE_F32 && node->ne[0] == 1 && node->src[0]->ne[1] == node->ne[1] &&
                      ggml_nelements(scales) == node->ne[1];
    return fits && is_constant(scales) && strstr(scales->name, "exps.scale") ? scales : NULL;
}

/* Whether the node holds a row for each pair, made from a product that passes the filter. */
static bool follows_product(const ggml_tensor *node, product_filter *filter, const void *context)
{
    while (node->op == GGML_OP_VIEW || node->op == GGML_OP_MUL || node->op == GGML_OP_ADD_ID ||
           node->op == GGML_OP_GLU || node->op == GGML_OP_UNARY || node->op == GGML_OP_SQR ||
           node->op == GGML_OP_CLAMP || node->op == GGML_OP_SCALE)
        node = node->src[0];
    return node->op == GGML_OP_MUL_MAT_ID && filter(node, context);
}

bool subgraph_may_hold(const ggml_tensor *node, product_filter *filter, const void *context)
{
    switch (node->op) {
    case GGML_OP_VIEW:
        return false;
    case GGML_OP_REPEAT:
        return repeated_scales(node) != NULL;
    case GGML_OP_GET_ROWS:
        return repeated_scales(node->src[0]) != NULL;
    case GGML_OP_ADD:
        return node->src[1]->op == GGML_OP_VIEW && follows_product(node->src[1], filter, context);
    case GGML_OP_CONT:
        return node->src[0]->op == GGML_OP_VIEW && follows_product(node->src[0], filter, context);
    default:
        return follows_product(node, filter, context);
    }
}

/* ---- The walk ---- */

static bool is_member(const walk *w, const ggml_tensor *node)
{
    for (int i = 0; i < w->num_members; i++) {
        if (w->members[i] == node)
            return true;
    }
    return false;
}

/* Makes the node a member, if it is of this op. */
static bool take(walk *w, const ggml_tensor *node, enum ggml_op op)
{
    if (node->op != op || node->type != GGML_TYPE_F32 || w->num_members == MOST_MEMBERS)
        return false;
    if (!is_member(w, node))
        w->members[w->num_members++] = node;
    return true;
}

static bool has_same_ids(walk *w, const ggml_tensor *ids)
{
    if (!w->found->ids)
        w->found->ids = ids;
    return ids == w->found->ids && ids->type == GGML_TYPE_I32;
}

static bool is_scaling(const ggml_tensor *node)
{
    return node->op == GGML_OP_MUL && node->src[1]->op == GGML_OP_GET_ROWS && repeated_scales(node->src[1]->src[0]);
}

/* Returns the projection's input, or NULL. */
static const ggml_tensor *take_projection(walk *w, const ggml_tensor *node, projection *p)
{
    if (take(w, node, GGML_OP_ADD_ID)) {
        p->bias = node->src[1];
        if (!has_same_ids(w, node->src[2]) || p->bias->type != GGML_TYPE_F32 || !is_constant(p->bias))
            return NULL;
        node = node->src[0];
    }
    if (is_scaling(node)) {
        const ggml_tensor *chosen = node->src[1];
        p->scales = repeated_scales(chosen->src[0]);
        if (!take(w, node, GGML_OP_MUL) || !take(w, chosen, GGML_OP_GET_ROWS) ||
            !take(w, chosen->src[0], GGML_OP_REPEAT) || !has_same_ids(w, chosen->src[1]))
            return NULL;
        node = node->src[0];
    }
    if (!take(w, node, GGML_OP_MUL_MAT_ID) || !has_same_ids(w, node->src[2]) || !is_constant(node->src[0]))
        return NULL;
    p->weights = node->src[0];
    const int64_t experts = p->weights->ne[2];
    if ((p->bias && p->bias->ne[1] != experts) || (p->scales && ggml_nelements(p->scales) != experts))
        return NULL;
    const int32_t precision = node->op_params[PARAM_INPUT_PRECISION];
    w->found->recipe.keeps_inputs |= precision > 0 && precision < PRECISION_Q8;
    return node->src[1];
}

/* As take_projection, but the node may also be a view of some of a projection's rows. */
static const ggml_tensor *take_rows(walk *w, const ggml_tensor *node, projection *p)
{
    if (!take(w, node, GGML_OP_VIEW))
        return take_projection(w, node, p);
    const ggml_tensor *whole = node->src[0];
    p->first_row = (int64_t)(node->view_offs / sizeof(float));
    const bool is_rows = node->view_src == whole && node->view_offs % sizeof(float) == 0 &&
                         p->first_row + node->ne[0] <= whole->ne[0] && node->ne[1] == whole->ne[1] &&
                         node->ne[2] == whole->ne[2] && node->nb[1] == whole->nb[1] && node->nb[2] == whole->nb[2];
    return is_rows ? take_projection(w, whole, p) : NULL;
}

static bool read_glu(const ggml_tensor *node, moe_activation *activation)
{
    if (!node->src[1] || node->op_params[PARAM_GLU_SWAPPED])
        return false;
    const enum ggml_glu_op op = ggml_get_glu_op(node);
    switch (op) {
    case GGML_GLU_OP_SWIGLU:
        return true;
    case GGML_GLU_OP_GEGLU:
        activation->function = MOE_GELU_TANH;
        return true;
    case GGML_GLU_OP_GEGLU_ERF:
        activation->function = MOE_GELU;
        return true;
    case GGML_GLU_OP_SWIGLU_OAI:
        activation->alpha = ggml_get_op_params_f32(node, PARAM_GLU_ALPHA);
        activation->limit = ggml_get_op_params_f32(node, PARAM_GLU_LIMIT);
        activation->up_offset = 1;
        return activation->alpha > 0 && activation->limit > 0;
    default: /* by name, as older releases lack it */
        activation->limit = ggml_get_op_params_f32(node, PARAM_GLU_LIMIT);
        return strcmp(ggml_glu_op_name(op), "SWIGLU_CLAMP") == 0 && activation->limit > 0;
    }
}

static bool take_unary(walk *w, const ggml_tensor *node, enum ggml_unary_op op)
{
    return node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == op && take(w, node, GGML_OP_UNARY);
}

/* A CLAMP has its two bounds, and a SCALE its factor and its offset. */
static bool take_with(walk *w, const ggml_tensor *node, enum ggml_op op, float first, float second)
{
    return take(w, node, op) && ggml_get_op_params_f32(node, 0) == first && ggml_get_op_params_f32(node, 1) == second;
}

/* Step's min(silu(gate), limit) * clamp(up, -limit, limit). */
static bool take_late_limit(walk *w, const ggml_tensor **gate, const ggml_tensor **up, moe_activation *activation)
{
    const float limit = ggml_get_op_params_f32(*gate, 1);
    if (!(limit > 0) || !take_with(w, *gate, GGML_OP_CLAMP, -INFINITY, limit) ||
        !take_with(w, *up, GGML_OP_CLAMP, -limit, limit) || !take_unary(w, (*gate)->src[0], GGML_UNARY_OP_SILU))
        return false;
    *activation = (moe_activation){.flags = MOE_ACTIVATION_LIMIT_AFTER, .limit = limit};
    *gate = (*gate)->src[0]->src[0];
    *up = (*up)->src[0];
    return true;
}

/* Steps from cap * tanh(v / cap) to v. */
static bool take_soft_cap(walk *w, const ggml_tensor **node, float *cap)
{
    const ggml_tensor *curve = (*node)->src[0];
    *cap = ggml_get_op_params_f32(*node, 0);
    if (!(*cap > 0) || !take_with(w, *node, GGML_OP_SCALE, *cap, 0) || !take_unary(w, curve, GGML_UNARY_OP_TANH) ||
        !take_with(w, curve->src[0], GGML_OP_SCALE, 1 / *cap, 0))
        return false;
    *node = curve->src[0]->src[0];
    return true;
}

/* Kimi K3's cap(gate) * sigmoid(gate) * cap(up), where up may have no cap. */
static bool take_situ(walk *w, const ggml_tensor **gate, const ggml_tensor **up, moe_activation *activation)
{
    if (!take(w, *gate, GGML_OP_MUL))
        return false;
    const ggml_tensor *sigmoid = (*gate)->src[1];
    *gate = (*gate)->src[0];
    activation->function = MOE_SITU;
    return take_unary(w, sigmoid, GGML_UNARY_OP_SIGMOID) && take_soft_cap(w, gate, &activation->gate_cap) &&
           sigmoid->src[0] == *gate && ((*up)->op != GGML_OP_SCALE || take_soft_cap(w, up, &activation->up_cap));
}

/* Takes the activation and the projections before it. Returns their input, or NULL. */
static const ggml_tensor *take_activation(walk *w, const ggml_tensor *node)
{
    expert_recipe *recipe = &w->found->recipe;
    if (take(w, node, GGML_OP_GLU) || take(w, node, GGML_OP_MUL)) {
        const ggml_tensor *gate = node->src[0], *up = node->src[1];
        const bool is_known = node->op == GGML_OP_GLU     ? read_glu(node, &recipe->activation)
                              : gate->op == GGML_OP_CLAMP ? take_late_limit(w, &gate, &up, &recipe->activation)
                                                          : take_situ(w, &gate, &up, &recipe->activation);
        const ggml_tensor *input = is_known ? take_rows(w, gate, &recipe->projections[MOE_ROLE_GATE]) : NULL;
        return input && input == take_rows(w, up, &recipe->projections[MOE_ROLE_UP]) ? input : NULL;
    }
    const bool is_squared = take(w, node, GGML_OP_SQR);
    if (is_squared)
        node = node->src[0];
    if (!take(w, node, GGML_OP_UNARY))
        return NULL;
    const enum ggml_unary_op op = ggml_get_unary_op(node);
    if (is_squared ? op != GGML_UNARY_OP_RELU : op != GGML_UNARY_OP_SILU && op != GGML_UNARY_OP_GELU)
        return NULL;
    recipe->activation.flags = MOE_ACTIVATION_UNGATED;
    recipe->activation.function = is_squared ? MOE_RELU2 : op == GGML_UNARY_OP_SILU ? MOE_SILU : MOE_GELU_TANH;
    return take_projection(w, node->src[0], &recipe->projections[MOE_ROLE_UP]);
}

/* Whether the node views the pair of this rank of every token. */
static bool take_pair(walk *w, const ggml_tensor *node, const ggml_tensor *pairs, uint32_t rank)
{
    return take(w, node, GGML_OP_VIEW) && node->src[0] == pairs && node->view_src == pairs &&
           node->view_offs == rank * pairs->nb[1] && node->ne[0] == pairs->ne[0] && node->ne[1] == pairs->ne[2] &&
           node->ne[2] * node->ne[3] == 1 && node->nb[1] == pairs->nb[2];
}

/* Returns the pairs that the node adds up, or NULL. It may add only the first few of each token's. */
static const ggml_tensor *take_sum(walk *w, const ggml_tensor *node)
{
    uint32_t top_k = 1;
    const ggml_tensor *first = node->op == GGML_OP_CONT ? node->src[0] : node;
    for (; first->op == GGML_OP_ADD; first = first->src[0])
        top_k++;
    const ggml_tensor *pairs = first->src[0];
    if (!take_pair(w, first, pairs, 0) || top_k > MOE_MAX_TOP_K || top_k > pairs->ne[1])
        return NULL;
    w->found->recipe.top_k = top_k;
    if (take(w, node, GGML_OP_CONT))
        return top_k == 1 ? pairs : NULL;
    for (uint32_t rank = top_k - 1; rank > 0; rank--, node = node->src[0]) {
        if (!take(w, node, GGML_OP_ADD) || !take_pair(w, node->src[1], pairs, rank))
            return NULL;
    }
    return pairs;
}

static bool take_all(walk *w)
{
    expert_subgraph *found = w->found;
    const ggml_tensor *node = take_sum(w, found->output);
    if (node && !is_scaling(node) && take(w, node, GGML_OP_MUL)) {
        const ggml_tensor *routing = found->routing = node->src[1];
        if (routing->type != GGML_TYPE_F32 || routing->ne[0] != 1 || routing->ne[1] != node->ne[1] ||
            routing->ne[2] != node->ne[2])
            return false;
        node = node->src[0];
    }
    projection *p = found->recipe.projections;
    node = node ? take_projection(w, node, &p[MOE_ROLE_DOWN]) : NULL;
    const ggml_tensor *input = found->input = node ? take_activation(w, node) : NULL;
    if (!input || input->type != GGML_TYPE_F32 || input->ne[1] != 1 || !ggml_is_contiguous(input))
        return false;
    const int64_t experts = p[MOE_ROLE_DOWN].weights->ne[2];
    return ggml_is_contiguous(found->output) && found->output->ne[0] == input->ne[0] &&
           found->output->ne[1] == input->ne[2] && p[MOE_ROLE_UP].weights->ne[2] == experts &&
           (!p[MOE_ROLE_GATE].weights || p[MOE_ROLE_GATE].weights->ne[2] == experts);
}

/* ---- What may be skipped ---- */

static int count_readers(const ggml_cgraph *graph, const ggml_tensor *node)
{
    const size_t place = ggml_hash_find(&graph->visited_hash_set, node);
    const bool is_known = place != GGML_HASHSET_FULL && ggml_bitset_get(graph->visited_hash_set.used, place);
    return is_known ? graph->use_counts[place] : 0;
}

/* No member but the output is ever written, so nothing else may read one. */
static bool is_closed(const walk *w, const ggml_cgraph *graph)
{
    int outside_readers = 0;
    for (int i = 0; i < w->num_members; i++) {
        const ggml_tensor *node = w->members[i];
        for (int s = 0; s < GGML_MAX_SRC; s++)
            outside_readers -= node->src[s] && is_member(w, node->src[s]);
        if (node == w->found->output)
            continue;
        if (node->flags & GGML_TENSOR_FLAG_OUTPUT || (node->view_src && !is_view(node)))
            return false;
        outside_readers += count_readers(graph, node);
    }
    return outside_readers == 0 && !(w->found->routing && is_member(w, w->found->routing));
}

/* With nothing else computed in between, the inputs that the allocator has since given away are still intact. */
static bool fills_range(const walk *w, const ggml_cgraph *graph, int first)
{
    int missing = 0;
    for (int i = 0; i < w->num_members; i++)
        missing += !is_view(w->members[i]);
    for (int i = first; i < w->found->end; i++) {
        if (is_view(graph->nodes[i]))
            continue;
        if (!is_member(w, graph->nodes[i]))
            return false;
        missing--;
    }
    return missing == 0;
}

/* The last of the first run of sums. */
static int find_output(const ggml_cgraph *graph, int first)
{
    ggml_tensor **nodes = graph->nodes;
    int last = first;
    while (last + 1 < graph->n_nodes && nodes[last]->op != GGML_OP_ADD && nodes[last]->op != GGML_OP_CONT)
        last++;
    for (int next = last + 1; next < graph->n_nodes && nodes[last]->op == GGML_OP_ADD; next++) {
        const ggml_tensor *node = nodes[next];
        if (node->op == GGML_OP_ADD && node->src[0] == nodes[last] && node->src[1]->op == GGML_OP_VIEW &&
            node->src[1]->src[0] == nodes[last]->src[1]->src[0])
            last = next;
        else if (!is_view(node))
            break;
    }
    return last;
}

bool subgraph_match(const ggml_cgraph *graph, int first, expert_subgraph *found)
{
    if (graph->nodes[first]->op != GGML_OP_MUL_MAT_ID || !graph->use_counts)
        return false;
    const int last = find_output(graph, first);
    *found = (expert_subgraph){.output = graph->nodes[last], .end = last + 1};
    walk w = {.found = found};
    return !is_view(found->output) && take_all(&w) && fills_range(&w, graph, first) && is_closed(&w, graph);
}
