// What each selector needs of a table. index/selectors/ has how each one chooses.
#pragma once

#include "common/basics.hpp"

namespace shmreplay {

enum class SelectorKind : u32 {
  uniform,
  prioritized,
  fifo,
  lifo,
  min_heap,
  max_heap,
  without_replacement,
  recent
};

struct SelectorTraits {
  const char* name;
  bool has_weights = false;   // a sum tree over the rows' priorities
  bool has_ranks = false;     // a tournament over the rows, with stamps for its ties
  bool has_epochs = false;    // as a sampler, each draw changes what the next can choose
  bool takes_oldest = false;  // so as a remover it makes the rows a ring
  bool has_ages = false;      // a sum tree over the rows' ages, and a column that tells those
  bool takes_newest = false;

  bool reads_priorities() const { return has_weights || has_ranks; }
};

// In the order of SelectorKind.
constexpr SelectorTraits kSelectorTraits[] = {
    {"uniform"},
    {"prioritized", /*has_weights=*/true},
    {"fifo", false, false, false, /*takes_oldest=*/true},
    {"lifo", false, false, false, false, false, /*takes_newest=*/true},
    {"min_heap", false, /*has_ranks=*/true},
    {"max_heap", false, /*has_ranks=*/true},
    {"without_replacement", false, false, /*has_epochs=*/true},
    {"recent", false, false, false, false, /*has_ages=*/true},
};

inline const SelectorTraits& traits_of(SelectorKind kind) {
  return kSelectorTraits[static_cast<u32>(kind)];
}

}  // namespace shmreplay
