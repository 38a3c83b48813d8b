// All that comes before the first GEMM, in one launch. A block finds the rows of its own tokens, and then reads each
// token once and writes it, quantized, to the row of every expert that it picked.
//
// A warp takes a run of 64 pieces of one token, two to a lane, which has a whole sector of scales or two. Tokens
// and codes pass through the cache as streams, which lets the staged scales stay in it.
#include "cutlass_fp4/places.cuh"
#include "cutlass_fp4/quantize.cuh"

namespace
{

constexpr uint32_t run_pieces = 64, warps = FP4_GATHER_THREADS / 32;

// ---- Sources of a piece. Columns past the row's end are zeros. ----

template <moe_block_kind Kind, typename T>
struct from_values {
    uint4 halves[2];
    float largest;
    piece<Kind> made;

    static MOE_DEVICE const uint16_t *address(const fp4_gather_args &args, uint64_t token, uint32_t col)
    {
        return static_cast<const uint16_t *>(args.input) + token * args.input_cols + col;
    }

    MOE_DEVICE void load(const fp4_gather_args &args, uint32_t token, uint32_t col)
    {
        const uint32_t cols = args.input_cols;
        const uint16_t *from = address(args, token, col);
        if (cols % 8 == 0) {
#pragma unroll
            for (uint32_t i = 0; i < 2; i++)
                halves[i] = col + 8 * i < cols ? __ldcs(reinterpret_cast<const uint4 *>(from) + i) : uint4{0, 0, 0, 0};
            return;
        }
        uint16_t each[FP4_PIECE_COLS];
#pragma unroll
        for (uint32_t i = 0; i < FP4_PIECE_COLS; i++)
            each[i] = col + i < cols ? from[i] : 0;
        memcpy(halves, each, sizeof halves);
    }

    // Whole warps must call it.
    MOE_DEVICE void measure()
    {
        float values[FP4_PIECE_COLS];
        unpack_piece<T>(values, halves);
        largest = largest_in_block<Kind>(values);
    }

    MOE_DEVICE void quantize(float global_scale)
    {
        // Or the compiler would unpack them once for all experts, into more registers than there are.
#pragma unroll
        for (uint4 &half : halves)
            asm volatile("" : "+r"(half.x), "+r"(half.y), "+r"(half.z), "+r"(half.w));
        float values[FP4_PIECE_COLS];
        unpack_piece<T>(values, halves);
        made = quantize_piece<Kind>(values, largest, global_scale);
    }
};

template <moe_block_kind Kind>
struct from_codes {
    piece<Kind> made;

    static MOE_DEVICE const uint8_t *address(const fp4_gather_args &args, uint64_t token, uint32_t col)
    {
        return args.given.codes + token * moe_block_row_bytes(Kind, args.input_cols) + moe_block_row_bytes(Kind, col);
    }

    MOE_DEVICE void load(const fp4_gather_args &args, uint32_t token, uint32_t col)
    {
        const fp4_codes &given = args.given;
        const uint32_t row_bytes = moe_block_row_bytes(Kind, args.input_cols), first = moe_block_row_bytes(Kind, col);
        const uint8_t *from = address(args, token, col);
#pragma unroll
        for (uint32_t i = 0; i < made.words; i++) {
            made.codes[i] = 0;
            if (row_bytes % 4 == 0 && first + 4 * i < row_bytes) {
                made.codes[i] = reinterpret_cast<const uint32_t *>(from)[i];
                continue;
            }
            // The spare half of an odd row's last byte meets a weight of zero.
#pragma unroll
            for (uint32_t byte = 4 * i; byte < 4 * i + 4; byte++)
                made.codes[i] |= first + byte < row_bytes ? static_cast<uint32_t>(from[byte]) << byte % 4 * 8 : 0;
        }
        const uint32_t block = col / moe_block_cols(Kind), blocks = moe_block_count(Kind, args.input_cols);
        const uint64_t at = moe_scale_index(given.layout, given.run_tokens, blocks, given.first_token + token, block);
        made.scale = block < blocks ? given.scales[at] : 0;
    }

