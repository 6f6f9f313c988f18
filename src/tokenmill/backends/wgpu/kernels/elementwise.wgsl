// The operations in which a thread makes one value. FORMULA and FUNCTION choose among them.

fn logistic(x: f32) -> f32 {
    let small = exp(-abs(x));
    return select(1.0, small, x < 0.0) / (1.0 + small);
}

// The normal distribution's, by formula 7.1.26 of Abramowitz and Stegun.
fn share_below(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
    let series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    let tail = 0.5 * t * series * exp(-0.5 * x * x);
    return select(1.0 - tail, tail, x < 0.0);
}

fn activate(x: f32) -> f32 {
    let positive = select(x, 0.0, x < 0.0);
    switch i32(FUNCTION) {
        case SILU: { return x * logistic(x); }
        case GELU: { return x * share_below(x); }
        case GELU_TANH: { return x * logistic(1.5957691216 * (x + 0.044715 * x * x * x)); }
        case QUICK_GELU: { return x * logistic(1.702 * x); }
        case RELU: { return positive; }
        case RELU_SQUARED: { return positive * positive; }
        case TANH: { return safe_tanh(x); }
        case SIGMOID: { return logistic(x); }
        case EXP: { return exp(x); }
        case SOFTPLUS: { return positive + log(1.0 + exp(-abs(x))); }
        default: { return x; }
    }
}

fn first(row: u32, column: u32) -> f32 {
    return a[row * own.a_stride + own.a_start + column];
}

fn second(row: u32, column: u32) -> f32 {
    return b[row * own.b_stride + own.b_start + min(column, own.b_width - 1)];
}

fn rotated(row: u32, column: u32) -> f32 {
    let lane = column % own.head_size;
    let half = own.b_width / 2;
    if lane >= own.b_width {
        return first(row, column);
    }
    let pairs_neighbours = own.neighbours != 0;
    let angle = select(lane % half, lane / 2, pairs_neighbours);
    let distance = select(half, 1, pairs_neighbours);
    let turned = first(row, column) * second(row, angle);
    if select(lane < half, lane % 2 == 0, pairs_neighbours) {
        return turned - first(row, column + distance) * second(row, half + angle);
    }
    return turned + first(row, column - distance) * second(row, half + angle);
}

fn result(row: u32, column: u32) -> f32 {
    switch i32(FORMULA) {
        case CONSTANT: { return a[column]; }
        case ACTIVATE: { return activate(first(row, column) * own.before) * own.after; }
        case GATE: { return activate(first(row, column)) * first(row, own.width + column); }
        case ADD: { return first(row, column) + second(row, column); }
        case SUBTRACT: { return first(row, column) - second(row, column); }
        case MULTIPLY: { return first(row, column) * second(row, column); }
        case ROPE: { return rotated(row, column); }
        case PICK: { return first(u32(of_row(OUT_ROWS, row)), column); }
        default: { return first(row, column); }
    }
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < own.width && (FORMULA != FEATURES || of_row(TOKENS, id.y) < 0) {
        out[id.y * own.out_stride + id.x] = result(id.y, id.x);
    }
}
