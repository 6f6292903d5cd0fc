#include "engine/update.hpp"

namespace shmreplay {
namespace {

constexpr size_t kKeysAtOnce = 8 * kGroup;

}  // namespace

size_t mutate(Engine& engine, Caller& caller, const std::vector<i64>& deleted,
              const std::vector<i64>& updated, const std::vector<double>& priorities) {
  Index& index = engine.index;
  size_t live = 0, deletes_done = 0, updates_done = 0;
  for (size_t i = 0; i < std::min<size_t>(updated.size(), kGroup); ++i)
    index.key_map.prefetch(updated[i]);
  engine.in_pieces(caller, [&] {
    const size_t deletes = std::min(kKeysAtOnce, deleted.size() - deletes_done);
    live += index.erase(deleted.data() + deletes_done, deletes);
    deletes_done += deletes;
    if (deletes_done < deleted.size()) return true;

    const size_t updates = std::min(kKeysAtOnce, updated.size() - updates_done);
    live += index.update(updated.data() + updates_done, priorities.data() + updates_done, updates);
    updates_done += updates;
    return updates_done < updated.size();
  });
  return live;
}

void reset(Engine& engine, Caller& caller) {
  caller.let_threads_run();
  engine.with_lock(caller, [&] {
    Random unused(0);
    engine.index.replace_contents({}, unused);
  });
  caller.let_threads_run();
  engine.give_back(0);
}

}  // namespace shmreplay
