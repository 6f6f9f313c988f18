// A workgroup normalizes one group of one row.

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = id.y * own.x_stride + own.x_start + id.x * own.group;
    var mean = 0.0;
    if CENTERS {
        for (var lane = thread; lane < own.group; lane += 64) {
            mean += x[start + lane];
        }
        mean = sum_of(thread, mean) / f32(own.group);
    }
    var squares = 0.0;
    for (var lane = thread; lane < own.group; lane += 64) {
        squares += (x[start + lane] - mean) * (x[start + lane] - mean);
    }
    let size = sqrt(sum_of(thread, squares) / f32(own.group) + own.epsilon);
    for (var lane = thread; lane < own.group; lane += 64) {
        let column = id.x * own.group + lane;
        var value = (x[start + lane] - mean) / size;
        if own.weight_size > 0 {
            value *= weight[column % own.weight_size];
        }
        if own.bias_size > 0 {
            value += bias[column % own.bias_size];
        }
        out[id.y * own.out_stride + column] = value;
    }
}
