#pragma once

#include "binding/python.hpp"
#include "index/versions.hpp"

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

// Those that many tables never move. A checkpoint may lack them.
constexpr std::pair<const char*, u64 Counters::*> kOptionalCounters[] = {
    {"abandoned", &Counters::abandoned},       {"expired", &Counters::expired},
    {"forfeited", &Counters::forfeited},       {"short_episodes", &Counters::short_episodes},
    {"cut_episodes", &Counters::cut_episodes},
};

// "min_version" is there only if the table has a floor.
inline nb::dict counters_to_dict(const Counters& counters) {
  nb::dict values;
  for (const auto& [name, field] : kSavedCounters) values[name] = counters.*field;
  for (const auto& [name, field] : kOptionalCounters) values[name] = counters.*field;
  if (counters.floor) values["min_version"] = version_of(counters.floor);
  values["claimed"] = counters.claimed;
  values["size"] = counters.size;
  values["reserved"] = counters.reserved;
  values["episodes"] = counters.episodes;
  return values;
}

inline Counters counters_from_dict(const nb::dict& values) {
  Counters counters{};
  for (const auto& [name, field] : kSavedCounters) counters.*field = nb::cast<u64>(values[name]);
  for (const auto& [name, field] : kOptionalCounters) {
    if (values.contains(name)) counters.*field = nb::cast<u64>(values[name]);
  }
  if (values.contains("min_version") && !values["min_version"].is_none())
    counters.floor = rank_of(nb::cast<i64>(values["min_version"]));
  return counters;
}

}  // namespace shmreplay
