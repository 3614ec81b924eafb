// Kernels by name, so that csrc/api has one operator for each kind of problem and names no kernel.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "common/error.h"

namespace nvfp4 {

// What a launch is given beside its problem.
struct Call {
  const std::vector<int64_t>& settings;  // the fields of its configuration in nvfp4_gemv/backends
  // A kernel that needs scratch asks for it, once. It is aligned to 128 bytes, and not cleared.
  std::function<uint8_t*(int64_t bytes)> workspace;
  cudaStream_t stream;

  // The workspace, cut into parts that are each aligned like it.
  template <class... Sizes>
  std::array<uint8_t*, sizeof...(Sizes)> workspaces(Sizes... bytes) const {
    const auto padded = [](int64_t size) { return (size + 127) & -128; };
    uint8_t* next = workspace((padded(bytes) + ...));
    return {std::exchange(next, next + padded(bytes))...};
  }

  template <int kCount>
  std::array<int, kCount> config() const {
    require(settings.size() == kCount, "the configuration is not this kernel's");
    std::array<int, kCount> fields;
    std::copy(settings.begin(), settings.end(), fields.begin());
    return fields;
  }
};

// A kernel's file defines one of these for each kind of problem that it takes.
template <class Params>
class Registered {
 public:
  using Launcher = void (*)(const Params&, const Call&);

  struct Bound {
    Launcher launch;
    std::vector<int64_t> settings;
  };

  Registered(const char* name, Launcher launch) { table().launchers[name] = launch; }

  // A number for a kernel in one configuration. Passing that costs a call less than passing both.
  static int64_t bind(const std::string& name, const std::vector<int64_t>& settings) {
    const std::lock_guard lock(table().mutex);
    require(table().launchers.count(name), "this build has no kernel of that name");
    table().bound.push_back({table().launchers[name], settings});
    return table().bound.size() - 1;
  }

  static const Bound& bound(int64_t number) {
    const std::lock_guard lock(table().mutex);
    return table().bound.at(number);
  }

 private:
  struct Table {
    std::map<std::string, Launcher> launchers;
    std::deque<Bound> bound;  // which never moves its items
    std::mutex mutex;
  };

  static Table& table() {
    static Table instance;
    return instance;
  }
};

}  // namespace nvfp4
