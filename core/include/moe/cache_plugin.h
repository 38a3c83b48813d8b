/* What an expert cache asks of a platform. Since 1.1. Only the plugin that opens the platform's devices needs this.
 *
 * The core decides, on a thread of its own, which experts stay on the device and which misses the CPU takes. The device
 * keeps the table of who is where, so a run is right whether or not that thread answers. One bank's run is a *step*:
 *
 *     post -> { fetch -> pack -> multiply }, for each wave -> collect -> the same for each late wave -> end
 *
 * A *wave* is a list of experts that cross the link together. The core queues as many as the worst routing needs, and
 * the device fills in the lists, so a step can be captured. Every wait on the device has a limit. */
#ifndef MOE_CACHE_PLUGIN_H
#define MOE_CACHE_PLUGIN_H

#include "moe/cache.h"
#include "moe/plugin.h"

MOE_BEGIN_DECLS

/* ---- From host memory to canonical bands ---- */

typedef enum moe_fetch_kind {
    MOE_FETCH_PLAIN = 0, /* to_bytes, a multiple of 4, as they are */
    /* The rest are in panels, as moe_panel_array describes them. to_bytes is the stride of a band's rows. */
    MOE_FETCH_CODES = 1,   /* the stride is a multiple of 64, and is filled up with zeros */
    MOE_FETCH_NIBBLES = 2, /* the same, with each unit's 4-bit codes put back in order */
    MOE_FETCH_SCALES = 3,  /* from `type` to f32 */
    MOE_FETCH_ZEROS = 4,
    MOE_FETCH_BITS = 5, /* as MOE_FETCH_CODES, for a `type` of 2, 3, 5 or 6 bits; unit_bytes is not read */
    MOE_FETCH_BLOCKS =
        6,              /* the same for a block type. The next array has its units, and the one after any minimums'. */
    MOE_FETCH_UNITS = 7 /* read only along with the blocks */
} moe_fetch_kind;

/* A value of fixed size. */
typedef struct moe_fetch_array {
    const void *from;    /* expert 0's, as the device addresses pinned memory */
    uint64_t from_bytes; /* from one expert to the next */
    uint64_t to_offset;  /* in an expert's record; a multiple of 16 */
    uint64_t to_bytes;
    moe_fetch_kind kind;
    moe_dtype type;
    uint32_t rows;
    uint32_t row_bytes; /* of a row in its panel */
    uint32_t unit_bytes;
    uint32_t reserved;
} moe_fetch_array;

#define MOE_FETCH_ARRAYS 18

/* Fills record i from expert experts[i], for each i before the first negative one. */
typedef struct moe_fetch {
    uint32_t struct_size;
    uint32_t num_arrays;
    const moe_fetch_array *arrays; /* in host memory */
    const int32_t *experts;        /* [count], in device memory */
    uint32_t count;
    uint32_t beside; /* 1 on a side stream, where it should leave most of the device to the other's kernels */
    void *records;
    uint64_t record_bytes;
    void *stream;
} moe_fetch;

/* ---- The board: pinned memory through which the device and the core's thread talk ---- */

typedef enum moe_cache_ask {
    MOE_ASK_NOTHING = 0,
    MOE_ASK_SLOTS = 1, /* every miss crosses the link; the order says which of them stay */
    MOE_ASK_HELP = 2   /* the misses that the order does not list are the CPU's */
} moe_cache_ask;

/* An expert that a step needs, or that an order sends over the link. */
typedef struct moe_cache_use {
    uint16_t expert;
    int16_t slot;   /* in a report, -1 for a miss; in an order, -1 for an expert that does not stay */
    uint32_t pairs; /* in a report */
} moe_cache_use;

typedef struct moe_cache_report {
    uint32_t bank;
    uint32_t num_tokens;
    moe_cache_ask ask; /* MOE_ASK_NOTHING if there is no miss, or if an earlier report that asked is not finished */
    uint32_t num_uses;
    /* Of an earlier step that had asked for help: how long it took from `post` to `collect`. */
    uint32_t timed_bank;
    uint32_t timed_experts; /* that crossed the link; 0 if there is no news */
    uint64_t timed_ns;
    moe_cache_use uses[MOE_MAX_EXPERTS];
} moe_cache_report;

#define MOE_CACHE_REPORTS 32

/* The four counters hold numbers of reports, which start from 1 and wrap around. A writer stores one with release
 * order, after all that it announces. Each side writes cache lines of its own. */
