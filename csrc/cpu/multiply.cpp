// A layer, or experts. The tokens are cut into parts that L2 holds, and put in the order of
// instruction_set.h. Threads then take tasks: one part, by 96 rows of its weight.
#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "common/format/addresses.h"
#include "common/math.h"
#include "cpu/epilogue.h"
#include "cpu/operations.h"

namespace nvfp4::cpu {
namespace {

constexpr int64_t kPartBytes = 512 << 10;
constexpr int64_t kRoundBytes = 16 << 20;  // of the parts that are held at once

struct Part {
  int64_t batch;
  int64_t token;
  int tokens;
  bool in_pairs;
  int64_t start;     // of its words, among the round's
  TokenSet skipped;  // whose results another part stores
};

struct alignas(64) Line {
  uint32_t words[16];
};

// Returns the memory of their scales.
std::vector<float> point_at_rows(const Fp8Matrix& weight, int64_t row, WeightRows& rows) {
  const int64_t pitch = ceil_div(weight.k / kFp8Columns, 4) * 4;  // the longest chunk has four
  rows.scale_period = weight.block_columns < weight.k ? weight.block_columns : 0;
  const auto band = [&](int r) { return (row + r) / weight.block_rows - row / weight.block_rows; };
  std::vector<float> scales((band(rows.count - 1) + 1) * pitch);
  for (int r = 0; r < rows.count; ++r) {
    float* own = scales.data() + band(r) * pitch;
    if (r == 0 || band(r) != band(r - 1)) weight.spread_scales(row + r, own);
    rows.codes[r] = weight.codes + (row + r) * weight.k;
    rows.scales[r] = reinterpret_cast<const uint8_t*>(own);
  }
  return scales;
}

void run_task(const LinearParams& p, Products::Loop loop, const Part& part, const uint32_t* words,
              int64_t row, const Fp8Matrix* fp8 = nullptr) {
  WeightRows rows;
  rows.quad_stride = fp8 ? 0 : scale_quad_stride(p.weight);
  rows.blocks = p.k / kBlockSize;
  rows.count = std::min<int64_t>(kTaskRows, p.n - row);
  std::vector<float> fp8_scales;
  if (fp8) {
    fp8_scales = point_at_rows(*fp8, row, rows);
  } else {
    for (int r = 0; r < rows.count; ++r) {
      rows.codes[r] = code_row(p.weight, part.batch, row + r);
      rows.scales[r] = scale_row(p.weight, part.batch, row + r);
    }
  }
  float sums[kTaskTokens * kTaskRows];
  loop(rows, words, part.tokens, sums);
  with_type(p.out.type, [&](auto zero) {
    store_task<decltype(zero)>(p, part.batch, part.token, part.tokens, part.skipped, row,
                               rows.count, sums);
  });
}

// An NVFP4 token's words, as bytes if the instruction set takes those. They start as zeros.
void pack_vector(const InstructionSet& set, const PackedParams& p, int64_t batch, uint32_t* words) {
  const uint8_t *codes = code_row(p.packed_x, batch, 0), *scales = scale_row(p.packed_x, batch, 0);
  for (int64_t i = 0, lane = 0; i < p.k / 8; ++i, ++lane) {
    if (lane == set.lanes) lane = 0, words += (set.bytes ? 4 : 8) * set.lanes;
    const auto put = [&](int step, auto value) {
      std::memcpy(words + step * set.lanes + lane, &value, 4);
    };
    const float scale = scale_of(scales[scale_column(p.packed_x, i / 2)]);
    std::array<int8_t, 4> doubled[2];
    int sum = 0;
    for (int j = 0; j < 8; ++j)
      sum += doubled[j % 2][j / 2] = kDoubledCodes.values[codes[4 * i + j / 2] >> j % 2 * 4 & 15];
    if (set.bytes) {
      put(0, doubled[0]), put(1, doubled[1]), put(2, -kByteBias * sum),
          put(3, scale * kCodeUnit / 4);
    } else {
      for (int j = 0; j < 8; ++j) put(j, doubled[j % 2][j / 2] * scale / 2);
    }
  }
}

class Multiplication {
 public:
  Multiplication(const InstructionSet& set, const LinearParams& p, const Fp8Matrix* fp8 = nullptr)
      : set_(set),
        p_(p),
        fp8_(fp8),
        format_(fp8 ? set.fp8 : set.nvfp4),
        chunks_(ceil_div(p.k, 8 * set.lanes)) {}

