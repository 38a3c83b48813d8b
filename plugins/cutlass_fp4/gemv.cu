// grouped_gemv_w4a4_sm90: the matrix-vector kernel of gemv.h. It dequantizes both operands exactly and multiplies them
// on 16-bit mma.sync, so the same code runs on Hopper and on every Blackwell.
//
// The weights are the A operand and a group's rows the eight columns of B. The order of a sum's terms is free, so lane
// 4g + t takes columns 32t to 32t + 31 of each chunk: 16 bytes of codes, of one row in each half of its fragment. Those
// rows lie 32 apart, in pairs, as the rows do whose scales share a sector.
#include "common/cuda/mma.cuh"
#include "cutlass_fp4/activation.cuh"
#include "cutlass_fp4/gemv_input.cuh"

namespace
{

// A sector of scales is a sixteenth of a tile, whose other rows belong to warps that run at about the same time.
MOE_DEVICE void copy_scales(uint32_t to, const void *from)
{
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The top bit of each byte from `signs`, and the rest from `sizes`. The compiler would spend two instructions.
MOE_DEVICE uint32_t merge_bytes(uint32_t signs, uint32_t sizes)
{
    uint32_t merged;
    asm("lop3.b32 %0, %1, %2, 0x80808080, 0xe4;" : "=r"(merged) : "r"(signs), "r"(sizes));
    return merged;
}

// Codes i and i + 4 of a word's eight, times their scale. Placed at the low end of the exponent, a code is too small by
// a power of two: 2^14 in fp16, which is left to the sums, and 2^126 in bf16.
template <moe_block_kind Kind>
MOE_DEVICE void dequantize(uint32_t (&pairs)[4], uint32_t word, typename operand_type<Kind>::pair scale,
                           const uint32_t (&shifts)[3])
{
    if constexpr (Kind == MOE_BLOCKS_NVFP4) {
        const uint32_t bytes[2] = {merge_bytes(word * shifts[1], word * shifts[0]), merge_bytes(word, word >> 3)};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t placed = bytes[i % 2] * (i < 2 ? shifts[2] : 1) & 0x8e008e00;
            pairs[i] = bit_cast<uint32_t>(__hmul2(bit_cast<fp16::pair>(placed), scale));
        }
    } else {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t code = word >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
            const uint32_t placed = code * (0x1040 >> i % 2 * 4) & 0x81c081c0; // one product does both shifts
            const bf16::pair value = __hmul2(bit_cast<bf16::pair>(placed), __float2bfloat162_rn(0x1p126F));
            pairs[i] = bit_cast<uint32_t>(__hmul2(value, scale));
        }
    }
}

constexpr uint32_t stage_chunks = FP4_GEMV_STAGE_CHUNKS, ring_bytes = FP4_GEMV_STAGES * FP4_GEMV_STAGE_BYTES;
static_assert(stage_chunks == 2 && FP4_GEMV_STAGES == 2, "as the loop of multiply_chunks has it");

// Shared memory has every warp's stages, and then every team's input.
struct warp_place {
    uint32_t lane, warp, team, member; // `member` counts the team's warps
    uint32_t pair, split;              // of the team
    uint32_t ring, input;

    MOE_DEVICE warp_place(const fp4_gemv_args &args, uint32_t thread, const void *shared)
        : lane(thread % 32), warp(uniform(thread / 32)), team(warp >> args.team_shift),
          member(warp - (team << args.team_shift)), pair(team * args.per_split >> 16),
          split(team - pair * args.split.splits), ring(shared_address(shared) + warp * ring_bytes),
          input(shared_address(shared) + blockDim.x / 32 * ring_bytes + (warp - member) * FP4_GEMV_INPUT_BYTES)
    {
    }

    // The matrix's chunk that is the split's `index`th.
    MOE_DEVICE uint32_t chunk(const fp4_gemv_args &args, uint32_t index) const
    {
        return (index / stage_chunks * args.split.splits + split) * stage_chunks + index % stage_chunks;
    }
};

