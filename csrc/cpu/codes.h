// The values of the 16 codes, in whichever unit and type a loop wants them.
#pragma once

namespace nvfp4::cpu {

// A plain array, since std::array's functions would be compiled for several instruction sets.
template <class Value>
struct CodeTable {
  Value values[16];
};

template <class Value>
constexpr CodeTable<Value> codes_times(float unit) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  CodeTable<Value> table{};
  for (int code = 0; code < 16; ++code)
    table.values[code] = Value(kMagnitudes[code % 8] * (code < 8 ? unit : -unit));
  return table;
}

}  // namespace nvfp4::cpu
