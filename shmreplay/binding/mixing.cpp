// Drawing one batch from several tables, and the keys of such a batch.
#include <forward_list>

#include "binding/pinned.hpp"
#include "engine/sample.hpp"

namespace shmreplay {

namespace {

// One table's rows of a batch.
struct Part {
  Part(nb::handle given, size_t rows)
      : engine(nb::cast<Engine&>(nb::handle(PyTuple_GET_ITEM(given.ptr(), 0)))),
        random(nb::cast<HandleRandom&>(nb::handle(PyTuple_GET_ITEM(given.ptr(), 1)))),
        packer(nb::cast<const RowPacker&>(nb::handle(PyTuple_GET_ITEM(given.ptr(), 2)))),
        count(rows),
        pins(engine.index.leases, Purpose::reading) {}

  bool seems_ready() const {
    const Limiter& limiter = engine.index.limiter;
    return count <= limiter.largest_batch() &&
           limiter.can_sample(Transaction::committed_counters(engine.header), count);
  }

  // False unless the table gives all the rows. They are those of the batch from `first` on.
  bool draw(const Infos& all, size_t first, nb::handle timeout, nb::handle while_waiting) {
    const Infos infos{all.key + first, all.probability + first, all.table_size + first,
                      all.priority + first, all.times_sampled + first};
    seed = random.batch_seed();
    Random& numbers = random.get();
    engine.enter();
    PythonCaller caller(timeout, while_waiting);
    if (count >= kLongCallItems) caller.let_threads_run();
    sample_if_ready(engine, caller, numbers, count, infos, pins);
    return !pins.rows().empty();
  }

  // The same once others have drawn, whose rows an error must not lose. Python meets it again.
  bool draw_later(const Infos& all, size_t first) {
    try {
      return draw(all, first, nb::int_(0), Py_None);
    } catch (const Error&) {
      pins.release_all();
      return false;
    }
  }

  Engine& engine;
  HandleRandom& random;
  const RowPacker& packer;
  const size_t count;
  Pins pins;
  u64 seed = 0;
};

// The batch of each leaf of varying size, or null if there are none.
nb::object read_varying(const std::forward_list<Part>& parts) {
  const auto& varying = parts.front().packer.varying;
  if (!varying) return {};
  nb::list each;
  for (const Part& part : parts) {
    if (part.pins.rows().empty()) break;
    each.append(part.packer.read_varying(part.engine, part.pins.rows()));
  }
  return each.size() == 1 ? nb::object(each[0]) : varying->join(each);
}

// Reads the other leaves of each part in turn.
void read_parts(const std::forward_list<Part>& parts, const Values& values) {
  std::vector<Column> columns(values.columns().begin(), values.columns().end());
  for (const Part& part : parts) {
    if (part.pins.rows().empty()) return;
    for (size_t leaf = 0; leaf < columns.size(); ++leaf)
      columns[leaf].offset = part.packer.leaves[leaf].offset;
    read_into({columns.data(), columns.size()}, part.engine, part.packer, part.pins.rows(),
              part.seed);
    for (Column& column : columns) column.values += part.count * column.bytes;
  }
}

// See the stub.
nb::object sample_ready(const nb::tuple& tables, const nb::list& counts, nb::handle out,
                        nb::handle timeout, nb::handle while_waiting) {
  if (tables.size() != counts.size()) fail(Fault::value, "there must be a count for each table");
  std::forward_list<Part> parts;
  size_t total = 0;
  for (size_t place = tables.size(); place--;) {
    const auto count = nb::cast<size_t>(counts[place]);
    const nb::handle table = PyTuple_GET_ITEM(tables.ptr(), place);
    if (!count) continue;
    if (!PyTuple_Check(table.ptr()) || PyTuple_GET_SIZE(table.ptr()) != 3) return nb::none();
    const Part& part = parts.emplace_front(table, count);
    if (!part.seems_ready()) return nb::none();
    part.packer.check_fits_batches(part.engine);
    total += count;
  }
  if (!total || total > kMaxBatch) return nb::none();
  const RowPacker& packer = parts.front().packer;
  for (const Part& part : parts) part.packer.check_has_leaves_of(packer);
  std::optional<Values> values(std::in_place, packer, Lead::of(static_cast<npy_intp>(total)));
  if (!out.is_none() && !values->adopt(out)) return nb::none();
  nb::object data = out.is_none() && !packer.varying ? values->allocate() : nb::borrow(out);
  const InfoArrays info(total);

  size_t drawn = 0;
  for (Part& part : parts) {
    if (!(drawn ? part.draw_later(info.infos, drawn)
                : part.draw(info.infos, 0, timeout, while_waiting)))
      break;
    drawn += part.count;
  }
  if (!drawn) return nb::none();
  if (drawn < total) values.emplace(packer, Lead::of(static_cast<npy_intp>(drawn)));
  if (drawn < total || packer.varying) data = values->allocate(read_varying(parts));
  read_parts(parts, *values);
  return retype_tuple(replay_sample_type, nb::make_tuple(info.of_batch(drawn), data));
}

// The loops of handle/mix_keys.py, which explains the words.
class KeyRanges {
 public:
  // Table n's range begins at first + n * span.
  KeyRanges(size_t tables, u64 first, u64 span, u64 period)
      : first_(first), span_(span), period_(period), laps_(tables) {
    if (!period || period > span) fail(Fault::value, "the ranges must not overlap");
  }