// One warp's weights, and its sums. A stage has the codes of 16 rows, of which the odd ones swap their chunks so that
// no two meet in a bank. The scales follow: [half][tile][row of the pair], 16 bytes as a tile has them.
template <moe_block_kind Kind>
struct stream {
    using T = operand_type<Kind>;
    static constexpr uint32_t chunk_tiles = Kind == MOE_BLOCKS_NVFP4 ? 2 : 1, stage_tiles = stage_chunks * chunk_tiles;
    static constexpr uint32_t row_bytes = 64 * stage_chunks, row_lanes = row_bytes / 16, copy_rows = 32 / row_lanes;
    static constexpr uint32_t scales_at = FP4_GEMV_FRAGMENT_ROWS * row_bytes;
    static constexpr float sum_unit = Kind == MOE_BLOCKS_NVFP4 ? 0x1p14F : 1;

    const fp4_gemv_args &args;
    uint32_t lane, gated, top;
    const uint8_t *codes, *scales; // the next to fetch
    int32_t chunks_left;           // of the matrix, from there on
    uint32_t codes_to, scales_to;  // this and the next: the lane's places in the first stage
    uint32_t own_codes, own_scales;
    float sums[4] = {}, odd_sums[4] = {}; // two chains of products, where there are registers for them

    MOE_DEVICE stream(const fp4_gemv_args &a, const warp_place &at, bool is_gated)
        : args(a), lane(at.lane), gated(is_gated),
          top(blockIdx.z * FP4_PADDING + ((blockIdx.x << a.team_shift) + at.member) * (gated ? 2 : 4))
    {
        const fp4_weights &w = a.weights;
        const uint32_t first = at.chunk(a, 0), g = lane / 4, t = lane % 4, copied = lane / row_lanes;
        chunks_left = w.cols / FP4_GEMV_CHUNK_COLS - first;
        codes = w.codes + uint64_t{row(copied, 0)} * (w.cols / 2) + (first * 64 + lane % row_lanes * 16);
        scales = w.scales + moe_scale_index(MOE_SCALES_128X4, w.rows, moe_block_count(Kind, w.cols),
                                            row(lane % 2, lane / 2 / stage_tiles),
                                            4 * (first * chunk_tiles + lane / 2 % stage_tiles));
        // The shuffle changes nothing, but keeps all of the address out of uniform registers: see copy_16_once.
        codes_to = __shfl_sync(all_lanes, at.ring + (lane * 16 ^ copied % 2 * 64), lane);
        scales_to = at.ring + scales_at + lane * 16;
        own_codes = at.ring + g * row_bytes + g % 2 * 64 + t * 16;
        own_scales = at.ring + scales_at + g % 2 * 16 + g / 2 * 4 + (chunk_tiles == 2 ? t / 2 * 32 + t % 2 * 2 : t);
    }

    // With a gate, the high half is `up`.
    MOE_DEVICE uint32_t row(uint32_t g, uint32_t half) const
    {
        return top + g / 2 * 32 + (gated ? g % 2 + half * (args.weights.rows / 2) : g % 2 * 2 + half);
    }

    MOE_DEVICE void go_to(int32_t expert)
    {
        const uint64_t before = static_cast<uint64_t>(expert) * args.weights.rows * args.weights.cols;
        codes += before / 2;
        scales += before / moe_block_cols(Kind);
        chunks_left = expert < 0 ? 0 : chunks_left;
    }

