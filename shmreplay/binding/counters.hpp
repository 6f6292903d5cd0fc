#pragma once

#include "binding/python.hpp"

namespace shmreplay {

// Those that a checkpoint keeps.
constexpr std::pair<const char*, u64 Counters::*> kSavedCounters[] = {
    {"inserted", &Counters::inserted},
    {"sampled", &Counters::sampled},
    {"consumed", &Counters::consumed},
    {"evicted", &Counters::evicted},
    {"deleted", &Counters::deleted},
    {"refunded", &Counters::refunded},
    {"unique_sampled", &Counters::unique_sampled},
    {"deleted_episodes", &Counters::deleted_episodes},
    {"epoch", &Counters::epoch},
};

inline nb::dict counters_to_dict(const Counters& counters) {
  nb::dict values;
  for (const auto& [name, field] : kSavedCounters) values[name] = counters.*field;
  values["size"] = counters.size;
  values["reserved"] = counters.reserved;
  values["episodes"] = counters.episodes;
  return values;
}

inline Counters counters_from_dict(const nb::dict& values) {
  Counters counters{};
  for (const auto& [name, field] : kSavedCounters) counters.*field = nb::cast<u64>(values[name]);
  return counters;
}

}  // namespace shmreplay
