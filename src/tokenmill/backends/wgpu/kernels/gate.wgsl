// x has one or more parts, each of `own.size` gates and then as many values.

fn result(row: u32, column: u32) -> f32 {
    let at = column + column / own.size * own.size;
    var gate = x(row, at);
    var up = x(row, at + own.size);
    if HAS_LIMIT {
        gate = at_most(gate, own.limit);
        up = at_most(at_least(up, -own.limit), own.limit);
    }
    return activate(gate) * (up + own.up_offset);
}