    // `stage` is an offset in the ring.
    MOE_DEVICE void fetch(uint32_t stage)
    {
        const uint32_t stride = args.weights.cols / 2, step = args.split.splits * stage_chunks;
        uint32_t to = codes_to + stage;
        asm volatile("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(to));
        if (static_cast<int32_t>(lane % row_lanes / 4) < chunks_left) {
#pragma unroll
            for (uint32_t i = 0; i < FP4_GEMV_FRAGMENT_ROWS; i += copy_rows)
                copy_16_once(to, i * row_bytes, codes + uint64_t{row(i % 8, i / 8) - top} * stride);
        }
        if (lane < 4 * stage_tiles && static_cast<int32_t>(lane / 2 % stage_tiles / chunk_tiles) < chunks_left)
            copy_scales(scales_to + stage, scales);
        commit_copies();
        codes += step * 64;
        scales += step * 512 * chunk_tiles;
        chunks_left -= step;
    }

    MOE_DEVICE void fill_ring()
    {
#pragma unroll
        for (uint32_t stage = 0; stage < ring_bytes; stage += FP4_GEMV_STAGE_BYTES)
            fetch(stage);
    }

    // Those of the lane's early and late 16 columns.
    static MOE_DEVICE uint32_t load_scales(uint32_t at)
    {
        uint32_t both;
        if constexpr (Kind == MOE_BLOCKS_NVFP4) {
            asm volatile("{ .reg .b16 two; ld.shared.b16 two, [%1]; cvt.rn.f16x2.e4m3x2 %0, two; }"
                         : "=r"(both)
                         : "r"(at));
            return both;
        } else {
            asm volatile("ld.shared.u8 %0, [%1];" : "=r"(both) : "r"(at));
            return __byte_perm(__float_as_uint(scale_value<Kind>(both)), 0, 0x3232);
        }
    }

    // `input` is the place of the lane's first word.
    MOE_DEVICE void multiply(uint32_t stage, uint32_t chunk, uint32_t input)
    {
        uint32_t words[2][4], both[2];
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            load_shared_16(words[half], (own_codes ^ chunk * 64) + stage + half * 8 * row_bytes);
            both[half] = load_scales(own_scales + stage + (half * stage_tiles + chunk * chunk_tiles) * 32);
        }
#pragma unroll
        for (uint32_t word = 0; word < 4; word++) {
            uint32_t b[4], low[4], high[4];
            load_shared_16(b, (input ^ word % 2 * 64) + word / 2 * 128);
            dequantize<Kind>(low, words[0][word], T::repeat(both[0], word / 2), args.shifts);
            dequantize<Kind>(high, words[1][word], T::repeat(both[1], word / 2), args.shifts);
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                const uint32_t a[4] = {low[i], high[i], low[i + 1], high[i + 1]};
                mma<T>(i && Kind == MOE_BLOCKS_NVFP4 ? odd_sums : sums, a, b + i);
            }
        }
    }
};

MOE_DEVICE void wait_for_team(const fp4_gemv_args &args)
{
    if (args.split.team_warps == 1)
        __syncwarp();
    else
        __syncthreads();
}

// The team works in rounds. Each thread quantizes a piece, which makes a few stages' worth of every row, and then each
// warp multiplies those. The weights' loads run on across rounds. Whatever is asked for after them arrives after them,
// so the first launch asks for its first piece before.
//
// Returns what the end needs, in one register: in the first lanes the rows' routing weights, and then the global
// scales.
template <moe_block_kind Kind, bool Down>
MOE_DEVICE float multiply_chunks(stream<Kind> &s, const warp_place &at, const row_group &group, float weight)
{
    const fp4_gemv_args &args = s.args;
    const fp4_factors *factors = args.weights.factors + max(group.expert, 0);
    const float input_scale = __ldg(&factors->input);
    const float held = at.lane < FP4_GEMV_GROUP_ROWS ? weight : __ldg(factors->weights + at.lane % 2);
    s.go_to(group.expert);
    if (Down)
        s.fill_ring();
    const uint32_t chunks = group.expert < 0 ? 0 : args.weights.cols / FP4_GEMV_CHUNK_COLS;
    const uint32_t per_count = __float2uint_ru(__fdividef(0x1p16F, group.count)) + 1; // exact for these few
    const uint32_t round_chunks = (4 / stage_chunks * args.split.team_warps * per_count >> 16) * stage_chunks;
    const uint32_t entry = at.member * 4 + at.lane / 8, own_index = entry * per_count >> 16;
    const uint32_t own_member = entry - own_index * group.count, column = min(at.lane / 4, group.count - 1);
    const uint32_t first_input = at.input + column * input_chunk_bytes + input_place(column, at.lane % 4, 0);
    uint32_t stage = 0;
    if (Down)
        wait_for_previous_kernel();
#pragma unroll 1
    for (uint32_t first = 0; first < args.split_chunks; first += round_chunks) {
        const uint32_t own_chunk = at.chunk(args, first + own_index);
        const bool wanted = own_index < round_chunks && own_chunk < chunks;
        const uint32_t col = own_chunk * FP4_GEMV_CHUNK_COLS + at.lane % 8 * FP4_PIECE_COLS;
        const input_piece<Down> piece(args, group.row(own_member), col, wanted);
        if (first != 0)
            wait_for_team(args);
        else if (!Down)
            s.fill_ring();
        if (__any_sync(all_lanes, wanted)) {
            float v[FP4_PIECE_COLS];
            piece.unpack(v, args);
            store_quantized<Kind>(at.input + entry * input_chunk_bytes, own_member, at.lane % 8, v, input_scale);
        }
        wait_for_team(args);
        const uint32_t end = min(at.chunk(args, first + round_chunks), chunks);
        uint32_t input = first_input;
#pragma unroll 1
        for (uint32_t chunk = at.chunk(args, first); chunk < end; chunk += args.split.splits * stage_chunks) {
            wait_for_copies<FP4_GEMV_STAGES - 1>();
            __syncwarp();
            s.multiply(stage, 0, input);
            if (chunk + 1 < end)
                s.multiply(stage, 1, input + group.count * input_chunk_bytes);
            __syncwarp();
            s.fetch(stage);
            input += stage_chunks * group.count * input_chunk_bytes;
            stage = FP4_GEMV_STAGE_BYTES - stage;
        }
    }
#pragma unroll
    for (int i = 0; i < 4 && Kind == MOE_BLOCKS_NVFP4; i++)
        s.sums[i] += s.odd_sums[i];
    return at.lane < FP4_GEMV_GROUP_ROWS ? held : held * input_scale;
}