  void add(int64_t batch, int64_t token, int64_t end) {
    const bool has_pairs = format_.pairs.few && p_.x.type == FloatType::kBFloat16;
    const int64_t most = std::clamp<int64_t>(kPartBytes / (4 * words_of_token(has_pairs)) / 32 * 32,
                                             32, kTaskTokens);
    for (; token < end; token += most) {
      const Part part{batch, token, int(std::min(most, end - token))};
      // Each loop takes the whole part, since the number of tokens decides the order of the sums.
      const TokenSet in_floats = has_pairs ? with_extreme_values(part) : ~TokenSet();
      if (in_floats.count() < size_t(part.tokens)) queue(part, true, in_floats);
      if (in_floats.any()) queue(part, false, ~in_floats);
    }
  }

  void finish_round() {
    if (parts_.empty()) return;
    const std::unique_ptr<Line[]> lines(new Line[ceil_div(words_, 16)]);
    auto* words = reinterpret_cast<uint32_t*>(lines.get());
    const int64_t parts = parts_.size(), tasks = ceil_div(p_.n, kTaskRows);
    for_each_in_parallel(parts, ceil_div(words_, parts),
                         [&](int64_t i) { pack(parts_[i], words + parts_[i].start); });
    for_each_in_parallel(parts * tasks, kTaskRows * p_.k, [&](int64_t i) {
      const Part& part = parts_[i / tasks];
      const Products& products = part.in_pairs ? format_.pairs : format_.floats;
      run_task(p_, group_of(part) == 1 ? products.few : products.many, part, words + part.start,
               i % tasks * kTaskRows, fp8_);
    });
    parts_.clear();
    words_ = 0;
  }

 private:
  void queue(const Part& part, bool in_pairs, const TokenSet& skipped) {
    parts_.push_back({part.batch, part.token, part.tokens, in_pairs, words_, skipped});
    words_ += padded_tokens(part) * words_of_token(in_pairs);
    if (4 * words_ >= kRoundBytes) finish_round();
  }

  int64_t words_of_token(bool in_pairs) const { return chunks_ * (in_pairs ? 4 : 8) * set_.lanes; }

  // That lie side by side, word by word.
  int group_of(const Part& part) const { return part.tokens <= set_.lanes ? 1 : 2 * set_.lanes; }
  int padded_tokens(const Part& part) const {
    return ceil_div(part.tokens, group_of(part)) * group_of(part);
  }

  const uint16_t* token_of(const Part& part, int index) const {
    return static_cast<const uint16_t*>(p_.x.data) + part.batch * p_.x.batch_stride +
           (part.token + index) * p_.x.row_stride;
  }

  // Products of pairs flush subnormals to zero, and values under 2^-96 could make those. Sums
  // of FP8 codes come before their scales, and could overflow with values of 2^96 or more.
  TokenSet with_extreme_values(const Part& part) const {
    const uint16_t large = (127 + 96) << 7, large_sizes = fp8_ ? 0x7F80 - large : 0;
    TokenSet extreme;
    for (int t = 0; t < part.tokens; ++t) {
      const uint16_t* x = token_of(part, t);
      uint16_t found = 0;
      for (int64_t k = 0; k < p_.k; ++k) {
        const uint16_t size = x[k] & 0x7FFF;
        found |= (uint16_t(size - 1) < (127 - 96) << 7) | (uint16_t(size - large) < large_sizes);
      }
      extreme[t] = found;
    }
    return extreme;
  }

  void pack(const Part& part, uint32_t* words) const {
    fp8_ ? pack<true>(part, words) : pack<false>(part, words);
  }

