// The two ways to an operator: through torch's dispatcher, and straight from a plan (repeat.cpp).
#pragma once

#include <string>
#include <tuple>
#include <type_traits>

#include "api/tensors.h"

namespace nvfp4::api {

using NumberedTensors = std::vector<MaybeTensor>;

// An operator's arguments, in order. A plan has a tensor's number in its place, or -1 for none. For
// a list it has the length, and then the numbers.
struct Stack {
  const StableIValue* next;
  NumberedTensors* numbered = nullptr;  // a plan's

  template <class T>
  T take() {
    if constexpr (std::is_same_v<T, Tensor>) {
      if (numbered) return take<MaybeTensor>().value();
    } else if constexpr (std::is_same_v<T, MaybeTensor>) {
      if (numbered) {
        const int64_t number = take<int64_t>();
        return number < 0 ? std::nullopt : numbered->at(number);
      }
    } else if constexpr (std::is_same_v<T, Tensors>) {
      if (numbered) {
        Tensors items;
        for (int64_t left = take<int64_t>(); left > 0; --left) items.push_back(take<Tensor>());
        return items;
      }
    }
    return torch::stable::detail::to<T>(*next++);
  }
};

template <class Result, class... Arguments>
Result call_with(Result (*function)(Arguments...), Stack& stack) {
  return std::apply(function, std::tuple<Arguments...>{stack.take<Arguments>()...});
}

template <auto kFunction>
constexpr bool kReturnsNothing =
    std::is_void_v<decltype(call_with(kFunction, std::declval<Stack&>()))>;

// Unlike TORCH_BOX, it copies no argument, and takes EpilogueArguments (epilogue.h).
template <auto kFunction>
void boxed(StableIValue* values, uint64_t, uint64_t) {
  Stack stack{values};
  if constexpr (kReturnsNothing<kFunction>) {
    call_with(kFunction, stack);
  } else {
    values[0] = torch::stable::detail::from(call_with(kFunction, stack));
  }
}

// A result gets the next number.
template <auto kFunction>
void call_from_plan(Stack& stack) {
  if constexpr (kReturnsNothing<kFunction>) {
    call_with(kFunction, stack);
  } else {
    stack.numbered->push_back(call_with(kFunction, stack));
  }
}

using PlannedCall = void (*)(Stack&);
void offer_to_plans(const std::string& name, PlannedCall call);

template <auto kFunction, class Library>
void implement(Library& library, const char* name) {
  library.impl(name, boxed<kFunction>);
  offer_to_plans(name, call_from_plan<kFunction>);
}

}  // namespace nvfp4::api
