// A GPU's sines are poor for large angles. So an angle is reduced in integers (Payne and Hanek,
// 1983), which no compiler reorders, and the rest is a Taylor series.

// 2^64 / (2 pi)
const TURNS_A_RADIAN = vec2u(0x9391054au, 0x28be60dbu);

// The angle's fraction of a turn, in units of 2^-32. Its size must be less than 2^32.
fn phase_of(angle: f32) -> u32 {
    let bits = bitcast<u32>(abs(angle));
    let mantissa = (bits & 0x7fffff) | 0x800000;
    let low = wide_product(mantissa, TURNS_A_RADIAN.x);
    let high = wide_product(mantissa, TURNS_A_RADIAN.y);
    let middle = low.y + high.x;
    var words = array<u32, 5>(low.x, middle, high.y + u32(middle < low.y), 0u, 0u);
    let shift = min(182 - (bits >> 23), 96u);
    let phase = (words[shift / 32] >> (shift % 32)) | ((words[shift / 32 + 1] << 1) << (31 - shift % 32));
    return select(phase, 0u - phase, angle < 0.0);
}

fn sine_of(phase: u32) -> f32 {
    let quarter = (phase + 0x20000000) >> 30;
    let x = f32(bitcast<i32>(phase - (quarter << 30))) * 1.4629180792671596e-9;
    let s = x * x;
    let sine = x * (1.0 - s / 6.0 * (1.0 - s / 20.0 * (1.0 - s / 42.0 * (1.0 - s / 72.0))));
    let cosine = 1.0 - s / 2.0 * (1.0 - s / 12.0 * (1.0 - s / 30.0 * (1.0 - s / 56.0 * (1.0 - s / 90.0))));
    return select(sine, cosine, quarter % 2 == 1) * select(1.0, -1.0, quarter >= 2);
}

fn result(row: u32, column: u32) -> f32 {
    let pair = column % (own.width / 2);
    var position = of_token(POSITION, row);
    if HAS_POSITIONS {
        position = i32(positions(row, u32(axes(0, pair))));
    }
    // Models were trained with the angle rounded to float32.
    let phase = phase_of(f32(position + bitcast<i32>(own.offset)) * frequencies(0, pair));
    return own.scale * sine_of(phase + select(0u, 0x40000000u, column == pair));
}