// The first team gets the sums of all, added in their order.
MOE_DEVICE void add_teams(float (&sums)[4], const fp4_gemv_args &args, const warp_place &at)
{
    const uint32_t teams = blockDim.x / 32 >> args.team_shift, own = at.ring + at.lane * 16;
    if (teams == 1)
        return;
    __syncwarp();
    store_shared_16(own, bit_cast<uint4>(float4{sums[0], sums[1], sums[2], sums[3]}));
    __syncthreads();
#pragma unroll 4
    for (uint32_t team = 1; at.team == 0 && team < teams; team++) {
        uint32_t other[4];
        load_shared_16(other, own + team * (ring_bytes << args.team_shift));
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] += __uint_as_float(other[i]);
    }
}

template <typename Stream>
MOE_DEVICE float bias_of(const Stream &s, uint32_t expert, uint32_t half)
{
    const uint64_t before = static_cast<uint64_t>(expert) * s.args.weights.rows;
    return s.args.biases ? __ldg(s.args.biases + before + s.row(s.lane / 4, half)) : 0;
}

// A lane has sums of rows 2t and 2t + 1 of the group. `held` is as multiply_chunks says.
template <typename Stream>
MOE_DEVICE void finish_activations(Stream &s, const warp_place &at, const row_group &group, float held)
{
    const fp4_gemv_args &args = s.args;
    add_teams(s.sums, args, at);
    if (at.team != 0)
        return;
#pragma unroll 1
    for (uint32_t i = 0; i < min(group.count, 2U); i++) {
        const uint32_t member = 2 * (s.lane % 4) + i;
        const float weight = __shfl_sync(all_lanes, held, member);
        float v[2], gates[2];
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            const float sum =
                from_half<bf16>(to_half<bf16>((i ? s.sums[2 * half + 1] : s.sums[2 * half]) * s.sum_unit));
            const float scale = weight * __shfl_sync(all_lanes, held, FP4_GEMV_GROUP_ROWS + half);
            gates[half] = v[half] = fmaf(sum, scale, bias_of(s, group.expert, half));
        }
        apply_function(gates, args.function, args.glu);
        float *to = static_cast<float *>(args.output) +
                    (group.row(member) * (args.weights.rows >> args.gated) + s.row(s.lane / 4, 0));
        if (member < group.count && args.gated)
            *to = args.glu.is_situ ? situ(args.glu, v[0], v[1]) : gates[0] * glu_up(args.glu, v[1]);
        else if (member < group.count)
            *reinterpret_cast<float2 *>(to) = {gates[0], gates[1]};
    }
}

template <typename T>
MOE_DEVICE void store_output(const fp4_gemv_args &args, uint32_t col, float low, float high)
{
    uint32_t *to = static_cast<uint32_t *>(args.output) + (blockIdx.y * args.hidden_size + col) / 2;
    const float2 old = args.accumulate ? T::unpack(__ldcg(to)) : float2{0, 0};
    *to = T::pack(low + old.x, high + old.y);
}

