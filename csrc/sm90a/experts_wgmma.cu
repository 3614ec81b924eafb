// Experts on the wgmma kernel (kernel.cuh). A Work is a tile of rows of one piece of an expert's
// tokens (common/experts.cuh). Its tile of x may run into the next expert's, and is not stored
// there.
#include "common/experts.cuh"
#include "sm90a/kernel.cuh"

namespace nvfp4 {
namespace {

using namespace sm90a;

struct ExpertSchedule {
  using Shared = ExpertTable;

  Problem problem;
  const int32_t* offsets;
  int row_tiles;
  int tile_tokens;

  __device__ void prepare(Shared& table) const {
    table.build({problem.params, offsets}, tile_tokens);
  }
  __device__ int size(const Shared& table) const { return table.pieces() * row_tiles; }
  __device__ bool static_weight() const { return false; }

  __device__ Work work(const Shared& table, int index) const {
    const ExpertPiece piece = table[index / row_tiles];
    return {&problem, piece.expert, index % row_tiles * kTileRows, piece.token, piece.token_end};
  }
};

}  // namespace

void experts_wgmma(const ExpertParams& params, int tile_tokens, cudaStream_t stream) {
  const LinearParams& p = params.linear;
  check_experts(params);
  if (p.tokens == 0 || p.n == 0) return;
  const WgmmaConfig config{tile_tokens, 1};
  ExpertSchedule schedule{make_problem(p, config, false), params.offsets,
                          int(ceil_div(p.n, kTileRows)), tile_tokens};
  const int64_t works = most_pieces(p, tile_tokens) * schedule.row_tiles;
  launch_schedule(schedule, works, config, stream);
}

static void launch_call(const ExpertParams& p, const Call& call) {
  experts_wgmma(p, call.config<1>()[0], call.stream);
}
const Registered<ExpertParams> kRegistered("wgmma", launch_call);

}  // namespace nvfp4
