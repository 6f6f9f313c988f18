// A thread stores two numbers of a key or of a value.

// Drivers may cut off what does not fit, so this first rounds to the nearest even, as the CPU does.
fn as_halves(pair: vec2f) -> u32 {
    let bits = bitcast<vec2u>(pair);
    let nearest = (bits + vec2u(0xfff) + ((bits >> vec2u(13)) & vec2u(1))) & vec2u(0xffffe000);
    let tiny = round(pair * 16777216.0) / 16777216.0;
    let is_finite = (bits & vec2u(0x7f800000)) != vec2u(0x7f800000);
    let normal = select(pair, bitcast<vec2f>(nearest), is_finite);
    return pack2x16float(select(normal, tiny, abs(pair) < vec2f(1.0 / 16384.0)));
}

// The key and the value are each padded to an even size.
fn in_record(token: u32, head: u32, n: u32) -> f32 {
    if n < HEAD_SIZE {
        return keys(token, head * HEAD_SIZE + n);
    }
    if n >= 2 * KEY_PAIRS && n < 2 * KEY_PAIRS + STORED_SIZE {
        return values(token, head * STORED_SIZE + n - 2 * KEY_PAIRS);
    }
    return 0.0;
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let token = first_row() + id.y;
    let head = id.x / RECORD;
    let pair = id.x % RECORD;
    let place = of_token(PLACE, token);
    if head >= own.kv_heads || !ends_block(place) {
        return;
    }
    let halves = as_halves(vec2f(in_record(token, head, 2 * pair), in_record(token, head, 2 * pair + 1)));
    cache_data[record_of(token, head, place) + pair] = halves;
    if IS_CACHED {
        for (var n = 0; n < extra_pages(own.state_group); n++) {
            let page = extra_page(own.state_group, token, n);
            if page >= 0 {
                cache_data[record_in_page(page, head, place) + pair] = halves;
            }
        }
    }
}
