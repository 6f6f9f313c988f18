// FUNCTION is one of `Activation` in ir/ops.

fn activate(x: f32) -> f32 {
    let positive = at_least(x, 0.0);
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
        case SOFTPLUS: { return softplus(x); }
        default: { return x; }
    }
}
