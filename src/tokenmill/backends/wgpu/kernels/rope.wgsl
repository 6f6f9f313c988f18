fn result(row: u32, column: u32) -> f32 {
    let in_head = column % own.head_size;
    if in_head < own.offset || in_head >= own.offset + 2 * own.pairs {
        return x(row, column);
    }
    let lane = in_head - own.offset;
    let angle = select(lane % own.pairs, lane / 2, PAIRS_NEIGHBOURS);
    let distance = select(own.pairs, 1u, PAIRS_NEIGHBOURS);
    let turned = x(row, column) * rotation(row, angle);
    let sine = rotation(row, own.pairs + angle);
    if select((lane < own.pairs), lane % 2 == 0, PAIRS_NEIGHBOURS) {
        return turned - x(row, column + distance) * sine;
    }
    return turned + x(row, column - distance) * sine;
}
