// A workgroup normalizes one group of one row.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = first_row() + id.y;
    let first = id.x * own.size + thread;
    let stop = (id.x + 1) * own.size;
    var mean = 0.0;
    if CENTERS {
        for (var column = first; column < stop; column += 64) {
            mean += x(row, column);
        }
        mean = sum_of(thread, mean) / f32(own.size);
    }
    var squares = 0.0;
    for (var column = first; column < stop; column += 64) {
        let centered = x(row, column) - mean;
        squares += centered * centered;
    }
    let size = sqrt(sum_of(thread, squares) / f32(own.size) + own.epsilon);
    for (var column = first; column < stop; column += 64) {
        var value = (x(row, column) - mean) / size;
        if HAS_WEIGHT {
            value *= weight(0, column % own.weight_size);
        }
        if HAS_BIAS {
            value += bias(0, column % own.bias_size);
        }
        set_out(row, column, value);
    }
}
