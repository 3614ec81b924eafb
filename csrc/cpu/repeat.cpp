// Repeats the allocations and launches of a call that nvfp4_gemv/core/repeat.py has recorded.
//
// It reaches kernels through torch's dispatcher, so it serves every device. It is in this library
// because every build has this one.
#include <cstring>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "api/tensors.h"

namespace nvfp4 {
namespace {

using namespace api;
using torch::stable::detail::from;
using torch::stable::detail::to;
using Inputs = std::vector<MaybeTensor>;

constexpr size_t kMostPlans = 16384;

// Each takes one number. Tensors are numbered as they come to be, from the inputs on.
enum Instruction : int64_t {
  kEmpty,    // a new tensor, with that layout
  kOffset,   // sets how many elements into its base the next view starts
  kLayout,   // sets the next view's layout
  kView,     // a new view of that tensor
  kInteger,  // this and the next six add an argument
  kBoolean,
  kFloat,  // by its bits
  kNone,
  kTensor,
  kOptional,
  kList,  // of the tensors that kItem has named
  kItem,
  kCall,      // of that operator
  kReturned,  // a new tensor: that one of the call's results
  kResult,    // that tensor is returned
};

struct Layout {
  std::vector<int64_t> sizes, strides;
  int32_t dtype, device_type, device;

  explicit Layout(const Tensor& x)
      : sizes(x.sizes().vec()), strides(x.strides().vec()), device(x.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(x.get(), &dtype));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(x.get(), &device_type));
  }

  Tensor empty() const {
    AtenTensorHandle made;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                                    dtype, device_type, device, &made));
    return Tensor(made);
  }

  Tensor view(const Tensor& base, int64_t offset) const {
    AtenTensorHandle made;
    TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(base.get(), sizes.size(), sizes.data(),
                                                          strides.data(), offset, &made));
    return Tensor(made);
  }
};

struct Plan {
  std::vector<int64_t> program;
  std::vector<Layout> layouts;
  std::vector<std::string> names, overloads;  // of the operators

  Tensors run(Inputs tensors) const {
    constexpr size_t kMostArguments = 64;
    StableIValue stack[kMostArguments];
    Tensors results, items;
    tensors.reserve(tensors.size() + layouts.size());
    int64_t offset = 0, layout = 0;
    size_t count = 0;
    const auto add = [&](StableIValue argument) {
      require(count < kMostArguments, "an operator has too many arguments");
      stack[count++] = argument;
    };
    for (size_t i = 0; i + 1 < program.size(); i += 2) {
      const int64_t number = program[i + 1];
      const auto tensor = [&]() -> const Tensor& { return tensors.at(number).value(); };
      double real;
      // clang-format off
      switch (program[i]) {
        case kEmpty: tensors.push_back(layouts.at(number).empty()); break;
        case kOffset: offset = number; break;
        case kLayout: layout = number; break;
        case kView: tensors.push_back(layouts.at(layout).view(tensor(), offset)); break;
        case kInteger: add(from(number)); break;
        case kBoolean: add(from(number != 0)); break;
        case kFloat: std::memcpy(&real, &number, sizeof real), add(from(real)); break;
        case kNone: add(from(std::nullopt)); break;
        case kTensor: add(from(tensor())); break;
        case kOptional: add(from(tensors.at(number))); break;
        case kList: add(from(items)), items.clear(); break;
        case kItem: items.push_back(tensor()); break;
        case kCall: call(number, stack), count = 0; break;
        case kReturned: tensors.push_back(to<Tensor>(stack[number])); break;
        case kResult: results.push_back(tensor()); break;
      }
      // clang-format on
    }
    return results;
  }

  void call(int64_t index, StableIValue* stack) const {
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(
        names.at(index).c_str(), overloads.at(index).c_str(), stack, TORCH_ABI_VERSION));
  }
};

// All that Python's checks and choices read of the tensors.
std::string key_of(int64_t call, const Inputs& inputs) {
  std::string key;
  key.reserve(96 * inputs.size());
  const auto add = [&](const auto* values, size_t count) {
    key.append(reinterpret_cast<const char*>(values), count * sizeof *values);
  };
  add(&call, 1);
  for (const MaybeTensor& x : inputs) {
    int32_t facts[5] = {-1};
    if (x) {
      facts[0] = x->dim(), facts[1] = x->get_device_index();
      facts[2] = reinterpret_cast<uintptr_t>(x->const_data_ptr()) % 16;
      TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(x->get(), &facts[3]));
      TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(x->get(), &facts[4]));
    }
    add(facts, 5);
    if (facts[0] > 0) add(x->sizes().data(), facts[0]), add(x->strides().data(), facts[0]);
  }
  return key;
}

struct Seen {
  int times = 0;  // that it was asked whether to record
  std::shared_ptr<const Plan> plan;
};

std::mutex mutex;
std::unordered_map<std::string, Seen> seen;

// The inputs may require gradients, which Python would have detached.
struct NoGrad {
  const bool was_on = aoti_torch_grad_mode_is_enabled();
  NoGrad() { aoti_torch_grad_mode_set_enabled(false); }
  ~NoGrad() { aoti_torch_grad_mode_set_enabled(was_on); }
};

// Returns nothing if there is no plan.
Tensors repeat(int64_t call, Inputs inputs) {
  const std::string key = key_of(call, inputs);
  std::shared_ptr<const Plan> plan;
  {
    const std::lock_guard lock(mutex);
    if (const auto found = seen.find(key); found != seen.end()) plan = found->second.plan;
  }
  const NoGrad guard;
  return plan ? plan->run(std::move(inputs)) : Tensors();
}

// TORCH_BOX would copy the inputs.
void boxed_repeat(StableIValue* stack, uint64_t, uint64_t) {
  stack[0] = from(repeat(to<int64_t>(stack[0]), to<Inputs>(stack[1])));
}

// A call is recorded when it comes a second time. Many never do, and recording is slow.
bool is_time_to_record(int64_t call, Inputs inputs) {
  const std::lock_guard lock(mutex);
  if (seen.size() >= kMostPlans) seen.clear();
  int& times = seen[key_of(call, inputs)].times;
  return (times = std::min(times + 1, 3)) == 2;
}

void keep_plan(int64_t call, Inputs inputs, std::vector<int64_t> program, Tensors layouts,
               std::vector<std::string> names, std::vector<std::string> overloads) {
  Plan plan{program, std::vector<Layout>(layouts.begin(), layouts.end()), names, overloads};
  const std::lock_guard lock(mutex);
  seen[key_of(call, inputs)].plan = std::make_shared<const Plan>(std::move(plan));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def("repeat(int call, Tensor?[] inputs) -> Tensor[]");
  m.def("is_time_to_record(int call, Tensor?[] inputs) -> bool");
  m.def(
      "keep_plan(int call, Tensor?[] inputs, int[] program, Tensor[] layouts, str[] names, "
      "str[] overloads) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CompositeExplicitAutograd, m) {
  m.impl("repeat", boxed_repeat);
  m.impl("is_time_to_record", TORCH_BOX(&is_time_to_record));
  m.impl("keep_plan", TORCH_BOX(&keep_plan));
}

}  // namespace nvfp4
