// The one file that holds NumPy's table of functions, and so the one that may fill it.
#define SHMREPLAY_IMPORTS_NUMPY
#include "binding/python.hpp"
#include "steps/plan.hpp"

namespace shmreplay {
namespace {

void bind_enums(nb::module_& module) {
  nb::enum_<SelectorKind> selectors(module, "SelectorKind", nb::is_arithmetic());
  for (u32 kind = 0; kind < std::size(kSelectorTraits); ++kind)
    selectors.value(kSelectorTraits[kind].name, SelectorKind{kind});
  nb::enum_<ItemKind>(module, "ItemKind", nb::is_arithmetic())
      .value("plain", ItemKind::plain)
      .value("windows", ItemKind::windows)
      .value("episodes", ItemKind::episodes)
      .value("transitions", ItemKind::transitions);
  nb::enum_<Origin>(module, "Origin")
      .value("item", Origin::item)
      .value("horizon", Origin::horizon)
      .value("goal", Origin::goal);
  nb::enum_<Pick>(module, "Pick")
      .value("own", Pick::own)
      .value("departure", Pick::departure)
      .value("arrival", Pick::arrival);
  nb::enum_<Reading>(module, "Reading")
      .value("leaf", Reading::leaf)
      .value("rows", Reading::rows)
      .value("mask", Reading::mask)
      .value("terminated", Reading::terminated)
      .value("truncated", Reading::truncated)
      .value("discounted_sum", Reading::discounted_sum)
      .value("bootstrap_discount", Reading::bootstrap_discount)
      .value("goal_offset", Reading::goal_offset);
  module.attr("FOREIGN") = static_cast<int>(Form::foreign);
}

void bind_checks(nb::module_& module) {
  module.def("checked_keys", [](nb::handle keys) { return to_array(parse_keys(keys)); }, "keys"_a);
  module.def(
      "checked_priorities",
      [](nb::handle given, const std::vector<double>& exponents) {
        const std::vector<double> priorities = parse_priorities(given);
        check_priorities(priorities.data(), priorities.size(), exponents);
        return to_array(priorities);
      },
      "priorities"_a, "exponents"_a = std::vector<double>{});
}

}  // namespace
}  // namespace shmreplay

NB_MODULE(_core, module) {
  using namespace shmreplay;
  if (_import_array() < 0) throw nb::python_error();
  // Tables are often still attached, from daemon threads or globals, when the interpreter exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      set_python_error(error);
    }
  });

  bind_enums(module);
  bind_checks(module);
  bind_structures(module);
  bind_batch_memory(module);
  bind_conversion(module);
  bind_tensors(module);
  bind_blobs(module);
  bind_ragged(module);
  bind_row_packer(module);
  nb::class_<Engine> engine = bind_engine(module);
  bind_status(engine);
  bind_writing(module, engine);
  bind_streams(module);
  bind_sampling(module, engine);
  bind_rows(engine);
  bind_compression(module, engine);
  bind_claims(module, engine);
  bind_snapshots(module);
  bind_transport(module, engine);

  module.attr("LAYOUT_VERSION") = kLayoutVersion;
  module.attr("SEMAPHORES") = WaitQueue::kSemaphores;
  module.attr("KEY_REGION_BITS") = kKeyRegionBits;
  module.attr("MAX_BATCH") = kMaxBatch;
  module.def("try_lock_byte", try_lock_byte, "fd"_a, "byte"_a);
  module.def("byte_is_locked", byte_is_locked, "fd"_a, "byte"_a);
  nb::class_<LifeLine>(module, "LifeLine").def(nb::init<int>(), "fd"_a).def("fd", &LifeLine::fd);
#ifdef SHMREPLAY_CRASH_POINTS
  module.def("signal_at_point", [](long point, int signal_number) {
    points_until_signal = point;
    crash_signal = signal_number;
  });
#endif
}
