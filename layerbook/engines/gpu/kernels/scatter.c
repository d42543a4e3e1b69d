// Put, for positions that could be anywhere. One thread has a whole plane, so that nothing races.
KERNEL run(PARAMETERS) {
  START
  const I index = GROUP * THREADS + THREAD;
  if (index >= plane_count) return;
  WALK_plane(index)
  for (I i = 0; i < item_count; i++) {
    WALK_item(i)
    const I place = plane_out + LOAD_picked(plane_picked + item_picked);
#ifdef OVERWRITE
    out[place] = LOAD_x(plane_x + item_x);
#else
    out[place] += LOAD_x(plane_x + item_x);
#endif
  }
}
