#include "engine/claim.hpp"

namespace shmreplay {

Claim::~Claim() {
  if (!begin_to_end() || pins_.slots().empty()) return;
  pins_.release_all();
  try {
    engine_.tidy();
  } catch (const Error&) {  // the release stands, and the next sweep sees it
  }
}

void Claim::consume(Caller& caller) {
  try {
    engine_.check_server();
    engine_.in_pieces(caller, [&] {
      items_committed_ += engine_.index.commit_claim(pins_, leases_committed_);
      return leases_committed_ < pins_.lease_count();
    });
  } catch (const Error& error) {
    // A server that has resumed the table has voided the claim.
    if (error.fault != Fault::stopped || !engine_.has_later_server()) throw;
  }
}

size_t Claim::commit(Caller& caller) {
  if (!begin_to_end()) return 0;
  try {
    consume(caller);
  } catch (...) {
    ended_ = false;
    throw;
  }
  pins_.release_all();
  return items_committed_;
}

void Claim::abandon(Caller& caller) {
  if (!begin_to_end()) return;
  pins_.release_all();
  try {
    // Each hold begins with a sweep.
    engine_.in_pieces(caller, [&] { return engine_.index.leases.sweep_is_due(engine_.client()); });
  } catch (const Error&) {  // the server has ended, or the lock's holder is stopped
  }
}

}  // namespace shmreplay
