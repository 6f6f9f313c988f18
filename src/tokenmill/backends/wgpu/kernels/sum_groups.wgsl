// A workgroup sums one group of one row: the values of x, or their products with the factors.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = first_row() + id.y;
    var total = 0.0;
    for (var column = id.x * own.size + thread; column < (id.x + 1) * own.size; column += 64) {
        total += x(row, column) * select(1.0, factors(row, column), HAS_FACTORS);
    }
    total = sum_of(thread, total);
    if thread == 0 {
        set_out(row, id.x, total);
    }
}
