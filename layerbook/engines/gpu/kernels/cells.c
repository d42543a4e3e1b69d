// Each thread makes CELLS cells of the output: a body works out `value`, and the formula finishes
// it. All are loaded before any is stored, which keeps enough loads in flight to fill the bus.
#define AT(array) cell_##array

KERNEL run(PARAMETERS) {
  START
  const I start = GROUP * (THREADS * CELLS) + THREAD;
  if (start >= cell_count) return;
  RESULT results[CELLS];
  I places[CELLS];
  UNROLL for (int i = 0; i < CELLS; i++) {
    WALK_cell(min(start + i * THREADS, cell_count - 1))
#include "body"
    FORMULA
    results[i] = result;
    places[i] = cell_out;
  }
  UNROLL for (int i = 0; i < CELLS; i++)
    if (start + i * THREADS < cell_count) STORE_out(places[i], results[i]);
}
