// A thread stores two numbers of a key and two of a value.

// Drivers may cut off what does not fit, so this first rounds to the nearest even, as the CPU does.
fn as_halves(pair: vec2f) -> u32 {
    let bits = bitcast<vec2u>(pair);
    let nearest = (bits + vec2u(0xfff) + (bits >> vec2u(13) & vec2u(1))) & vec2u(0xffffe000);
    let tiny = round(pair * 16777216.0) / 16777216.0;
    let is_finite = (bits & vec2u(0x7f800000)) != vec2u(0x7f800000);
    let normal = select(pair, bitcast<vec2f>(nearest), is_finite);
    return pack2x16float(select(normal, tiny, abs(pair) < vec2f(1.0 / 16384.0)));
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let column = 2 * id.x;
    if column >= KV_HEADS * HEAD_SIZE {
        return;
    }
    let place = u32(of_row(PLACES, id.y));
    let slot = key_start(id.y, column / HEAD_SIZE, place) + column % HEAD_SIZE / 2;
    let key = id.y * own.keys_stride + own.keys_start + column;
    let value = id.y * own.values_stride + own.values_start + column;
    out[slot] = as_halves(vec2f(keys[key], keys[key + 1]));
    out[slot + key_to_value()] = as_halves(vec2f(values[value], values[value + 1]));
}
