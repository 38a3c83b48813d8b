// The warp that draws a block's tickets, and tells the other warps their jobs.
//
// A second GEMM does not wait for the whole of the first. Its weights are loaded at once, and a job's tokens as soon as
// the rows of its own expert are finished.
#pragma once

#include "common/cuda/ring.cuh"

// A ticket that is drawn early hides its latency, but cannot go to a block that would be free sooner. So in the last
// waves, none is drawn until the job before it has only a few chunks left to load.
constexpr uint32_t early_waves = 3, lead_chunks = 4;

// Only lane 0 gets it.
MOE_DEVICE uint32_t draw_ticket(const pipeline_args &args)
{
    return threadIdx.x % 32 == 0 ? atomicAdd(args.tickets, 1) : 0;
}

// Counts finished rows for the second GEMM, which spares the multiplying warps the fence. Lane 0 keeps the count of all
// experts, and lane 1 that of one.
struct progress {
    const pipeline_args &args;
    job_list unreported = {};
    bool owes_report = false, all_finished = false;

    MOE_DEVICE uint32_t *counter(uint32_t of_expert) const
    {
        return args.finished + (threadIdx.x % 32 == 0 ? 0 : 1 + of_expert);
    }

    MOE_DEVICE void report()
    {
        if (!owes_report)
            return;
        barrier_wait(unreported.address + job_list::stored, unreported.parity);
        const job j = unreported.current();
        if (threadIdx.x % 32 < 2)
            add_release(counter(j.expert), j.rows);
        owes_report = false;
    }

    // Reports the job before this one. Waiting for that would hold up the dealing of short jobs, so they put it off,
    // unless they may have to wait for another block.
    MOE_DEVICE void job_dealt(const job_list &jobs, const job &j)
    {
        const bool puts_off = j.gemm != 0 && j.split == 0 && j.end_chunk <= args.stages + lead_chunks;
        if (!puts_off || __all_sync(all_lanes, barrier_test(unreported.address + job_list::stored, unreported.parity)))
            report();
        if (j.gemm + 1 < args.num_gemms && j.finishes) {
            unreported = jobs;
            owes_report = true;
        }
    }

    MOE_DEVICE void wait_for_expert(uint32_t of_expert, uint32_t expert_rows)
    {
        if (all_finished)
            return;
        const uint32_t wanted =
            (threadIdx.x % 32 == 0 ? __ldcg(&args.totals->rows) : expert_rows) * args.gemms[0].weight_tiles;
        for (;; __nanosleep(100)) {
            const uint32_t count = threadIdx.x % 32 < 2 ? load_acquire(counter(of_expert)) : 0;
            const uint32_t reached = __ballot_sync(all_lanes, count == wanted);
            all_finished = reached % 2;
            if (reached)
                return;
            report(); // this block's own rows may be what is missing, here or for another
        }
    }
};

MOE_DEVICE void deal_jobs(const pipeline_args &args)
{
    uint32_t drawn = draw_ticket(args), expert_rows = 0;
    schedule s(args);
    progress first_gemm = {args};
    uint32_t ticket = uniform(drawn);
    bool early = false, odd_job = true;
    for (job_list jobs;;) {
        const uint4 words = s.packed_job(ticket, expert_rows);
        if (early)
            barrier_wait(job_list::nearly_done(), odd_job);
        jobs.advance();
        odd_job = !odd_job;
        // This is long past, but PTX wants each phase of a barrier waited for.
        barrier_wait(jobs.address + job_list::stored, jobs.parity ^ 1);
        if (threadIdx.x % 32 == 0)
            store_shared_16(jobs.address, words);
        barrier_arrive(jobs.address + job_list::known);
        const job j = unpack_job(words);
        if (j.gemm != 0)
            first_gemm.wait_for_expert(j.expert, expert_rows);
        barrier_arrive(jobs.address + job_list::input_ready);
        first_gemm.job_dealt(jobs, j);
        if (j.rows == 0)
            break;

        const bool has_drawn = early;
        early = ticket + early_waves * args.blocks < s.first_cut;
        if (!early)
            barrier_wait(job_list::nearly_done(), odd_job);
        ticket = uniform(has_drawn ? drawn : draw_ticket(args));
        if (early)
            drawn = draw_ticket(args);
    }
    wait_for_previous_kernel();
}
