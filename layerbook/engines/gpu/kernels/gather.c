// One element of the table x. A negative index counts from the end, and one out of range reads 0.
const i64 given = READ_indices, index = given < 0 ? given + table_length : given;
const int valid = index >= 0 && index < table_length;
const T value = valid ? LOAD_x(element_x + (I)index * table_stride) : 0;