template <typename Stream>
MOE_DEVICE void finish_products(Stream &s, const warp_place &at, const row_group &group, float held)
{
    const fp4_gemv_args &args = s.args;
    const uint32_t member = 2 * (s.lane % 4), col = s.row(s.lane / 4, 0);
    const float scale = __shfl_sync(all_lanes, held, FP4_GEMV_GROUP_ROWS);
    const float weights[2] = {__shfl_sync(all_lanes, held, member), __shfl_sync(all_lanes, held, member + 1)};
#pragma unroll
    for (uint32_t half = 0; half < 2 && group.expert >= 0; half++) {
        const float bias = at.split == 0 ? bias_of(s, group.expert, half) : 0;
#pragma unroll
        for (int i = 0; i < 2; i++)
            s.sums[2 * half + i] = fmaf(s.sums[2 * half + i] * s.sum_unit, scale, bias) * weights[i];
    }
    add_teams(s.sums, args, at);
    if (at.team != 0)
        return;
    if (args.split.by == FP4_BY_TOKEN) {
        if (member == 0 && col < args.hidden_size)
            args.is_bf16 ? store_output<bf16>(args, col, s.sums[0], s.sums[2])
                         : store_output<fp16>(args, col, s.sums[0], s.sums[2]);
        return;
    }
#pragma unroll
    for (uint32_t i = 0; i < 2 && member + i < group.count; i++)
        static_cast<uint32_t *>(args.output)[(group.row(member + i) * args.weights.rows + col) / 2] =
            bf16::pack(s.sums[i], s.sums[2 + i]);
}

template <moe_block_kind Kind, bool Down>
MOE_DEVICE void run_group(stream<Kind> &s, const warp_place &at, const row_group &group, const choice &picked)
{
    const float held = multiply_chunks<Kind, Down>(s, at, group, Down ? picked.output_weight : picked.input_weight);
    let_next_kernel_start();
    if (Down)
        finish_products(s, at, group, held);
    else
        finish_activations(s, at, group, held);
}

// `down` starts only once the first launch has waited, so it may read the routing at once.
template <bool Down>
MOE_DEVICE void start_block(const fp4_gemv_args &args)
{
    if (!Down)
        wait_and_let_next_start();
    const uint32_t rows = args.routing.tokens * (args.routing.top_k + args.routing.num_shared);
    if (!Down && args.row_of_pair && blockIdx.x + blockIdx.y + blockIdx.z == 0) {
#pragma unroll 1
        for (uint32_t row = threadIdx.x; row < rows; row += blockDim.x)
            args.row_of_pair[row] = read_row(args, row).expert < 0 ? -1 : static_cast<int32_t>(row);
    }
}

// With `Grouped`, a block has all pairs of an expert.
template <moe_block_kind Kind, bool Down, bool Grouped>
__global__ __launch_bounds__(32 *
                             GEMV_MAX_WARPS) void grouped_gemv_w4a4_sm90(const __grid_constant__ fp4_gemv_args args)
{
    extern __shared__ __align__(128) uint8_t shared[];
    if constexpr (Grouped) {
        start_block<Down>(args);
        for (uint32_t done = 0;; done += FP4_GEMV_GROUP_ROWS) {
            const row_group group = find_group(args, done, reinterpret_cast<int32_t *>(shared));
            if (group.expert < 0)
                break;
            uint32_t thread = threadIdx.x;
            pin(thread); // what is derived from it must not hold registers between groups
            const warp_place at(args, thread, shared);
            stream<Kind> s(args, at, !Down && args.gated);
            run_group<Kind, Down>(s, at, group, read_row(args, group.row(at.lane)));
            if (group.is_last)
                return;
            __syncthreads();
        }
        if (Down && blockIdx.x + blockIdx.y + blockIdx.z == 0) // one block must, in case no pair has an expert
            wait_for_previous_kernel();
    } else {
        const warp_place at(args, threadIdx.x, shared);
        stream<Kind> s(args, at, !Down && args.gated);
        const uint32_t row = Down ? blockIdx.y * (args.routing.top_k + args.routing.num_shared) + at.pair : blockIdx.y;
        start_block<Down>(args);
        const choice picked = read_row(args, row);
        if (Down || picked.expert >= 0)
            run_group<Kind, Down>(s, at, {picked.expert, 1, row, nullptr, true}, picked);
    }
}

template <bool Down>
const void *kernel_of(moe_block_kind kind, bool grouped)
{
    return grouped ? FP4_INSTANCE(grouped_gemv_w4a4_sm90, kind, Down, true)
                   : FP4_INSTANCE(grouped_gemv_w4a4_sm90, kind, Down, false);
}

} // namespace

const void *fp4_gemv_kernel(moe_block_kind kind, int down, int grouped)
{
    return down ? kernel_of<true>(kind, grouped) : kernel_of<false>(kind, grouped);
}
