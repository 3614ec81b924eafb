// A task's products: up to 96 rows of the weight, as stored, by some tokens.
//
// K goes by in spans, whose sums are added in order. With few tokens the lanes lie along K, and
// codes go from memory straight into the products. With many, the lanes are tokens: a panel of rows
// is dequantised once for each span, and its values are broadcast.
#pragma once

#include "cpu/vectors.h"

namespace nvfp4::cpu {
namespace {

constexpr int kChunkBytes = 4 * kLanes;  // of NVFP4 codes
constexpr int kChunkBlocks = kLanes / 2;

template <int kSpanBlocks>
class RowSpan;

// What a Form does unless it says otherwise.
template <class Form>
struct StepByStep {
  static constexpr bool kScalesSums = false;  // of a panel, whose values then lack their scales
  template <int kSpanBlocks>
  using Span = RowSpan<kSpanBlocks>;

  // Without the span's scales.
  template <class Codes, int kTokens>
  __attribute__((always_inline)) static void add_chunk(Codes codes, const uint32_t* words,
                                                       int64_t pitch, Floats (&sums)[kTokens]) {
#pragma GCC unroll 8
    for (int step = 0; step < Form::kSteps; ++step) {
      const Words values = Form::unscaled(codes, step);
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t)
        sums[t] =
            Form::add_products(sums[t], values, load<Words>(words + t * pitch + step * kLanes));
    }
  }
};

// A Form is how the tokens' words meet the weight (instruction_set.h).
struct FloatForm : StepByStep<FloatForm> {
  static constexpr int kSteps = 8;  // vectors of words in a chunk

  static Words unscaled(Words codes, int step) { return Words(look_up(codes >> 4 * step)); }
  static Words scaled(Words codes, int step, Floats scales) {
    return Words(look_up(codes >> 4 * step) * scales);
  }
  static Floats add_products(Floats sums, Words a, Words b) {
    return multiply_add(Floats(a), Floats(b), sums);
  }
};

// One row's part of a span. Nothing past the row is read, and its end is padded with zeros.
template <int kSpanBlocks>
class RowSpan {
 public:
  static constexpr int kBlockBytes = 8;

  __attribute__((always_inline)) void start(const WeightRows& rows, int row, int64_t first_block,
                                            int blocks) {
    row = least(row, rows.count - 1);
    codes_ = rows.codes[row] + kBlockBytes * first_block;
    const uint8_t* bytes = rows.scales[row] + first_block / 4 * rows.quad_stride;
    uint8_t gathered[kSpanBlocks];
    store(scales_ + blocks / kLanes * kLanes, Floats{});
    if (rows.quad_stride != 4 || blocks < kLanes) {
      __builtin_memset(gathered, 0, kLanes);
      for (int i = 0; i < blocks / 4; ++i)
        __builtin_memcpy(gathered + 4 * i, bytes + i * rows.quad_stride, 4);
      for (int i = blocks / 4 * 4; i < blocks; ++i)
        gathered[i] = bytes[i / 4 * rows.quad_stride + i % 4];
      bytes = gathered;
    }
    const auto decode = [&](int i) {
      store(scales_ + i, small_scales(bytes + i) * (1 / (kScaleUnit * kCodeUnit)));
    };
#pragma GCC unroll 4
    for (int i = 0; i + kLanes < blocks; i += kLanes) decode(i);
    decode(blocks < kLanes ? 0 : blocks - kLanes);  // it may overlap the one before
  }

  Words codes(int chunk) const { return load<Words>(codes_ + chunk * kChunkBytes); }

  Words first_codes(int chunk, int blocks) const {
    return load_first(codes_ + chunk * kChunkBytes, 2 * blocks);
  }

  Floats scales(int chunk) const { return each_twice(scales_ + chunk * kChunkBlocks); }