typedef struct moe_cache_board {
    /* The device's. It leaves a report out rather than overwrite one that is not finished. */
    uint32_t posted;
    uint32_t abandoned; /* it no longer waits for this one's order */
    uint32_t jammed;    /* 1 once a step has given up waiting for its turn */
    uint32_t reserved[29];
    /* The core's. */
    uint32_t finished; /* it has read this report, and written any output */
    uint32_t ordered;
    uint32_t num_moves;   /* at most what the step's first waves hold */
    uint32_t patience_us; /* how long `collect` waits; 0 if the CPU has no work, and then the report is finished */
    uint32_t reserved_too[28];
    moe_cache_use moves[MOE_MAX_EXPERTS];
    moe_cache_report reports[MOE_CACHE_REPORTS]; /* by their numbers' remainders */
} moe_cache_board;

/* ---- A step ---- */

#define MOE_CACHE_SCRATCH_BYTES(num_experts) (64 + 4 * (uint64_t)(num_experts))

/* Pointers are as the device sees them. */
typedef struct moe_cache_step {
    uint32_t struct_size;
    uint32_t bank;     /* for the report */
    moe_cache_ask ask; /* what to ask, if there are misses */
    moe_dtype dtype;
    uint32_t num_tokens;
    uint32_t hidden_size;
    uint32_t top_k;
    uint32_t num_ids;
    uint32_t num_experts;
    uint32_t first_place;  /* the bank's experts have the places from this on */
    uint64_t expert_bytes; /* in host memory, for the counts */
    const int32_t *expert_ids;
    const float *expert_weights;
    const int32_t *expert_map; /* NULL if ids are experts */
    const void *input;
    void *kept_input; /* if it is not NULL, `post` copies the input there if there are misses */
    void *output;

    /* The pool's tables, with -1 for none; NULL if no expert stays. `post` takes an ordered slot from its owner, and
     * `end` gives it to the new one. An owner counts only while its place names the slot. */
    int32_t *slot_of_place;
    int32_t *place_of_slot;

    /* Misses that do not stay take slots from first_transit on: wave w starts w * wave_experts further if it is a
     * joined one. Without joined waves, the misses are spread evenly. Late waves are filled only if the CPU fails. */
    uint32_t first_transit;
    uint32_t wave_experts;
    uint32_t num_waves;
    uint32_t joined_waves; /* so many of the first are multiplied along with the hits */
    uint32_t late_waves;
    uint32_t reserved;
    /* These are written, with -1 for none. Waves count through the late ones. */
    int32_t *maps; /* [1 + waves][num_ids], from ids to slots: of the hits, and of each wave that is not joined */
    int32_t *wave_sources; /* [waves][wave_experts], experts */
    int32_t *wave_slots;   /* the same shape */
    void *scratch;         /* MOE_CACHE_SCRATCH_BYTES, which last from `post` to `end` */

    /* In pinned memory. `post` fills the second to fourth before it asks for help, with experts in place of ids. */
    moe_cache_board *board;
    int32_t *host_experts;
    float *host_weights;
    void *host_input;
    const void *host_output;
    void *stream;
} moe_cache_step;

/* `device` is what moe_device_table.open returned, and `link` what this `open` did. The entries from `side_stream` on
 * only queue work, and are called on one thread at a time for a link. */
typedef struct moe_cache_table {
    uint32_t struct_size;
    uint32_t reserved;
    moe_status (*free_bytes)(void *device, uint64_t *bytes, moe_error *error);
    /* Pins whole pages of host memory, and gives the address by which the device reads and writes them. */
    moe_status (*pin)(void *device, void *memory, uint64_t bytes, void **address, moe_error *error);
    void (*unpin)(void *device, void *memory);
    moe_status (*open)(void *device, void **link, moe_error *error);
    void (*close)(void *link);
    /* Fills in the counts, and blocks. */
    moe_status (*count)(void *link, moe_cache_info *info, moe_error *error);

    /* A stream whose work can run beside that of `stream`, and joins a capture of it. It is asked for before `post`. */
    moe_status (*side_stream)(void *link, void *stream, void **side, moe_error *error);
    /* Later work on `stream` waits for what is now queued on `leader`. */
    moe_status (*follow)(void *link, void *stream, void *leader, moe_error *error);
    moe_status (*fetch)(void *link, const moe_fetch *fetch, moe_error *error);
    /* Waits for the step's turn among those of the link, reports, awaits any order, and writes the maps and waves. */
    moe_status (*post)(void *link, const moe_cache_step *step, moe_error *error);
    /* With MOE_ASK_HELP. Adds the CPU's output to the step's or, if that does not come, fills the late waves. */
    moe_status (*collect)(void *link, const moe_cache_step *step, moe_error *error);
    /* Ends the turn. If not all of the step could be queued, num_waves is 0 here, so that no slot gets an owner. */
    moe_status (*end)(void *link, const moe_cache_step *step, moe_error *error);
} moe_cache_table;

MOE_END_DECLS

#endif
