#include "team.h"

#include <pthread.h>
#include <stdlib.h>

bool team_open(team *self, uint32_t ranks)
{
    moe_device *devices[MAX_RANKS] = {0};
    ncclComm_t communicators[MAX_RANKS];
    const moe_platform platform = (moe_platform)subject.backend->platform;
    /* The last is the first to be missing. */
    for (uint32_t rank = ranks; rank--;) {
        if (moe_device_open(subject.runtime, platform, network_is_real ? rank : 0, &devices[rank], &error) != MOE_OK) {
            assert_true(network_is_real && rank == ranks - 1);
            return false;
        }
    }
    network_open(ranks, devices, communicators);
    *self = (team){.ranks = ranks};
    for (uint32_t rank = 0; rank < ranks; rank++)
        self->members[rank] = (member){.device = devices[rank], .communicator = communicators[rank]};
    return true;
}

static void unload(member *self)
{
    moe_device_free(self->device, self->args.workspace);
    call_close(&self->buffers);
    free(self->output);
}

void team_close(team *self)
{
    for (member *m = self->members; m < self->members + self->ranks; m++) {
        unload(m);
        moe_nccl_layer_free(m->layer);
        if (m->communicator)
            ncclCommDestroy(m->communicator);
        moe_device_close(m->device);
    }
}

moe_status member_prepare(member *self, const moe_layer_config *config, const moe_weights *weights,
                          moe_nccl_exchange exchange)
{
    const moe_nccl_options options = MOE_INIT(moe_nccl_options, .exchange = exchange,
                                              .communicator = self->communicator, .backend = subject.backend->name);
    moe_nccl_layer_free(self->layer);
    return moe_nccl_layer_prepare(self->device, config, weights, &options, &self->layer, &error);
}

void member_load(member *self, batch tokens)
{
    unload(self);
    self->tokens = tokens;
    self->output = allocate((size_t)tokens.tokens * tokens.hidden_size, sizeof *self->output);
    assert_ok(call_open(&self->buffers, self->device, NULL, &tokens, &error));
    assert_ok(call_poison(&self->buffers, POISON_NAN, &error));

    self->args = tokens.tokens ? self->buffers.args : MOE_INIT(moe_run_args, .stream = self->buffers.args.stream);
    const uint64_t bytes = self->args.workspace_bytes = moe_nccl_layer_workspace_bytes(self->layer, tokens.tokens);
    void *poison = memset(allocate(bytes, 1), POISON_NAN, bytes);
    assert_ok(moe_device_allocate(self->device, bytes, &self->args.workspace, &error));
    assert_ok(moe_device_upload(self->device, self->args.workspace, poison, bytes, &error));
    free(poison);
}

moe_status member_enqueue(void *context, moe_error *cause)
{
    const member *self = context;
    return moe_nccl_layer_run(self->layer, &self->args, cause);
}

/* CMocka's assertions work only on the main thread. */
static void *run_member(void *context)
{
    member *self = context;
    self->status = member_enqueue(self, &self->error);
    if (self->status == MOE_OK)
        self->status = call_read(&self->buffers, 0, self->tokens.tokens, self->output, &self->error);
    if (self->status != MOE_OK) {
        ncclCommAbort(self->communicator);
        self->communicator = NULL;
    }
    return NULL;
}

void team_run(team *self)
{
    pthread_t threads[MAX_RANKS];
    for (uint32_t rank = 0; rank < self->ranks; rank++)
        assert_int_equal(pthread_create(&threads[rank], NULL, run_member, &self->members[rank]), 0);
    for (uint32_t rank = 0; rank < self->ranks; rank++)
        pthread_join(threads[rank], NULL);
}
