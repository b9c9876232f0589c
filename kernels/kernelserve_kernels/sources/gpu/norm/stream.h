// Summarizes a row of any length from memory, item by item. An item is a part of a long row, or
// one element of a row that is being rescaled.
#pragma once
#include "gpu/norm/problem.h"
#include "gpu/team.h"

// Kahan's summation, whose error does not grow with the number of terms.
KS_FN void add_compensated(Acc& total, Acc& lost, Acc term) {
  const Acc corrected = term - lost, sum = total + corrected;
  lost = magnitude(sum) < infinity<Acc>() ? (sum - total) - corrected : Acc(0);
  total = sum;
}

KS_FN void add_compensated(Pair<Acc>& total, Pair<Acc>& lost, Pair<Acc> term) {
  add_compensated(total.first, lost.first, term.first);
  add_compensated(total.second, lost.second, term.second);
}

template <class Readers, class Term> KS_FN Acc largest(i64 length, Term term) {
  Array<Acc, 1> peak{-infinity<Acc>()};
  KS_ROLLED for (i64 at = Readers::rank(); at < length; at += Readers::MEMBERS) {
    peak[0] = maximum(peak[0], term(at));
  }
  Readers::reduce(peak, [](Acc a, Acc b) { return maximum(a, b); });
  return peak[0];
}

struct Item {
  Summary summary;
  Acc count;
};

// A source for `Norm::summarize`, shared by a team. `fetch(position)` gives an `Item`.
template <class Readers, class Fetch> struct StreamedRow {
  static constexpr int ROWS = 1;
  i64 length;
  Fetch fetch;

  KS_FN Summary first(int) const { return fetch(0).summary; }

  template <class T, class Step> KS_FN Array<T, 1> sum(Step step) const {
    Array<T, 1> total{};
    T lost{};
    KS_ROLLED for (i64 at = Readers::rank(); at < length; at += Readers::MEMBERS) {
      const Item item = fetch(at);
      add_compensated(total[0], lost, step(T{}, 0, item.summary, item.count));
    }
    Readers::reduce(total, [](T a, T b) { return a + b; });
    return total;
  }

  template <class Term> KS_FN Array<Acc, 1> max(Term term) const {
    return {largest<Readers>(length, [&](i64 at) { return term(fetch(at).summary); })};
  }
};

template <class Readers, class Fetch>
KS_FN Summary summarize_row(const Problem& problem, i64 items, Fetch fetch) {
  StreamedRow<Readers, Fetch> row{items, fetch};
  return Norm::summarize(row, Acc(problem.inverse_length))[0];
}
