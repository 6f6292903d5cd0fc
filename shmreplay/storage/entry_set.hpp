#pragma once

#include <algorithm>

#include "storage/arrays.hpp"

namespace shmreplay {

// A set of rows or chunks, as a bit for each. A span comes or goes a word at a time. Changes need
// the table's lock.
class EntrySet {
 public:
  EntrySet(const SetArrays& arrays, Set set, SetCounts& totals, const u64& used)
      : words_(arrays.words[set]),
        blocks_(arrays.blocks),
        regions_(arrays.regions),
        set_(set),
        size_(totals.of[set]),
        used_(used) {}

  u32 size() const { return size_; }
  bool contains(u32 entry) const { return words_[entry / 64] >> entry % 64 & 1; }
  // Bit n of word w stands for entry 64 * w + n.
  const u64* words() const { return words_; }
  u64 word_count() const { return used_ / 64 + 1; }

  // None of the span may be in the set before add(), and all of it must be before remove(). It is
  // not empty.
  void add(Span span) { flip(span, +1, nullptr); }
  void remove(Span span) { flip(span, -1, nullptr); }
  void add(Span span, UndoLog& log) { flip(span, +1, &log); }
  void remove(Span span, UndoLog& log) { flip(span, -1, &log); }

  // Moves its members within the span to the other set. A kill leaves each in one of them, or both.
  void move_to(EntrySet& other, Span span);

  // The first member from that entry on, or 0.
  u32 next(u64 entry) const {
    if (entry > used_) return 0;
    if (contains(static_cast<u32>(entry))) return static_cast<u32>(entry);
    return search(entry);
  }
  // The first member in the span, or 0.
  u32 next_within(Span span) const {
    for (u32 word = span.first / 64; word <= span.last() / 64; ++word) {
      const u64 members = words_[word] & bits_within(span, word);
      if (members) return static_cast<u32>(64 * word + lowest_bit(members));
    }
    return 0;
  }
  // How many members follow each other from `first` on, counting no further than `most`.
  u32 consecutive(u32 first, u32 most) const {
    u64 entry = first;
    const u64 end = std::min(used_ + 1, entry + most);
    while (entry < end) {
      const u64 absent = ~words_[entry / 64] >> entry % 64;
      if (absent) return static_cast<u32>(std::min(end, entry + lowest_bit(absent)) - first);
      entry = round_down(entry, 64) + 64;
    }
    return static_cast<u32>(end - first);
  }
  // The member that has `rank` members below it, leaving out those of the subset.
  u32 nth(u32 rank, const EntrySet* subset = nullptr) const;

  // Calls visit(span) for the members, in order, in spans of at most `longest`.
  template <class Visit>
  void for_each_span(u32 longest, Visit visit) const {
    for (u32 first = next(1); first;) {
      const Span span{first, consecutive(first, longest)};
      visit(span);
      first = next(span.end());
    }
  }
  template <class Visit>
  void for_each(Visit visit) const {
    for (u64 word = 0; word < word_count(); ++word) {
      for (u64 bits = words_[word]; bits; bits &= bits - 1)
        visit(static_cast<u32>(64 * word + lowest_bit(bits)));
    }
  }

  // Makes word_of(w) each word w, and counts afresh. It may read this set's own word w.
  template <class WordOf>
  void assign(WordOf word_of) {
    for (u64 word = 0; word < word_count(); ++word) words_[word] = word_of(word);
    recount();
  }
  void clear() {
    assign([](u64) { return u64{0}; });
  }
  void recount();
  // The bits of word w that stand for entries which exist.
  u64 existing(u64 word) const;
  // Whether the counts agree with the bits.
  bool audit() const;

 private:
  static u64 lowest_bit(u64 bits) { return static_cast<u64>(__builtin_ctzll(bits)); }
  [[gnu::noinline]] u32 search(u64 entry) const;
  void set_word(u32 word, u64 bits);
  u32 count_block(u64 block) const;

  void flip(Span span, int sign, UndoLog* log) {
    const u32 first = span.first / 64, last = span.last() / 64;
    const u64 from_first = ~u64{0} << span.first % 64, to_last = ~u64{0} >> (63 - span.last() % 64);
    u64* const words = words_;
    if (first == last) {
      if (log) log->remember(words[first]);
      words[first] ^= from_first & to_last;
      return count(span, sign);
    }
    if (log)
      log->remember_each(last + 1 - first, [=](size_t i) -> u64& { return words[first + i]; });
    words[first] ^= from_first;
    for (u32 word = first + 1; word < last; ++word) words[word] = ~words[word];
    words[last] ^= to_last;
    constexpr u32 kBlockEnd = (u32{1} << SetArrays::kBlockBits) - 1;
    for (u32 entry = span.first; entry < span.end(); entry = (entry | kBlockEnd) + 1)
      count({entry, std::min(span.last(), entry | kBlockEnd) + 1 - entry}, sign);
  }

  // For a span within one block.
  void count(Span span, int sign) {
    const u32 change = static_cast<u32>(sign) * span.count;
    size_ += change;
    blocks_[span.first >> SetArrays::kBlockBits].of[set_] += change;
    regions_[span.first >> SetArrays::kRegionBits].of[set_] += change;
  }

  u64* const words_;
  SetCounts* const blocks_;
  SetCounts* const regions_;
  const Set set_;
  u32& size_;
  const u64& used_;
};

}  // namespace shmreplay
