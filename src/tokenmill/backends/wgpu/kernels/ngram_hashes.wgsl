// One thread keeps the earlier tokens, and writes the 64-bit hash of each n-gram as two words.

fn cell_index(lane: Lane, cell: u32) -> u32 {
    return select(NO_CELL, cell, lane.thread == 0);
}

fn multiplied(token: i32, n: u32) -> vec2u {
    let factor = vec2u(multipliers(n, 0), multipliers(n, 1));
    let low = bitcast<u32>(token);
    let high = bitcast<u32>(token >> 31);
    return wide_product(low, factor.x) + vec2u(0, low * factor.y + high * factor.x);
}

fn advance(lane: Lane, token: u32) {
    if lane.thread > 0 {
        return;
    }
    let separator = i32(own.separator);
    let latest = of_token(TOKEN, token);
    var hash = multiplied(latest, 0);
    var later = latest;
    for (var cell = 0u; cell < CELLS; cell++) {
        let earlier = i32(cells[cell]) + separator;
        hash ^= multiplied(earlier, cell + 1);
        set_out(token, 2 * cell, bitcast<i32>(hash.x));
        set_out(token, 2 * cell + 1, bitcast<i32>(hash.y));
        cells[cell] = select(f32(later - separator), 0.0, latest == separator);
        later = earlier;
    }
}
