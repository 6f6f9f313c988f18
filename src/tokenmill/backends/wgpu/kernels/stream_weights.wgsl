// A thread makes one row, since there are only a few streams.

var<private> mixes: array<f32, STREAMS * STREAMS>;

fn logit(row: u32, part: u32, n: u32) -> f32 {
    let column = part * STREAMS + n;
    return logits(row, column) * scales(0, part) + bias(0, column);
}

// Divides each line of the matrix by its sum. Its rows have the steps STREAMS and 1.
fn normalize_lines(line_step: u32, step: u32, epsilon: f32) {
    for (var line = 0u; line < STREAMS; line++) {
        var total = 0.0;
        for (var n = 0u; n < STREAMS; n++) {
            total += mixes[line * line_step + n * step];
        }
        for (var n = 0u; n < STREAMS; n++) {
            mixes[line * line_step + n * step] /= total + epsilon;
        }
    }
}

fn sinkhorn(row: u32) {
    for (var start = 0u; start < STREAMS * STREAMS; start += STREAMS) {
        var highest = logit(row, 2, start);
        for (var n = start; n < start + STREAMS; n++) {
            highest = max(highest, logit(row, 2, n));
        }
        for (var n = start; n < start + STREAMS; n++) {
            mixes[n] = exp(logit(row, 2, n) - highest);
        }
    }
    normalize_lines(STREAMS, 1, 0.0);
    for (var n = 0u; n < STREAMS * STREAMS; n++) {
        mixes[n] += own.epsilon;
    }
    for (var iteration = 0u; iteration < own.iterations; iteration++) {
        if iteration > 0 {
            normalize_lines(STREAMS, 1, own.epsilon);
        }
        normalize_lines(1, STREAMS, own.epsilon);
    }
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = first_row() + id.y * 64 + thread;
    if row >= stop_row() {
        return;
    }
    for (var n = 0u; n < STREAMS; n++) {
        set_out(row, n, logistic(logit(row, 0, n)) + own.epsilon);
    }
    if ONLY_READS {
        return;
    }
    for (var n = 0u; n < STREAMS; n++) {
        set_out(row, STREAMS + n, 2.0 * logistic(logit(row, 1, n)));
    }
    sinkhorn(row);
    for (var n = 0u; n < STREAMS * STREAMS; n++) {
        set_out(row, 2 * STREAMS + n, mixes[n]);
    }
}