    MOE_DEVICE void measure()
    {
    }

    MOE_DEVICE void quantize(float)
    {
    }
};

// ---- Writing rows. A lane has the pieces `index` and `index` + 32. ----

template <moe_block_kind Kind>
MOE_DEVICE void store_both_codes(const fp4_gather_args &args, uint64_t row, uint32_t index, const piece<Kind> &first,
                                 const piece<Kind> &second)
{
    const uint32_t cols = args.first.weights.cols;
    auto *to = reinterpret_cast<piece_codes<Kind> *>(args.first.codes + row * moe_block_row_bytes(Kind, cols));
    if (index < cols / FP4_PIECE_COLS)
        __stcs(to + index, codes_of(first));
    if (index + 32 < cols / FP4_PIECE_COLS)
        __stcs(to + index + 32, codes_of(second));
}

template <moe_block_kind Kind>
MOE_DEVICE void store_both_scales(const fp4_gather_args &args, const place &to, uint32_t index,
                                  const piece<Kind> &first, const piece<Kind> &second)
{
    const uint32_t cols = args.first.weights.cols;
    const auto store = [&](uint32_t block, uint8_t scale) {
        if (args.staging.scales && block < fp4_staged_bytes(Kind, cols))
            args.staging.scales[static_cast<uint64_t>(to.row) * fp4_staged_bytes(Kind, cols) + block] = scale;
        else if (!args.staging.scales && block < moe_block_count(Kind, cols))
            args.first.scales[moe_scale_index(MOE_SCALES_128X4, 0, moe_block_count(Kind, cols), to.scale_row, block)] =
                scale;
    };
    if constexpr (Kind == MOE_BLOCKS_NVFP4) {
        store(index, first.scale);
        store(index + 32, second.scale);
    } else { // two lanes have each scale
        store(index / 2 + index % 2 * 16, index % 2 ? second.scale : first.scale);
    }
}

template <moe_block_kind Kind, typename Source>
MOE_DEVICE void copy_run(const fp4_gather_args &args, counters c, const place *places, uint32_t token, uint32_t run)
{
    const routing &r = args.routing;
    const uint32_t index = run * run_pieces + threadIdx.x % 32;
    Source first, second;
    first.load(args, token, index * FP4_PIECE_COLS);
    second.load(args, token, (index + 32) * FP4_PIECE_COLS);
    first.measure();
    second.measure();
    float global_scale = NAN;
    uint32_t source = 0;
    for (uint32_t pair = 0; pair < r.top_k + r.num_shared; pair++) {
        place to;
        if (pair < r.top_k) {
            to = places[pair];
        } else {
            const uint32_t expert = r.num_experts + pair - r.top_k, row = c.next[expert] + token;
            to = {static_cast<int32_t>(row), row + c.scale_shift[expert], args.first.weights.factors[expert].input};
        }
        if (to.row < 0)
            continue;
        const bool is_new = to.global_scale != global_scale; // experts that agree on it share the work
        if (is_new) {
            global_scale = to.global_scale;
            source = to.row;
            first.quantize(global_scale);
            second.quantize(global_scale);
        }
        store_both_codes(args, to.row, index, first.made, second.made);
        if (is_new || !args.staging.scales)
            store_both_scales(args, to, index, first.made, second.made);
        if (args.staging.scales && index == 0)
            args.staging.source[to.scale_row] = source;
    }
}

// Each warp turns 128 rows of 32 staged scales into eight tiles.
template <moe_block_kind Kind>
MOE_DEVICE void swizzle_scales(const fp4_gather_args &args)
{
    const uint32_t tiles_down = __ldcg(&args.sorted.totals->tiles);
    const fp4_staging &staging = args.staging;
    const uint32_t cols = args.first.weights.cols, blocks = moe_block_count(Kind, cols);
    const uint32_t stride = fp4_staged_bytes(Kind, cols), across = stride / 32, lane = threadIdx.x % 32;
    for (uint32_t item = threadIdx.x / 32 * gridDim.x + blockIdx.x; item < tiles_down * across;
         item += gridDim.x * warps) {
        const uint32_t tile = item / across, block = item % across * 32, rows = __ldcg(staging.tile_rows + tile);
        uint32_t words[4][8];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            const uint64_t source = __ldcg(staging.source + tile * 128 + 32 * i + lane);
            const auto *from = reinterpret_cast<const uint4 *>(staging.scales + source * stride + block);
            const bool exists = 32 * i + lane < rows;
            const uint4 loaded[2] = {exists ? from[0] : uint4{}, exists ? from[1] : uint4{}};
            memcpy(words[i], loaded, sizeof loaded);
        }
#pragma unroll
        for (uint32_t i = 0; i < 8; i++) {
            uint8_t *to =
                args.first.scales + moe_scale_index(MOE_SCALES_128X4, 0, blocks, tile * 128 + lane, block + 4 * i);
            if (block + 4 * i < blocks)
                *reinterpret_cast<uint4 *>(to) = {words[0][i], words[1][i], words[2][i], words[3][i]};
        }
    }
}

