// Claims and expiry.
#include "binding/pinned.hpp"
#include "engine/claim.hpp"
#include "engine/sample.hpp"
#include "engine/update.hpp"

namespace shmreplay {
namespace {

struct BoundClaim : Pinned {
  BoundClaim(SharedEngine shared, size_t most)
      : Pinned(std::move(shared), Purpose::reading, most), claim(*engine, pins) {}

  // A claim's Infos bring the deliveries where a sample's have times_sampled.
  nb::object take_deliveries() {
    nb::object deliveries = to_array(info.infos.times_sampled, count());
    std::fill_n(info.infos.times_sampled, count(), 1);
    return deliveries;
  }

  Claim claim;
};

nb::object claim_batch(SharedEngine engine, HandleRandom& random, const RowPacker* packer,
                       nb::handle batch_size, nb::handle timeout, nb::handle while_waiting) {
  const size_t count = parse_count(batch_size);
  if (packer) packer->check_fits_batches(*engine);
  engine->enter();
  const nb::object bound = nb::inst_alloc(nb::type<BoundClaim>());
  BoundClaim& claim = *new (nb::inst_ptr<BoundClaim>(bound)) BoundClaim(engine, count);
  nb::inst_mark_ready(bound);
  claim.seed = random.batch_seed();
  Random& numbers = random.get();
  {
    PythonCaller caller(timeout, while_waiting);
    if (count >= kLongCallItems) caller.let_threads_run();
    sample(*engine, caller, numbers, {count, false, true, true}, claim.info.infos, claim.pins);
  }
  const nb::object deliveries = claim.take_deliveries();
  const nb::object data = packer ? claim.read(*packer) : nb::none();
  return nb::make_tuple(bound, claim.info.of_batch(claim.count()), data, deliveries);
}

size_t commit_claim(BoundClaim& self, nb::handle timeout) {
  PythonCaller caller(timeout);
  return self.claim.commit(caller);
}

void abandon_claim(BoundClaim& self) {
  const nb::int_ no_patience(0);
  PythonCaller caller(no_patience);
  self.claim.abandon(caller);
}

size_t expire_below(Engine& engine, i64 below, nb::handle timeout) {
  engine.enter();
  PythonCaller caller(timeout);
  return expire(engine, caller, below);
}

}  // namespace

void bind_claims(nb::module_& module, nb::class_<Engine>& engine) {
  nb::class_<BoundClaim, Pinned>(module, "Claim")
      .def("commit", commit_claim, "timeout"_a.none())
      .def("abandon", abandon_claim);
  engine
      .def("claim", claim_batch, "random"_a, "packer"_a.none(), "count"_a.none(),
           "timeout"_a.none(), "while_waiting"_a.none())
      .def("expire", expire_below, "below"_a, "timeout"_a.none());
}

}  // namespace shmreplay
