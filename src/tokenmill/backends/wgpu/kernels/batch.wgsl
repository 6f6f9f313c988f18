// gpu.py declares each kernel's constants, its numbers `own` and its buffers ahead of this.

// For SEQUENCES, the start of the row's page table. For EXTRAS, the columns of `extra_pages`.
fn of_row(field: u32, row: u32) -> i32 {
    return batch[field * MOST_ROWS + row];
}

// The built-in one overflows on some drivers.
fn safe_tanh(x: f32) -> f32 {
    return select(tanh(x), sign(x), abs(x) > 15.0);
}
