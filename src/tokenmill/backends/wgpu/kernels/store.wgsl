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

fn store_at(slot: u32, key: u32, value: u32) {
    out[slot] = key;
    out[slot + key_to_value()] = value;
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let column = 2 * id.x;
    if column >= KV_HEADS * HEAD_SIZE {
        return;
    }
    let place = u32(of_row(PLACES, id.y));
    let head = column / HEAD_SIZE;
    let pair = column % HEAD_SIZE / 2;
    let key = id.y * own.keys_stride + own.keys_start + column;
    let value = id.y * own.values_stride + own.values_start + column;
    let key_halves = as_halves(vec2f(keys[key], keys[key + 1]));
    let value_halves = as_halves(vec2f(values[value], values[value + 1]));
    store_at(key_start(id.y, head, place) + pair, key_halves, value_halves);

    let extras = u32(of_row(EXTRAS, id.y));
    for (var index = 0u; index < extras; index++) {
        let page = extra_pages[id.y * extras + index];
        if page >= 0 {
            store_at(key_in_page(page, head, place) + pair, key_halves, value_halves);
        }
    }
}