 private:
  alignas(64) float scales_[kSpanBlocks + kLanes];
  const uint8_t* codes_;
};

inline int64_t row_step(const WeightRows& rows) {
  return rows.count > 1 ? rows.codes[1] - rows.codes[0] : 0;
}

inline int64_t chunks_in(int64_t blocks) { return (blocks + kChunkBlocks - 1) / kChunkBlocks; }

constexpr int kFewSpanBlocks = 256;
constexpr int kFewRows = kRegisters / 8;
constexpr int kFewTokens = 4;

// `ahead` walks the next rows' codes in the order of their addresses, which memory serves fastest.
template <class Form, class Span, int kTokens>
void add_span(const Span (&spans)[kFewRows], int blocks, const uint32_t* tokens, int64_t pitch,
              const uint8_t* ahead, float* sums) {
  constexpr int kBytes = kChunkBlocks * Span::kBlockBytes;
  Floats totals[kFewRows][kTokens] = {};
  const auto add_chunk = [&](int chunk, auto codes_of) __attribute__((always_inline)) {
    const uint32_t* words = tokens + chunk * Form::kSteps * kLanes;
#pragma GCC unroll 4
    for (int r = 0; r < kFewRows; ++r) {
      for (int i = 0; i < kBytes; i += 64)
        __builtin_prefetch(ahead + (chunk * kFewRows + r) * kBytes + i);
      const auto codes = codes_of(spans[r]);
      Floats parts[kTokens] = {};
      Form::add_chunk(codes, words, pitch, parts);
      const Floats scales = spans[r].scales(chunk);
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) totals[r][t] = multiply_add(parts[t], scales, totals[r][t]);
    }
  };
  int chunk = 0;
  for (; chunk < blocks / kChunkBlocks; ++chunk)
    add_chunk(chunk, [&](const auto& span) { return span.codes(chunk); });
  if (const int rest = blocks % kChunkBlocks)
    add_chunk(chunk, [&](const auto& span) { return span.first_codes(chunk, rest); });
#pragma GCC unroll 16
  for (int i = 0; i < kFewRows * kTokens; ++i)
    sums[i / kFewRows * kTaskRows + i % kFewRows] += total_of(totals[i % kFewRows][i / kFewRows]);
}

template <class Form>
void multiply_few(const WeightRows& rows, const uint32_t* tokens, int count, float* sums) {
  using Span = typename Form::template Span<kFewSpanBlocks>;
  constexpr decltype(&add_span<Form, Span, 1>) kLoops[kFewTokens] = {
      add_span<Form, Span, 1>, add_span<Form, Span, 2>, add_span<Form, Span, 3>,
      add_span<Form, Span, 4>};
  const int64_t pitch = chunks_in(rows.blocks) * Form::kSteps * kLanes;
  const int64_t step = row_step(rows);
  const int64_t scale_step = rows.count > 1 ? rows.scales[1] - rows.scales[0] : 0;
  __builtin_memset(sums, 0, count * kTaskRows * sizeof(float));
  Span spans[kFewRows];
  for (int row = 0; row < rows.count; row += kFewRows) {
    for (int64_t first = 0; first < rows.blocks; first += kFewSpanBlocks) {
      const int blocks = least(rows.blocks - first, kFewSpanBlocks);
      const uint8_t* ahead = rows.codes[row] + kFewRows * (step + Span::kBlockBytes * first);
      for (int i = 0; i < kFewRows * blocks && rows.quad_stride == 4; i += 64)
        __builtin_prefetch(rows.scales[row] + kFewRows * (scale_step + first) + i);
      for (int r = 0; r < kFewRows; ++r) spans[r].start(rows, row + r, first, blocks);
      const uint32_t* words = tokens + first / kChunkBlocks * Form::kSteps * kLanes;
      for (int t = 0; t < count; t += kFewTokens) {
        kLoops[least(count - t, kFewTokens) - 1](spans, blocks, words + t * pitch, pitch, ahead,
                                                 sums + t * kTaskRows + row);
      }
    }
  }
}

constexpr int kPanelRows = kRegisters * 3 / 8;
constexpr int kPanelWords = 512;  // of a row
constexpr int kGroupTokens = 2 * kLanes;
using Panel = uint32_t[kPanelRows][kPanelWords + kLanes];  // padded, to spread over L1's sets

