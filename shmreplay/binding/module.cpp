// The one file that holds NumPy's table of functions, and so the one that may fill it.
#define SHMREPLAY_IMPORTS_NUMPY
#include "binding/python.hpp"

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

  bind_structures(module);
  bind_blobs(module);
  bind_row_packer(module);
  nb::class_<Engine> engine = bind_engine(module);
  bind_writing(module, engine);
  bind_sampling(module, engine);
  bind_snapshots(module);

  module.attr("LAYOUT_VERSION") = kLayoutVersion;
  module.attr("SEMAPHORES") = WaitQueue::kBells;
  module.attr("MAX_BATCH") = kMaxBatch;
  module.def("try_lock_byte", try_lock_byte);
  module.def("byte_is_locked", byte_is_locked);
  nb::class_<LifeLine>(module, "LifeLine").def(nb::init<int>()).def("fd", &LifeLine::fd);
#ifdef SHMREPLAY_CRASH_POINTS
  module.def("signal_at_point", [](long point, int signal_number) {
    points_until_signal = point;
    crash_signal = signal_number;
  });
#endif
}