  // A batch's keys are mostly of one lap, so few of them cost a division.
  void fold(nb::handle array, const nb::list& counts) {
    const bool fits = PyArray_CheckExact(array.ptr()) &&
                      PyArray_TYPE(as_array(array)) == NPY_INT64 &&
                      PyArray_ISCARRAY(as_array(array)) && counts.size() == laps_.size();
    if (!fits) fail(Fault::value, "these keys cannot be folded");
    u64* key = elements<u64>(array);
    auto left = static_cast<size_t>(PyArray_SIZE(as_array(array)));
    for (size_t place = 0; place < laps_.size(); ++place) {
      const size_t count = std::min(nb::cast<size_t>(counts[place]), left);
      const u64 start = first_ + place * span_, period = period_;
      u64 lap = laps_[place];
      for (u64* const end = key + count; key != end; ++key) {
        if (*key - lap >= period) lap = *key - *key % period;
        *key = *key - lap + start;
      }
      // The last lap runs past the largest key, and so is never the guess.
      if (lap <= (u64{1} << 63) - period) laps_[place] = lap;
      left -= count;
    }
  }

  nb::list split(nb::handle array) const {
    const std::vector<i64> keys = parse_keys(array);
    std::vector<u32> places(keys.size());
    std::vector<size_t> counts(laps_.size());
    u64 place = 0;
    for (size_t i = 0; i < keys.size(); ++i) {
      const u64 offset = static_cast<u64>(keys[i]) - first_;
      if (offset - place * span_ >= period_) {
        place = offset / span_;
        if (place >= laps_.size() || offset % span_ >= period_) refuse(keys[i]);
      }
      ++counts[places[i] = static_cast<u32>(place)];
    }
    nb::list tables;
    std::vector<std::pair<i64*, i64*>> next(laps_.size());
    for (place = 0; place < laps_.size(); ++place) {
      if (!counts[place]) continue;
      const nb::object indexes = new_array<i64>(counts[place]), own = new_array<i64>(counts[place]);
      next[place] = {elements<i64>(indexes), elements<i64>(own)};
      tables.append(nb::make_tuple(place, indexes, own));
    }
    for (size_t i = 0; i < keys.size(); ++i) {
      *next[places[i]].first++ = static_cast<i64>(i);
      *next[places[i]].second++ = keys[i] - static_cast<i64>(first_ + places[i] * span_) +
                                  static_cast<i64>(laps_[places[i]]);
    }
    return tables;
  }

 private:
  [[noreturn]] static void refuse(i64 key) {
    fail(Fault::value, key,
         " is not a key of this mix; pass it the info.key of its own batches, "
         "and a table's keys to that table");
  }

  const u64 first_, span_, period_;
  std::vector<u64> laps_;  // where that of each table's latest key begins
};

}  // namespace

void bind_mixing(nb::module_& module) {
  module.def("sample_ready", sample_ready, "tables"_a, "counts"_a, "out"_a.none(),
             "timeout"_a.none(), "while_waiting"_a.none());
  nb::class_<KeyRanges>(module, "KeyRanges")
      .def(nb::init<size_t, u64, u64, u64>(), "tables"_a, "first"_a, "span"_a, "period"_a)
      .def("fold", &KeyRanges::fold, "keys"_a, "counts"_a)
      .def("split", &KeyRanges::split, "keys"_a);
}

}  // namespace shmreplay