// A run of a panel's words, in which no scale of the sums changes. `sums` has each row's vectors
// side by side, and inlining would store them twice. `ahead` walks the next panel's codes at an
// even pace.
template <class Form, class Span>
__attribute__((noinline)) void add_run(const Panel& panel, const Span (&spans)[kPanelRows],
                                       int64_t begin, int64_t end, const uint32_t* tokens,
                                       const uint8_t* ahead, float* sums) {
  constexpr int kPace = kPanelRows * Span::kBlockBytes / (2 * Form::kSteps);
  Floats totals[kPanelRows][2] = {};
  for (int64_t i = begin; i < end; ++i) {
    __builtin_prefetch(ahead + i * kPace, 0, 2);
    const Words first = load<Words>(tokens + i * kGroupTokens),
                second = load<Words>(tokens + i * kGroupTokens + kLanes);
#pragma GCC unroll 12
    for (int r = 0; r < kPanelRows; ++r) {
      const Words value = panel[r][i] - Words{};
      totals[r][0] = Form::add_products(totals[r][0], value, first);
      totals[r][1] = Form::add_products(totals[r][1], value, second);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < 2 * kPanelRows; ++i) {
    float scale = 1;
    if constexpr (Form::kScalesSums) scale = spans[i / 2].codes(0).scales[2 * begin / kFp8Columns];
    store(sums + i * kLanes,
          multiply_add(totals[i / 2][i % 2], all(scale), load<Floats>(sums + i * kLanes)));
  }
}

template <class Form>
void multiply_many(const WeightRows& rows, const uint32_t* tokens, int count, float* sums) {
  constexpr int kChunkWords = Form::kSteps * kLanes;
  constexpr int kSpanBlocks = kPanelWords / kChunkWords * kChunkBlocks;
  const int64_t group_words = chunks_in(rows.blocks) * kChunkWords * kGroupTokens;
  const int groups = (count + kGroupTokens - 1) / kGroupTokens;
  int run = kPanelWords;
  while (Form::kScalesSums && rows.scale_period % (2 * run) != 0) run /= 2;
  alignas(64) Panel panel;
  alignas(64) float totals[kTaskTokens / kGroupTokens][kPanelRows * kGroupTokens];
  using Span = typename Form::template Span<kSpanBlocks>;
  Span spans[kPanelRows];
  for (int row = 0; row < rows.count; row += kPanelRows) {
    __builtin_memset(totals, 0, groups * sizeof(totals[0]));
    for (int64_t first = 0; first < rows.blocks; first += kSpanBlocks) {
      const int blocks = least(rows.blocks - first, kSpanBlocks), chunks = chunks_in(blocks);
      for (int r = 0; r < kPanelRows; ++r) {
        Span& span = spans[r];
        span.start(rows, row + r, first, blocks);
        for (int chunk = 0; chunk < chunks; ++chunk) {
          const int left = blocks - chunk * kChunkBlocks;
          const auto codes =
              left < kChunkBlocks ? span.first_codes(chunk, left) : span.codes(chunk);
          const Floats scales = span.scales(chunk);
#pragma GCC unroll 8
          for (int step = 0; step < Form::kSteps; ++step)
            store(panel[r] + chunk * kChunkWords + step * kLanes,
                  Form::scaled(codes, step, scales));
        }
      }
      const uint32_t* words = tokens + first / kChunkBlocks * kChunkWords * kGroupTokens;
      const uint8_t* ahead =
          rows.codes[row] + kPanelRows * (row_step(rows) + Span::kBlockBytes * first);
      for (int group = 0; group < groups; ++group) {
        for (int i = 0; i < chunks * kChunkWords; i += run)
          add_run<Form>(panel, spans, i, least(i + run, chunks * kChunkWords),
                        words + group * group_words, ahead, totals[group]);
      }
    }
    for (int t = 0; t < count; ++t) {
      for (int r = 0; r < kPanelRows; ++r)
        sums[t * kTaskRows + row + r] =
            totals[t / kGroupTokens][r * kGroupTokens + t % kGroupTokens];
    }
  }
}

template <class Form>
constexpr Products kProducts = {multiply_few<Form>, multiply_many<Form>};

static_assert(kTaskRows % kPanelRows == 0 && kTaskRows % kFewRows == 0);

}  // namespace
}  // namespace nvfp4::cpu
