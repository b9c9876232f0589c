// Gamma, beta and the smooth scale, and how far ahead of their use a thread loads them.
// Parameters: EARLY_REGISTERS, which the weights may fill while a row is still being measured.
#pragma once
#include "gpu/norm/fragment.h"

// A slice is worked through in strips of columns. A short row skips the strips that it lacks.
constexpr int STRIP = K_SLICE % 8 ? (K_SLICE % 4 || K_RUN > 4 ? K_RUN : 4) : 8;

struct WeightCursors {
  Cursor<Gamma> gamma;
  Cursor<Beta> beta;
  Cursor<Smooth> smooth;

  KS_FN WeightCursors(const Problem& problem, const Window& window)
      : gamma(problem.gamma, window), beta(problem.beta, window), smooth(problem.smooth, window) {}
};

template <int COLUMNS> struct Weights {
  // What is the same all along a row, as a channel's weight is, takes one load.
  template <class Of>
  using Part = Fragment<Of, M_RUN, is_same<decltype(Of::columns), Layout<1, 0>> ? Of::WIDTH : COLUMNS>;
  using Gains = Part<Gamma>;
  using Biases = Part<Beta>;
  using Factors = Part<Smooth>;
  static constexpr int REGISTERS = Gains::REGISTERS + Biases::REGISTERS + Factors::REGISTERS;
  Gains gains;
  Biases biases;
  Factors factors;

  // The loads are limited too, since each one's bounds test takes two of AMD's scalar registers.
  static constexpr bool fit_in(int registers) {
    constexpr bool ROWS_SHARE =
        Gamma::SAME_IN_EVERY_ROW && Beta::SAME_IN_EVERY_ROW && Smooth::SAME_IN_EVERY_ROW;
    constexpr int LOADS = larger(Gains::LOADS, larger(Biases::LOADS, Factors::LOADS));
    return (M_SLICE == M_RUN || ROWS_SHARE) && REGISTERS <= registers && registers && LOADS <= 16;
  }

  KS_FN void read(const WeightCursors& from, int top, int left) {
    gains.read(from.gamma, top, left);
    biases.read(from.beta, top, left);
    factors.read(from.smooth, top, left);
  }

  KS_FN void arrive() { gains.arrive(), biases.arrive(), factors.arrive(); }
};

// At best, all the weights share x's trip to memory. That is most of the time of a few rows.
constexpr bool LOADS_EARLY = Weights<K_SLICE>::fit_in(EARLY_REGISTERS);

// Otherwise several strips and rows may share one. The largest blocks have fewer registers.
constexpr int AHEAD_REGISTERS = BLOCK > 512 ? SPARE_REGISTERS / 2 : SPARE_REGISTERS;
constexpr bool LOADS_AHEAD = Weights<STRIP>::fit_in(AHEAD_REGISTERS);

// The most columns of them that a thread has room for.
template <int COLUMNS = K_SLICE> constexpr int span() {
  if constexpr (COLUMNS == STRIP || LOADS_EARLY) return COLUMNS;
  else if (K_SLICE % COLUMNS == 0 && Weights<COLUMNS>::fit_in(AHEAD_REGISTERS)) return COLUMNS;
  else return span<COLUMNS - STRIP>();
}
constexpr int SPAN = span();