// ---- The kernel ----

template <moe_block_kind Kind, typename Source>
MOE_DEVICE void gather(const fp4_gather_args &args)
{
    extern __shared__ uint32_t by_expert[];
    __shared__ place places[FP4_GATHER_THREADS];
    const routing &r = args.routing;
    const counters c = {by_expert, by_expert + r.num_experts + r.num_shared};
    const uint32_t first_token = blockIdx.x * args.block_tokens,
                   tokens = min(args.block_tokens, r.tokens - first_token);
    const uint32_t runs = (args.first.weights.cols / FP4_PIECE_COLS + run_pieces - 1) / run_pieces;
    const auto prefetch = [&](uint32_t item) {
        const uint32_t col = (item % runs * run_pieces + threadIdx.x % 32 * 2) * FP4_PIECE_COLS;
        if (item < tokens * runs && col < args.input_cols)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(Source::address(args, first_token + item / runs, col)));
    };

    // Reading the ids first brings them to the cache for all blocks. Memory then stays busy during the sort.
    const choice picked = threadIdx.x < tokens * r.top_k
                              ? read_pair(r, first_token + threadIdx.x / r.top_k, threadIdx.x % r.top_k)
                              : choice{-1, 0, 0};
    prefetch(threadIdx.x / 32);
    prefetch(threadIdx.x / 32 + warps);
    find_places(args, c, first_token, tokens, picked, places);

    for (uint32_t item = threadIdx.x / 32; item < tokens * runs; item += warps) {
        prefetch(item + 2 * warps);
        copy_run<Kind, Source>(args, c, places + item / runs * r.top_k, first_token + item / runs, item % runs);
    }
    if (args.staging.scales) {
        cooperative_groups::this_grid().sync();
        swizzle_scales<Kind>(args);
    }
}

template <moe_block_kind Kind, typename T>
__global__ __launch_bounds__(FP4_GATHER_THREADS) void gather_and_quantize(const __grid_constant__ fp4_gather_args args)
{
    gather<Kind, from_values<Kind, T>>(args);
}

template <moe_block_kind Kind>
__global__ __launch_bounds__(FP4_GATHER_THREADS) void gather_codes(const __grid_constant__ fp4_gather_args args)
{
    gather<Kind, from_codes<Kind>>(args);
}

} // namespace

const void *fp4_gather_kernel(moe_block_kind kind, moe_dtype type)
{
    return type == MOE_BF16 ? FP4_INSTANCE(gather_and_quantize, kind, bf16)
                            : FP4_INSTANCE(gather_and_quantize, kind, fp16);
}

const void *fp4_gather_codes_kernel(moe_block_kind kind)
{
    return FP4_INSTANCE(gather_codes, kind);
}
