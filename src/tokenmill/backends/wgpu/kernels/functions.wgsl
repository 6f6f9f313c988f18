// Functions of one number. All of them keep a NaN.

// The built-in one overflows on some drivers.
fn safe_tanh(x: f32) -> f32 {
    return select(tanh(x), sign(x), abs(x) > 15.0);
}

fn logistic(x: f32) -> f32 {
    let small = exp(-abs(x));
    return select(1.0, small, x < 0.0) / (1.0 + small);
}

fn at_least(x: f32, low: f32) -> f32 {
    return select(x, low, x < low);
}

fn at_most(x: f32, high: f32) -> f32 {
    return select(x, high, x > high);
}

// Near 1 a GPU bounds only the absolute error of log, so small arguments take the series.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)));
    return at_least(x, 0.0) + select(log(1.0 + small), series, small < 0.03);
}

// The normal distribution's, by formula 7.1.26 of Abramowitz and Stegun.
fn share_below(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
    let series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    let tail = 0.5 * t * series * exp(-0.5 * x * x);
    return select(1.0 - tail, tail, x < 0.0);
}

// Integers in the order of the floats. Unlike floats with NaNs among them, they can always be ranked.
fn rank_key(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}
