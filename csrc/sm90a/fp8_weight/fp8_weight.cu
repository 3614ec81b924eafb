// 16-bit tokens times a weight that is stored in FP8, with at most one scale in each row.
//
// The work is divided as in wide/kernel.cuh, with the same schedules. One warp loads the tokens and
// one the codes. Consumers widen the codes exactly, and the scales multiply their sums.
#include "sm80/fp8/weight.cuh"
#include "sm90a/mainloop/roles.cuh"
#include "sm90a/schedule/other_weights.cuh"

namespace nvfp4::sm90a {
namespace {

constexpr int kMostStages = 4;
constexpr int kBoxK = 128;  // one swizzled row of codes

struct Fp8Stage {
  uint8_t codes[kStageK / kBoxK][kTileRows][kBoxK];  // 16-byte piece p of row r is at p ^ r % 8
};

// Of a wgmma's 16 k, lane t of a quad takes the pairs t and t + 4, for its two rows.
template <FloatType kTokenType>
class Fp8WeightReader : public RowReader {
 public:
  using Stage = Fp8Stage;
  static constexpr FloatType kType = kTokenType;
  static constexpr float kRescale = 1.0f;

  struct Piece {
    uint32_t pairs[4][2][2];  // by wgmma and row

    __device__ uint32_t loaded() const {
      uint32_t all = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) all |= pairs[i / 4][i / 2 % 2][i % 2];
      return all;
    }
  };

  __device__ explicit Fp8WeightReader(const Fp8Weight& weight) : weight_(weight) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int piece = i / 2 ^ lane_row() % 8, pair = 4 * (i % 2 ^ swaps()) + threadIdx.x % 4;
      offsets_[i / 2][i % 2] = kept(lane_row() * kBoxK + 16 * piece + 2 * pair);
    }
  }

  __device__ void start(const Tile& tile) {
    const auto scale_of_row = [&](int r) {
      return first_scale_of(weight_, min(tile.row + lane_row() + r, weight_.n - 1));
    };
    load_scales(weight_, {scale_of_row(0), scale_of_row(1)}, 0, scale_bits_);
  }

  __device__ float row_factor(int r) const { return scale_of(weight_, scale_bits_[r]); }

  __device__ Piece read(const Stage& stage, int step) const {
    Piece piece;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int wgmma = i / 4, r = i / 2 % 2;
      piece.pairs[wgmma][r][i % 2] = *reinterpret_cast<const uint16_t*>(
          stage.codes[step / 2][r] + offsets_[(step % 2 * 4 + wgmma) ^ r][i % 2]);
    }
    return piece;
  }

  __device__ void dequantize(const Piece& piece, Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int wgmma = i / 2, r = i % 2;
      const uint32_t codes = prmt(piece.pairs[wgmma][r][0], piece.pairs[wgmma][r][1], in_order_);
      fragments[wgmma][r] = widen_pair<kType>(codes, 0);
      fragments[wgmma][2 + r] = widen_pair<kType>(codes, 1);
    }
  }

 private:
  // Rows eight apart share their banks, so half the warp loads its second pair first.
  __device__ static int swaps() { return lane_row() / 8 % 2; }

  const Fp8Weight& weight_;
  uint32_t scale_bits_[2];
  int offsets_[8][2];  // of the lane's pairs in each piece of its first row
  const uint32_t in_order_ = kept(swaps() ? 0x1054 : 0x5410);
};

// Called by one thread.
__device__ void copy_fp8_codes(const Tile& tile, Pipe& pipe, WaitOnce& wait) {
  const Problem& problem = *tile.problem;
  prefetch_map(problem.codes);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += kStageK, pipe.advance()) {
    auto& stage = *reinterpret_cast<Fp8Stage*>(pipe.wait_until_free());
    pipe.full_barrier().arrive_and_expect(sizeof(stage));
    wait();
#pragma unroll
    for (int box = 0; box < kStageK / kBoxK; ++box) {
      load_box(stage.codes[box], problem.codes, {(k + box * kBoxK) / kWordBytes, tile.row, 0},
               pipe.full_barrier(), problem.eviction);
    }
  }
}

template <class Base>
struct WithFp8Weight : Base {
  static constexpr Terms kTerms = Terms::kOfGroups;  // the fewest

  Fp8Weight weight;
};

template <class Form, class Schedule>
__global__ void __launch_bounds__(kThreads, 1)
    fp8_weight_wgmma_kernel(const __grid_constant__ Schedule schedule, const Slots slots) {
  let_next_kernel_start();
  Queues queues = open_queues<Schedule>(slots, 0, 1);
  __syncthreads();

  const int producer = warp_index() - kConsumerWarps;
  if (producer < 0) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    return consume<Form::kTokens>(schedule, queues, Fp8WeightReader<Form::kType>(schedule.weight),
                                  0);
  }
  asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
  WaitOnce wait;
  if (producer == 1) {
    if (elect_one())
      for_each_tile(schedule,
                    [&](const Tile& tile) { copy_fp8_codes(tile, queues.weights, wait); });
  } else if (producer == 0 && elect_one()) {
    for_each_tile(schedule, [&](const Tile& tile) {
      copy_tokens<2>(tile, Form::kTokens, queues.tokens, queues.barriers.tokens.full, wait);
    });
  }
}

void launch(const Fp8LinearParams& layer, const Call& call) {
  const Fp8Weight& weight = layer.weight;
  require(weight.scale_row_stride == 1, "the wgmma kernel takes one FP8 scale in a row");
  LinearParams p{{{layer.out, layer.x.type, weight.n, 1}},
                 layer.x,
                 {weight.codes, weight.k},
                 layer.tokens,
                 weight.n,
                 weight.k,
                 1};
  p.bias = layer.bias;
  const CUtensorMap codes = make_tensor_map({weight.codes, p.k, p.n, 1, p.k, 0}, kBoxK, kTileRows,
                                            CU_TENSOR_MAP_SWIZZLE_128B);
  with_dense_schedule(p, codes, call, [&](auto dense) {
    const bool is_read_once = p.tokens <= dense.problem.tile_tokens;
    dense.problem.eviction = is_read_once ? eviction_of_stream(p.weight) : Eviction::kNormal;
    using Schedule = WithFp8Weight<decltype(dense)>;
    const Schedule schedule{dense, weight};
    launch_with_stages<Fp8Stage>(
        schedule, kMostStages, call, [&](auto form, auto shape, auto slots) {
          launch_dependent<fp8_weight_wgmma_kernel<decltype(form), Schedule>>(shape, call.stream,
                                                                              schedule, slots);
        });
  });
}

const Registered<Fp8LinearParams> kRegistered("wgmma", launch);

}  // namespace
}  // namespace nvfp4::sm90a