  template <bool kInOrder>
  void pack(const Part& part, uint32_t* words) const {
    if (part.in_pairs) {
      return pack_as<4, kInOrder>(part, words, [](const uint16_t* x, int step) {
        return kInOrder ? x[2 * step] | uint32_t{x[2 * step + 1]} << 16
                        : x[step] | uint32_t{x[step + 4]} << 16;
      });
    }
    with_type(p_.x.type, [&](auto zero) {
      pack_as<8, kInOrder>(part, words, [](const uint16_t* x, int step) {
        return __builtin_bit_cast(uint32_t,
                                  float(reinterpret_cast<const decltype(zero)*>(x)[step]));
      });
    });
  }

  template <int kSteps, bool kInOrder, class Word>
  void pack_as(const Part& part, uint32_t* words, Word word) const {
    const int lanes = set_.lanes, group = group_of(part);
    for (int first = 0; first < part.tokens; first += group) {
      for (int64_t k = 0; k < p_.k; k += 8 * lanes, words += kSteps * lanes * group) {
        const int used = std::min<int64_t>(lanes, (p_.k - k) / 8),
                  tokens = std::min(group, part.tokens - first);
        if (used < lanes || tokens < group) std::fill_n(words, kSteps * lanes * group, 0);
        for (int t = 0; t < tokens; ++t) {
          const uint16_t* x = token_of(part, first + t) + k;
          for (int lane = 0; lane < used; ++lane) {
            for (int step = 0; step < kSteps; ++step) {
              const int place = kInOrder ? lane * kSteps + step : step * lanes + lane;
              words[place * group + t] = word(x + 8 * lane, step);
            }
          }
        }
      }
    }
  }

  const InstructionSet& set_;
  const LinearParams& p_;
  const Fp8Matrix* fp8_;  // or else the weight is p_'s
  const WeightFormat& format_;
  const int64_t chunks_;
  std::vector<Part> parts_;
  int64_t words_ = 0;
};

}  // namespace

void multiply_vector(const InstructionSet& set, const PackedParams& p) {
  const int64_t lines =
      ceil_div(ceil_div(p.k, 8 * set.lanes) * (set.bytes ? 4 : 8) * set.lanes, 16);
  const int64_t tasks = ceil_div(p.n, kTaskRows);
  torch::stable::parallel_for(0, p.batches * tasks, grain_for(kTaskRows * p.k),
                              [&](int64_t begin, int64_t end) {
                                std::vector<Line> token(lines);
                                auto* words = reinterpret_cast<uint32_t*>(token.data());
                                for (int64_t i = begin; i < end; ++i) {
                                  if (i == begin || i % tasks == 0)
                                    pack_vector(set, p, i / tasks, words);
                                  run_task(p, set.bytes ? set.bytes : set.nvfp4.floats.few,
                                           {i / tasks, 0, 1}, words, i % tasks * kTaskRows);
                                }
                              });
}

void multiply(const InstructionSet& set, const LinearParams& p, const int32_t* offsets) {
  Multiplication multiplication(set, p);
  int64_t end = 0;
  for (int64_t batch = 0; batch < p.batches; ++batch) {
    const int64_t begin = offsets ? end : 0;
    end = offsets ? std::clamp<int64_t>(offsets[batch], begin, p.tokens) : p.tokens;
    multiplication.add(batch, begin, end);
  }
  multiplication.finish_round();
  for (; end < p.tokens; ++end) {
    uint16_t* out = static_cast<uint16_t*>(p.out.data) + end * p.out.row_stride;
    for (int64_t column = 0; column < p.n >> p.gated; ++column)
      out[column * p.out.column_stride] = 0;
  }
}

void multiply(const InstructionSet& set, const LinearParams& p, const Fp8Matrix& weight) {
  Multiplication multiplication(set, p, &weight);
  multiplication.add(0, 0, p.tokens);
  multiplication.finish_round();
}

}  // namespace nvfp4::cpu
