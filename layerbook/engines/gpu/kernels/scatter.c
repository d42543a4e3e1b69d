// Scatter without atomics: one thread makes, in order, all the updates that could reach the same
// element, so the result is deterministic. An index that is out of range is skipped.
KERNEL run(PARAMETERS) {
  START
  const I thread = GROUP * THREADS + THREAD;
  if (thread >= own_count) return;
  WALK_own(thread)
  for (I i = 0; i < item_count; i++) {
    WALK_item(i)
    const i64 given = LOAD_indices(own_indices + item_indices);
    const i64 index = given < 0 ? given + table_length : given;
    if (index < 0 || index >= table_length) continue;
    const I place = own_out + (I)index * table_stride;
#ifdef OVERWRITE
    STORE_out(place, LOAD_x(own_x + item_x));
#else
    STORE_out(place, LOAD_out(place) + LOAD_x(own_x + item_x));
#endif
  }
}
